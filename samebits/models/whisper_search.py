"""Whisper's compiled decoding loops. Each takes the decoder as `nnx.split` gives it."""

import functools
from typing import Any

import jax
from flax import nnx
from jax import Array, lax

from samebits.layers.attention import KVCache
from samebits.layers.dequantized import dequantized
from samebits.models.whisper_prompt import Prompt, Search


@functools.partial(jax.jit, static_argnames="graph")
def first_logits(graph: Any, variables: Any, states: Array, start: Array) -> Array:
    """The logits that follow the `start` token, among which are the languages'."""
    decoder = nnx.merge(graph, variables, copy=True)
    return decoder(start, decoder.remember(states))[0]


@functools.partial(jax.jit, static_argnames=("graph", "prompt", "limit"))
def greedy(
    graph: Any, variables: Any, states: Array, prefixes: Array, *, prompt: Prompt, limit: int
) -> tuple[Search, Array]:
    """Takes the best token until every row has ended. Returns the arguments of `Prompt.results`."""
    decoder = dequantized(nnx.merge(graph, variables, copy=True))
    memory = decoder.remember(states)
    caches = [KVCache.empty(len(states), limit, *keys.shape[2:]) for keys, _ in memory]
    first, caches = decoder(prefixes, memory, caches)
    # Attention wants the heads before the time, and XLA would copy the memory that way for every token.
    turned = functools.partial(jax.tree.map, lambda x: x.swapaxes(1, 2))
    by_head = lax.optimization_barrier(turned(memory))

    def step(carry: tuple[Search, Any]) -> tuple[Search, Any]:
        search, caches = carry
        last = lax.dynamic_slice_in_dim(search.tokens, search.place - 1, 1, 1)
        logits, caches = decoder(last, turned(by_head), caches)
        return prompt.advance(search, logits[:, 0]), caches

    start = prompt.advance(prompt.begin(prefixes, limit), first[:, -1]), caches
    return lax.while_loop(lambda carry: carry[0].goes_on, step, start)[0], first[:, 0]
