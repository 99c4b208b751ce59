"""IEEE half precision and bfloat16."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from samebits.quant.exact import fp16_bits, from_fp16_bits
from samebits.quant.format import Format, Shape, State


@dataclasses.dataclass(frozen=True)
class Float16(Format):
    """float16: ties to even, subnormals kept, infinite from 65520. Codes are the uint16 bit patterns."""

    def __str__(self) -> str:
        return type(self).__name__.lower()

    def fit(self, w: Array) -> State:
        return {}

    def encode(self, w: Array, state: State) -> Array:
        return fp16_bits(w)

    def decode(self, codes: Array, state: State) -> Array:
        return from_fp16_bits(codes)

    def round_column(self, column: Array, index: Array, state: State, shape: Shape) -> Array:
        return self.decode(self.encode(column, state), state)


@dataclasses.dataclass(frozen=True)
class BFloat16(Float16):
    """bfloat16, ties to even. Codes are the uint16 bit patterns."""

    def encode(self, w: Array, state: State) -> Array:
        return lax.bitcast_convert_type(w.astype(jnp.bfloat16), jnp.uint16)

    def decode(self, codes: Array, state: State) -> Array:
        return lax.bitcast_convert_type(codes.astype(jnp.uint32) << 16, jnp.float32)


@dataclasses.dataclass(frozen=True)
class Unrounded(Format):
    """The identity. It keeps a tied head in float32 while its table is quantized."""

    def fit(self, w: Array) -> State:
        return {}

    def encode(self, w: Array, state: State) -> Array:
        return w

    def decode(self, codes: Array, state: State) -> Array:
        return codes
