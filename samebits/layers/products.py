"""Products of two activations, whose operands stay narrow in the backward pass too."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def wide_einsum(subscripts: str, a: Array, b: Array) -> Array:
    """`jnp.einsum` of two operands of one dtype, with a float32 result.

    JAX's own gradient of that multiplies a float32 cotangent, and so leaves the bfloat16 units idle.
    """
    return jnp.einsum(subscripts, a, b) if a.dtype == jnp.float32 else _narrow_einsum(subscripts, a, b)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _narrow_einsum(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def _gradients(subscripts: str, operands: tuple[Array, Array], cotangent: Array) -> Any:
    return jax.vjp(functools.partial(jnp.einsum, subscripts), *operands)[1](
        cotangent.astype(operands[0].dtype)
    )


_narrow_einsum.defvjp(lambda subscripts, a, b: (_narrow_einsum(subscripts, a, b), (a, b)), _gradients)
