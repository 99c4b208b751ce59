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

_CPU_SCORES, _ACCELERATOR_SCORES = 600_000, 1 << 27
"""How many exist at once. A CPU takes one head at a time, so that they stay in its cache."""


@jax.custom_vjp
def attend_in_blocks(q: Array, k: Array, v: Array, mask: Mask) -> Array:
    return _attend_and_keep(q, k, v, mask)[0]


def _attend_and_keep(q: Array, k: Array, v: Array, mask: Mask) -> tuple[Array, Any]:
    outputs, normalizers = costly(_for_platform(_forward, mask, q, k, v))
    return outputs, (q, k, v, mask, outputs, normalizers)


def _gradients(kept: Any, cotangent: Array) -> tuple[Array | None, ...]:
    q, k, v, mask, outputs, normalizers = kept
    through_sum = (cotangent.astype(jnp.float32) * outputs).sum(-1, keepdims=True)
    return *_for_platform(_backward, mask, q, k, v, cotangent, normalizers, through_sum), None


attend_in_blocks.defvjp(_attend_and_keep, _gradients)


def _for_platform(function: Callable[..., Any], mask: Mask, *arrays: Array) -> Any:
    batch, heads, time, _ = arrays[0].shape
    keys = arrays[1].shape[2]

    def blocks(scores: int) -> int:
        return min(-(-time * keys // scores), time)

    def head_by_head(mask: Mask, *arrays: Array) -> Any:
        rows = jax.tree.map(lambda x: jnp.repeat(x, heads, axis=0), mask)
        flat = rows, *(lax.collapse(x, 0, 2) for x in arrays)
        results = lax.map(lambda one: function(blocks(_CPU_SCORES), *one), flat)
        return tuple(x.reshape(batch, heads, *x.shape[1:]) for x in results)

    def all_heads(mask: Mask, *arrays: Array) -> Any:
        count = blocks(max(_ACCELERATOR_SCORES // (batch * heads), 1))
        return function(count, jax.tree.map(lambda x: x[:, None], mask), *arrays)

    return lax.platform_dependent(mask, *arrays, cpu=head_by_head, default=all_heads)


def _forward(count: int, mask: Mask, q: Array, k: Array, v: Array) -> tuple[Array, ...]:
    def block(part: tuple[Array, ...]) -> tuple[Array, Array]:
        scores = _scores(part[0], part[1], k, mask)
        peak = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        total = weights.sum(-1, keepdims=True)
        return (_product(weights.astype(v.dtype), v) / total).astype(v.dtype), peak + jnp.log(total)

    return tuple(_join(x, q) for x in lax.map(block, _split(count, q)))


def _backward(count: int, mask: Mask, q: Array, k: Array, v: Array, *rows: Array) -> tuple[Array, ...]:
    def block(sums: tuple[Array, Array], part: tuple[Array, ...]) -> tuple[Any, Array]:
        positions, q, cotangent, normalizers, through_sum = part
        weights = jnp.exp(_scores(positions, q, k, mask) - normalizers)
        to_scores = (weights * (_product(cotangent, v.mT) - through_sum)).astype(q.dtype)
        # The sums are kept transposed, so that only the small operands ever have to be.
        to_k, to_v = _product(q.mT, to_scores), _product(cotangent.mT, weights.astype(v.dtype))
        return (sums[0] + to_k, sums[1] + to_v), _product(to_scores, k).astype(q.dtype)

    zeros = jnp.zeros(k.mT.shape, jnp.float32), jnp.zeros(v.mT.shape, jnp.float32)
    (to_k, to_v), to_q = lax.scan(block, zeros, _split(count, q, *rows))
    return _join(to_q, q), to_k.mT.astype(k.dtype), to_v.mT.astype(v.dtype)


_product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)


def _scores(positions: Array, q: Array, k: Array, mask: Mask) -> Array:
    scores = _product(q, k.mT)
    if not mask.causal and mask.segments is None:
        return scores
    # The queries that pad the last block repeat its last position, so that each sees some key.
    positions = jnp.minimum(positions, k.shape[-2] - 1)
    visible = mask.allows(positions[:, None], jnp.arange(k.shape[-2]))
    if mask.segments is not None:
        visible &= (
            jnp.take(mask.segments, positions, -1, mode="clip")[..., None] == mask.segments[..., None, :]
        )
    return jnp.where(visible, scores, -jnp.inf)


def _split(count: int, *arrays: Array) -> tuple[Array, ...]:
    """The positions `[count, rows]`, and each array as `[count, ..., rows, size]`, padded with zeros."""
    time = arrays[0].shape[-2]
    rows = -(-time // count)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, count * rows - time), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:-2], count, rows, x.shape[-1]), -3, 0)

    return jnp.arange(count * rows).reshape(count, rows), *map(split, arrays)


def _join(blocks: Array, like: Array) -> Array:
    return lax.collapse(jnp.moveaxis(blocks, 0, -3), -3, -1)[..., : like.shape[-2], :]
