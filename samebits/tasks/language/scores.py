"""Perplexity and distance from the teacher, in JAX or through a runtime.

- `loss` is the mean negative log-likelihood of the scored `tokens`, in nats. `perplexity` is its exponential.
- `kl` is the divergence from the teacher for each scored token. `top1_agreement` is the share of those tokens
  at which both rank the same token first.
- For a chat model, `runaways` counts how many of its greedy `answers` to fixed questions fall into a loop,
  and `teacher_runaways` how many of the teacher's do. An export answers in JAX, from the values that it
  holds.
- If a recipe lets later tokens change earlier predictions, a few windows are also decoded one token at a
  time, as generation does. Compare `token_by_token_perplexity` with `token_by_token_window_perplexity`, which
  is of the same tokens. A gap that grows with training means that the model has learned to look ahead.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from samebits.layers.apply import recipe_of
from samebits.layers.compiled import compiled
from samebits.layers.dequantized import dequantized
from samebits.models.base import LanguageModel
from samebits.models.runtime import LanguageRuntime
from samebits.tasks.base import Batch, Dataset, Metrics, Task
from samebits.tasks.language import losses as language_losses
from samebits.tasks.scores import Scores

Sums = dict[str, Array]

_RUNTIME_LOGITS = 1 << 25
"""A runtime returns all its logits, so it is given fewer windows at once when they would pass this number."""
_DECODED_WINDOWS = 16
_FIELDS = ("ids", "segments", "scored")


def _by_row(summed: Callable[..., Sums], model: Any, teacher: LanguageModel | None, batch: Any) -> Sums:
    """`summed` for each row. Only the mask is mapped over, so the models still run once."""

    def of(row: Array) -> Sums:
        return summed(model, teacher, {**batch, "scored": batch["scored"] & row[:, None]})

    return jax.vmap(of)(jnp.eye(len(batch["ids"]), dtype=bool))


_scores = compiled(functools.partial(_by_row, language_losses.summed_scores))
_scores_of = jax.jit(functools.partial(_by_row, language_losses.summed_scores_of))
_decoding_loss = compiled(language_losses.summed_decoding_loss)
_hidden = compiled(lambda model, ids: model.hidden(ids))


def score(task: Task, dataset: Dataset, runtime: LanguageRuntime | None) -> Metrics:
    """`perplexity`, `loss` and `tokens`; with a teacher, `kl` and `top1_agreement`."""
    metrics = _means(example_scores(task, dataset, runtime))
    if runtime is None and recipe_of(task.model).activations:
        with jax.default_matmul_precision("highest"):
            model = dequantized(task.model)
            windows = [dataset.examples[index] for index in task.spread_indices(dataset, _DECODED_WINDOWS)]
            if _looks_ahead(model, task.inputs(windows[:1])["ids"]):
                metrics |= _token_by_token(model, windows)
    return metrics


def example_scores(task: Task, dataset: Dataset, runtime: LanguageRuntime | None = None) -> Scores:
    """Each window's `loss` and, with a teacher, `kl` and `top1_agreement`, out of its scored tokens."""
    own_teacher = task.teacher is task.model and runtime is None
    teacher = None if task.teacher is None or own_teacher else dequantized(task.teacher)
    with jax.default_matmul_precision("highest"):
        if runtime is not None:
            return _joined(_runtime_scores(task, runtime, teacher, dataset))
        model = dequantized(task.model)
        scores = _joined(_scores(model, teacher, stacked(*batch)) for batch in task.in_order(dataset))
    if not own_teacher:
        return scores
    tokens = scores.sums["loss"][:, 1:]
    return Scores({**scores.sums, "kl": tokens * [0, 1], "top1_agreement": tokens * [1, 1]})


def stacked(windows: Sequence[Any], rows: int) -> Batch:
    """Stacks windows into a batch of `rows`. Rows beyond the windows are all padding."""
    return {
        name: np.pad(np.stack([w[name] for w in windows]), ((0, rows - len(windows)), (0, 0)))
        for name in _FIELDS
    }


def _runtime_scores(
    task: Task, runtime: LanguageRuntime, teacher: LanguageModel | None, dataset: Dataset
) -> Iterator[Sums]:
    vocab = task.model.vocab_size
    most = max(_RUNTIME_LOGITS // (len(dataset.examples[0]["ids"]) * vocab), 1)
    for batch in itertools.starmap(stacked, task.in_order(dataset, most)):
        # A runtime knows nothing of packing. It gets the documents apart, those of one length together.
        places = collections.defaultdict(list)
        for row, segments in enumerate(batch["segments"]):
            for segment in range(1, segments.max() + 1):
                columns = np.flatnonzero(segments == segment)
                places[len(columns)].append((np.full_like(columns, row), columns))
        logits = np.zeros((*batch["ids"].shape, vocab), np.float32)
        for documents in places.values():
            index = tuple(np.stack(documents, axis=1))
            logits[index] = runtime.logits(batch["ids"][index])
        yield _scores_of(logits, teacher, batch)


def _joined(batches: Iterable[Sums]) -> Scores:
    """Without the rows that only pad a batch, in which no token is scored."""
    parts = collections.defaultdict(list)
    for sums in batches:
        for name, rows in sums.items():
            parts[name].append(np.asarray(rows, float))
    real = np.concatenate(parts["tokens"]) > 0
    totals = {name: np.concatenate(rows)[real] for name, rows in parts.items()}
    tokens = totals.pop("tokens")
    return Scores({name: np.stack([total, tokens], axis=1) for name, total in totals.items()})


def _means(scores: Scores) -> Metrics:
    means = {name: scores.mean(name) for name in ("perplexity", "loss", *scores.sums)}
    return {**means, "tokens": int(scores.sums["loss"][:, 1].sum())}


def _looks_ahead(model: LanguageModel, ids: np.ndarray) -> bool:
    """Whether later tokens change earlier states, as when activations share a scale across positions."""
    cut = ids.shape[1] // 2 | 1  # Odd, so that it falls inside a block.
    changed = np.concatenate([ids[:, :cut], (ids[:, cut:] + 1) % model.vocab_size], axis=1)
    before, after = (np.asarray(_hidden(model, x))[:, :cut] for x in (ids, changed))
    return not np.array_equal(before, after, equal_nan=True)


def _token_by_token(model: LanguageModel, windows: Sequence[Any]) -> Metrics:
    """The perplexity that generation has, beside that of whole windows, on a sample of the data."""
    batch = stacked(windows, len(windows))
    first = batch["segments"] == 1  # A cache holds one document.
    batch = {name: np.where(first, values, np.zeros_like(values)) for name, values in batch.items()}
    whole = _means(_joined([_scores(model, None, batch)]))
    decoded = Scores({"loss": np.array([[float(_decoding_loss(model, batch)), whole["tokens"]]])})
    return {
        "token_by_token_perplexity": decoded.mean("perplexity"),
        "token_by_token_window_perplexity": whole["perplexity"],
        "token_by_token_tokens": whole["tokens"],
    }
