"""The gated delta rule, in chunks and token by token, and the causal convolution in front of it.

Each head keeps a state `S: [key_size, value_size]`. With a log decay `g <= 0` and a rate `beta`, a token does

    S <- exp(g) S;   S <- S + beta k (v - S^T k)^T;   o = S^T q

Both forms take the same arguments, compute in float32, and return the outputs and the final state.

    q, k      [batch, time, key_heads, key_size], already normalized and scaled
    v         [batch, time, heads, value_size]; each key head serves consecutive heads
    g, beta   [batch, time, heads]
    state     [batch, heads, key_size, value_size], from which the first document starts; zero by default
    segments  [batch, time]; each run of equal values is a document, and every one after the first starts from
              zero. 0 marks padding, on either side, which leaves the state as it is.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from samebits.layers.attention import positions_in

_FORGET = -1e4
"""A log decay whose exponential is exactly zero."""

_EXACT = lax.Precision.HIGHEST


def recurrent_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array | None = None,
    segments: Array | None = None,
) -> tuple[Array, Array]:
    """The definition, one token at a time. It serves decoding; its gradient keeps a state for every token."""

    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, g, beta = token
        state = state * jnp.exp(g)[..., None, None]
        correction = beta[..., None] * (v - (k[..., None] * state).sum(-2))
        state = state + k[..., None] * correction[..., None, :]
        return state, (q[..., None] * state).sum(-2)

    inputs, state = _prepare(q, k, v, g, beta, state, segments)
    state, outputs = lax.scan(step, state, tuple(x.swapaxes(0, 1) for x in inputs))
    return outputs.swapaxes(0, 1).astype(v.dtype), state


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
    """The same, from matrix products over `chunk` tokens. Its gradient keeps one state for each chunk."""
    batch, time, heads, _ = v.shape
    chunk = min(chunk or (32 if jax.default_backend() == "cpu" else 64), time)
    count = -(-time // chunk)

    def split(x: Array) -> Array:
        """To `[count, batch * heads, chunk, ...]`. Added tokens neither decay the state nor write to it."""
        x = jnp.pad(x, [(0, 0), (0, count * chunk - time), *[(0, 0)] * (x.ndim - 2)])
        x = jnp.moveaxis(x.reshape(batch, count, chunk, *x.shape[2:]), (1, 3), (0, 2))
        return x.reshape(count, batch * heads, *x.shape[3:])

    inputs, state = _prepare(q, k, v, g, beta, state, segments)
    final, outputs = lax.scan(_one_chunk, state.reshape(-1, *state.shape[2:]), tuple(map(split, inputs)))
    outputs = outputs.reshape(count, batch, heads, chunk, -1).transpose(1, 0, 3, 2, 4)
    return outputs.reshape(batch, count * chunk, heads, -1)[:, :time].astype(v.dtype), final.reshape(
        state.shape
    )


def _prepare(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array | None, segments: Array | None
) -> tuple[tuple[Array, ...], Array]:
    """Gives every head its own keys, and turns documents and padding into decays and rates."""
    batch, _, heads, value_size = v.shape
    q, k, v, g, beta = (jnp.asarray(x, jnp.float32) for x in (q, k, v, g, beta))
    q, k = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (q, k))
    g = jnp.maximum(g, _FORGET)
    if segments is not None:
        real = segments != 0
        follows_another = (positions_in(segments) == 0) & (jnp.cumsum(real, axis=1) > 1)
        g = jnp.where(real[..., None], jnp.where(follows_another[..., None], _FORGET, g), 0)
        beta = jnp.where(real[..., None], beta, 0)
    if state is None:
        state = jnp.zeros((batch, heads, k.shape[-1], value_size))
    return (q, k, v, g, beta), jnp.asarray(state, jnp.float32)


_keep = functools.partial(checkpoint_name, name="kept")


# The backward pass keeps three small products, and makes the rest of a chunk again without any large one.
@functools.partial(
    jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names("kept")
)
def _one_chunk(state: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
    """`state: [heads, key_size, value_size]` through inputs `[heads, chunk, ...]`."""
    q, k, v, g, beta = inputs
    size, beta = g.shape[-1], beta[..., None]
    upto, below = np.tri(size, dtype=np.float32), np.tri(size, k=-1, dtype=np.float32)
    # decay[i, j] = exp(g[j + 1] + ... + g[i]). Each sum is taken by itself: as a difference of two running
    # sums, one strong decay would cost all later tokens of the chunk their precision.
    spans = jnp.einsum("hjm,im->hji", g[:, None, :] * below.T, upto, precision=_EXACT).swapaxes(1, 2)
    decay = jnp.exp(spans) * upto
    from_start = jnp.exp(g[:, :1] + spans[:, :, 0])[..., None]
    to_end = decay[:, -1, :, None]

    # Keys and queries meet the same matrices, so they share their products.
    both = jnp.concatenate([k, q], axis=1)
    on_keys = _keep(both @ k.mT)
    on_state = (jnp.concatenate([beta * from_start, from_start], axis=1) * both) @ state
    # What each token writes depends on what the earlier ones wrote: a triangular system.
    written = _solve(beta * on_keys[:, :size] * decay * below, beta * v - on_state[:, :size])
    outputs = on_state[:, size:] + (on_keys[:, size:] * decay) @ written
    return from_start[:, -1:] * state + (to_end * k).mT @ written, outputs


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
            shifted = jnp.where(depth[..., None] >= back, shifted, 0)
        y = y + shifted * taps[reach - back]
    return y, padded[:, time:]
