"""Attention whose memory is linear in length: a block of queries at a time, in both directions.

As in FlashAttention (Dao et al., 2022), only each row's normalizer is kept, and the backward pass makes the
scores again. Arrays are `[batch, heads, time, size]`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from samebits.layers.mask import Mask
from samebits.layers.stack import costly

_CPU_SCORES = 2_400_000
"""How many scores exist at once. A CPU takes one head at a time, so that they stay in its cache."""
_ALIGNED = 8
"""cuBLAS wants sizes that are multiples of this, and XLA would pad the operands of every product."""

scores_at_once = jax.make_user_context(1 << 27)
"""`with scores_at_once(n):` says how many scores the accelerators have room for, all together."""


def attend_in_blocks(q: Array, k: Array, v: Array, mask: Mask) -> Array:
    return _attend(scores_at_once.value, q, k, v, mask)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(room: int, q: Array, k: Array, v: Array, mask: Mask) -> Array:
    return _attend_and_keep(room, q, k, v, mask)[0]


def _attend_and_keep(room: int, q: Array, k: Array, v: Array, mask: Mask) -> tuple[Array, Any]:
    outputs, normalizers = costly(_for_platform(_forward, room, mask, q, k, v))
    return outputs, (q, k, v, mask, outputs, normalizers)


def _gradients(room: int, kept: Any, cotangent: Array) -> tuple[Array | None, ...]:
    q, k, v, mask, outputs, normalizers = kept
    through_sum = (cotangent.astype(jnp.float32) * outputs).sum(-1, keepdims=True)
    return *_for_platform(_backward, room, mask, q, k, v, cotangent, normalizers, through_sum), None


_attend.defvjp(_attend_and_keep, _gradients)


def _for_platform(function: Callable[..., Any], room: int, mask: Mask, *arrays: Array) -> Any:
    batch, heads, time, _ = arrays[0].shape
    keys = arrays[1].shape[2]

    def blocks(scores: int) -> int:
        return min(-(-time * keys // scores), time)

    def head_by_head(mask: Mask, *arrays: Array) -> Any:
        rows = jax.tree.map(lambda x: jnp.repeat(x, heads, axis=0), mask)
        flat = rows, *(lax.collapse(x, 0, 2) for x in arrays)
        results = lax.map(lambda one: function(blocks(_CPU_SCORES), keys, *one), flat)
        return tuple(x.reshape(batch, heads, *x.shape[1:]) for x in results)

    def all_heads(mask: Mask, q: Array, k: Array, v: Array, *rows: Array) -> Any:
        count = blocks(max(room // (batch * heads), 1))
        k, v = (jnp.pad(x, ((0, 0), (0, 0), (0, -keys % _ALIGNED), (0, 0))) for x in (k, v))
        mask = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, -keys % _ALIGNED)))[:, None], mask)
        return function(count, keys, mask, q, k, v, *rows)

    return lax.platform_dependent(mask, *arrays, cpu=head_by_head, default=all_heads)


def _forward(count: int, keys: int, mask: Mask, q: Array, k: Array, v: Array) -> tuple[Array, ...]:
    """The queries go in `count` blocks. Beyond the first `keys`, `k` and `v` are padding."""

    def block(part: tuple[Array, ...]) -> tuple[Array, Array]:
        scores = _scores(part[0], part[1], k, keys, mask)
        peak = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        total = weights.sum(-1, keepdims=True)
        return (_product(weights.astype(v.dtype), v) / total).astype(v.dtype), peak + jnp.log(total)

    return tuple(_join(x, q) for x in lax.map(block, _split(count, q)))


def _backward(
    count: int, keys: int, mask: Mask, q: Array, k: Array, v: Array, *rows: Array
) -> tuple[Array, ...]:
    def block(sums: tuple[Array, Array], part: tuple[Array, ...]) -> tuple[Any, Array]:
        positions, q, cotangent, normalizers, through_sum = part
        weights = jnp.exp(_scores(positions, q, k, keys, mask) - normalizers)
        to_scores = (weights * (_product(cotangent, v.mT) - through_sum)).astype(q.dtype)
        # The sums are kept transposed, so that only the small operands ever have to be.
        to_k, to_v = _product(q.mT, to_scores), _product(cotangent.mT, weights.astype(v.dtype))
        return (sums[0] + to_k, sums[1] + to_v), _product(to_scores, k).astype(q.dtype)

    zeros = jnp.zeros(k.mT.shape, jnp.float32), jnp.zeros(v.mT.shape, jnp.float32)
    sums, to_q = lax.scan(block, zeros, _split(count, q, *rows))
    return _join(to_q, q), *(x[..., :keys].mT.astype(k.dtype) for x in sums)


_product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)


def _scores(positions: Array, q: Array, k: Array, keys: int, mask: Mask) -> Array:
    scores, places = _product(q, k.mT), jnp.arange(k.shape[-2])
    if not mask.causal and mask.segments is None and keys == len(places):
        return scores
    # Without the barrier, all blocks' masks are made ahead of the layers' loop, and kept at the scores' size.
    positions, places, _ = lax.optimization_barrier((positions, places, q))
    # The queries that pad the last block repeat its last position, so that each sees some key.
    positions = jnp.minimum(positions, keys - 1)
    visible = mask.allows(positions[:, None], places) & (places < keys)
    if mask.segments is not None:
        visible &= (
            jnp.take(mask.segments, positions, -1, mode="clip")[..., None] == mask.segments[..., None, :]
        )
    return jnp.where(visible, scores, -jnp.inf)


def _split(count: int, *arrays: Array) -> tuple[Array, ...]:
    """The positions `[count, rows]`, and each array as `[count, ..., rows, size]`, padded with zeros."""
    time = arrays[0].shape[-2]
    rows = -(-time // (count * _ALIGNED)) * _ALIGNED

    def split(x: Array) -> Array:
        x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, count * rows - time), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:-2], count, rows, x.shape[-1]), -3, 0)

    return jnp.arange(count * rows).reshape(count, rows), *map(split, arrays)


def _join(blocks: Array, like: Array) -> Array:
    return lax.collapse(jnp.moveaxis(blocks, 0, -3), -3, -1)[..., : like.shape[-2], :]
