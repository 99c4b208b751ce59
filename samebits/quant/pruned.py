"""float16 with some weights left out."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from samebits.errors import InputError
from samebits.quant.exact import fp16_bits, round_fp16
from samebits.quant.format import Format, Shape, State
from samebits.quant.half import Float16


@dataclasses.dataclass(frozen=True)
class PrunedFloat16(Float16):
    """`Float16`, except that the weights at the flat positions `zeros` are zero and get no gradient.

    An imported sparse tensor has it, so that training does not change the file's mask.
    """

    zeros: tuple[int, ...] = ()

    round_column = Format.round_column

    def __str__(self) -> str:
        return f"float16, {len(self.zeros)} pruned"

    def check(self, shape: Shape) -> None:
        if outside := [position for position in self.zeros if not 0 <= position < math.prod(shape)]:
            raise InputError(f"zeros has the position {outside[0]}, outside a tensor of shape {list(shape)}")

    def encode(self, w: Array, state: State) -> Array:
        return fp16_bits(self._prune(w))

    def apply(self, w: Array, state: State) -> Array:
        return round_fp16(self._prune(w))

    def size_in_bits(self, shape: Shape) -> int:
        return 16 * (math.prod(shape) - len(set(self.zeros)))

    def _prune(self, w: Array) -> Array:
        return jnp.where(np.isin(np.arange(w.size), self.zeros).reshape(w.shape), 0, w)
