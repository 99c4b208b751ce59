"""Correctly rounded float32 division for devices whose own is approximate. Subnormals are kept."""

import jax
import jax.numpy as jnp
from jax import Array, lax

_ONE = 1 << 23
_INFINITY = 0x7F800000


def in_float64(a: Array, b: Array) -> Array:
    """Divides in float64, for CUDA. That quotient has enough bits to round to the right float32."""
    with jax.enable_x64(True):
        # LLVM turns a division of two widened floats back into a float32 one, unless they are scaled.
        return (a.astype("float64") * 4 / (b.astype("float64") * 4)).astype("float32")


def in_integers(a: Array, b: Array) -> Array:
    """Divides the significands by long division in int32, for a TPU, which has no float64."""
    bits_a, bits_b = (lax.bitcast_convert_type(x, jnp.int32) for x in (a, b))
    size_a, size_b = bits_a & 0x7FFFFFFF, bits_b & 0x7FFFFFFF
    (top, top_exponent), (bottom, bottom_exponent) = _normalized(size_a), _normalized(size_b)
    smaller = (top < bottom).astype(jnp.int32)
    exponent = top_exponent - bottom_exponent + 127 - smaller
    # 25 bits of quotient: the float's 24, and one for rounding. Six more at a time cannot overflow.
    quotient, rest = jnp.ones_like(top), (top << smaller) - bottom
    for _ in range(4):
        digit = lax.div(rest << 6, bottom)
        quotient, rest = (quotient << 6) + digit, (rest << 6) - digit * bottom
    dropped = jnp.clip(2 - exponent, 1, 26)
    kept, half = quotient >> dropped, 1 << (dropped - 1)
    beyond_half = (rest != 0) | (quotient & (half - 1) != 0)
    up = (quotient & half != 0) & (beyond_half | (kept & 1 != 0))
    # The significand's leading one, and a carry out of it, add to the exponent.
    size = jnp.where(exponent > 254, _INFINITY, ((jnp.clip(exponent, 1, 254) - 1) << 23) + kept + up)
    is_zero, is_infinite = (size_a == 0) | (size_b == _INFINITY), (size_b == 0) | (size_a == _INFINITY)
    size = jnp.where(is_zero, 0, jnp.where(is_infinite, _INFINITY, size))
    is_nan = (is_zero & is_infinite) | (jnp.maximum(size_a, size_b) > _INFINITY)
    signed = size | ((bits_a ^ bits_b) & jnp.int32(-(1 << 31)))
    return jnp.where(is_nan, jnp.nan, lax.bitcast_convert_type(signed, jnp.float32))


def _normalized(size: Array) -> tuple[Array, Array]:
    """The significand, from 2^23 up to 2^24, and the biased exponent, which is below 1 for a subnormal."""
    field = size >> 23
    significand = jnp.where(field == 0, jnp.maximum(size, 1), size & (_ONE - 1) | _ONE)
    shift = lax.clz(significand) - 8
    return significand << shift, jnp.maximum(field, 1) - shift
