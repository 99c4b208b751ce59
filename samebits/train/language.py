"""Training and scoring any language model on text, token ids or MIDI."""

import collections
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from samebits.data.text import new_tokenizer, read_windows
from samebits.data.text_tokens import TextCodec
from samebits.errors import InputError
from samebits.layers.apply import recipe_of
from samebits.layers.compiled import compiled
from samebits.layers.settled import settled
from samebits.models.base import LanguageModel
from samebits.models.runtime import LanguageRuntime, Runtime
from samebits.train import language_losses
from samebits.train.config import DataOptions
from samebits.train.task import Batch, Dataset, Metrics, Objective, Task

_log = logging.getLogger(__name__)

_DEFAULT_LENGTH = 256
_RUNTIME_LOGITS = 1 << 25
"""A runtime returns all its logits, so it is given fewer windows at once when they would pass this number."""
_DECODED_WINDOWS = 16
_FIELDS = ("ids", "segments", "scored")

_scores = compiled(language_losses.summed_scores)
_scores_of = jax.jit(language_losses.summed_scores_of)
_decoding_loss = compiled(language_losses.summed_decoding_loss)
_hidden = compiled(lambda model, ids: model.hidden(ids))


def codec_of(model: LanguageModel) -> TextCodec:
    """The model's tokenizer, once it is known to fit."""
    codec = TextCodec(model.assets.tokenizer, model.assets)
    if codec.size > model.vocab_size:
        raise InputError(
            f"the tokenizer has {codec.size} tokens, and the model has only {model.vocab_size}; give "
            f"--tokenizer the model's own or, for a new model, set its vocab_size to {codec.size}"
        )
    return codec


class LanguageTask(Task):
    """An example is a record of `data.text_windows.Windows`."""

    default_batch_size = 4
    model: LanguageModel
    teacher: LanguageModel | None

    def __init__(self, model: LanguageModel, teacher: LanguageModel | None, options: DataOptions) -> None:
        super().__init__(model, teacher, options)
        if options.tokenizer is not None:
            size = codec_of(model).size
            # Models pad their tables to a round size, but not by this much.
            if size < 0.9 * model.vocab_size - 128:
                _log.warning(
                    "The tokenizer has %d tokens, and the model %d: is it the right one?",
                    size,
                    model.vocab_size,
                )
        if teacher is not None and _have_different_tokens(model, teacher):
            raise InputError(
                "the teacher's tokenizer has other tokens than the model's; choose another teacher"
            )

    def check(self, objective: Objective, *, augment: bool) -> None:
        if augment:
            raise InputError("augment means nothing for a language model; leave it out")
        if objective.distill and objective.hidden_weight and self.teacher is not None:
            ours, theirs = (nnx.eval_shape(lambda m: m.head_matrix(), m) for m in (self.model, self.teacher))
            if ours.shape != theirs.shape:
                raise InputError("hidden_weight needs a teacher as wide as the model; set it to 0")

    def prepare_new_model(self, data: Path) -> None:
        if "tokenizer.json" not in self.model.assets:
            self.model.assets = self.model.assets.updated(new_tokenizer(data, self.model.vocab_size))

    def _length(self, runtime: Runtime | None = None) -> int:
        limits = {"model": self.model.max_positions}
        if self.teacher is not None:
            limits["teacher"] = self.teacher.max_positions
        if isinstance(runtime, LanguageRuntime) and runtime.max_length is not None:
            limits["exported model"] = runtime.max_length
        owner, limit = min(limits.items(), key=lambda item: item[1])
        length = self.options.sequence_length or min(_DEFAULT_LENGTH, limit)
        if not 2 <= length <= limit:
            raise InputError(f"sequence_length is {length}; the {owner} takes from 2 to {limit} tokens")
        return length

    def read(self, data: Path, *, need_labels: bool = False, runtime: Runtime | None = None) -> Dataset:
        codec = functools.cache(functools.partial(codec_of, self.model))
        windows, skipped = read_windows(
            data,
            self._length(runtime),
            self.model.vocab_size,
            codec,
            limit=self.options.max_examples,
            skip_bad_rows=self.options.skip_bad_rows,
        )
        return Dataset(windows, windows.fingerprint, skipped=skipped)

    def inputs(self, examples: Sequence[Any]) -> Batch:
        # Plain inputs cannot mark padding, so a window's tokens are repeated over it.
        return {"ids": np.stack([np.resize(w["ids"][w["segments"] != 0], len(w["ids"])) for w in examples])}

    def random_inputs(self) -> Batch:
        shape = (self.batch_size, self._length())
        return {"ids": np.random.default_rng(0).integers(self.model.vocab_size, size=shape, dtype=np.int32)}

    def batch(
        self, examples: Sequence[Any], objective: Objective, augment: np.random.Generator | None
    ) -> Batch:
        return _stacked(examples, len(examples))

    @staticmethod
    def loss(model: Any, teacher: Any | None, batch: Any, objective: Objective) -> tuple[Array, Array]:
        return language_losses.summed_loss(model, teacher, batch, objective)

    def evaluate(self, dataset: Dataset, runtime: Runtime | None = None) -> Metrics:
        """`perplexity`, `loss` and `tokens`; with a teacher, `kl` and `top1_agreement`."""
        windows, own_teacher = dataset.examples, self.teacher is self.model and runtime is None
        teacher = None if self.teacher is None or own_teacher else settled(self.teacher)
        with jax.default_matmul_precision("highest"):
            if runtime is not None:
                assert isinstance(runtime, LanguageRuntime)
                return _means(self._runtime_scores(runtime, teacher, windows))
            model = settled(self.model)
            metrics = _means(_scores(model, teacher, batch) for batch in _batches(windows, self.batch_size))
            if own_teacher:
                metrics |= {"kl": 0.0, "top1_agreement": 1.0}
            if recipe_of(model).activations and _looks_ahead(model, self.inputs([windows[0]])["ids"]):
                metrics |= _token_by_token(model, windows)
        return metrics

    def _runtime_scores(
        self, runtime: LanguageRuntime, teacher: LanguageModel | None, windows: Sequence[Any]
    ) -> Iterator[dict[str, Array]]:
        vocab = self.model.vocab_size
        size = min(self.batch_size, max(_RUNTIME_LOGITS // (len(windows[0]["ids"]) * vocab), 1))
        for batch in _batches(windows, size):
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


def _have_different_tokens(model: LanguageModel, teacher: LanguageModel) -> bool:
    """Whether an id has two meanings. Tokens that only one side has added do no harm."""
    ours, theirs = model.assets.get("tokenizer.json"), teacher.assets.get("tokenizer.json")
    if ours is None or theirs is None or ours == theirs:
        return False
    tokens, other = model.assets.tokenizer.get_vocab(), teacher.assets.tokenizer
    return any(other.id_to_token(index) not in (token, None) for token, index in tokens.items())


def _stacked(windows: Sequence[Any], rows: int) -> Batch:
    """Rows beyond the windows are all padding."""
    return {
        name: np.pad(np.stack([w[name] for w in windows]), ((0, rows - len(windows)), (0, 0)))
        for name in _FIELDS
    }


def _batches(windows: Sequence[Any], size: int) -> Iterator[Batch]:
    for start in range(0, len(windows), size):
        yield _stacked(windows[start : start + size], size)


def _means(batches: Iterable[dict[str, Array]]) -> Metrics:
    totals: dict[str, float] = collections.defaultdict(float)
    for sums in batches:
        for name, value in sums.items():
            totals[name] += float(value)
    tokens = totals.pop("tokens")
    means = {name: total / tokens for name, total in totals.items()}
    return {"perplexity": _perplexity(means["loss"]), "loss": means["loss"], **means, "tokens": int(tokens)}


def _perplexity(loss: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(loss))


def _looks_ahead(model: LanguageModel, ids: np.ndarray) -> bool:
    """Whether later tokens change earlier states, as when activations share a scale across positions."""
    cut = ids.shape[1] // 2 | 1  # Odd, so that it falls inside a block.
    changed = np.concatenate([ids[:, :cut], (ids[:, cut:] + 1) % model.vocab_size], axis=1)
    before, after = (np.asarray(_hidden(model, x))[:, :cut] for x in (ids, changed))
    return not np.array_equal(before, after, equal_nan=True)


def _token_by_token(model: LanguageModel, windows: Sequence[Any]) -> Metrics:
    """The perplexity that generation has, beside that of whole windows, on a sample of the data."""
    count = min(len(windows), _DECODED_WINDOWS)
    batch = _stacked([windows[index] for index in np.linspace(0, len(windows) - 1, count).astype(int)], count)
    first = batch["segments"] == 1  # A cache holds one document.
    batch = {name: np.where(first, values, np.zeros_like(values)) for name, values in batch.items()}
    whole = _means([_scores(model, None, batch)])
    return {
        "token_by_token_perplexity": _perplexity(float(_decoding_loss(model, batch)) / whole["tokens"]),
        "token_by_token_window_perplexity": whole["perplexity"],
        "token_by_token_tokens": whole["tokens"],
    }
