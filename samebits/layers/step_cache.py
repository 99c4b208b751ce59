"""A key-value cache for many rows that each get one token at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samebits.layers.attention import KVCache
from samebits.layers.mask import Mask


class StepCache(NamedTuple):
    """Stands in for a `KVCache`. Keys and values are `[batch, capacity, kv_heads * size]`.

    Sorting a large cache by head would take most of a step's time. Here it stays one matrix for each row, and
    each query is widened with zeros over the other heads' keys.
    """

    keys: Array
    values: Array
    length: Array

    @classmethod
    def like(cls, cache: KVCache) -> "StepCache":
        """An empty one of the same size."""
        keys = jnp.zeros(cache.keys.shape).reshape(*cache.keys.shape[:2], -1)
        return cls(keys, jnp.zeros_like(keys), jnp.zeros((), jnp.int32))

    def positions(self, time: int) -> Array:
        return self.length + jnp.arange(time)[None]

    def attend(self, q: Array, k: Array, v: Array, mask: Mask, scale: float) -> tuple[Array, "StepCache"]:
        (batch, _, heads, size), kv_heads = q.shape, k.shape[2]
        keys, values = (
            lax.dynamic_update_slice_in_dim(old, new.reshape(batch, 1, -1), self.length, axis=1)
            for old, new in ((self.keys, k), (self.values, v))
        )
        own = np.eye(kv_heads, dtype=bool).repeat(heads // kv_heads, axis=0)[:, :, None]
        wide = jnp.where(own, q[:, 0, :, None] * scale, 0)
        scores = jnp.einsum("bhd,bsd->bhs", wide.reshape(batch, heads, -1), keys)
        weights = jax.nn.softmax(
            jnp.where(mask.allows(self.length, jnp.arange(keys.shape[1])), scores, -jnp.inf)
        )
        mixed = jnp.einsum("bhs,bsd->bhd", weights, values).reshape(batch, heads, -1, size)
        return jnp.where(own, mixed, 0).sum(2)[:, None], StepCache(keys, values, self.length + 1)
