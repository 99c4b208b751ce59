"""Convolutions on channels-last arrays, with PyTorch's weight shapes, and masked batch norm.

They are written as products and shifted sums: XLA's gradient of a grouped convolution is very slow on a CPU.
"""

import itertools
import math
from collections.abc import Iterator

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from samebits.layers.basic import convolve, matmul
from samebits.layers.operations import exporting
from samebits.layers.site import Site
from samebits.layers.weight import ONES, ZEROS, Normal, Weight
from samebits.quant.format import Shape

EPSILON = 1e-5
_MOMENTUM = 0.1

Statistics = tuple[Array, Array]
"""A batch's mean and unbiased variance."""


def _taps(x: Array, kernel: Shape, stride: int) -> Iterator[Array]:
    """What each kernel position sees of `x: [batch, *space, channels]`, padded by half a kernel."""
    padded = jnp.pad(x, ((0, 0), *((size // 2, size // 2) for size in kernel), (0, 0)))
    for offsets in itertools.product(*map(range, kernel)):
        start = (0, *offsets, 0)
        limit = [first + size for first, size in zip(start, x.shape, strict=True)]
        yield lax.slice(padded, start, limit, (1, *[stride] * len(kernel), 1))


class Conv(nnx.Module):
    """A dense convolution as one product, with `weight: [out, in, *kernel]`."""

    is_depthwise = False

    def __init__(
        self, inputs: int, outputs: int, kernel: Shape, *, stride: int = 1, bias: bool = True, gain: float = 1
    ) -> None:
        init = Normal(gain / math.sqrt(inputs * math.prod(kernel)))
        self.weight = Weight((outputs, inputs, *kernel), "conv", init)
        self.bias: Weight | None = nnx.data(Weight((outputs,), init=ZEROS) if bias else None)
        self.input, self.output = Site(inputs if inputs > 1 else None), Site()
        self.stride = stride

    def __call__(self, x: Array) -> Array:
        if exporting() and (math.prod(kernel := self.weight.shape[2:]) > 1 or self.is_depthwise):
            bias = None if self.bias is None else self.bias()
            padding = [size // 2 for size in kernel]
            return self.output(convolve(self.input(x), self.weight(), bias, self.stride, padding))
        y = self.mix(self.input(x))
        return self.output(y if self.bias is None else y + self.bias().astype(y.dtype))

    def mix(self, x: Array) -> Array:
        outputs, _, *kernel = self.weight.shape
        patches = jnp.stack(list(_taps(x, tuple(kernel), self.stride)), axis=-1)
        patches = patches.reshape(*patches.shape[:-2], -1)
        self.weight.sow_input(patches)
        return self.weight.perturb_output(matmul(patches, self.weight().reshape(outputs, -1)))


class DepthwiseConv(Conv):
    """Each channel has its own kernel: `weight: [channels, 1, *kernel]`."""

    is_depthwise = True

    def __init__(self, channels: int, kernel: Shape, *, stride: int = 1, bias: bool = True) -> None:
        super().__init__(1, channels, kernel, stride=stride, bias=bias)

    def mix(self, x: Array) -> Array:
        channels, _, *kernel = self.weight.shape
        weights = self.weight().reshape(channels, -1).T.astype(x.dtype)
        terms = [tap * weights[index] for index, tap in enumerate(_taps(x, tuple(kernel), self.stride))]
        return sum(terms[1:], terms[0])


class BatchNorm(nnx.Module):
    """Batch norm that leaves padding out.

    It uses its running statistics, unless `learns_statistics` is set and the model is in training mode.
    """

    def __init__(self, width: int) -> None:
        self.weight, self.bias = Weight((width,), init=ONES), Weight((width,), init=ZEROS)
        self.running_mean = Weight((width,), init=ZEROS, trainable=False)
        self.running_var = Weight((width,), init=ONES, trainable=False)
        self.learns_statistics = False
        self.use_running_average = True  # Flax's `train` and `eval` set it.

    def __call__(self, x: Array, mask: Array) -> tuple[Array, Statistics | None]:
        """`x: [batch, time, width]`, normalized, and any statistics of its real frames, for `update`."""
        wide, statistics = x.astype(jnp.float32), None
        if self.learns_statistics and not self.use_running_average and not self.weight.frozen:
            real, count = mask[..., None], jnp.maximum(mask.sum(), 1)
            mean = jnp.where(real, wide, 0).sum((0, 1)) / count
            variance = jnp.square(jnp.where(real, wide - mean, 0)).sum((0, 1)) / count
            statistics = lax.stop_gradient((mean, variance * count / jnp.maximum(count - 1, 1)))
        else:
            mean, variance = self.running_mean(), self.running_var()
        y = (wide - mean) * lax.rsqrt(variance + EPSILON) * self.weight() + self.bias()
        return y.astype(x.dtype), statistics

    def update(self, statistics: Statistics) -> None:
        for weight, seen in zip((self.running_mean, self.running_var), statistics, strict=True):
            weight.latent.set_value((1 - _MOMENTUM) * weight.latent[...] + _MOMENTUM * seen)
