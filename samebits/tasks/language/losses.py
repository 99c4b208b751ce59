"""Losses and scores of next-token prediction, which hold the logits of only a few positions at a time.

A batch has `ids`, `segments` and `scored`, each `[batch, time]`, as in `data.text_windows.Windows`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from samebits.layers.attention import unpacked_rows
from samebits.layers.placement import step_on_one_cpu
from samebits.models.base import LanguageModel
from samebits.tasks.base import Objective
from samebits.tasks.losses import cross_entropy, kl_divergence, relative_squared_error


def next_tokens(batch: Any) -> tuple[Array, Array]:
    """For each position, the id that it should predict, and whether that counts."""
    return jnp.roll(batch["ids"], -1, axis=1), jnp.pad(batch["scored"][:, 1:], ((0, 0), (0, 1)))


def _in_chunks(arrays: Any, head: Array, logits: int) -> Any:
    """`[batch, time, ...] -> [chunks, batch, time', ...]`, padded with zeros. Batch sharding is kept."""
    batch, time = jax.tree.leaves(arrays)[0].shape[:2]
    vocab, width = head.shape
    # Every chunk reads the whole head and adds to its gradient, so wide heads need more positions to pay.
    positions = max(logits // vocab, width // 4)
    count = -(-time // max(positions // batch, 1))

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -time % count), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(batch, count, -1, *x.shape[2:]).swapaxes(0, 1)

    return jax.tree.map(split, arrays)


def _states(model: LanguageModel | None, batch: Any) -> tuple[Any, Any]:
    if model is None:
        return None, None
    return model.hidden(batch["ids"], batch["segments"]), model.head_matrix()


def summed_loss(
    model: LanguageModel, teacher: LanguageModel | None, batch: Any, objective: Objective
) -> tuple[Array, Array]:
    """The objective summed over the scored tokens, and their number.

    Each chunk's gradient is taken while its logits exist, so they are neither kept nor computed again.
    """
    share = objective.distill
    assert teacher is not None or not share
    targets, counted = next_tokens(batch)
    # A model that is its own teacher is at zero distance from it.
    teacher = teacher if share and teacher is not model else None
    with unpacked_rows(objective.most_documents == 1):
        hidden, head = _states(model, batch)
        wanted, teacher_head = lax.stop_gradient(_states(teacher, batch))

    def chunk_loss(hidden: Array, head: Array, wanted: Array, targets: Array, counted: Array) -> Array:
        logits = model.project(hidden, head)
        loss = (1 - share) * cross_entropy(logits, targets) if share < 1 else jnp.zeros(targets.shape)
        if teacher is not None:
            loss += share * kl_divergence(teacher.project(wanted, teacher_head), logits)
        return jnp.where(counted, loss, 0).sum()

    held_head = lax.stop_gradient(head)

    def add_chunk(head_gradient: Array, chunk: tuple[Array, ...]) -> tuple[Array, Any]:
        loss, (to_hidden, to_head) = jax.value_and_grad(chunk_loss, (0, 1))(chunk[0], held_head, *chunk[1:])
        return head_gradient + to_head, (loss, to_hidden)

    def add_if_scored(head_gradient: Array, chunk: tuple[Array, ...]) -> tuple[Array, Any]:
        nothing = jnp.zeros((), jnp.float32), jnp.zeros_like(chunk[0])
        return lax.cond(chunk[-1].any(), add_chunk, lambda same, _: (same, nothing), head_gradient, chunk)

    # Prompts and padding need no logits. An accelerator would have to wait for the host to skip them.
    skips = step_on_one_cpu.value
    states, *others = (
        _scored_first(counted, hidden, wanted, targets) if skips else (hidden, wanted, targets, counted)
    )
    chunks = _in_chunks((lax.stop_gradient(states), *others), head, objective.logits_at_once)
    to_head, (losses, to_states) = lax.scan(
        add_if_scored if skips else add_chunk, jnp.zeros(head.shape, jnp.float32), chunks
    )
    to_states = to_states.swapaxes(0, 1).reshape(len(states), -1, states.shape[-1])[:, : states.shape[1]]
    total = _with_gradients(losses.sum(), (states, head), (to_states, to_head.astype(head.dtype)))
    count = counted.sum()
    if teacher is not None and objective.hidden_weight:
        total += share * objective.hidden_weight * count * relative_squared_error(wanted, hidden, counted)
    return total, count


def _scored_first(counted: Array, *arrays: Array | None) -> Any:
    """The arrays and then `counted`, as one row that begins with the positions that count."""
    order = jnp.argsort(~counted.ravel())
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[order][None], (*arrays, counted))


@jax.custom_vjp
def _with_gradients(value: Array, inputs: Any, gradients: Any) -> Array:
    """`value`, as a function of `inputs` whose gradients are already known."""
    return value


_with_gradients.defvjp(
    lambda value, inputs, gradients: (value, gradients),
    lambda gradients, scale: (None, jax.tree.map(lambda g: (scale * g).astype(g.dtype), gradients), None),
)


def _sums(logits: Array, wanted: Array | None, targets: Array, counted: Array) -> dict[str, Array]:
    scores = {"tokens": counted, "loss": cross_entropy(logits, targets)}
    if wanted is not None:
        scores |= {
            "kl": kl_divergence(wanted, logits),
            "top1_agreement": logits.argmax(-1) == wanted.argmax(-1),
        }
    return {name: jnp.where(counted, score, 0).sum() for name, score in scores.items()}


def summed_scores(model: LanguageModel, teacher: LanguageModel | None, batch: Any) -> dict[str, Array]:
    """`tokens`, `loss` and, with a teacher, `kl` and `top1_agreement`, each summed over the scored tokens."""
    (hidden, head), (wanted, teacher_head) = _states(model, batch), _states(teacher, batch)

    def score(chunk: tuple[Array, ...]) -> dict[str, Array]:
        hidden, wanted, targets, counted = chunk
        teacher_logits = None if teacher is None else teacher.project(wanted, teacher_head)
        return _sums(model.project(hidden, head), teacher_logits, targets, counted)

    chunks = _in_chunks((hidden, wanted, *next_tokens(batch)), head, Objective.logits_at_once)
    return jax.tree.map(jnp.sum, lax.map(score, chunks))


def summed_scores_of(logits: Array, teacher: LanguageModel | None, batch: Any) -> dict[str, Array]:
    """As `summed_scores`, for logits `[batch, time, vocab]` that come from elsewhere."""
    wanted = None if teacher is None else teacher(batch["ids"], batch["segments"])
    return _sums(logits, wanted, *next_tokens(batch))


def summed_decoding_loss(model: LanguageModel, batch: Any) -> Array:
    """The summed `loss` when tokens arrive one at a time, through the cache. Each row is one document."""

    def step(cache: Any, column: tuple[Array, ...]) -> tuple[Any, Array]:
        ids, targets, counted = column
        logits, cache = model.extend(ids[:, None], cache)
        return cache, _sums(logits[:, 0], None, targets, counted)["loss"]

    columns = tuple(x.T for x in (batch["ids"], *next_tokens(batch)))
    return lax.scan(step, model.new_cache(*batch["ids"].shape), columns)[1].sum()
