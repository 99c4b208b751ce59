"""Softmax attention, its masks, its key-value cache, and rotary positions."""

import functools
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samebits.layers.long_attention import attend_in_blocks

_log = logging.getLogger(__name__)

_SCORES_AT_ONCE = 1 << 19
"""With more scores than this in one head, they are computed in blocks and not kept."""
_CUDNN_MASK = 1 << 24
"""cuDNN takes documents as a whole mask, so longer sequences than this allows go without it."""


class Causal(NamedTuple):
    """Each token sees itself and the earlier tokens of its own segment. `segments` is `[batch, time]`."""

    segments: Array | None = None

    def dense(self, time: int) -> Array:
        """`[batch or 1, time, time]`."""
        mask, segments = jnp.tri(time, dtype=bool)[None], self.segments
        return mask if segments is None else mask & (segments[:, :, None] == segments[:, None, :])


def attend(
    q: Array, k: Array, v: Array, mask: Array | Causal | None = None, *, scale: float | None = None
) -> Array:
    """`softmax(scale * q k^T) v`, as `[batch, time, heads, size]`.

    q: `[batch, time, heads, size]`. k, v: `[batch, keys, kv_heads, size]`, each shared by consecutive heads.
    A mask `[batch or 1, time, keys]` is true where a query may look. `scale` defaults to `size ** -0.5`.
    """
    batch, time, heads, size = q.shape
    k, v = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))
    q = q * (size**-0.5 if scale is None else scale)
    lazy, scores = isinstance(mask, Causal | None), time * k.shape[1]
    suits_cudnn = lazy and q.dtype == jnp.bfloat16 and (mask is None or scores <= _CUDNN_MASK)
    if (
        suits_cudnn
        and jax.default_backend() == "gpu"
        and _cudnn_works(time, k.shape[1], size, mask is not None)
    ):
        return _cudnn(q, k, v, mask)
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    if lazy and scores > _SCORES_AT_ONCE:
        segments = None
        if isinstance(mask, Causal):
            segments = jnp.ones((batch, time), jnp.int32) if mask.segments is None else mask.segments
        return attend_in_blocks(q, k, v, segments).transpose(0, 2, 1, 3)
    return _attend(q, k, v, mask.dense(time) if isinstance(mask, Causal) else mask).transpose(0, 2, 1, 3)


def _attend(q: Array, k: Array, v: Array, mask: Array | None) -> Array:
    scores = jnp.einsum("...td,...sd->...ts", q, k, preferred_element_type=jnp.float32)
    if mask is not None:
        scores = jnp.where(mask[:, None], scores, jnp.finfo(jnp.float32).min)
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = jnp.einsum("...ts,...sd->...td", weights.astype(v.dtype), v)
    return (mixed / weights.sum(-1, keepdims=True)).astype(v.dtype)


def _cudnn(q: Array, k: Array, v: Array, mask: Any, implementation: Any = "cudnn") -> Array:
    dense = None if mask is None else mask.dense(q.shape[1])[:, None]
    return jax.nn.dot_product_attention(q, k, v, mask=dense, scale=1.0, implementation=implementation)


@functools.cache
def _cudnn_works(time: int, keys: int, size: int, causal: bool) -> bool:
    """What it supports depends on the card, its version and the shapes, so each is tried against XLA's."""
    mask = Causal(np.arange(time)[None].repeat(2, 0) // np.array([[time], [5]])) if causal else None  # type: ignore[arg-type]

    def gradients(implementation: str) -> np.ndarray:
        generator = np.random.default_rng(0)
        inputs = [generator.normal(0, 0.5, (2, n, 2, size)).astype(jnp.bfloat16) for n in (time, keys, keys)]
        loss = jax.grad(lambda x: jnp.square(_cudnn(*x, mask, implementation)).sum())  # type: ignore[call-arg]
        return np.concatenate([np.ravel(x) for x in jax.jit(loss)(inputs)], dtype=np.float32)

    try:
        with jax.core.eval_context():
            found, expected = gradients("cudnn"), gradients("xla")
    except Exception as error:  # JAX and XLA raise many kinds.
        _log.debug("cuDNN's attention is not used: %s", error)
        return False
    return bool(np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected))


def positions_in(segments: Array) -> Array:
    """`[batch, time]`: each token's distance from the start of its run of equal segment ids."""
    index = jnp.arange(segments.shape[1])
    starts = jnp.pad(segments[:, 1:] != segments[:, :-1], ((0, 0), (1, 0)))
    return index - lax.cummax(jnp.where(starts, index, 0), axis=1)


class KVCache(NamedTuple):
    """Keys and values `[batch, capacity, kv_heads, size]`, of which the first `length` are written."""

    keys: Array
    values: Array
    length: Array

    @classmethod
    def empty(cls, batch: int, capacity: int, heads: int, size: int) -> "KVCache":
        shape = (batch, capacity, heads, size)
        return cls(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32), jnp.zeros((), jnp.int32))

    def append(self, k: Array, v: Array) -> tuple["KVCache", Array]:
        """The longer cache, and the causal mask `[1, time, capacity]` of the new tokens."""
        keys = lax.dynamic_update_slice_in_dim(self.keys, k.astype(self.keys.dtype), self.length, axis=1)
        values = lax.dynamic_update_slice_in_dim(
            self.values, v.astype(self.values.dtype), self.length, axis=1
        )
        mask = jnp.arange(keys.shape[1]) <= self.length + jnp.arange(k.shape[1])[:, None]
        return KVCache(keys, values, self.length + k.shape[1]), mask[None]


def rotary_frequencies(size: int, base: float) -> np.ndarray:
    """`base ** (-2i / size)` as float32 `[size / 2]`, rounded step by step as PyTorch rounds it."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return 1 / (base ** exponents.astype(np.float64)).astype(np.float32)


def rotate(x: Array, positions: Array, size: int, base: float) -> Array:
    """Half-split rotary positions on the first `size` features of `x: [batch, time, heads, features]`.

    positions: `[batch or 1, time]`.
    """
    angles = positions[..., None, None].astype(jnp.float32) * rotary_frequencies(size, base)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second, rest = x[..., : size // 2], x[..., size // 2 : size], x[..., size:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
