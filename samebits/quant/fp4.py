"""Four-bit floats (E2M1) with one 8-bit scale for each group, as MLX's quantizer writes them."""

import abc
import dataclasses
import functools
import itertools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from samebits.errors import InputError
from samebits.quant.cast import from_bits, round_fraction, to_bits
from samebits.quant.exact import divide
from samebits.quant.format import Format, Shape, State

_LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SIGN = 8


@dataclasses.dataclass(frozen=True)
class FP4(Format):
    """`w = level * scale`, where a level is 0, 0.5, 1, 1.5, 2, 3, 4 or 6, with a sign.

    A code is the level's number, plus 8 for a negative weight. A tie goes to the even code. Groups run along
    the last axis, and the state's `scale` has the byte of each. Scales do not learn.
    """

    bits: ClassVar[int] = 4
    group_size: ClassVar[int]

    def __str__(self) -> str:
        return type(self).__name__

    @abc.abstractmethod
    def _scale_bytes(self, scale: Array) -> Array:
        """From the float32 scale that would give a group's largest magnitude the level 6."""

    @abc.abstractmethod
    def _scale_values(self, stored: Array) -> Array: ...

    def check(self, shape: Shape) -> None:
        if len(shape) != 2 or shape[1] % self.group_size:
            raise InputError(
                f"{self} takes matrices whose rows are whole groups of {self.group_size}, "
                f"not shape {list(shape)}; choose another format"
            )

    @functools.partial(jax.jit, static_argnums=0)
    def fit(self, w: Array) -> State:
        padded = jnp.pad(w, [(0, 0)] * (w.ndim - 1) + [(0, -w.shape[-1] % self.group_size)])
        peak = jnp.abs(padded).reshape(*w.shape[:-1], -1, self.group_size).max(-1)
        return {"scale": self._scale_bytes(divide(peak, _LEVELS[-1])).astype(jnp.uint8)}

    def encode(self, w: Array, state: State) -> Array:
        return _codes(w, self._spread(state, w))

    def decode(self, codes: Array, state: State) -> Array:
        return _levels(codes) * self._spread(state, codes)

    def _spread(self, state: State, like: Array) -> Array:
        scales = self._scale_values(jnp.asarray(state["scale"]))
        return jnp.repeat(scales, self.group_size, axis=-1)[..., : like.shape[-1]]

    def size_in_bits(self, shape: Shape) -> int:
        return self.bits * math.prod(shape) + 8 * math.prod(shape) // self.group_size

    def inputs_per_group(self, shape: Shape) -> int:
        return self.group_size

    def round_column(self, column: Array, index: Array, state: State, shape: Shape) -> Array:
        return self.column_rounder(state, shape, jnp.arange(shape[0]))(column, index)

    def column_rounder(self, state: State, shape: Shape, rows: Array) -> Partial:
        def rounded(scales: Array, values: Array, index: Array) -> Array:
            scale = scales[index // self.group_size]
            return _levels(_codes(values, scale)) * scale

        return Partial(rounded, self._scale_values(jnp.asarray(state["scale"])[rows]).T)


def _codes(w: Array, scale: Array) -> Array:
    position = jnp.where(scale == 0, 0, divide(w, scale))
    size, codes = jnp.abs(position), jnp.where(position < 0, _SIGN, 0)
    for lower, pair in enumerate(itertools.pairwise(_LEVELS)):
        codes += size >= sum(pair) / 2 if lower % 2 else size > sum(pair) / 2
    return codes.astype(jnp.uint8)


def _levels(codes: Array) -> Array:
    size = (codes % _SIGN).astype(jnp.float32)
    size = jnp.where(size < 5, size / 2, jnp.where(size < 7, size - 2, 6))
    return jnp.where(codes < _SIGN, size, -size)


class MXFP4(FP4):
    """Groups of 32, whose scale is the least power of two that clips nothing (E8M0). 4.25 bits a weight.

    >>> MXFP4().fit(jnp.full((1, 32), 6.5))["scale"].tolist()
    [[128]]
    """

    group_size = 32

    def _scale_bytes(self, scale: Array) -> Array:
        return jnp.minimum((to_bits(scale) + 0x7FFFFF) >> 23, 254)

    def _scale_values(self, stored: Array) -> Array:
        return from_bits(stored.astype(jnp.uint32) << 23)


class NVFP4(FP4):
    """Groups of 16, whose scale is the nearest 8-bit float (E4M3), from 2^-9 to 448. 4.5 bits a weight.

    As in mlx-lm, the tensor has no scale of its own. So a group that stays below 0.0059 becomes zeros.
    """

    group_size = 16

    def _scale_bytes(self, scale: Array) -> Array:
        normal = (round_fraction(to_bits(jnp.minimum(scale, 448)), 3, "nearest", {}) >> 20) - (120 << 3)
        return jnp.where(scale < 2.0**-6, jnp.round(scale * 2.0**9).astype(jnp.uint32), normal)

    def _scale_values(self, stored: Array) -> Array:
        normal = from_bits((stored.astype(jnp.uint32) + (120 << 3)) << 20)
        return jnp.where(stored < 8, stored.astype(jnp.float32) * 2.0**-9, normal)
