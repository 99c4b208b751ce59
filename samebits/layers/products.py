"""Matrix products with gradients of their own: in narrow operands, or laid out for a CPU."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

rough_products = jax.make_user_context(False)
"""Inside `with rough_products(True):`, a layer rounds the two operands of its matrix product to bfloat16.

Sums and everything else stay float32. It is for statistics and sampling, which need few digits.
"""


_WORTH_TRANSPOSING = 500
"""A transposition pays if the product has this many multiplications for each element that is moved."""


@jax.custom_jvp
def cpu_matmul(rows: Array, matrix: Array) -> Array:
    """`rows: [n, in]` times `matrix: [out, in]`, with the gradient that is fastest on a CPU.

    The matrix's gradient sums over the first axis of both operands, and XLA's fastest kernels cannot do that.
    So one operand is transposed in memory first.
    """
    return jnp.einsum("ni,oi->no", rows, matrix)


def _by_matrix(change: Array, _: Array, rows: Array, matrix: Array) -> Array:
    (count, inputs), outputs, kept = rows.shape, len(matrix), lax.optimization_barrier
    for_outputs, for_rows = count * outputs, (count + outputs) * inputs
    if min(for_outputs, for_rows) * _WORTH_TRANSPOSING > count * inputs * outputs:
        return jnp.einsum("ni,oi->no", rows, change)
    if for_outputs <= for_rows:
        return kept(jnp.einsum("oi,ni->on", change, rows)).T
    return jnp.einsum("in,io->no", kept(rows.T), kept(change.T))


cpu_matmul.defjvps(lambda change, _, rows, matrix: jnp.einsum("ni,oi->no", change, matrix), _by_matrix)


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


@jax.custom_vjp
def rough_matmul(rows: Array, matrix: Array) -> Array:
    """`rows: [n, in]` times `matrix: [out, in]`, both rounded to bfloat16, as float32 `[n, out]`."""
    return _rough("ni,oi->no", rows, matrix)


def _rough_gradients(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    rows, matrix = operands
    return (
        _rough("no,oi->ni", cotangent, matrix).astype(rows.dtype),
        _rough("on,ni->oi", cotangent.T, rows).astype(matrix.dtype),
    )


rough_matmul.defvjp(lambda *operands: (rough_matmul(*operands), operands), _rough_gradients)


def _rough(subscripts: str, a: Array, b: Array) -> Array:
    # Where XLA can fold a transposition into a product on a CPU, it goes back to float32.
    a = lax.optimization_barrier(a.astype(jnp.bfloat16))
    return jnp.einsum(subscripts, a, b.astype(jnp.bfloat16), preferred_element_type=jnp.float32)
