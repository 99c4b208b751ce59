"""Two ways to take the gated delta rule through chunks of tokens, from matrix products.

Both take `state: [heads, key_size, value_size]` and `q, k, v, g, beta: [chunks, heads, chunk, ...]`, and
return the final state and the outputs. What each token writes depends on what the chunk's earlier tokens
wrote, so each chunk has a triangular system to solve.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from samebits.layers.products import wide_einsum
from samebits.layers.stack import COSTLY, costly

_EXACT = lax.Precision.HIGHEST
_LONGEST_LOOP = 8

_keep = functools.partial(checkpoint_name, name="kept")


def one_by_one(state: Array, *inputs: Array) -> tuple[Array, Array]:
    """The delta rule as a loop over chunks, in float32. It is for a CPU, where a chunk fits the cache."""
    return lax.scan(_one_chunk, state, tuple(x.astype(jnp.float32) for x in inputs))


# The backward pass keeps three small products, and makes the rest of a chunk again without any large one.
@functools.partial(
    jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names("kept")
)
def _one_chunk(state: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
    q, k, v, g, beta = inputs
    size, beta = g.shape[-1], beta[..., None]
    decay, from_start, to_end = _decays(g)
    # Keys and queries are multiplied by the same matrices, so they share their products.
    both = jnp.concatenate([k, q], axis=1)
    on_keys = _keep(both @ k.mT)
    on_state = (jnp.concatenate([beta * from_start, from_start], axis=1) * both) @ state
    lower = beta * on_keys[:, :size] * decay * np.tri(size, k=-1, dtype=np.float32)
    written = _solve(lower, beta * v - on_state[:, :size])
    outputs = on_state[:, size:] + (on_keys[:, size:] * decay) @ written
    return from_start[:, -1:] * state + (to_end * k).mT @ written, outputs


@functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(COSTLY))
def all_at_once(state: Array, q: Array, k: Array, v: Array, g: Array, beta: Array) -> tuple[Array, Array]:
    """The delta rule for all chunks together, with only the state's recurrence in a loop.

    It is for an accelerator, where each kernel launch costs time.

    Operands have the dtype of `v`, and sums and the state are float32. The backward pass keeps the inputs,
    and each chunk's inverse and first state.
    """
    product = functools.partial(_product, v.dtype)
    decay, from_start, to_end = _decays(g)
    beta, below = beta[..., None], np.tri(g.shape[-1], k=-1, dtype=np.float32)
    inverse = _differentiable_inverse(beta * product(k, k.mT) * decay * below)
    # A chunk writes `fresh - erased @ state`.
    erased, fresh = product(inverse, beta * from_start * k), product(inverse, beta * v)
    keys = (to_end * k).mT
    forgotten = product(keys, erased).astype(v.dtype)
    final, states = _recurrence(state, from_start[..., -1:, :], forgotten, product(keys, fresh))
    written = fresh - product(erased, states)
    return final, product(from_start * q, states) + product(product(q, k.mT) * decay, written)


def _product(dtype: Any, a: Array, b: Array) -> Array:
    return wide_einsum("...ij,...jk->...ik", a.astype(dtype), b.astype(dtype))


def _decays(g: Array) -> tuple[Array, Array, Array]:
    """What is left of token `j` at token `i`, of the first state at each token, and of each at the end."""
    size = g.shape[-1]
    upto, above = np.tri(size, dtype=np.float32), np.tri(size, k=-1, dtype=np.float32).T
    # decay[i, j] = exp(g[j + 1] + ... + g[i]). Each sum is taken by itself: as a difference of two running
    # sums, one strong decay would cost all later tokens of the chunk their precision.
    spans = jnp.einsum("...jm,im->...ji", g[..., None, :] * above, upto, precision=_EXACT).mT
    decay = jnp.exp(spans) * upto
    return decay, jnp.exp(g[..., :1] + spans[..., 0])[..., None], decay[..., -1, :, None]


@jax.custom_vjp
def _recurrence(state: Array, decay: Array, forgotten: Array, added: Array) -> tuple[Array, Array]:
    """`S <- decay S - forgotten S + added` for each chunk: the last `S`, and the one before each chunk."""
    return _scan_states(state, decay, forgotten, added, reverse=False)


def _scan_states(state: Array, *by_chunk: Array, reverse: bool) -> tuple[Array, Array]:
    count, dtype = len(by_chunk[0]), by_chunk[1].dtype

    def advance(state: Array, decay: Array, forgotten: Array, added: Array) -> Array:
        return decay * state - _product(dtype, forgotten, state) + added

    if count <= _LONGEST_LOOP or count % 2:
        return lax.scan(
            lambda state, chunk: (advance(state, *chunk), state.astype(dtype)),
            state,
            by_chunk,
            reverse=reverse,
            unroll=_LONGEST_LOOP,
        )
    # Two chunks in a row act as one, which halves the loop. The states between them are filled in at once.
    order = slice(None, None, -1 if reverse else 1)
    first, second = [[x.reshape(-1, 2, *x.shape[1:])[:, half] for x in by_chunk] for half in (0, 1)][order]
    forgotten = second[0] * first[1] + first[0] * second[1] - _product(dtype, second[1], first[1])
    pairs = first[0] * second[0], forgotten.astype(dtype), advance(first[2], *second)
    final, states = _scan_states(state, *pairs, reverse=reverse)
    both = jnp.stack([states, advance(states, *first).astype(dtype)][order], axis=1)
    return final, lax.collapse(both, 0, 2)


def _recurrence_forward(state: Array, decay: Array, forgotten: Array, added: Array) -> tuple[Any, Any]:
    final, states = _recurrence(state, decay, forgotten, added)
    return (final, states := costly(states)), (decay, forgotten, states)


def _recurrence_backward(saved: tuple[Array, ...], cotangents: tuple[Array, Array]) -> tuple[Array, ...]:
    """The same recurrence, transposed and from the end."""
    decay, forgotten, states = saved
    to_first, to_next = _scan_states(cotangents[0], decay, forgotten.mT, cotangents[1], reverse=True)
    to_added = to_next.astype(jnp.float32)
    return to_first, (to_added * states).sum((-2, -1), keepdims=True), -(to_next @ states.mT), to_added


_recurrence.defvjp(_recurrence_forward, _recurrence_backward)


@jax.custom_vjp
def _solve(lower: Array, right: Array) -> Array:
    """`(I + lower)^-1 right`, for a strictly lower triangular matrix."""
    return _solve_forward(lower, right)[0]


def _solve_forward(lower: Array, right: Array) -> tuple[Array, tuple[Array, Array]]:
    inverse = _keep(_inverse(lower))
    solution = _keep(inverse @ right)
    return solution, (inverse, solution)


def _solve_backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    inverse, solution = saved
    right = inverse.mT @ cotangent
    return -(right @ solution.mT), right


_solve.defvjp(_solve_forward, _solve_backward)


def _inverse(lower: Array) -> Array:
    """`(I + lower)^-1`, by doubling the inverted blocks on the diagonal.

    Every intermediate is part of the result, and so is bounded. The shorter product of `I + (-lower)^(2^n)`
    is not: with repeated keys and `beta` near 1 its terms reach 1e17 before they cancel. LAPACK's
    solver is as fast, but the threads that it leaves spinning slow the rest of a step.
    """
    index = np.arange(lower.shape[-1])
    # Two indices first fall in one block when blocks grow to 2 ** level.
    level = np.frexp(index[:, None] ^ index)[1]
    inverse = jnp.eye(len(index), dtype=lower.dtype) - jnp.where(level == 1, lower, 0)
    for joined in range(2, level.max() + 1):
        corner = jnp.matmul(jnp.where(level == joined, lower, 0), inverse, precision=_EXACT)
        inverse = inverse - jnp.matmul(inverse, corner, precision=_EXACT)
    return inverse


_differentiable_inverse = jax.custom_vjp(_inverse)
_differentiable_inverse.defvjp(
    lambda lower: (costly(_inverse(lower)),) * 2,
    lambda inverse, cotangent: (-(inverse.mT @ cotangent @ inverse.mT),),
)
