"""A run's checked inputs and settings, and what builds each stage's batches, stepper and calibration."""

import copy
import dataclasses
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from samebits import schema
from samebits.calibration import sequential
from samebits.calibration.engine.saved import Saved
from samebits.calibration.statistics.noise import forward_for
from samebits.layers.placement import on_one_device
from samebits.layers.slots import slots, uncalibrated
from samebits.machine import current_device
from samebits.storage import saved_model
from samebits.tasks.base import Batch, Dataset, Objective, Task
from samebits.train import devices, memory
from samebits.train.batches import Batches, BatchOptions
from samebits.train.config import TrainConfig
from samebits.train.optimizer import OptimizerOptions, schedule_of
from samebits.train.stages import Calibrate, Stage
from samebits.train.stepper import Stepper, make_stepper


@dataclasses.dataclass(kw_only=True)
class Job:
    config: TrainConfig
    """With the run's choices in place of what the user left out."""
    stages: tuple[Stage, ...]
    steps_per_pass: float
    task: Task
    objective: Objective
    optimizer: optax.GradientTransformation | None
    """The user's, if any."""
    data: Dataset
    eval_data: Dataset | None
    held_out: int
    """How many examples `eval_data` was given from the training data."""
    spare_data: Dataset | None
    """Examples that were set aside for the caller, and which the run never sees."""
    newly_quantized: Collection[str]
    date: str | None
    """The one that the chat template is told, if it asks."""
    began_as: dict[str, Any] | None
    """The settings that the run has stored, if it is being resumed."""
    first_version: int
    """The format version in which the run began."""
    contents: dict[str, Any]
    """A hash or a description of each input, which has to be the same when the run is resumed."""
    recompute_above: float = float("inf")
    """A batch with more elements than this computes each layer again in the backward pass."""

    @property
    def batch_size(self) -> int:
        return self.task.buckets(self.data)[0].batch_size

    @functools.cached_property
    def batches(self) -> Batches:
        sharing = devices.mesh_shape(self.batch_size, jax.device_count())[0]
        return Batches(
            self.task, self.objective, self.data, schema.select(BatchOptions, self.config), sharing
        )

    def stepper(self, *, quantized: bool = True) -> Stepper:
        task, mesh = self.task, devices.mesh_of(jax.devices(), self.batch_size)
        objective = dataclasses.replace(
            self.objective,
            logits_at_once=memory.logits_at_once(current_device(), 1 if mesh is None else mesh.axis_sizes[0]),
            most_documents=self.data.most_documents,
        )
        teacher, loss = task.teacher if objective.distill else None, task.training_loss(objective)
        made = make_stepper(task.model, teacher, loss, self.config, mesh, self.optimizer, quantized=quantized)
        made.step.recompute_above = self.recompute_above
        return made

    @functools.cached_property
    def learning_rates(self) -> np.ndarray | None:
        """The default optimizer's, by the number of finished updates. They are for the log."""
        if self.optimizer is not None:
            return None
        options = schema.select(OptimizerOptions, self.config)
        shares = jax.jit(schedule_of(options))(np.arange(options.steps))
        return options.learning_rate * np.asarray(shares, float)

    def calibrate(self, model: Any, stage: Calibrate, progress: Path | None) -> None:
        """Rounds the task's model, or another step of it, in place."""
        by_path = slots(model)
        for path in by_path.keys() & self.newly_quantized if stage.step else ():
            # The scales and tables were fitted before the steps moved the weights.
            if (quantizer := by_path[path].quantizer) is not None:
                quantizer.restart(quantizer.format.fit(on_one_device(by_path[path].weight.unquantized())))
        if stage.batches:
            count = stage.batches - stage.own_batches
            batches = list(self.task.calibration_inputs(self.data, count, guided=stage.guided))
            if stage.own_batches:
                batches += self._own_batches(model, stage.own_batches, batches[0]["ids"].shape, progress)
            new = by_path.keys() & self.newly_quantized | set(uncalibrated(model))
            sequential.calibrate(
                model,
                batches,
                only=None if self.config.calibrate else new,
                guided=stage.guided,
                learn_codes=stage.learns_codes,
                progress=progress,
                forward=forward_for(model, self.objective.user_loss),
                ranges_only=stage.ranges_only,
            )

    def _own_batches(
        self, model: Any, count: int, shape: tuple[int, ...], progress: Path | None
    ) -> list[Batch]:
        saved = None if progress is None else Saved(progress / f"text-{saved_model.fingerprint(model)[:16]}")
        if (ids := saved.read("text").get("ids") if saved else None) is None:
            (task := copy.copy(self.task)).model = model
            ids = task.own_text(count * shape[0], shape[1])
            if saved is not None:
                saved.write("text", {"ids": ids})
        return [{"ids": batch} for batch in ids.reshape(count, *shape)]
