"""The gated delta rule, in chunks and token by token, and the causal convolution in front of it.

Each head keeps a state `S: [key_size, value_size]`. With a log decay `g <= 0` and a rate `beta`, a token does

    S <- exp(g) S;   S <- S + beta k (v - S^T k)^T;   o = S^T q

Both forms take the same arguments, keep the state in float32, and return the outputs and the final state.

    q, k      [batch, time, key_heads, key_size], already normalized and scaled
    v         [batch, time, heads, value_size]; each key head serves consecutive heads
    g, beta   [batch, time, heads]
    state     [batch, heads, key_size, value_size], from which the first document starts; zero by default
    segments  [batch, time]; each run of equal values is a document, and every one after the first starts from
              zero. 0 marks padding, on either side, which leaves the state as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from samebits.layers import delta_chunks
from samebits.layers.attention import positions_in
from samebits.layers.operations import exporting, operation
from samebits.layers.stack import costly

_FORGET = -1e4
"""A log decay whose exponential is exactly zero."""


@operation("delta_rule")
def delta_rule(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array | None, segments: Array | None
) -> tuple[Array, Array]:
    """The gated delta rule, token by token or in chunks, whichever suits the length."""
    rule = recurrent_delta_rule if exporting() or v.shape[1] == 1 else chunked_delta_rule
    return rule(q, k, v, g, beta, state, segments)


def recurrent_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array | None = None,
    segments: Array | None = None,
) -> tuple[Array, Array]:
    """The gated delta rule as it is defined, one token at a time.

    It serves decoding. Its gradient keeps a state for every token.
    """

    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, g, beta = token
        state = state * jnp.exp(g)[..., None, None]
        correction = beta[..., None] * (v - (k[..., None] * state).sum(-2))
        state = state + k[..., None] * correction[..., None, :]
        return state, (q[..., None] * state).sum(-2)

    inputs, state = _prepare(q, k, v, g, beta, state, segments)
    state, outputs = lax.scan(step, state, tuple(x.astype(jnp.float32).swapaxes(0, 1) for x in inputs))
    return outputs.swapaxes(0, 1).astype(v.dtype), state


@functools.partial(jax.jit, static_argnames="chunk")
def chunked_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array | None = None,
    segments: Array | None = None,
    *,
    chunk: int | None = None,
) -> tuple[Array, Array]:
    """The gated delta rule from matrix products over `chunk` tokens.

    Its gradient keeps one state for each chunk.

    An accelerator multiplies in the dtype of `v`.
    """
    inputs, state = _prepare(q, k, v, g, beta, state, segments)
    return lax.platform_dependent(
        state,
        *inputs,
        cpu=functools.partial(_in_chunks, delta_chunks.one_by_one, min(chunk or 32, v.shape[1])),
        # Short rows are padded to a whole chunk. XLA fails to tile some other sizes for a GPU.
        default=functools.partial(_in_chunks, delta_chunks.all_at_once, chunk or 64),
    )


def _in_chunks(rule: Callable[..., Any], chunk: int, state: Array, *inputs: Array) -> tuple[Array, Array]:
    (batch, time, heads, _), dtype = inputs[2].shape, inputs[2].dtype
    count = -(-time // chunk)

    def split(x: Array) -> Array:
        """To `[count, batch * heads, chunk, ...]`. Added tokens neither decay the state nor write to it."""
        x = jnp.pad(x, [(0, 0), (0, count * chunk - time), *[(0, 0)] * (x.ndim - 2)])
        x = jnp.moveaxis(x.reshape(batch, count, chunk, *x.shape[2:]), (1, 3), (0, 2))
        return x.reshape(count, batch * heads, *x.shape[3:])

    final, outputs = rule(state.reshape(-1, *state.shape[2:]), *map(split, inputs))
    outputs = outputs.astype(dtype).reshape(count, batch, heads, chunk, -1).transpose(1, 0, 3, 2, 4)
    return outputs.reshape(batch, count * chunk, heads, -1)[:, :time], final.reshape(state.shape)


def _prepare(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array | None, segments: Array | None
) -> tuple[tuple[Array, ...], Array]:
    """Gives every head its own keys, and turns documents and padding into decays and rates."""
    batch, _, heads, value_size = v.shape
    g, beta = (jnp.asarray(x, jnp.float32) for x in (g, beta))
    q, k = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (q, k))
    g = jnp.maximum(g, _FORGET)
    if segments is not None:
        real = segments != 0
        follows_another = costly((positions_in(segments) == 0) & (jnp.cumsum(real, axis=1) > 1))
        g = jnp.where(real[..., None], jnp.where(follows_another[..., None], _FORGET, g), 0)
        beta = jnp.where(real[..., None], beta, 0)
    if state is None:
        state = jnp.zeros((batch, heads, k.shape[-1], value_size))
    return (q, k, v, g, beta), jnp.asarray(state, jnp.float32)


@operation("causal_conv")
def causal_convolution(
    x: Array, taps: Array, earlier: Array | None = None, segments: Array | None = None
) -> tuple[Array, Array]:
    """Filters each channel of `x: [batch, time, channels]` with `taps: [channels, kernel]`, newest tap last.

    `earlier: [batch, kernel - 1, channels]` holds the inputs before `x`, zero by default, and the second
    result holds them for the next call. No tap reaches into another run of equal `segments`.
    """
    time, reach = x.shape[1], taps.shape[1] - 1
    if earlier is None:
        padded = jnp.pad(x, ((0, 0), (reach, 0), (0, 0)))
    else:
        padded = jnp.concatenate([earlier.astype(x.dtype), x], axis=1)
    taps = taps.T.astype(x.dtype)
    if segments is not None:
        depth = positions_in(jnp.pad(segments, ((0, 0), (reach, 0)), mode="edge"))[:, reach:]
    y = x * taps[reach]
    for back in range(1, reach + 1):
        shifted = padded[:, reach - back : reach - back + time]
        if segments is not None:
            shifted *= (depth[..., None] >= back).astype(x.dtype)
        y = y + shifted * taps[reach - back]
    return y, padded[:, time:]
