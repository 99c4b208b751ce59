"""Rotary position embeddings, and the scalings that stretch them to longer contexts."""

import dataclasses
import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from samebits import schema
from samebits.errors import InputError
from samebits.layers.operations import operation


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """transformers' `rope_scaling`. Each kind divides the lowest frequencies by `factor`.

    `linear` divides all of them. `llama3` and `yarn` keep those that turn often within the original context.
    """

    rope_type: Literal["linear", "llama3", "yarn"]
    factor: float
    original_max_position_embeddings: int = 8192
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    """For `llama3`, the turns within the original context between which the division fades out."""
    beta_slow: float = 1.0
    beta_fast: float = 32.0
    """The same for `yarn`."""
    attention_factor: float | None = None
    """What `yarn` multiplies queries and keys by. The default grows with the logarithm of `factor`."""

    def __post_init__(self) -> None:
        schema.check_positive(self, *(field.name for field in dataclasses.fields(self)[1:]))
        if self.low_freq_factor >= self.high_freq_factor:
            raise InputError(f"low_freq_factor is {self.low_freq_factor}; it must be below high_freq_factor")

    @property
    def gain(self) -> float:
        if self.rope_type != "yarn":
            return 1.0
        return self.attention_factor or 1 + 0.1 * math.log(max(self.factor, 1))

    def kept(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        """The share of each frequency that is not divided."""
        context = self.original_max_position_embeddings / (2 * math.pi)
        if self.rope_type == "linear":
            return np.zeros(len(frequencies))
        if self.rope_type == "llama3":
            return np.interp(context * frequencies, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        count = len(frequencies)
        first, last = (count * math.log(context / turns, base) for turns in (self.beta_fast, self.beta_slow))
        first, last = max(math.floor(first), 0), min(math.ceil(last), 2 * count - 1)
        return np.interp(np.arange(count), [first, max(last, first + 0.001)], [1, 0])


@dataclasses.dataclass(frozen=True)
class Rotary:
    """It turns the first `size` features of each head, pairing those of the first half with the second's."""

    size: int
    base: float
    scaling: RopeScaling | None = None

    def frequencies(self) -> np.ndarray:
        """Float32 `[size / 2]`. Unscaled, `base ** (-2i / size)`, rounded step by step as PyTorch does."""
        exponents = np.arange(0, self.size, 2, dtype=np.float32) / np.float32(self.size)
        plain = 1 / (self.base ** exponents.astype(np.float64)).astype(np.float32)
        if self.scaling is None:
            return plain
        kept = self.scaling.kept(plain, self.base)
        return (plain * (kept + (1 - kept) / self.scaling.factor)).astype(np.float32)

    def tables(self, positions: int) -> tuple[np.ndarray, np.ndarray]:
        """Cosines and sines `[positions, size / 2]` of the float32 angles that `rotate` uses."""
        angles = (np.arange(positions, dtype=np.float32)[:, None] * self.frequencies()).astype("f8")
        return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


@operation("rope")
def rotate(x: Array, positions: Array, *, rotary: Rotary) -> Array:
    """`x: [batch, time, heads, features]` at `positions: [batch or 1, time]`."""
    if isinstance(positions, np.ndarray):  # On a CPU, XLA would compute the tables again for every head.
        cos, sin = (table[positions, None].astype(x.dtype) for table in rotary.tables(positions.max() + 1))
        return rotate_by(x, cos, sin)
    angles = positions[..., None, None].astype(jnp.float32) * rotary.frequencies()
    return rotate_by(x, jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype))


def rotate_by(x: Array, cos: Array, sin: Array) -> Array:
    size = 2 * cos.shape[-1]
    first, second, rest = x[..., : size // 2], x[..., size // 2 : size], x[..., size:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
