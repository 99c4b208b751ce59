"""The MIL ops of the supported programs, in NumPy. Parameters have MIL's names, and floats are float32."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from samebits.targets.coreml.blobs import numpy_dtype

Array = np.ndarray


class SparseKernel(NamedTuple):
    """A convolution's weight that is almost all zeros, as `matrix: [out, -1]`."""

    shape: tuple[int, ...]
    matrix: Any

    @classmethod
    def of(cls, mask: Array, nonzero_data: Array) -> "SparseKernel":
        width = math.prod(mask.shape[1:])
        places = np.divmod(_set_bits(mask, nonzero_data), width)
        return cls(mask.shape, sparse.csr_array((nonzero_data.ravel(), places), shape=(len(mask), width)))


def _axes(axes: Array | None) -> tuple[int, ...] | None:
    return None if axes is None else tuple(np.ravel(axes).tolist())


def _reduce(function: Callable[..., Array], x: Array, axes: Any = None, keep_dims: Any = False) -> Array:
    return function(x, axis=_axes(axes), keepdims=bool(keep_dims))


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _softmax(x: Array, axis: Any = -1) -> Array:
    weights = np.exp(x - x.max(int(axis), keepdims=True))
    return weights / weights.sum(int(axis), keepdims=True)


def _cast(x: Array, dtype: Any) -> Array:
    return x.astype(np.float32 if str(dtype).startswith("fp") else numpy_dtype(str(dtype)))


def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    y = (x.reshape(-1, x.shape[-1]) @ weight.T).reshape(*x.shape[:-1], len(weight))
    return y if bias is None else y + bias


def _matmul(x: Array, y: Array, transpose_x: Any = False, transpose_y: Any = False) -> Array:
    return (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)


def _conv(
    x: Array,
    weight: Array | SparseKernel,
    bias: Array | None = None,
    strides: Any = 1,
    pad_type: Any = "valid",
    pad: Any = 0,
    dilations: Any = 1,
    groups: Any = 1,
) -> Array:
    """`x: [batch, in, *space]` with `weight: [out, in / groups, *kernel]`, as one product per group."""
    kernel, rank = weight.shape[2:], x.ndim - 2
    strides, dilations = np.broadcast_to(strides, rank), np.broadcast_to(dilations, rank)
    reach = (np.array(kernel) - 1) * dilations + 1
    if str(pad_type) in ("same", "same_lower"):
        space = np.array(x.shape[2:])
        total = np.maximum((-(-space // strides) - 1) * strides + reach - space, 0)
        before = total // 2 if str(pad_type) == "same" else total - total // 2
        pad = np.stack([before, total - before], axis=1).ravel()
    if str(pad_type) != "valid":
        x = np.pad(x, [(0, 0), (0, 0), *np.broadcast_to(pad, 2 * rank).reshape(rank, 2)])
    sizes = (np.array(x.shape[2:]) - reach) // strides + 1
    taps = []
    for tap in itertools.product(*map(range, kernel)):
        starts = np.array(tap) * dilations
        window = map(slice, starts, starts + (sizes - 1) * strides + 1, strides)
        taps.append(x[(slice(None), slice(None), *window)])
    columns = np.stack(taps, axis=2).reshape(len(x), int(groups), -1, math.prod(sizes))
    if isinstance(weight, SparseKernel):
        y = np.stack([weight.matrix @ row for row in columns.squeeze(1)])
    else:
        y = weight.reshape(int(groups), len(weight) // int(groups), -1) @ columns
    y = y.reshape(len(x), -1, *sizes)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def _layer_norm(
    x: Array, axes: Any = None, gamma: Array | None = None, beta: Array | None = None, epsilon: Any = 1e-5
) -> Array:
    axes = tuple(axis % x.ndim for axis in _axes(axes) or range(x.ndim))
    centred = x - x.mean(axes, keepdims=True)
    y = centred / np.sqrt(np.square(centred).mean(axes, keepdims=True) + epsilon)
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    y = y if gamma is None else y * gamma.reshape(shape)
    return y if beta is None else y + beta.reshape(shape)


def _batch_norm(
    x: Array, mean: Array, variance: Array, gamma: Any = 1.0, beta: Any = 0.0, epsilon: Any = 1e-5
) -> Array:
    y = (np.moveaxis(x, 1, -1) - mean) / np.sqrt(variance + epsilon) * gamma + beta
    return np.moveaxis(y, -1, 1)


def _concat(values: Sequence[Array], axis: Any, interleave: Any = False) -> Array:
    if interleave:
        raise ValueError("interleave is not supported")
    return np.concatenate(values, int(axis))


def _gather(
    x: Array, indices: Array, axis: Any = 0, batch_dims: Any = 0, validate_indices: Any = False
) -> Array:
    if batch_dims:
        raise ValueError("batch_dims is not supported")
    return np.take(x, indices, int(axis))


def _pad(x: Array, pad: Array, mode: Any = "constant", constant_val: Any = 0.0) -> Array:
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + pad.reshape(-1, 2).tolist()
    if str(mode) == "constant":
        return np.pad(x, widths, constant_values=constant_val)
    return np.pad(x, widths, "edge" if str(mode) == "replicate" else "reflect")


def _reshape(x: Array, shape: Array) -> Array:
    """A zero copies the size of the axis that is as far from the end."""
    sizes = shape.tolist()
    return x.reshape([size or x.shape[axis - len(sizes)] for axis, size in enumerate(sizes)])


def _slice_by_index(
    x: Array,
    begin: Array,
    end: Array,
    stride: Any = None,
    begin_mask: Any = None,
    end_mask: Any = None,
    squeeze_mask: Any = None,
) -> Array:
    index: list[int | slice] = []
    for axis in range(x.ndim):
        start = None if begin_mask is not None and begin_mask[axis] else int(begin[axis])
        stop = None if end_mask is not None and end_mask[axis] else int(end[axis])
        squeezed = squeeze_mask is not None and squeeze_mask[axis]
        index.append(start or 0 if squeezed else slice(start, stop, None if stride is None else stride[axis]))
    return x[tuple(index)]


def _split(x: Array, axis: Any, num_splits: Any = None, split_sizes: Array | None = None) -> list[Array]:
    return np.split(x, int(num_splits) if split_sizes is None else np.cumsum(split_sizes)[:-1], int(axis))


def _lut_to_dense(indices: Array, lut: Array) -> Array:
    """`lut: [*groups, entries, 1]` has a table for each block of `indices`."""
    groups = lut.shape[:-2]
    if lut.shape[-1] != 1 or len(groups) != indices.ndim:
        raise ValueError(f"a table of shape {list(lut.shape)} does not fit the indices")
    if math.prod(groups) == 1:
        return lut.ravel().take(indices)
    blocks = np.ix_(*(np.arange(n) // (n // g) for n, g in zip(indices.shape, groups, strict=True)))
    return lut[(*blocks, indices, 0)]


def _shift_scale(data: Array, scale: Array, offset: Any = 0) -> Array:
    """Each scale serves one block of `data`. The product is in float16, as the scales are."""
    blocks = [n for size, count in zip(data.shape, scale.shape, strict=True) for n in (count, size // count)]
    thin = [n for count in scale.shape for n in (count, 1)]
    steps = data.reshape(blocks).astype(np.float32) - np.broadcast_to(offset, scale.shape).reshape(thin)
    return (steps * scale.reshape(thin)).astype(np.float16).astype(np.float32).reshape(data.shape)


def _gelu(x: Array, mode: Any = "EXACT") -> Array:
    if str(mode) == "EXACT":
        return 0.5 * x * (1 + special.erf(x * 2**-0.5))
    if str(mode) != "TANH_APPROXIMATION":
        raise ValueError(f"{mode} is not supported")
    return 0.5 * x * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


def _pool(
    function: Any,
    edge: float,
    x: Array,
    kernel_sizes: Array,
    strides: Array,
    pad_type: Any,
    pad: Array,
    **flags: Any,
) -> Array:
    if str(pad_type) != "custom" or any(flags.values()):
        raise ValueError("only explicit padding is supported")
    x = np.pad(x, [(0, 0), (0, 0), *pad.reshape(-1, 2)], constant_values=edge)
    windows = np.lib.stride_tricks.sliding_window_view(x, tuple(kernel_sizes), tuple(range(2, x.ndim)))  # type: ignore[call-overload]
    kept = windows[:, :, *(slice(None, None, step) for step in strides)]
    return function(kept, axis=tuple(range(x.ndim, kept.ndim)))


def _cumsum(x: Array, axis: Any = 0, exclusive: Any = False, reverse: Any = False) -> Array:
    flipped = (int(axis),) if reverse else ()
    return np.flip(np.cumsum(np.flip(x, flipped), int(axis), x.dtype), flipped) - (x if exclusive else 0)


def _gather_nd(x: Array, indices: Array, batch_dims: Any = 0, validate_indices: Any = False) -> Array:
    if batch_dims:
        raise ValueError("batch_dims is not supported")
    return x[tuple(np.moveaxis(indices, -1, 0))]


def _argmax(x: Array, axis: Any = -1, keep_dims: Any = False, output_dtype: Any = "int32") -> Array:
    return x.argmax(int(axis), keepdims=bool(keep_dims)).astype(np.int32)


def _scatter_nd(
    data: Array, indices: Array, updates: Array, mode: Any, validate_indices: Any = False
) -> Array:
    result, places = np.array(data), tuple(np.moveaxis(indices, -1, 0))
    if str(mode) == "update":
        result[places] = updates
    else:
        ufunc = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}[str(mode)]
        ufunc.at(result, places, updates)
    return result


def _topk(x: Array, k: Any, axis: Any, ascending: Any = False, **flags: Any) -> list[Array]:
    order = np.argsort(x if ascending else -x, int(axis), kind="stable").take(range(int(k)), int(axis))
    return [np.take_along_axis(x, order, int(axis)), order.astype(np.int32)]


def _set_bits(mask: Array, nonzero_data: Array) -> Array:
    places = np.flatnonzero(mask.view(bool))
    if places.size != nonzero_data.size:
        raise ValueError(f"the mask has {places.size} set bits, for {nonzero_data.size} values")
    return places


def _sparse_to_dense(mask: Array, nonzero_data: Array) -> Array:
    dense = np.zeros(mask.size, nonzero_data.dtype)
    dense[_set_bits(mask, nonzero_data)] = nonzero_data
    return dense.reshape(mask.shape)


def _quantize(input: Array, scale: Array, output_dtype: Any, zero_point: Any = 0) -> Array:
    """With one scale. It divides in float16 under either precision, since that decides the code."""
    limits, steps = np.iinfo(str(output_dtype)), input.astype(np.float16) / scale.astype(np.float16).item()
    return np.clip(np.round(steps).astype(np.float32) + int(zero_point), limits.min, limits.max).astype(
        limits.dtype
    )


def _dequantize(input: Array, scale: Array, zero_point: Any = 0) -> Array:
    return ((input.astype(np.float32) - int(zero_point)) * scale.item()).astype(np.float16).astype(np.float32)


MOVES: dict[str, Callable[..., Any]] = {
    "concat": _concat,
    "constexpr_blockwise_shift_scale": _shift_scale,
    "constexpr_lut_to_dense": _lut_to_dense,
    "constexpr_sparse_to_dense": _sparse_to_dense,
    "expand_dims": lambda x, axes: np.expand_dims(x, _axes(axes) or ()),
    "gather": _gather,
    "gather_nd": _gather_nd,
    "identity": lambda x: x,
    "pad": _pad,
    "read_state": lambda input: input,
    "reshape": _reshape,
    "select": lambda cond, a, b: np.where(cond, a, b),
    "slice_by_index": _slice_by_index,
    "split": _split,
    "squeeze": lambda x, axes=None: np.squeeze(x, _axes(axes)),
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, perm: np.transpose(x, perm),
}
"""Ops that compute no new values, and so cannot round or overflow."""

_UFUNCS = (
    "abs", "add", "ceil", "cos", "equal", "exp", "floor", "greater", "greater_equal", "less", "less_equal",
    "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "mod", "not_equal",
    "round", "sign", "sin", "sqrt", "tanh",
)  # fmt: skip
"""MIL has NumPy's names for these."""


def _ufunc(function: Callable[..., Array], x: Array, y: Array | None = None) -> Array:
    return function(x) if y is None else function(x, y)


KERNELS: dict[str, Callable[..., Any]] = {
    **MOVES,
    **{name: functools.partial(_ufunc, getattr(np, name)) for name in _UFUNCS},
    "avg_pool": functools.partial(_pool, np.mean, 0),
    "batch_norm": _batch_norm,
    "cast": _cast,
    "conv": _conv,
    "cumsum": _cumsum,
    "dequantize": _dequantize,
    "erf": lambda x: special.erf(x),
    "floor_div": lambda x, y: x // y,
    "gelu": _gelu,
    "layer_norm": _layer_norm,
    "linear": _linear,
    "log": lambda x, epsilon=1e-45: np.log(x + epsilon),
    "matmul": _matmul,
    "max_pool": functools.partial(_pool, np.max, -np.inf),
    "mul": lambda x, y: x * y,
    "pow": lambda x, y: x * x if y.shape == () and y == 2 else x**y,
    "quantize": _quantize,
    "real_div": lambda x, y: x / y,
    "reduce_argmax": _argmax,
    "reduce_max": functools.partial(_reduce, np.max),
    "reduce_mean": functools.partial(_reduce, np.mean),
    "reduce_min": functools.partial(_reduce, np.min),
    "reduce_prod": functools.partial(_reduce, np.prod),
    "reduce_sum": functools.partial(_reduce, np.sum),
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x, epsilon=1e-12: 1 / np.sqrt(x + epsilon),
    "scatter_nd": _scatter_nd,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "softmax": _softmax,
    "softplus": lambda x: np.logaddexp(x, 0),
    "sub": lambda x, y: x - y,
    "topk": _topk,
}
