"""The training batches, through Grain: shuffled anew in each epoch, and prepared ahead of the steps."""

import dataclasses
from typing import Any

import jax
import numpy as np

from samebits.tasks.base import Batch, Dataset, Objective, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """The fields of `TrainConfig` that say which batches a run sees, and who makes them."""

    seed: int
    augment: bool
    workers: int


class Batches:
    """An endless sequence. A batch depends on the seed and its number alone, so resuming needs no state."""

    def __init__(self, task: Task, objective: Objective, data: Dataset, options: BatchOptions) -> None:
        import grain  # Importing it would slow every other command.

        self._task, self._objective, self._data, self._options = task, objective, data, options
        self._order = grain.MapDataset.range(len(data.examples)).shuffle(seed=options.seed).repeat()

    def __getitem__(self, number: int) -> Batch:
        return self._with_teacher(self._collate(number))

    def iterate(self, start: int, stop: int) -> Any:
        """An iterator over those numbers' batches, which the caller closes."""
        import grain

        workers = self._options.workers
        threads = grain.ReadOptions(num_threads=workers, prefetch_buffer_size=2 * workers)
        batches = grain.MapDataset.range(start, stop).map(self._collate).to_iter_dataset(threads)
        batches = batches.map(self._with_teacher)
        # Two threads that start collectives can wait for each other forever.
        if workers and self._objective.distill and jax.device_count() == 1:
            batches = grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=2)
        return iter(batches)

    def _collate(self, number: int) -> tuple[Batch, list[Any]]:
        size, options = self._task.batch_size, self._options
        examples = [self._data.examples[self._order[number * size + row]] for row in range(size)]
        augment = np.random.default_rng([options.seed, number]) if options.augment else None
        return self._task.collate(examples, self._objective, augment), examples

    def _with_teacher(self, collated: tuple[Batch, list[Any]]) -> Batch:
        return self._task.with_teacher(*collated, self._objective, augmented=self._options.augment)
