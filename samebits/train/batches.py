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
    vary_speech: bool | None = False
    workers: int


class Batches:
    """An endless sequence. A batch depends on the seed and its number alone, so resuming needs no state.

    Each batch comes from one bucket, and a pass has enough of each to cover it. Batch sizes are rounded up to
    a multiple of `sharing`, the devices that share a batch.
    """

    def __init__(
        self, task: Task, objective: Objective, data: Dataset, options: BatchOptions, sharing: int = 1
    ) -> None:
        import grain  # Importing it would slow every other command.

        def endless(items: Any) -> Any:
            return grain.MapDataset.source(items).shuffle(seed=options.seed).repeat()

        self._task, self._objective, self._data, self._options = task, objective, data, options
        buckets = task.buckets(data)
        self._sizes = [-(-bucket.batch_size // sharing) * sharing for bucket in buckets]
        self._counts = [-(-len(bucket.indices) // bucket.batch_size) for bucket in buckets]
        self._orders = [endless(bucket.indices) for bucket in buckets]
        self._turns = endless(range(sum(self._counts)))

    def one_of_each_shape(self) -> list[Batch]:
        """A batch from each bucket."""
        return [self._with_teacher(self._collate_from(bucket, 0, 0)) for bucket in range(len(self._sizes))]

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
        if len(self._counts) == 1:
            return self._collate_from(0, number, number)
        bucket, turn = 0, self._turns[number]
        while turn >= self._counts[bucket]:
            bucket, turn = bucket + 1, turn - self._counts[bucket]
        return self._collate_from(bucket, number // sum(self._counts) * self._counts[bucket] + turn, number)

    def _collate_from(self, bucket: int, place: int, number: int) -> tuple[Batch, list[Any]]:
        """The bucket's batch at that place in its own order. `number` seeds the augmentation."""
        size, order, options = self._sizes[bucket], self._orders[bucket], self._options
        examples = [self._data.examples[order[place * size + row]] for row in range(size)]
        if options.vary_speech:
            examples = list(self._task.varied(examples, np.random.default_rng([options.seed, number, 1])))
        augment = np.random.default_rng([options.seed, number]) if options.augment else None
        return self._task.collate(examples, self._objective, augment), examples

    def _with_teacher(self, collated: tuple[Batch, list[Any]]) -> Batch:
        return self._task.with_teacher(*collated, self._objective, augmented=self._options.augment)
