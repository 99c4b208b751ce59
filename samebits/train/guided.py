"""The first phase of distillation: rounding again, guided by the gradients of its loss."""

from collections.abc import Collection
from typing import Any

import jax
from flax import nnx
from jax import Array

from samebits.layers.settled import settled
from samebits.train import calibration, curvature
from samebits.train.task import DISTANCE, Dataset, Task


def round_for_loss(
    task: Task, original: nnx.Module, paths: Collection[str], data: Dataset, count: int
) -> None:
    """`task.model` is calibrated, and `original` is what it was before. It uses `count` batches."""
    chosen = calibration.roundable(task.model, paths)
    matrices = [path for path, slot in chosen.items() if not (slot.weight.frozen or slot.weight.tied_as)]
    if not matrices or task.teacher is None:
        return
    batches = task.distance_batches(data, count)
    graph, variables = nnx.split(settled(task.teacher))

    def loss(model: Any, variables: Any, batch: Any) -> Array:
        return task.loss(model, nnx.merge(graph, variables, copy=True), batch, DISTANCE)[0]

    with jax.default_matmul_precision("highest"):
        curvatures = curvature.measure(task.model, matrices, loss, variables, batches)
    calibration.round_again(task.model, original, list(map(task.inputs_of, batches)), curvatures)
