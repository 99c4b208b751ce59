"""What training, calibration and evaluation need to know about a kind of model and its data."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from samebits.data.rows import Source
from samebits.errors import InputError
from samebits.layers.compiled import compiled
from samebits.layers.dequantized import dequantized
from samebits.models.runtime import Runtime
from samebits.progress import track
from samebits.tasks.options import DataOptions
from samebits.tasks.scores import Scores

Batch = dict[str, np.ndarray]
Metrics = dict[str, Any]
UserLoss = Callable[[Any, Any], Array]
"""`loss(model, batch)`: the mean over the batch."""
SummedLoss = Callable[[Any, Any, Any], tuple[Array, Array]]
"""`loss(model, teacher, batch)`: the sum over the batch's tokens, and their number."""


@dataclasses.dataclass(frozen=True)
class Bucket:
    """The indices of examples that can share a batch, and how many of them make one."""

    indices: Sequence[int]
    batch_size: int


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Checked examples, with random access."""

    examples: Sequence[Any]
    fingerprint: str
    """Changes with the content of the data, not with its place."""
    labelled: bool = True
    """Whether the task's own loss can be computed on it. Any text is its own label."""
    skipped: int = 0
    most_documents: int | None = None
    """In one example, where they are packed."""
    has_answers: bool = False
    """Whether it says what the model should answer: transcripts, assistant turns, completions or labels."""
    rows: int | None = None
    """How many rows the examples were packed from."""
    buckets: tuple[Bucket, ...] = ()
    """Where examples differ in shape. The first holds most of the data. See `Task.buckets`."""

    def without(self, indices: Sequence[int]) -> "Dataset":
        """The other examples. The `indices` have to be of the first bucket."""
        kept = np.delete(np.arange(len(self.examples)), list(indices))
        buckets = tuple(
            Bucket(range(max(b.indices[0] - len(indices), 0), b.indices[-1] + 1 - len(indices)), b.batch_size)
            for b in self.buckets
        )
        return dataclasses.replace(self, examples=_Picked(self.examples, kept), buckets=buckets)

    def only(self, indices: Sequence[int]) -> "Dataset":
        """Those examples, which have to be of the first bucket."""
        buckets = tuple(Bucket(range(len(indices)), first.batch_size) for first in self.buckets[:1])
        return dataclasses.replace(self, examples=_Picked(self.examples, indices), buckets=buckets, rows=None)


class _Picked(Sequence[Any]):
    def __init__(self, examples: Sequence[Any], indices: Any) -> None:
        self._examples, self._indices = examples, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._examples[int(number)] for number in self._indices[index]]
        return self._examples[int(self._indices[index])]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """`(1 - distill) * task loss + distill * (KL + hidden_weight * relative squared error of the states)`."""

    distill: float
    hidden_weight: float = 0.0
    user_loss: UserLoss | None = None
    """In place of the task loss."""
    logits_at_once: int = 1 << 24
    """How many a language model's loss may hold."""
    most_documents: int | None = None
    """In one row of a batch, if that is known."""


DISTANCE = Objective(distill=1)
"""How far a model is from its teacher."""


class Task(abc.ABC):
    """Reads data, makes batches, and computes losses and scores, for one model and its teacher, if any.

    It keeps no training state.
    """

    default_batch_size: ClassVar[int]
    unused_options: ClassVar[tuple[str, ...]]
    """The fields of `DataOptions` that mean nothing for this task."""

    def __init__(self, model: Any, teacher: Any | None, options: DataOptions) -> None:
        self.model, self.teacher, self.options = model, teacher, options
        self.batch_size = options.batch_size or self.default_batch_size

    @staticmethod
    @abc.abstractmethod
    def pair(model: Any, teacher: Any | None, head_donor: Any | None) -> None:
        """Checks that the teacher suits the model, and lends each, in place, a head or tokenizer it lacks."""

    @abc.abstractmethod
    def check(self, objective: Objective, *, augment: bool) -> None:
        """Refuses settings that `batch` or `loss` could not honour, before a run is started."""

    def prepare_new_model(self, data: Source) -> None:  # noqa: B027
        """Gives a model that starts from random weights a tokenizer, trained on `data`, if it has none."""

    @abc.abstractmethod
    def read(
        self, data: Source, *, need_labels: bool | None = False, runtime: Runtime | None = None
    ) -> Dataset:
        """Checks all the data and reports every bad row together. Examples fit the runtime, if any.

        With `need_labels=None`, labels are checked if the data has them and the model can use them.
        """

    def for_training(self, dataset: Dataset, *, as_written: bool, is_new: bool) -> Dataset:
        """The examples that a run with the task's own loss takes its batches from.

        Unless labels are learned `as_written`, the model keeps what they say nothing about. It is called
        before the model has changed. One that `is_new` has nothing to keep.
        """
        if as_written:
            raise InputError("--labels-as-written is for transcripts; leave it out")
        return dataset

    def check_labels(self, data: Source) -> None:  # noqa: B027
        """Refuses data without answers, if the task's own loss cannot do without them."""

    def fix_reading(self, date: str | None, *, earlier_rules: bool) -> str | None:
        """Makes `read` give what it gave when a run began, and returns the date to store with the run.

        `date` is for a chat template that writes it; the default is today's. `earlier_rules` are those of
        format versions 1 and 2.
        """
        return None

    def settle(self, dataset: Dataset, runtime: Runtime | None = None) -> None:  # noqa: B027
        """Gives the model and the teacher, in place, any setting that follows from the data."""

    @abc.abstractmethod
    def inputs(self, examples: Sequence[Any]) -> Batch:
        """The model's plain inputs: `ids`, or `features` and `lengths`. For calibration and verification."""

    @staticmethod
    def is_batch(item: Any) -> bool:
        """Whether an item of a user's list is a batch of plain inputs already, and not a row."""
        return True

    def spread_inputs(self, dataset: Dataset, count: int) -> Iterator[Batch]:
        """Up to `count` batches of `inputs`, of examples spread evenly over the data."""
        return map(self.inputs, self.spread(dataset, count))

    def calibration_inputs(self, dataset: Dataset, count: int, *, guided: bool = False) -> Iterator[Batch]:
        """Inputs that reach every quantized layer and, for `guided` rounding, the model's predictions."""
        return self.spread_inputs(dataset, count)

    def buckets(self, dataset: Dataset) -> tuple[Bucket, ...]:
        """The data's own, or else one with all the examples. Their indices are consecutive."""
        return dataset.buckets or (Bucket(range(len(dataset.examples)), self.batch_size),)

    def spread_indices(self, dataset: Dataset, count: int) -> list[int]:
        """Those of up to `count` examples of the first bucket, at even intervals."""
        total = len(self.buckets(dataset)[0].indices)
        return np.linspace(0, total - 1, min(total, count)).round().astype(int).tolist()

    def spread(self, dataset: Dataset, count: int) -> Iterator[list[Any]]:
        """The examples of up to `count` batches, taken at even intervals."""
        size = self.buckets(dataset)[0].batch_size
        chosen = self.spread_indices(dataset, count * size)
        for start in range(0, len(chosen), size):
            yield [dataset.examples[index] for index in chosen[start : start + size]]

    def in_order(self, dataset: Dataset, most: int | None = None) -> Iterator[tuple[list[Any], int]]:
        """All examples in batches, each with the size of a whole one of its bucket. It shows its progress."""
        sizes = [(b.indices, min(b.batch_size, most or b.batch_size)) for b in self.buckets(dataset)]
        batches = [(x[i : i + size], size) for x, size in sizes for i in range(0, len(x), size)]
        for indices, size in track(batches, "Evaluating"):
            yield [dataset.examples[index] for index in indices], size

    def describe(self, dataset: Dataset) -> str:
        """How much data it is, in words."""
        return f"{len(dataset.examples):,} rows"

    def own_text(self, rows: int, length: int | None = None) -> np.ndarray:
        """Ids `[rows, length]` that the model writes itself. The length defaults to that of a window."""
        raise InputError("only a language model can write its own data; give it some")

    def random_inputs(self) -> Batch:
        """Seeded `inputs`, for verifying without data."""
        raise InputError("there are no synthetic inputs for this model; give it data")

    def varied(self, examples: Sequence[Any], generator: np.random.Generator) -> Sequence[Any]:
        """Examples like these that the model has not met, if the task can make any."""
        return examples

    def batch(
        self, examples: Sequence[Any], objective: Objective, augment: np.random.Generator | None
    ) -> Batch:
        """What `loss` takes."""
        batch = self.collate(examples, objective, augment)
        return self.with_teacher(batch, examples, objective, augmented=augment is not None)

    @abc.abstractmethod
    def collate(
        self, examples: Sequence[Any], objective: Objective, augment: np.random.Generator | None
    ) -> Batch:
        """The part of `batch` that runs no model, so that several threads can do it at once.

        Shapes come from a few buckets, since each one costs a compilation.
        """

    def with_teacher(
        self, batch: Batch, examples: Sequence[Any], objective: Objective, *, augmented: bool
    ) -> Batch:
        """Adds to a collated batch what the teacher computes ahead of the step."""
        return batch

    @staticmethod
    @abc.abstractmethod
    def loss(model: Any, teacher: Any | None, batch: Any, objective: Objective) -> tuple[Array, Array]:
        """The task's own loss, summed over the batch's tokens, and their number. It is traced."""

    @classmethod
    def training_loss(cls, objective: Objective) -> SummedLoss:
        """The function that a step differentiates. With a user's loss, every batch has a weight of one."""
        if (user_loss := objective.user_loss) is None:
            return lambda model, teacher, batch: cls.loss(model, teacher, batch, objective)

        def mixed(model: Any, teacher: Any, batch: Any) -> tuple[Array, Array]:
            mean = _checked_scalar(user_loss(model, batch))
            if share := objective.distill:
                total, count = cls.loss(model, teacher, batch, dataclasses.replace(objective, distill=1))
                mean = (1 - share) * mean + share * total / jnp.maximum(count, 1)
            return mean, jnp.ones(())

        return mixed

    @abc.abstractmethod
    def example_scores(self, dataset: Dataset) -> Scores:
        """The scores of each example, from which come confidence intervals."""

    @abc.abstractmethod
    def evaluate(self, dataset: Dataset, runtime: Runtime | None = None) -> Metrics:
        """Scores the model, or the runtime in its place, at full precision.

        It has `kl` or `state_error` if there is a teacher, and `loss`, per token, if there are labels.
        """

    def runaway_answers(self, load: Callable[[], Any] | None = None) -> Metrics:
        """For a chat model: `runaways`, the number of its `answers` that loop, and `teacher_runaways`.

        It is apart from `evaluate`, which counts a speech model's, since it needs no data and takes longer.
        `load` gives the model with its weights, if the task's own only stands beside a runtime.
        """
        return {}

    def evaluate_with(self, dataset: Dataset, user_loss: UserLoss | None) -> Metrics:
        """As `evaluate`, but `loss` is the user's if there is one."""
        if user_loss is None:
            return self.evaluate(dataset)
        has_scores = self.teacher is not None or getattr(self.model, "has_head", True)
        return (self.evaluate(dataset) if has_scores else {}) | {"loss": self._mean_loss(dataset, user_loss)}

    def _mean_loss(self, dataset: Dataset, user_loss: UserLoss) -> float:
        """A user's loss over the data, with each batch weighted by its number of examples."""
        model, objective, total = dequantized(self.model), Objective(distill=0, user_loss=user_loss), 0.0
        model.eval()
        for examples, _ in self.in_order(dataset):
            total += len(examples) * batch_loss(user_loss, model, self.collate(examples, objective, None))
        return total / len(dataset.examples)


def batch_loss(user_loss: UserLoss, model: Any, batch: Any) -> float:
    """A user's loss on one batch, at full precision. The model is left unchanged."""
    return float(_compiled_loss(user_loss)(model, batch))


@functools.lru_cache(maxsize=1)
def _compiled_loss(user_loss: UserLoss) -> UserLoss:
    return compiled(lambda model, batch: _checked_scalar(user_loss(model, batch)))


def _checked_scalar(value: Any) -> Array:
    if not isinstance(value, Array) or value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
        found = (
            f"{value.dtype}{list(value.shape)}" if isinstance(value, Array) else f"a {type(value).__name__}"
        )
        raise InputError(f"the loss returned {found}; it has to return one float, the mean over the batch")
    return value.astype(jnp.float32)
