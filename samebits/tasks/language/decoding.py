"""Drawing token ids from any language model, through its cache."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from samebits import schema
from samebits.errors import InputError, RunError
from samebits.layers.dequantized import dequantized
from samebits.models.base import LanguageModel

_log = logging.getLogger(__name__)

_PIECE = 256
"""A prompt is read in pieces of this length, which bounds the logits that are computed and thrown away."""
_CAPACITY_STEP = 256
"""Caches come in few sizes, so that compiled steps are used again."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """A temperature of 0 takes the likeliest token. Any other divides the logits; then `top_k` keeps that
    many of the likeliest tokens, and `top_p` the fewest of those whose probabilities add up to it.
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        schema.check_positive(self, "top_k", "top_p")
        for name in ("temperature", "seed"):
            if not 0 <= getattr(self, name) < float("inf"):
                raise InputError(f"{name} is {getattr(self, name)}; it must be zero or more")
        if self.top_p is not None and self.top_p > 1:
            raise InputError(f"top_p is {self.top_p}; it must be at most 1")

    def probabilities(self, logits: Array) -> Array:
        """The distribution that a token is drawn from, for `logits: [..., vocab]`."""
        if self.temperature == 0:
            return jax.nn.one_hot(logits.argmax(-1), logits.shape[-1])
        scaled = (logits - logits.max(-1, keepdims=True)) / max(self.temperature, 1e-30)
        if self.top_k is not None or self.top_p is not None:
            ranked, ids = lax.top_k(scaled, min(self.top_k or logits.shape[-1], logits.shape[-1]))
            if self.top_p is not None and self.top_p < 1:
                shares = jax.nn.softmax(ranked)
                ranked = jnp.where(shares.cumsum(-1) - shares < self.top_p, ranked, -jnp.inf)
            scaled = jnp.put_along_axis(jnp.full_like(scaled, -jnp.inf), ids, ranked, -1, inplace=False)
        return jax.nn.softmax(scaled)


@functools.partial(jax.jit, static_argnums=0)
def draw(sampling: Sampling, logits: Array, uniform: Array) -> Array:
    """An id for each row of `logits: [..., vocab]`, from `uniform: [...]`; -1 if they are not finite."""
    shares = sampling.probabilities(logits)
    sums = shares.cumsum(-1)
    # Rounding in the sums may not let in a token without any share.
    reached = (sums > uniform[..., None] * sums[..., -1:]) & (shares > 0)
    ids = jnp.where(reached.any(-1), reached.argmax(-1), shares.argmax(-1))
    return jnp.where(jnp.isfinite(logits).any(-1) & (logits < jnp.inf).all(-1), ids, -1)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _next_logits(structure: Any, leaves: list[Array], ids: Array, cache: Any) -> tuple[Array, Any]:
    graph, tree = structure
    logits, cache = nnx.merge(graph, tree.unflatten(leaves)).extend(ids, cache)
    return logits[0, -1], cache


def continuation(
    model: LanguageModel,
    prompt: Sequence[int],
    max_tokens: int,
    sampling: Sampling,
    *,
    stop: Collection[int] = (),
    allowed: Callable[[Sequence[int]], np.ndarray] | None = None,
) -> Iterator[int]:
    """Up to `max_tokens` ids that follow `prompt`, ending before any in `stop` or at the last position.

    `allowed` takes the ids so far and gives a mask of those that may come next, which may leave out the last.
    """
    ids, limit = list(prompt), model.max_positions
    if not 0 < len(ids) < limit:
        raise InputError(f"the prompt has {len(ids)} tokens; the model takes from 1 to {limit - 1}")
    end = len(ids) + max_tokens
    cache = model.new_cache(1, min(-(-end // _CAPACITY_STEP) * _CAPACITY_STEP, limit))
    # Taking the model apart at every token would cost more than a small model's step.
    graph, state = nnx.split(dequantized(model))
    leaves, tree = jax.tree.flatten(state)
    unseeded = dataclasses.replace(sampling, seed=0)  # One compilation serves every seed.
    generator, read = np.random.default_rng(sampling.seed), 0
    while len(ids) < min(end, limit):
        while piece := ids[read : read + _PIECE]:
            with jax.default_matmul_precision("highest"):
                result, cache = _next_logits((graph, tree), leaves, np.array([piece], np.int32), cache)
            read += len(piece)
        logits = np.asarray(result, np.float32)
        if allowed is not None:
            mask = allowed(ids)[: len(logits)]
            logits = np.where(mask, logits[: len(mask)], -np.inf)
        if (drawn := int(draw(unseeded, logits, np.float32(generator.random())))) < 0:
            raise RunError(
                f"the model's logits are not finite after {len(ids)} tokens; use an earlier checkpoint"
            )
        ids.append(drawn)
        if ids[-1] in stop:
            return
        yield ids[-1]
    if end > limit:
        _log.warning("Stopped after %d new tokens, at the model's limit of %d", limit - len(prompt), limit)
