"""Continuing a sequence of token ids with any language model, through its cache."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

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

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """The distribution that a token is drawn from, for `logits: [vocab]`."""
        if self.temperature == 0:
            return (np.arange(len(logits)) == logits.argmax()).astype(np.float64)
        weights = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        if self.top_k is not None or self.top_p is not None:
            kept = np.argsort(-logits, kind="stable")[: self.top_k]
            if self.top_p is not None:
                sums = np.cumsum(weights[kept])
                kept = kept[: np.searchsorted(sums, self.top_p * sums[-1]) + 1]
            weights = np.where(np.isin(np.arange(len(logits)), kept), weights, 0)
        return weights / weights.sum()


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
    generator, read = np.random.default_rng(sampling.seed), 0
    while len(ids) < min(end, limit):
        while piece := ids[read : read + _PIECE]:
            with jax.default_matmul_precision("highest"):
                result, cache = _next_logits((graph, tree), leaves, np.array([piece], np.int32), cache)
            read += len(piece)
        logits = np.asarray(result, np.float32)
        if not np.isfinite(logits.max()):
            raise RunError(
                f"the model's logits are not finite after {len(ids)} tokens; use an earlier checkpoint"
            )
        if allowed is not None:
            mask = allowed(ids)[: len(logits)]
            logits = np.where(mask, logits[: len(mask)], -np.inf)
        ids.append(int(generator.choice(len(logits), p=sampling.probabilities(logits))))
        if ids[-1] in stop:
            return
        yield ids[-1]
    if end > limit:
        _log.warning("Stopped after %d new tokens, at the model's limit of %d", limit - len(prompt), limit)
