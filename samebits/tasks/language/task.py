"""Training and scoring any language model on text, token ids or MIDI."""

import dataclasses
import datetime
import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from flax import nnx
from jax import Array

from samebits.data.chat import DATE, read_template_options
from samebits.data.rows import Source
from samebits.data.text import new_tokenizer, read_windows
from samebits.data.text_tokens import TextCodec
from samebits.errors import InputError
from samebits.models.base import LanguageModel
from samebits.models.runtime import LanguageRuntime, Runtime
from samebits.tasks.base import Batch, Bucket, Dataset, Metrics, Objective, Task
from samebits.tasks.language import losses as language_losses
from samebits.tasks.language import own_text, runaways
from samebits.tasks.language import scores as language_scores
from samebits.tasks.options import DataOptions
from samebits.tasks.scores import Scores

_log = logging.getLogger(__name__)

DEFAULT_LENGTH = 256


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
    """Trains and scores a language model. An example is a record of `data.text_windows.Windows`."""

    default_batch_size = 4
    unused_options = ("head_from", "normalize_text")
    model: LanguageModel
    teacher: LanguageModel | None

    def __init__(self, model: LanguageModel, teacher: LanguageModel | None, options: DataOptions) -> None:
        super().__init__(model, teacher, options)
        self._earlier_rules = False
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

    @staticmethod
    def pair(model: LanguageModel, teacher: Any | None, head_donor: Any | None) -> None:
        if teacher is None:
            return
        if not isinstance(teacher, LanguageModel) or teacher.vocab_size != model.vocab_size:
            raise InputError(f"the teacher has to be a language model with {model.vocab_size} tokens too")
        if "tokenizer.json" not in model.assets:
            model.assets = model.assets.with_tokenizer(teacher.assets.of_tokenizer())

    def check(self, objective: Objective, *, augment: bool) -> None:
        if augment:
            raise InputError("augment means nothing for a language model; leave it out")
        if objective.distill and objective.hidden_weight and self.teacher is not None:
            ours, theirs = (nnx.eval_shape(lambda m: m.head_matrix(), m) for m in (self.model, self.teacher))
            if ours.shape != theirs.shape:
                raise InputError("hidden_weight needs a teacher as wide as the model; set it to 0")

    def prepare_new_model(self, data: Source) -> None:
        if "tokenizer.json" not in self.model.assets:
            self.model.assets = self.model.assets.updated(new_tokenizer(data, self.model.vocab_size))

    def fix_reading(self, date: str | None, *, earlier_rules: bool) -> str | None:
        given, self._earlier_rules = self.options.template_options, earlier_rules
        if earlier_rules or "tokenizer.json" not in self.model.assets or DATE in read_template_options(given):
            return None
        if not TextCodec(self.model.assets.tokenizer, self.model.assets).reads_date:
            return None
        date = date or datetime.date.today().isoformat()
        self.options = dataclasses.replace(self.options, template_options=(*given, f"{DATE}={date}"))
        return date

    def _limit(self, runtime: Runtime | None = None) -> tuple[int, str]:
        """The most tokens that a window may have, and what sets that limit."""
        limits = [(self.model.max_positions, "model")]
        if self.teacher is not None:
            limits.append((self.teacher.max_positions, "teacher"))
        if isinstance(runtime, LanguageRuntime) and runtime.max_length is not None:
            limits.append((runtime.max_length, "exported model"))
        return min(limits, key=lambda limit: limit[0])

    def _length(self, runtime: Runtime | None = None) -> int:
        limit, owner = self._limit(runtime)
        length = self.options.sequence_length or min(DEFAULT_LENGTH, limit)
        if not 2 <= length <= limit:
            raise InputError(f"sequence_length is {length}; the {owner} takes from 2 to {limit} tokens")
        return length

    def read(
        self, data: Source, *, need_labels: bool | None = False, runtime: Runtime | None = None
    ) -> Dataset:
        found = read_windows(
            data,
            length := self._length(runtime),
            self.model.vocab_size,
            functools.cache(functools.partial(codec_of, self.model)),
            whole_up_to=None if self.options.sequence_length else self._limit(runtime),
            limit=self.options.max_examples,
            skip_bad_rows=self.options.skip_bad_rows,
            template_options=read_template_options(self.options.template_options),
            earlier_rules=self._earlier_rules,
        )
        windows = found.windows
        # Every batch has about as many tokens, so a longer window has less company.
        tokens = self.batch_size * (windows.parts[0].length if self.options.batch_size else length)
        starts = itertools.accumulate(map(len, windows.parts), initial=0)
        buckets = (
            Bucket(range(start, start + len(part)), max(round(tokens / part.length), 1))
            for start, part in zip(starts, windows.parts, strict=False)
        )
        return Dataset(
            windows,
            windows.fingerprint,
            skipped=found.skipped,
            most_documents=windows.most_documents,
            has_answers=found.has_answers,
            rows=found.rows,
            buckets=tuple(buckets),
        )

    def describe(self, dataset: Dataset) -> str:
        sizes = ((len(b.indices), len(dataset.examples[b.indices[0]]["ids"])) for b in self.buckets(dataset))
        windows = " and ".join(f"{n:,} window{'s' * (n != 1)} of {length:,} tokens" for n, length in sizes)
        return f"{dataset.rows:,} rows in {windows}" if dataset.rows else windows

    def inputs(self, examples: Sequence[Any]) -> Batch:
        # Plain inputs cannot mark padding, so a window's tokens are repeated over it.
        return {"ids": np.stack([np.resize(w["ids"][w["segments"] != 0], len(w["ids"])) for w in examples])}

    @staticmethod
    def is_batch(item: Any) -> bool:
        """A batch has `ids: [batch, time]`, alone, first in a tuple or by name."""
        first = item[0] if isinstance(item, tuple) and item else item
        return getattr(first.get("ids") if isinstance(first, Mapping) else first, "ndim", 0) == 2

    def own_text(self, rows: int, length: int | None = None) -> np.ndarray:
        variables = read_template_options(self.options.template_options)
        return own_text.write(self.model, rows, length or self._length(), variables=variables)

    def random_inputs(self) -> Batch:
        shape = (self.batch_size, self._length())
        return {"ids": np.random.default_rng(0).integers(self.model.vocab_size, size=shape, dtype=np.int32)}

    def collate(
        self, examples: Sequence[Any], objective: Objective, augment: np.random.Generator | None
    ) -> Batch:
        return language_scores.stacked(examples, len(examples))

    @staticmethod
    def loss(model: Any, teacher: Any | None, batch: Any, objective: Objective) -> tuple[Array, Array]:
        return language_losses.summed_loss(model, teacher, batch, objective)

    def example_scores(self, dataset: Dataset) -> Scores:
        return language_scores.example_scores(self, dataset)

    def evaluate(self, dataset: Dataset, runtime: Runtime | None = None) -> Metrics:
        assert runtime is None or isinstance(runtime, LanguageRuntime)
        return language_scores.score(self, dataset, runtime)

    def runaway_answers(self, load: Callable[[], Any] | None = None) -> Metrics:
        variables = read_template_options(self.options.template_options)
        if not (rows := runaways.prompts(self.model, variables)):
            return {}
        found = {"answers": len(rows), "runaways": runaways.count(load() if load else self.model, rows)}
        if self.teacher not in (None, self.model) and (rows := runaways.prompts(self.teacher, variables)):
            found["teacher_runaways"] = runaways.count(self.teacher, rows)
        return found


def _have_different_tokens(model: LanguageModel, teacher: LanguageModel) -> bool:
    """Whether an id has two meanings. Tokens that only one side has added do no harm."""
    ours, theirs = model.assets.get("tokenizer.json"), teacher.assets.get("tokenizer.json")
    if ours is None or theirs is None or ours == theirs:
        return False
    tokens, other = model.assets.tokenizer.get_vocab(), teacher.assets.tokenizer
    return any(other.id_to_token(index) not in (token, None) for token, index in tokens.items())
