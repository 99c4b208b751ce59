"""Arithmetic that gives the same bits however XLA fuses it, and the straight-through gradient."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from samebits.quant import division


@jax.custom_jvp
def straight_through(value: Array, surrogate: Array) -> Array:
    """Gives a value the gradient of another, as a rounded weight takes that of the unrounded one.

    Args:
        value: What the forward pass uses.
        surrogate: An array of the same shape, to which the gradient goes.

    Returns:
        `value`, bit for bit.
    """
    return value


@straight_through.defjvp
def _straight_through_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return straight_through(*primals), tangents[1].astype(primals[0].dtype)


def divide(a: Array, b: ArrayLike) -> Array:
    """Divides exactly on every device. `a / b` may use a reciprocal or an approximation, which flips codes.

    Args:
        a: The dividend.
        b: The divisor, which broadcasts to `a`.

    Returns:
        The correctly rounded `a / b`. It has no gradient.
    """
    a, b = lax.stop_gradient((jnp.asarray(a), b))
    # The `where` ties the divisor to the shape and batching of `a`, and the barriers hide its origin.
    b = jnp.where(jnp.isnan(a), a, b)
    if b.dtype != jnp.float32:
        return _plain_quotient(a, b)
    return _quotient(jnp.broadcast_to(a, b.shape).astype(jnp.float32), b)


@jax.jit
def _quotient(a: Array, b: Array) -> Array:
    """Only a CPU's float32 division is correctly rounded."""
    return lax.platform_dependent(
        a, b, cpu=_plain_quotient, cuda=division.in_float64, default=division.in_integers
    )


def _plain_quotient(a: Array, b: Array) -> Array:
    return lax.optimization_barrier(a / lax.optimization_barrier(b))


def fp16_bits(x: Array) -> Array:
    """The uint16 pattern of the nearest float16: ties to even, subnormals kept."""
    return lax.bitcast_convert_type(jnp.asarray(lax.stop_gradient(x)).astype(jnp.float16), jnp.uint16)


def from_fp16_bits(bits: Array) -> Array:
    """The float32 value of a float16 pattern. The barrier keeps XLA from dropping a pair of casts."""
    return lax.bitcast_convert_type(lax.optimization_barrier(bits), jnp.float16).astype(jnp.float32)


def round_fp16(x: Array) -> Array:
    """Rounds to float16 in a way that XLA cannot drop.

    Args:
        x: Floats.

    Returns:
        The nearest float16 values, ties to even, as float32. The gradient passes straight through.
    """
    return straight_through(from_fp16_bits(fp16_bits(x)), x)


def floor_power_of_two(x: Array) -> Array:
    """The largest power of two not above `abs(x)`, from the float32 exponent field. Zero gives zero."""
    bits = lax.bitcast_convert_type(lax.stop_gradient(x).astype(jnp.float32), jnp.uint32)
    return lax.bitcast_convert_type(bits & jnp.uint32(0x7F800000), jnp.float32)
