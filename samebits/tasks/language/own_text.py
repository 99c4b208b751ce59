"""Token ids that a language model writes itself, many rows at once, through its cache."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from samebits.data.chat import Variables
from samebits.errors import RunError
from samebits.layers.attention import KVCache
from samebits.layers.dequantized import dequantized, in_float
from samebits.layers.products import rough_products
from samebits.layers.slots import sites, slots
from samebits.layers.step_cache import StepCache
from samebits.machine import current_device, multiplies_bfloat16
from samebits.models.base import LanguageModel
from samebits.models.text_settings import TextSettings
from samebits.progress import advance, bar
from samebits.tasks.language.openings import Opening, openings

_LEAST_SHARE = 1e-3
"""In a text with an opening, a token is not drawn if it is less likely than this times the likeliest."""
_MOST_ROWS, _CACHE_SHARE, _CPU_CACHE_BYTES = 256, 0.1, 1.7e9
_BLOCK = 256


def write(
    model: LanguageModel, count: int, length: int, *, seed: int = 0, variables: Variables | None = None
) -> np.ndarray:
    """Ids `[count, length]` of chats, prose, code and other languages, from the model's float weights.

    `variables` are for the chat template.
    """
    model, settings = in_float(model), TextSettings.of(model)
    codec = settings.codec if settings.has_tokenizer and not model.plays_music else None
    with bar("Choosing what the model writes"):
        starts = list(itertools.islice(openings(model, codec, variables or {}, seed), count))
    # A long template must leave the model room to write.
    starts = [dataclasses.replace(start, ids=start.ids[-max(length // 2, 1) :]) for start in starts]
    if rough := multiplies_bfloat16():
        for slot in slots(model).values():
            if slot.kind == "linear" and not slot.is_head:
                slot.weight.make_constant(slot.weight().astype(jnp.bfloat16))
    with rough_products(rough):
        return _continued(model, starts, length, seed, settings.ends if codec else (), _LEAST_SHARE)


def greedy_answers(
    model: LanguageModel, prompts: Sequence[list[int]], most: int, ends: Collection[int]
) -> list[list[int]]:
    """The likeliest tokens after each prompt, up to one of the `ends`, and at `most` so many."""
    starts = [Opening(prompt, is_chat=True) for prompt in prompts]
    rows = _continued(model, starts, max(map(len, prompts)) + most, 0, ends, 1).tolist()
    new = (row[len(prompt) :][:most] for row, prompt in zip(rows, prompts, strict=True))
    return [list(itertools.takewhile(lambda id: id not in ends, row)) for row in new]


def from_random_tokens(model: LanguageModel, count: int, length: int, seed: int) -> np.ndarray:
    """Ids `[count, length]`. Each row starts from a uniformly random token, and goes on at temperature 1."""
    first = np.random.default_rng(seed).integers(model.vocab_size, size=count)
    return _continued(dequantized(model), [Opening([int(id)]) for id in first], length, seed, (), 0)


def _continued(
    model: LanguageModel,
    starts: Sequence[Opening],
    length: int,
    seed: int,
    ends: Collection[int],
    least: float,
) -> np.ndarray:
    """Each opening, and what the model writes after it. `least` is as `_LEAST_SHARE`, and 1 is greedy."""
    ids = np.array([start.ids + [-1] * (length - len(start.ids)) for start in starts], np.int32)
    rows = _rows_at_once(len(ids), jax.eval_shape(lambda: _new_cache(model, 1, length)))
    new_cache = jax.jit(lambda: _new_cache(model, rows, length))
    graph, state = nnx.split(model)
    leaves, tree = jax.tree.flatten(state)
    is_end = np.isin(np.arange(model.vocab_size), list(ends))
    uniform = np.random.default_rng(seed).random((len(ids), length), np.float32)
    batches = [np.arange(first, first + rows) % len(ids) for first in range(0, len(ids), rows)]
    with bar("The model writes", total := len(batches) * (length - 1)) as show:
        done = itertools.count(1)
        for batch in batches:
            cache, may_end = new_cache(), np.array([starts[index].is_chat for index in batch.tolist()])
            for time in range(1, length):
                drawing = uniform[batch, time], may_end, is_end, np.float32(least)
                drawn, cache = _next_ids((graph, tree), leaves, ids[batch, time - 1], cache, drawing)
                if (drawn := np.asarray(drawn)).min() < 0:
                    raise RunError("the model's logits are not finite; use an earlier checkpoint")
                ids[batch, time] = np.where(ids[batch, time] < 0, drawn, ids[batch, time])
                show(step := next(done), "")
                advance(step / total)
    return ids


def _new_cache(model: LanguageModel, rows: int, length: int) -> Any:
    cache = model.new_cache(rows, length)
    if any(site.format for site in sites(model).values()):  # They may round what attention reads.
        return cache
    return jax.tree.map(
        lambda x: StepCache.like(x) if isinstance(x, KVCache) else x,
        cache,
        is_leaf=lambda x: isinstance(x, KVCache),
    )


def _rows_at_once(count: int, cache_of_a_row: Any) -> int:
    """As many as the cache has room for, in batches of one size."""
    device = current_device()
    room = _CACHE_SHARE * device.memory if device.is_accelerator else _CPU_CACHE_BYTES
    most = room // sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(cache_of_a_row))
    return math.ceil(count / math.ceil(count / min(max(most, 1), _MOST_ROWS)))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _next_ids(structure: Any, leaves: list[Array], ids: Array, cache: Any, drawing: Any) -> tuple[Array, Any]:
    """The token after each of `ids: [rows]`, or -1 if its logits are not finite; and the longer cache."""
    (graph, tree), (uniform, may_end, is_end, least) = structure, drawing
    logits, cache = nnx.merge(graph, tree.unflatten(leaves)).extend(ids[:, None], cache)
    logits = jnp.where(is_end & ~may_end[:, None], -jnp.inf, logits[:, 0].astype(jnp.float32))
    shares = jnp.exp(logits - (top := logits.max(-1, keepdims=True)))
    drawn = pick(jnp.where(shares < least, 0, shares), uniform)
    return jnp.where(jnp.isfinite(top[:, 0]), drawn, -1), cache


def pick(shares: Array, uniform: Array) -> Array:
    """An index into each row of `shares: [rows, n]`, in proportion to them, from `uniform: [rows]`.

    It finds a block first, and then the entry inside it, since a running sum over a vocabulary is slow.
    """

    def find(shares: Array, wanted: Array) -> tuple[Array, Array]:
        sums = shares.cumsum(-1)
        # Rounding in the sums may not let in an entry without any share.
        reached = (sums > wanted[:, None]) & (shares > 0)
        index = jnp.where(reached.any(-1), reached.argmax(-1), shares.argmax(-1))
        return index, wanted - jnp.take_along_axis(sums - shares, index[:, None], -1)[:, 0]

    blocks = jnp.pad(shares, ((0, 0), (0, -shares.shape[1] % _BLOCK))).reshape(len(shares), -1, _BLOCK)
    blocks = lax.optimization_barrier(blocks)
    block, rest = find(totals := blocks.sum(-1), uniform * totals.sum(-1))
    return block * _BLOCK + find(blocks[jnp.arange(len(shares)), block], rest)[0]
