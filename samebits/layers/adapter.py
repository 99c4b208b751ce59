"""A low-rank change to a frozen matrix, ahead of its quantizer."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from samebits.quant.format import Shape

_START_SIZE = 0.02


class Adapter(nnx.Module):
    """`B A / (0.02 sqrt(rank))`, with `A` starting as `N(0, 0.02^2)` and `B` as zero.

    With that factor, Adam's first steps move the matrix as far as they would in full training, at any rank.
    """

    def __init__(self, shape: Shape, rank: int, seed: int) -> None:
        start = np.random.default_rng(seed).standard_normal((rank, math.prod(shape[1:])), np.float32)
        self.a = nnx.Param(jnp.asarray(start * np.float32(_START_SIZE)))
        self.b = nnx.Param(jnp.asarray(np.zeros((shape[0], rank), np.float32)))

    def __call__(self, w: Array) -> Array:
        factor = 1 / (_START_SIZE * math.sqrt(self.a.shape[0]))
        # The barriers make the sum the same inside a training step as at export.
        left, right = lax.optimization_barrier((self.b[...] * factor, self.a[...]))
        change = lax.optimization_barrier(jnp.matmul(left, right, precision="highest")).reshape(w.shape)
        return w - (0 - change)  # A weight of -0.0 stays as it is, which adding a zero would not leave it.

    def clear(self) -> None:
        self.b.set_value(jnp.asarray(np.zeros(self.b.shape, np.float32)))
