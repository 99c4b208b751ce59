"""JAX's primitives as nodes. A rule takes the builder, the equation, its inputs and its parameters."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from samebits.errors import InputError
from samebits.graph.nodes import COMPARISONS, Builder, Value, is_free

Rule = Callable[..., Value | Sequence[Value]]

_SAME = (
    "add", "sub", "mul", "div", "rem", "max", "min", "neg", "abs", "sign", "floor", "ceil", "exp", "log",
    "sqrt", "tanh", "logistic", "erf", "sin", "cos",
)  # fmt: skip
_IDENTITIES = (
    "copy",
    "copy_p",
    "device_put",
    "name",
    "optimization_barrier",
    "sharding_constraint",
    "stop_gradient",
)


def _shape(equation: Any) -> tuple[Any, ...]:
    return equation.outvars[0].aval.shape


def _unbroadcast(x: Value) -> Value:
    return x.node.inputs[0] if x.node.op == "broadcast" else x


def _elementwise(b: Builder, op: str, *inputs: Value, dtype: Any = None) -> Value:
    """Runtimes broadcast by themselves, so broadcasting waits until after the operation."""
    shape = lax.broadcast_shapes(*(x.shape for x in inputs))
    return b.broadcast(b.op(op, *map(_unbroadcast, inputs), dtype=dtype), shape)


def _compare(b: Builder, equation: Any, *inputs: Value) -> Value:
    numbers = (b.cast(x, np.int32) if x.dtype == bool else x for x in inputs)
    return _elementwise(b, equation.primitive.name, *numbers, dtype=bool)


def _logical(b: Builder, equation: Any, *inputs: Value) -> Value:
    if inputs[0].dtype != bool:
        raise InputError(f"bitwise {equation.primitive.name} cannot be exported")
    return _elementwise(b, equation.primitive.name, *inputs)


def _select(b: Builder, _: Any, which: Value, *cases: Value) -> Value:
    if which.dtype == bool:
        return _elementwise(b, "select", which, cases[1], cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        where = b.op("eq", which, b.constant(number, which.dtype), dtype=bool)
        chosen = b.op("select", where, case, chosen)
    return chosen


def _integer_pow(b: Builder, _: Any, x: Value, *, y: int) -> Value:
    one = b.constant(1, x.dtype)
    power = functools.reduce(functools.partial(b.op, "mul"), [x] * abs(y) or [b.broadcast(one, x.shape)])
    return power if y >= 0 else b.op("div", one, power)


def _broadcast(
    b: Builder, _: Any, x: Value, *, shape: Any, broadcast_dimensions: Any, **others: Any
) -> Value:
    if x.node.op == "broadcast":
        x = x.node.inputs[0]
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return b.broadcast(b.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(b: Builder, equation: Any, x: Value, **parameters: Any) -> Value:
    if equation.primitive.name == "reshape" and parameters["dimensions"] is not None:
        x = b.transpose(x, parameters["dimensions"])
    return b.reshape(x, _shape(equation))


def _slice(
    b: Builder, equation: Any, x: Value, *, start_indices: Any, limit_indices: Any, strides: Any
) -> Value:
    if x.path is not None and math.prod(x.shape) == math.prod(_shape(equation)):
        return x
    spans = zip(start_indices, limit_indices, strides or [1] * len(x.shape), strict=True)
    return b.slice(x, dict(enumerate(spans)), _shape(equation))


def _split(b: Builder, equation: Any, x: Value, *, sizes: Any, axis: int) -> list[Value]:
    spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [
        b.slice(x, {axis: (*span, 1)}, out.aval.shape)
        for span, out in zip(spans, equation.outvars, strict=True)
    ]


def _unstack(b: Builder, equation: Any, x: Value, *, axis: int) -> list[Value]:
    thin = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    parts = (b.slice(x, {axis: (index, index + 1, 1)}, thin) for index in range(x.shape[axis]))
    return [b.reshape(part, _shape(equation)) for part in parts]


def _stack(b: Builder, _: Any, *parts: Value, axis: int) -> Value:
    return b.concat([b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def _tile(b: Builder, _: Any, x: Value, *, reps: Any) -> Value:
    for axis, count in enumerate(reps):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if is_free(count):
            copies = b.broadcast(b.reshape(x, (*before, 1, size, *after)), (*before, count, size, *after))
            x = b.reshape(copies, (*before, count * size, *after))
        else:
            x = b.concat([x] * count, axis)
    return x


def _dynamic_slice(b: Builder, _: Any, x: Value, *starts: Value, slice_sizes: Any) -> Value:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size != x.shape[axis]:
            start = _clip(b, b.cast(start, np.int64), b.size(x.shape[axis] - size))
            x = _take(b, x, b.op("add", b.range(size, np.int64), start), axis)
    return x


def _clip(b: Builder, index: Value, last: Value) -> Value:
    return b.op("min", b.op("max", index, b.constant(0, index.dtype)), b.cast(last, index.dtype))


def _take(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if x.path is not None and axis == 0 and len(x.shape) == 2:
        return b.op("embed", x, indices, shape=shape, dtype=x.dtype)
    return b.op("take", x, indices, shape=shape, dtype=x.dtype, axis=axis)


def _reverse(b: Builder, _: Any, x: Value, *, dimensions: Any) -> Value:
    for axis in dimensions:
        x = _take(b, x, b.op("sub", b.size(x.shape[axis] - 1), b.range(x.shape[axis], np.int64)), axis)
    return x


def _gather(
    b: Builder,
    equation: Any,
    x: Value,
    indices: Value,
    *,
    dimension_numbers: Any,
    slice_sizes: Any,
    **others: Any,
) -> Value:
    """Picks single entries along some axes, and a run along each of the others. Indices are clipped."""
    numbers, batch = dimension_numbers, indices.shape[:-1]
    picked = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    by_axis = {}
    for column, axis in enumerate(numbers.start_index_map):
        index = b.reshape(b.slice(indices, {len(batch): (column, column + 1, 1)}, (*batch, 1)), batch)
        index = _clip(b, b.cast(index, np.int64), b.size(x.shape[axis] - slice_sizes[axis]))
        if axis in picked:
            by_axis[axis] = index
        elif math.prod(batch) == 1:
            x = _take(b, x, b.op("add", b.range(slice_sizes[axis], np.int64), b.reshape(index, ())), axis)
        elif slice_sizes[axis] != x.shape[axis]:
            raise InputError(
                "a gather of overlapping windows cannot be exported; index with an array instead"
            )
    for axis, along in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        thin = [size if other == along else 1 for other, size in enumerate(batch)]
        by_axis[axis] = b.broadcast(b.reshape(b.range(batch[along], np.int64), thin), batch)
    by_axis = {axis: by_axis.get(axis) or b.broadcast(b.size(0), batch) for axis in picked}
    kept = [axis for axis in range(len(x.shape)) if axis not in picked]
    shape = [slice_sizes[axis] if axis in kept else size for axis, size in enumerate(x.shape)]
    x = b.transpose(b.slice(x, {axis: (0, slice_sizes[axis], 1) for axis in kept}, shape), [*picked, *kept])
    found = (*batch, *x.shape[len(picked) :])
    if len(picked) > 1:
        x = b.op(
            "gather_nd", x, _stack(b, None, *by_axis.values(), axis=len(batch)), shape=found, dtype=x.dtype
        )
    else:
        x = _take(b, x, by_axis[picked[0]], 0) if picked else b.broadcast(x, found)
    places = [axis for axis in range(len(found)) if axis not in numbers.offset_dims] + list(
        numbers.offset_dims
    )
    return b.transpose(x, np.argsort(places).tolist())


def _pad(b: Builder, equation: Any, x: Value, value: Value, *, padding_config: Any) -> Value:
    before, after, _ = zip(*padding_config, strict=True)
    if all(size == 0 for size in before + after):
        return x
    return b.op("pad", x, b.sizes(before), b.sizes(after), value, shape=_shape(equation))


def _reduce(b: Builder, equation: Any, x: Value, *, axes: Any, **others: Any) -> Value:
    kind = equation.primitive.name.removeprefix("reduce_")
    if not axes:
        return x
    wide = b.cast(x, np.int32 if x.dtype == bool else x.dtype)
    kind = {"and": "min", "or": "max"}.get(kind, kind)
    return b.cast(
        b.op("reduce", wide, shape=_shape(equation), kind=kind, axes=tuple(map(int, axes))), x.dtype
    )


def _argmax(b: Builder, equation: Any, x: Value, *, axes: Any, index_dtype: Any) -> Value:
    x = b.cast(x, np.int32 if x.dtype == bool else x.dtype)
    x = b.op("neg", x) if equation.primitive.name == "argmin" else x
    return b.cast(b.op("argmax", x, shape=_shape(equation), dtype=np.int64, axis=int(axes[0])), index_dtype)


def _iota(b: Builder, _: Any, *, dtype: Any, shape: Any, dimension: int, **others: Any) -> Value:
    thin = [size if axis == dimension else 1 for axis, size in enumerate(shape)]
    return b.broadcast(b.reshape(b.range(shape[dimension], dtype), thin), shape)


def _dot(b: Builder, equation: Any, x: Value, y: Value, *, dimension_numbers: Any, **others: Any) -> Value:
    x, y = (b.cast(operand, equation.outvars[0].aval.dtype) for operand in (x, y))
    (x_summed, y_summed), (x_shared, y_shared) = dimension_numbers
    x_own = [axis for axis in range(len(x.shape)) if axis not in (*x_summed, *x_shared)]
    y_own = [axis for axis in range(len(y.shape)) if axis not in (*y_summed, *y_shared)]
    shared, inner = [x.shape[axis] for axis in x_shared], math.prod(x.shape[axis] for axis in x_summed)
    rows, columns = [x.shape[axis] for axis in x_own], math.prod(y.shape[axis] for axis in y_own)
    x = b.transpose(x, [*x_shared, *x_own, *x_summed])
    if not shared and (matrix := b.transpose(y, [*y_own, *y_summed])).path is not None:
        operands = b.reshape(x, [*rows, inner]), b.reshape(matrix, [columns, inner])
        return b.reshape(b.op("linear", *operands, shape=[*rows, columns]), _shape(equation))
    x = b.reshape(x, [*shared, math.prod(rows), inner])
    y = b.reshape(b.transpose(y, [*y_shared, *y_summed, *y_own]), [*shared, inner, columns])
    return b.reshape(b.op("matmul", x, y, shape=[*x.shape[:-1], columns]), _shape(equation))


def _conv(b: Builder, equation: Any, x: Value, kernel: Value, *, dimension_numbers: Any, **p: Any) -> Value:
    if p["batch_group_count"] != 1:
        raise InputError("a convolution over groups of the batch cannot be exported")
    x_order, kernel_order, order = dimension_numbers
    x, kernel = b.transpose(x, x_order), b.transpose(kernel, kernel_order)
    shape, padding = [_shape(equation)[axis] for axis in order], tuple(map(tuple, p["padding"]))
    if math.prod((*kernel.shape[2:], *p["window_strides"], p["feature_group_count"])) == 1 and not any(
        size != 0 for sizes in padding for size in sizes
    ):
        last = [0, *range(2, len(shape)), 1]
        operands = b.transpose(x, last), b.reshape(kernel, kernel.shape[:2])
        y = b.transpose(b.op("linear", *operands, shape=[shape[i] for i in last]), np.argsort(last).tolist())
    else:
        settings = {"strides": p["window_strides"], "dilations": p["rhs_dilation"], "padding": padding}
        y = b.op("conv", x, kernel, shape=shape, groups=p["feature_group_count"], **settings)
    return b.transpose(y, np.argsort(order).tolist())


def _pool(
    b: Builder, equation: Any, x: Value, *, window_dimensions: Any, window_strides: Any, **p: Any
) -> Value:
    steps = list(zip(window_dimensions, window_strides, map(tuple, p["padding"]), strict=True))
    still = [axis for axis, step in enumerate(steps) if step == (1, 1, (0, 0))][:2]
    if len(still) < 2 or len(steps) < 3 or {*p["base_dilation"], *p["window_dilation"]} != {1}:
        raise InputError("only pooling over a batch of channels, without dilation, can be exported")
    order = still + [axis for axis in range(len(steps)) if axis not in still]
    window, strides, padding = zip(*(steps[axis] for axis in order[2:]), strict=True)
    is_sum, shape = equation.primitive.name.endswith("sum"), [_shape(equation)[axis] for axis in order]
    settings = {"kind": "mean" if is_sum else "max", "window": window, "strides": strides, "padding": padding}
    y = b.op("pool", b.transpose(x, order), shape=shape, **settings)
    y = b.op("mul", y, b.constant(math.prod(window), y.dtype)) if is_sum else y
    return b.transpose(y, np.argsort(order).tolist())


def _from_one(b: Builder, op: str, x: Value) -> Value:
    return b.op(op, b.constant(1, x.dtype), x)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_SAME, lambda b, e, *inputs, **_: _elementwise(b, e.primitive.name, *inputs)),
    **dict.fromkeys(COMPARISONS, _compare),
    **dict.fromkeys(("and", "or", "xor", "not"), _logical),
    **dict.fromkeys(_IDENTITIES, lambda b, e, *inputs, **_: inputs),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **{f"reduce_{kind}": _reduce for kind in ("sum", "prod", "max", "min", "and", "or")},
    **dict.fromkeys(("reduce_window_sum", "reduce_window_max"), _pool),
    **dict.fromkeys(("argmax", "argmin"), _argmax),
    "add_any": lambda b, e, x, y: b.op("add", x, y),
    "broadcast_in_dim": _broadcast,
    "clamp": lambda b, e, low, x, high: b.op("min", b.op("max", x, low), high),
    "concatenate": lambda b, e, *parts, dimension: b.concat(parts, dimension),
    "conv_general_dilated": _conv,
    "convert_element_type": lambda b, e, x, *, new_dtype, **_: b.cast(x, new_dtype),
    "cumsum": lambda b, e, x, *, axis, reverse: b.op("cumsum", x, axis=axis, reverse=reverse),
    "dim_as_value": lambda b, e, *, dim: b.cast(b.size(dim), e.outvars[0].aval.dtype),
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "erfc": lambda b, e, x: _from_one(b, "sub", b.op("erf", x)),
    "expm1": lambda b, e, x, **_: b.op("sub", b.op("exp", x), b.constant(1, x.dtype)),
    "gather": _gather,
    "integer_pow": _integer_pow,
    "iota": _iota,
    "is_finite": lambda b, e, x: b.op("lt", b.op("abs", x), b.constant(np.inf, x.dtype), dtype=bool),
    "log1p": lambda b, e, x, **_: b.op("log", _from_one(b, "add", x)),
    "pad": _pad,
    "pow": lambda b, e, x, y: _elementwise(b, "pow", x, b.cast(y, x.dtype)),
    "rev": _reverse,
    "round": lambda b, e, x, **_: b.op("round", x),
    "rsqrt": lambda b, e, x, **_: _from_one(b, "div", b.op("sqrt", x)),
    "select_n": _select,
    "slice": _slice,
    "split": _split,
    "square": lambda b, e, x: b.op("mul", x, x),
    "stack": _stack,
    "tile": _tile,
    "transpose": lambda b, e, x, *, permutation: b.transpose(x, permutation),
    "unstack": _unstack,
}
