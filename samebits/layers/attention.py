"""Softmax attention and its key-value caches."""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samebits.layers import fused_attention
from samebits.layers.long_attention import attend_in_blocks
from samebits.layers.mask import Mask
from samebits.layers.operations import exporting, operation, softmax
from samebits.layers.placement import step_on_one_cpu
from samebits.layers.products import wide_einsum
from samebits.layers.stack import costly

_SCORES_AT_ONCE = 1 << 19
"""With more scores than this in one head, they are computed in blocks and not kept."""
_BAND = 128
"""The fewest queries in a band of `_attend_below_diagonal`."""

unpacked_rows = jax.make_user_context(False)
"""`with unpacked_rows(True):` promises that each row has one document, and padding only at its end. A causal
kernel can then do without `segments`."""


def attend(q: Array, k: Array, v: Array, mask: Mask | Array, *, scale: float | None = None) -> Array:
    """`softmax(scale * q k^T) v`, as `[batch, time, heads, size]`.

    q: `[batch, time, heads, size]`. k, v: `[batch, keys, kv_heads, size]`, each shared by consecutive heads.
    In place of a `Mask`, an array `[batch or 1, time, keys]` is true where a query may look. `scale`
    defaults to `size ** -0.5`.
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if exporting():
        visible = mask.dense(q.shape[1]) if isinstance(mask, Mask) else mask
        if (group := q.shape[2] // k.shape[2]) > 1:
            k, v = (jnp.repeat(x, group, axis=2) for x in (k, v))
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        return _attention(q, k, v, _as_bias(visible), scale=scale).swapaxes(1, 2)
    q = q * scale
    if isinstance(mask, Mask):
        simpler = dataclasses.replace(mask, segments=None) if mask.causal and unpacked_rows.value else mask
        if kernels := fused_attention.usable(q, k, simpler):
            return lax.platform_dependent(q, k, v, simpler, default=_in_xla, **kernels)
    return _in_xla(q, k, v, mask)


def attend_with_cache(
    q: Array, k: Array, v: Array, mask: Mask, cache: "Cache | None", *, scale: float | None = None
) -> tuple[Array, "Cache | None"]:
    """Causal self-attention, and the longer cache if there is one. A cached row is one document."""
    if cache is None:
        return attend(q, k, v, mask, scale=scale), None
    return cache.attend(q, k, v, mask, q.shape[-1] ** -0.5 if scale is None else scale)


@operation("attention")
def _attention(q: Array, k: Array, v: Array, bias: Array | None, *, scale: float) -> Array:
    """As runtimes have it: operands are `[batch, heads, time, size]`, and `bias` is added to the scores."""
    scores = jnp.einsum("bhtd,bhsd->bhts", q * scale, k)
    return jnp.einsum("bhts,bhsd->bhtd", softmax(scores if bias is None else scores + bias), v)


def _as_bias(visible: Array | None) -> Array | None:
    """The lowest float16 hides a key as well as any lower number, and is safe in every runtime."""
    return None if visible is None else jnp.where(visible[:, None], 0, np.float32(np.finfo(np.float16).min))


def _in_xla(q: Array, k: Array, v: Array, mask: Mask | Array) -> Array:
    _, time, heads, _ = q.shape
    q, k, v = (jnp.repeat(x, heads // x.shape[2], axis=2).transpose(0, 2, 1, 3) for x in (q, k, v))
    if isinstance(mask, Mask) and time * k.shape[2] > _SCORES_AT_ONCE:
        return attend_in_blocks(q, k, v, mask).transpose(0, 2, 1, 3)
    visible = mask.dense(time) if isinstance(mask, Mask) else mask
    if visible is not None and isinstance(mask, Mask) and mask.causal and step_on_one_cpu.value:
        return _attend_below_diagonal(q, k, v, visible).transpose(0, 2, 1, 3)
    return _attend(q, k, v, visible).transpose(0, 2, 1, 3)


def _attend_below_diagonal(q: Array, k: Array, v: Array, visible: Array) -> Array:
    """Causal attention in bands of queries, each of which skips the keys that come after it."""
    bands = itertools.pairwise(np.linspace(0, q.shape[2], max(q.shape[2] // _BAND, 1) + 1, dtype=int))
    parts = [_attend(q[:, :, a:b], k[:, :, :b], v[:, :, :b], visible[:, a:b, :b]) for a, b in bands]
    return jnp.concatenate(parts, axis=2)


def _attend(q: Array, k: Array, v: Array, mask: Array | None) -> Array:
    scores = wide_einsum("...td,...sd->...ts", q.astype(k.dtype), k)
    if mask is not None:
        scores = jnp.where(mask[:, None], scores, jnp.finfo(jnp.float32).min)
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = jnp.einsum("...ts,...sd->...td", weights.astype(v.dtype), v)
    return (mixed / weights.sum(-1, keepdims=True)).astype(v.dtype)


def positions_in(segments: Array) -> Array:
    """`[batch, time]`: each token's distance from the start of its run of equal segment ids."""
    index = jnp.arange(segments.shape[1])
    starts = jnp.pad(segments[:, 1:] != segments[:, :-1], ((0, 0), (1, 0)))
    return costly(index - lax.cummax(jnp.where(starts, index, 0), axis=1))


class KVCache(NamedTuple):
    """Keys and values `[batch, capacity, kv_heads, size]`, of which the first `length` are written."""

    keys: Array
    values: Array
    length: Array

    @classmethod
    def empty(cls, batch: int, capacity: int, heads: int, size: int) -> "KVCache":
        shape = (batch, capacity, heads, size)
        return cls(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32), jnp.zeros((), jnp.int32))

    def positions(self, time: int) -> Array:
        """Those of the next tokens, as `[1, time]`."""
        return self.length + jnp.arange(time)[None]

    def attend(self, q: Array, k: Array, v: Array, mask: Mask, scale: float) -> tuple[Array, "KVCache"]:
        longer, visible = self.append(k, v, mask)
        return attend(q, longer.keys, longer.values, visible, scale=scale), longer

    def append(self, k: Array, v: Array, mask: Mask) -> tuple["KVCache", Array]:
        """The longer cache, and which of its places the new tokens see, as `[1, time, capacity]`."""
        keys = lax.dynamic_update_slice_in_dim(self.keys, k.astype(self.keys.dtype), self.length, axis=1)
        values = lax.dynamic_update_slice_in_dim(
            self.values, v.astype(self.values.dtype), self.length, axis=1
        )
        visible = mask.allows(self.length + jnp.arange(k.shape[1])[:, None], jnp.arange(keys.shape[1]))
        return KVCache(keys, values, self.length + k.shape[1]), visible[None]


class GrowingCache(NamedTuple):
    """The cache of an exported graph, which grows with each call: `[batch, kv_heads, past, size]`."""

    keys: Array
    values: Array
    position_ids: Array
    """Of the next tokens: `[batch or 1, time]`."""
    real: Array | None = None
    """`[batch, past + time]`, false for padding."""

    def positions(self, time: int) -> Array:
        return self.position_ids

    def attend(self, q: Array, k: Array, v: Array, mask: Mask, scale: float) -> tuple[Array, "GrowingCache"]:
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        y, keys, values = _cached_attention(
            q, k, v, self.keys, self.values, self.real, scale=scale, window=mask.window
        )
        return y.swapaxes(1, 2), self._replace(keys=keys, values=values)


Cache = KVCache | GrowingCache


@operation("cached_attention")
def _cached_attention(
    q: Array,
    k: Array,
    v: Array,
    keys: Array,
    values: Array,
    real: Array | None,
    *,
    scale: float,
    window: int | None,
) -> tuple[Array, Array, Array]:
    """Causal `_attention` over the cached `keys` and `values` and the new ones, and both of them joined."""
    new = keys.shape[2] + jnp.arange(q.shape[2])[:, None]
    keys, values = jnp.concatenate([keys, k], axis=2), jnp.concatenate([values, v], axis=2)
    visible = Mask(causal=True, window=window).allows(new, jnp.arange(keys.shape[2]))[None]
    if real is not None:
        visible &= real[:, None]
    return attend_to_cache(q, keys, values, visible, scale), keys, values


def attend_to_cache(q: Array, keys: Array, values: Array, visible: Array, scale: float) -> Array:
    """Attention over a cache's keys and values, for export. Arrays have the heads before the time.

    `visible` is `[batch or 1, time, keys]`.
    """
    batch, kv_heads, total, size = keys.shape
    shape = batch, kv_heads, q.shape[1] // kv_heads, total, size
    k, v = (jnp.broadcast_to(x[:, :, None], shape).reshape(batch, -1, total, size) for x in (keys, values))
    return _attention(q, k, v, _as_bias(visible), scale=scale)
