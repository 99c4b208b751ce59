"""Named operations in forms that stay inside float16's range and precision, at any scale of activations."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samebits.layers.delta_rule import recurrent_delta_rule
from samebits.layers.operations import bind
from samebits.layers.rotary import Rotary, rotate_by

CHUNK = 16

_LOWEST_DECAY = -30.0
"""Its exponential is as good as zero, and a chunk's sum of it still has some precision."""


def substitutes(positions: int) -> dict[str, Callable[..., Any]]:
    """Returns those forms by the operations' names, for a program of up to `positions` tokens."""
    return {
        "delta_rule": _delta_rule,
        "l2_norm": lambda x, *, eps: _unit(x, eps / x.shape[-1]) * x.shape[-1] ** -0.5,
        "rms_norm": lambda x, weight, *, eps: _unit(x, eps) * weight,
        "rope": functools.partial(_rope, limit=positions),
        # The Neural Engine's softplus overflows from about 10 on.
        "softplus": lambda x: jnp.maximum(x, 0) + bind("softplus", x, -jnp.abs(x)),
    }


def _unit(x: Array, eps: float) -> Array:
    """A square overflows from 256 on, so each row is first divided by its largest value."""
    peak = jnp.maximum(jnp.abs(x).max(-1, keepdims=True), eps**0.5)
    x = x / peak
    return x * lax.rsqrt(
        (jnp.square(x) * (1 / x.shape[-1])).sum(-1, keepdims=True) + jnp.square(eps**0.5 / peak)
    )


def _rope(x: Array, positions: Array, *, rotary: Rotary, limit: int) -> Array:
    """An angle of some hundreds has no precision left, so cosines and sines are looked up."""
    cos, sin = (jnp.take(table, positions, axis=0, mode="clip") for table in rotary.tables(limit))
    return rotate_by(x, cos[:, :, None], sin[:, :, None])


def _delta_rule(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array | None, segments: None
) -> tuple[Array, Array]:
    """In chunks. Each decay is the exponential of its own sum, never of a difference of two long sums."""
    batch, time, heads, size = v.shape
    if time == 1:
        return recurrent_delta_rule(q, k, v, g, beta, state)
    count = -(-time // CHUNK)

    def chunks(x: Array) -> Array:
        """To `[batch * heads, count, CHUNK, size]`. Added tokens neither decay the state nor write to it."""
        x = jnp.pad(jnp.repeat(x, heads // x.shape[2], axis=2), ((0, 0), (0, -time % CHUNK), (0, 0), (0, 0)))
        return x.swapaxes(1, 2).reshape(batch * heads, count, CHUNK, -1)

    q, k, v, g, beta = map(chunks, (q, k, v, jnp.maximum(g, _LOWEST_DECAY)[..., None], beta[..., None]))
    until = np.tri(CHUNK, dtype=np.float32)
    sums = (until[:, None] * (1 - until)[None]).reshape(-1, CHUNK)
    between = jnp.exp(g[..., 0] @ sums.T).reshape(*g.shape[:3], CHUNK) * until
    since_start, to_end = (jnp.exp(g[..., 0] @ rows.T)[..., None] for rows in (until, 1 - until))
    inverse = _inverse((k * beta) @ k.mT * between)
    updates, erased = inverse @ (v * beta), inverse @ (k * beta * since_start)
    parts = updates, erased, q @ k.mT * between, q * since_start, k * to_end, since_start[:, :, -1:]
    state = jnp.zeros((batch * heads, k.shape[-1], size)) if state is None else lax.collapse(state, 0, 2)
    outputs = []
    for update, erase, scores, query, key, decay in zip(
        *(jnp.unstack(x, axis=1) for x in parts), strict=True
    ):
        update -= erase @ state
        outputs.append(scores @ update + query @ state)
        state = state * decay + key.mT @ update
    y = jnp.concatenate(outputs, axis=1).reshape(batch, heads, -1, size).swapaxes(1, 2)
    return y[:, :time], state.reshape(batch, heads, -1, size)


def _inverse(below: Array) -> Array:
    """`(I + the part of below under its diagonal) ** -1`, by doubling the inverted diagonal blocks.

    A product of powers takes as many ops, and cancels badly in float16 when keys repeat.
    """
    row, column = np.indices((CHUNK, CHUNK))
    first, *corners = (
        below * -((row // n % 2 == 1) & (column // n == row // n - 1)).astype(np.float32)
        for n in (1, 2, 4, 8)
    )
    inverse = first + np.eye(CHUNK, dtype=np.float32)
    for corner in corners:
        inverse += inverse @ corner @ inverse
    return inverse
