"""d-Matrix's formats that round each value by itself: small floats and fixed point."""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from samebits.errors import InputError
from samebits.quant.cast import (
    Cast,
    Rounding,
    check_range,
    check_rounding,
    flags,
    from_bits,
    key_of,
    round_fraction,
    to_bits,
)
from samebits.quant.format import Shape, State

_SIGN = 1 << 31


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmallFloat(Cast):
    """`FP[s|E|m,bias](Fr)`: `m` fraction bits, with ties to even, and no infinity or NaN.

    Values saturate at `(2 - 2^-m) * 2^(2^(E-1))`, whatever the bias. Below `tiny = 2^(1-bias)` they are
    flushed, or else added to `tiny` in float32, rounded, and taken from it again. Zero is always +0.
    So `FP[1|5|10,15](FN)` is not IEEE half: it reaches 131008, and has nothing under 2^-14.

    That range does not fit `E` bits, so the codes are the float32 values.

    >>> SmallFloat().cast(jnp.array([65520.0, 1e9, 5e-5])).tolist()
    [65536.0, 131008.0, 0.0]
    """

    exponent_bits: int = 5
    fraction_bits: int = 10
    bias: int = 15
    signed: bool = True
    flush: bool = True
    rounding: Literal["nearest", "stochastic"] = "nearest"

    def __post_init__(self) -> None:
        check_rounding(self.rounding, ("nearest", "stochastic"))
        check_range("the number of exponent bits", self.exponent_bits, 1, 8)
        check_range("the number of fraction bits", self.fraction_bits, 0, 23)
        check_range("the bias", self.bias, min(2**self.exponent_bits - 128, 127), 127)
        if self.fraction_bits == 23 and str(self) != "FP[1|8|23,127](_N)":
            raise InputError("d-Matrix defines 23 fraction bits only for FP[1|8|23,127](_N); use 22 or fewer")

    def __str__(self) -> str:
        fields = f"{self.signed:d}|{self.exponent_bits}|{self.fraction_bits},{self.bias}"
        return f"FP[{fields}]{flags(self.rounding, F=self.flush)}"

    @property
    def stochastic(self) -> bool:
        return self.rounding == "stochastic"

    @property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.fraction_bits

    def encode(self, w: Array, state: State) -> Array:
        if self.fraction_bits == 23:
            return w
        bits = to_bits(w)
        sign, size = bits & jnp.uint32(_SIGN), bits & jnp.uint32(_SIGN - 1)
        tiny = jnp.uint32((128 - self.bias) << 23)
        largest = ((128 + 2 ** (self.exponent_bits - 1)) << 23) - (1 << (23 - self.fraction_bits))
        normal = jnp.minimum(self._round(size, state), jnp.uint32(largest))
        size = jnp.where(size < tiny, 0 if self.flush else self._subnormal(size, tiny, state), normal)
        return from_bits(jnp.where(size == 0, size, size | sign) if self.signed else size)

    def decode(self, codes: Array, state: State) -> Array:
        return codes

    def size_in_bits(self, shape: Shape) -> int:
        return math.prod(shape) * self.bits

    def _round(self, bits: Array, state: State) -> Array:
        return round_fraction(bits, self.fraction_bits, self.rounding, state)

    def _subnormal(self, size: Array, tiny: Array, state: State) -> Array:
        if self.bias == 127:  # These are float32's own subnormals, which XLA's float arithmetic flushes.
            return self._round(size + tiny, state) - tiny
        lifted = self._round(to_bits(from_bits(size) + from_bits(tiny)), state)
        return to_bits(from_bits(lifted) - from_bits(tiny))


@dataclasses.dataclass(frozen=True, kw_only=True)
class FixedPoint(Cast):
    """`XP[p,f](CSr)`: `q / 2^f` for an integer `q` of `p` bits.

    With `t = x * 2^f`, nearest rounding is `round(float32(t + 0.5) - 0.5)`, with ties to even. `clamp` keeps
    `q` in `[-2^(p-1), 2^(p-1) - 1]`, and `symmetric` gives up the lowest of those.

    Small negative values give -0, and `q` has no bound without `clamp`, so the codes are float32.
    """

    bits: int = 8
    fraction_bits: int = 0
    clamp: bool = True
    symmetric: bool = True
    rounding: Rounding = "nearest"

    def __post_init__(self) -> None:
        check_rounding(self.rounding)
        check_range("the number of bits", self.bits, 1, 24)
        check_range("the number of fraction bits", self.fraction_bits, -100, 100)

    def __str__(self) -> str:
        fraction = f"{self.fraction_bits:+d}" if self.fraction_bits else "0"
        return f"XP[{self.bits},{fraction}]{flags(self.rounding, C=self.clamp, S=self.symmetric)}"

    @property
    def stochastic(self) -> bool:
        return self.rounding == "stochastic"

    def encode(self, w: Array, state: State) -> Array:
        steps = w * 2.0**self.fraction_bits
        if self.rounding in ("up", "down"):
            codes = jnp.ceil(steps) if self.rounding == "up" else jnp.floor(steps)
        else:
            offset = jax.random.uniform(key_of(state), w.shape) if self.stochastic else 0.5
            # The sum's own rounding decides near ties, and without the barrier XLA cancels the two halves.
            codes = jnp.round(lax.optimization_barrier(steps + offset) - 0.5)
        half = 2 ** (self.bits - 1)
        return jnp.clip(codes, self.symmetric - half, half - 1) if self.clamp else codes

    def decode(self, codes: Array, state: State) -> Array:
        return codes * 2.0**-self.fraction_bits

    def size_in_bits(self, shape: Shape) -> int:
        return math.prod(shape) * self.bits
