"""Linear, convolution, embedding and norm layers. Weights have PyTorch's names and shapes."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from samebits.layers.operations import exporting, operation
from samebits.layers.placement import step_on_one_cpu
from samebits.layers.products import cpu_matmul, rough_matmul, rough_products
from samebits.layers.site import Site
from samebits.layers.weight import NORMAL, ONES, ZEROS, Fold, Init, Weight


def _add_one(w: Array) -> Array:
    return 1 + w


def _subtract_one(w: Array) -> Array:
    return w - 1


ONE_PLUS = Fold(_add_one, _subtract_one)


@operation("linear")
def matmul(x: Array, matrix: Array) -> Array:
    """`x: [..., in]` times `matrix: [out, in]`, in the dtype of `x`."""
    # XLA's CPU kernels are fastest on plain two-dimensional products, in both directions.
    rows = x.reshape(-1, x.shape[-1])
    if rough_products.value:
        product = rough_matmul(rows, matrix).astype(x.dtype)
    elif step_on_one_cpu.value:
        product = cpu_matmul(rows, matrix.astype(x.dtype))
    else:
        product = jnp.einsum("ni,oi->no", rows, matrix.astype(x.dtype))
    return product.reshape(*x.shape[:-1], matrix.shape[0])


def convolve(x: Array, weight: Array, bias: Array | None, stride: int, padding: Sequence[int]) -> Array:
    """A convolution of `x: [batch, *space, in]` as runtimes want it: one operation, with the channels first.

    It is for export. Training uses products and shifted sums, whose gradients are faster on a CPU.
    """
    y = lax.conv_general_dilated(
        jnp.moveaxis(x, -1, 1),
        weight,
        [stride] * len(padding),
        [(size, size) for size in padding],
        feature_group_count=x.shape[-1] // weight.shape[1],
    )
    return jnp.moveaxis(y if bias is None else y + bias.reshape(1, -1, *[1] * len(padding)), 1, -1)


@operation("embed")
def embed(table: Array, ids: Array) -> Array:
    """Looks up rows of a table. An id beyond it gives NaN, and never another row."""
    return jnp.take(table, ids, axis=0, mode="fill", fill_value=math.nan)


@operation("layer_norm")
def layer_norm(x: Array, weight: Array, bias: Array, *, eps: float) -> Array:
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(-1, keepdims=True)
    unit = centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + eps)
    return (unit * weight + bias).astype(x.dtype)


@operation("rms_norm")
def rms_norm(x: Array, weight: Array, *, eps: float) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps) * weight).astype(x.dtype)


@operation("l2_norm")
def l2_norm(x: Array, *, eps: float) -> Array:
    """Divides `x` by its length along the last axis, in float32."""
    wide = x.astype(jnp.float32)
    return wide * lax.rsqrt(jnp.square(wide).sum(-1, keepdims=True) + eps)


class Linear(nnx.Module):
    """`output(input(x) @ weight.T + bias)`, with `weight: [out, in]` and two sites."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = True, init: Init = NORMAL) -> None:
        self.weight = Weight((outputs, inputs), "linear", init)
        self.bias: Weight | None = nnx.data(Weight((outputs,), init=ZEROS) if bias else None)
        self.input, self.output = Site(inputs), Site()

    def __call__(self, x: Array) -> Array:
        x = self.input(x)
        self.weight.sow_input(x)
        y = self.weight.perturb_output(matmul(x, self.weight()))
        return self.output(y if self.bias is None else y + self.bias().astype(y.dtype))


class Conv1d(nnx.Module):
    """A dense convolution over `x: [batch, time, in]`, as one product, with `weight: [out, in, kernel]`."""

    def __init__(self, inputs: int, outputs: int, kernel: int, *, stride: int = 1, padding: int = 0) -> None:
        self.weight = Weight((outputs, inputs, kernel), "conv")
        self.bias = Weight((outputs,), init=ZEROS)
        self.input, self.output = Site(inputs), Site()
        self.stride, self.padding = stride, padding

    def __call__(self, x: Array) -> Array:
        if exporting():
            return self.output(
                convolve(self.input(x), self.weight(), self.bias(), self.stride, [self.padding])
            )
        outputs, _, kernel = self.weight.shape
        x = jnp.pad(self.input(x), ((0, 0), (self.padding, self.padding), (0, 0)))
        reach = x.shape[1] - kernel + 1
        taps = [lax.slice_in_dim(x, tap, tap + reach, self.stride, axis=1) for tap in range(kernel)]
        self.weight.sow_input(jnp.stack(taps, axis=-1).reshape(*taps[0].shape[:2], -1))
        y = matmul(jnp.concatenate(taps, axis=-1), self.weight().transpose(0, 2, 1).reshape(outputs, -1))
        return self.output(self.weight.perturb_output(y) + self.bias().astype(y.dtype))


class Embedding(nnx.Module):
    """A table `weight: [entries, width]`."""

    def __init__(
        self,
        entries: int,
        width: int,
        *,
        init: Init = NORMAL,
        tied_as: str | None = None,
        trainable: bool = True,
    ) -> None:
        self.weight = Weight((entries, width), "embedding", init, tied_as=tied_as, trainable=trainable)
        self.output = Site(width if tied_as else None)

    def __call__(self, ids: Array) -> Array:
        return self.output(embed(self.weight(), ids))


class LayerNorm(nnx.Module):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        self.weight, self.bias = Weight((width,), init=ONES), Weight((width,), init=ZEROS)
        self.input, self.output = Site(), Site()
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        return self.output(layer_norm(self.input(x), self.weight(), self.bias(), eps=self.eps))


class RMSNorm(nnx.Module):
    """With `zero_centred`, the checkpoint holds `w` and the layer, like the quantizer, sees `1 + w`."""

    def __init__(self, width: int, eps: float = 1e-6, *, zero_centred: bool = False) -> None:
        self.weight = (
            Weight((width,), init=ZEROS, fold=ONE_PLUS) if zero_centred else Weight((width,), init=ONES)
        )
        self.input, self.output = Site(), Site()
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        return self.output(rms_norm(self.input(x), self.weight(), eps=self.eps))
