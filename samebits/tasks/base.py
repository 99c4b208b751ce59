"""What the training loop needs to know about a kind of model and its data."""

import abc
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from jax import Array

from samebits.models.runtime import Runtime
from samebits.train.config import DataOptions

Batch = dict[str, np.ndarray]
Metrics = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Checked examples, with random access."""

    examples: Sequence[Any]
    fingerprint: str
    """Changes with the content of the data, not with its place."""
    labelled: bool = True
    skipped: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """`(1 - distill) * task loss + distill * (KL + hidden_weight * relative squared error of the states)`."""

    distill: float
    hidden_weight: float = 0.0


DISTANCE = Objective(distill=1)
"""How far a model is from its teacher."""


class Task(abc.ABC):
    """Made for one model, one teacher (or None) and one set of options. It keeps no training state."""

    default_batch_size: ClassVar[int]

    def __init__(self, model: Any, teacher: Any | None, options: DataOptions) -> None:
        self.model, self.teacher, self.options = model, teacher, options
        self.batch_size = options.batch_size or self.default_batch_size

    def check(self, objective: Objective, *, augment: bool) -> None:  # noqa: B027
        """Refuses settings that `batch` or `loss` could not honour, before a run is started."""

    def prepare_new_model(self, data: Path) -> None:  # noqa: B027
        """Gives a model that starts from random weights a tokenizer, trained on `data`, if it has none."""

    @abc.abstractmethod
    def read(self, data: Path, *, need_labels: bool = False, runtime: Runtime | None = None) -> Dataset:
        """Checks all the data and reports every bad row together. Examples fit the runtime, if any."""

    @abc.abstractmethod
    def inputs(self, examples: Sequence[Any]) -> Batch:
        """The model's plain inputs: `ids`, or `features` and `lengths`. For calibration and verification."""

    def spread_inputs(self, dataset: Dataset, count: int) -> Iterator[Batch]:
        """Up to `count` batches of `inputs`, of examples spread evenly over the data."""
        return map(self.inputs, self.spread(dataset, count))

    def calibration_inputs(self, dataset: Dataset, count: int, *, guided: bool = False) -> Iterator[Batch]:
        """Inputs that reach every quantized layer and, for `guided` rounding, the model's predictions."""
        return self.spread_inputs(dataset, count)

    def distance_batches(self, dataset: Dataset, count: int) -> list[Batch]:
        """What `loss` takes to measure `DISTANCE`, for the examples of `spread_inputs`."""
        return [self.batch(examples, DISTANCE, None) for examples in self.spread(dataset, count)]

    def spread(self, dataset: Dataset, count: int) -> Iterator[list[Any]]:
        total = len(dataset.examples)
        chosen = np.linspace(0, total - 1, min(total, count * self.batch_size)).round().astype(int).tolist()
        for start in range(0, len(chosen), self.batch_size):
            yield [dataset.examples[index] for index in chosen[start : start + self.batch_size]]

    @abc.abstractmethod
    def random_inputs(self) -> Batch:
        """Seeded `inputs`, for verifying without data."""

    @abc.abstractmethod
    def batch(
        self, examples: Sequence[Any], objective: Objective, augment: np.random.Generator | None
    ) -> Batch:
        """What `loss` takes. Shapes come from a few buckets, since each one costs a compilation."""

    @staticmethod
    @abc.abstractmethod
    def loss(model: Any, teacher: Any | None, batch: Any, objective: Objective) -> tuple[Array, Array]:
        """The loss summed over the batch's tokens, and their number. It is traced."""

    @abc.abstractmethod
    def evaluate(self, dataset: Dataset, runtime: Runtime | None = None) -> Metrics:
        """Scores the model, or the runtime in its place, at full precision.

        It has `kl` if there is a teacher, and `loss`, the task loss per token, if there are labels.
        """
