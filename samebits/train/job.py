"""A run's checked inputs: the model under its recipe, its teacher, what it learns, and the data."""

import dataclasses
import functools
import logging
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from samebits import schema, targets
from samebits.calibration import planning, sequential
from samebits.calibration.passes import forward_for
from samebits.errors import InputError
from samebits.layers.apply import apply_recipe, is_quantized, recipe_of
from samebits.layers.placement import on_one_device
from samebits.layers.slots import sites, slots
from samebits.layers.variables import variables
from samebits.machine import current_device
from samebits.models.base import Model
from samebits.quant.format import Format
from samebits.quant.recipe import Recipe, Rule
from samebits.storage import saved_model
from samebits.storage.loading import NEW, create
from samebits.storage.sources import as_model, copy_for_inference
from samebits.targets.recipes import resolve
from samebits.tasks.base import Dataset, Objective, Task, batch_loss
from samebits.tasks.options import DataOptions
from samebits.tasks.setup import task_for
from samebits.train import defaults, device_check, devices, memory
from samebits.train.arguments import Inputs
from samebits.train.batches import Batches, BatchOptions
from samebits.train.config import TrainConfig
from samebits.train.optimizer import OptimizerOptions, schedule_of
from samebits.train.record import stored_choices, stored_plan
from samebits.train.stepper import Stepper, make_stepper

_log = logging.getLogger(__name__)


@dataclasses.dataclass(kw_only=True)
class Job:
    """It hands each part of the trainer its own share of the settings. Making it writes nothing."""

    config: TrainConfig
    task: Task
    objective: Objective
    optimizer: optax.GradientTransformation | None
    """The user's, if any."""
    data: Dataset
    eval_data: Dataset | None
    newly_quantized: Collection[str]
    to_calibrate: Collection[str]
    contents: dict[str, Any]
    """A hash or a description of each input, which has to be the same when the run is resumed."""

    @property
    def guided(self) -> bool:
        wanted = self.config.guided_rounding and (self.objective.distill > 0 or self.config.quantize_from > 0)
        return bool(self.to_calibrate) and wanted and isinstance(self.task.model, Model)

    @functools.cached_property
    def batches(self) -> Batches:
        return Batches(self.task, self.objective, self.data, schema.select(BatchOptions, self.config))

    def stepper(self, *, quantized: bool = True) -> Stepper:
        task, mesh = self.task, devices.mesh_of(jax.devices(), self.task.batch_size)
        objective = dataclasses.replace(
            self.objective,
            logits_at_once=memory.logits_at_once(current_device(), 1 if mesh is None else mesh.axis_sizes[0]),
            most_documents=self.data.most_documents,
        )
        teacher, loss = task.teacher if objective.distill else None, task.training_loss(objective)
        return make_stepper(task.model, teacher, loss, self.config, mesh, self.optimizer, quantized=quantized)

    @functools.cached_property
    def learning_rates(self) -> np.ndarray | None:
        """The default optimizer's, by the number of finished updates. They are for the log."""
        if self.optimizer is not None:
            return None
        schedule = schedule_of(schema.select(OptimizerOptions, self.config))
        steps = np.arange(self.config.steps)
        return self.config.learning_rate * np.asarray(jax.jit(schedule)(steps), float)

    def check_memory(self) -> None:
        """Says what a step needs, and settles `remat`."""
        step = self.stepper().step
        memory.check(step, lambda: self.batches[0])
        self.config = dataclasses.replace(self.config, remat=step.recompute)

    def fit_formats(self) -> None:
        """Fits the scales and tables of the newly quantized weights to the weights as they are now."""
        for path, slot in slots(self.task.model).items():
            if path in self.newly_quantized and slot.quantizer is not None:
                slot.quantizer.restart(slot.quantizer.format.fit(on_one_device(slot.weight.unquantized())))

    def calibrate(self, progress: Path | None) -> None:
        if self.to_calibrate:
            model = self.task.model
            sequential.calibrate(
                model,
                self.task.calibration_inputs(self.data, self.config.calibration_batches, guided=self.guided),
                only=slots(model).keys() & self.to_calibrate,
                guided=self.guided,
                progress=progress,
                forward=forward_for(model, self.objective.user_loss),
            )


def prepare(config: TrainConfig, inputs: Inputs) -> Job:
    """Loads and checks everything. A module that the user gave is copied, and stays as it is."""
    is_new = str(config.model).startswith(NEW)
    model = _starting_model(config, inputs)
    start, as_loaded = saved_model.fingerprint(model), nnx.clone(model)
    if config.size is not None:
        inputs = dataclasses.replace(
            inputs, recipe=stored_plan(config, inputs.unset, start) or _plan(model, config, inputs)
        )
    stored = stored_choices(config, inputs.unset)
    config, unset = schema.build(TrainConfig, vars(config) | stored), inputs.unset - stored.keys()
    distill = config.distill
    if distill is None and (inputs.loss is not None or (config.quantize_from and inputs.teacher is None)):
        distill = 0.0 if inputs.teacher is None else 0.5
    calibrates = config.calibrate is not False and not is_new
    refines = calibrates and distill in (None, 1)
    apply_recipe(model, _recipe(model, config, inputs, refines), state="keep")
    if config.steps and not variables(model, nnx.Param):
        raise InputError("every weight is frozen, so there is nothing to train")
    _check_target(model, config.to)
    if current_device().is_accelerator:
        device_check.check_formats(model, jax.local_devices()[0])
    newly_quantized = _newly_quantized(as_loaded, model)
    is_usual = inputs.optimizer is None and inputs.loss is None and config.state is None
    if isinstance(model, Model) and is_usual and calibrates and newly_quantized:
        if refines and not config.quantize_from:
            config = defaults.for_distillation(config, unset, model)
        elif distill == 0 and model.origin.sha256 is not None and not is_quantized(as_loaded):
            config = defaults.for_fine_tuning(config, unset, model)
    teacher = None if inputs.teacher is None else copy_for_inference(inputs.teacher, "teacher")
    if teacher is None and not is_new and (newly_quantized or distill):
        teacher = as_loaded
    if not distill and distill is not None and inputs.teacher is None and not isinstance(model, Model):
        teacher = None  # Only the user's loss may know how to call the model.
    options = schema.select(DataOptions, config)
    task = task_for(model, teacher, options, train_batch_norm=config.train_batch_norm)
    distill = float(teacher is not None) if distill is None else distill
    objective = Objective(distill=distill, hidden_weight=config.hidden_weight, user_loss=inputs.loss)
    task.check(objective, augment=config.augment)
    _check_objective(objective, config, teacher, bool(newly_quantized))
    if is_new or (isinstance(inputs.model, Model) and inputs.model.origin.sha256 is None):
        task.prepare_new_model(inputs.data)
    data = task.read(inputs.data, need_labels=distill < 1 if inputs.loss is None else None)
    task.settle(data)
    eval_data = None
    if inputs.eval_data is not None:
        eval_data = task.read(inputs.eval_data, need_labels=False if inputs.loss is None else None)
        if not eval_data.labelled and not distill and inputs.loss is None:
            raise InputError(
                f"{inputs.eval_data}: has no transcripts, so it cannot choose the best checkpoint"
            )
    # A user's own model may well have random weights, unless it is worth distilling from.
    by_default = config.calibrate is None and not is_new and (isinstance(model, Model) or distill > 0)
    job = Job(
        config=config,
        task=task,
        objective=objective,
        optimizer=inputs.optimizer,
        data=data,
        eval_data=eval_data,
        newly_quantized=newly_quantized,
        to_calibrate=set(slots(model)) if config.calibrate else newly_quantized if by_default else (),
        contents={"model": start},
    )
    job.contents |= _contents(job)
    return job


def _check_target(model: nnx.Module, to: str | None) -> None:
    """Any model may train through any format, so a target that was only inferred gets a warning."""
    if to is not None:
        targets.target(to).check_recipe(model)
    elif (inferred := targets.target_for(model)) is not None:
        try:
            inferred.check_recipe(model)
        except InputError as error:
            _log.warning("This run will not export to %s: %s", inferred.name, error)


def _contents(job: Job) -> dict[str, Any]:
    config, model, first_loss = job.config, job.task.model, None
    if (loss := job.objective.user_loss) is not None:
        examples = next(job.task.spread(job.data, 1))
        first_loss = batch_loss(loss, model, job.task.collate(examples, job.objective, None))
    return {
        "teacher": saved_model.fingerprint(job.task.teacher)
        if config.teacher and job.task.teacher is not None
        else None,
        "head_from": model.origin.head_sha256 if config.head_from else None,
        "tokenizer": model.assets.sha256("tokenizer.json") if config.tokenizer else None,
        "recipe": schema.plain(recipe_of(model)),
        "data": job.data.fingerprint,
        "eval_data": job.eval_data and job.eval_data.fingerprint,
        "optimizer": None if job.optimizer is None else job.stepper().step.optimizer.fingerprint(),
        "loss": first_loss if first_loss is None or math.isfinite(first_loss) else "not finite",
    }


def _starting_model(config: TrainConfig, inputs: Inputs) -> nnx.Module:
    source = str(config.model)
    if source.startswith(NEW):
        return create(source.removeprefix(NEW), config.architecture, seed=config.seed)
    if config.architecture:
        raise InputError(
            f"`architecture` is for models that start as `{NEW}FAMILY`, and {source} has its own"
        )
    return copy_for_inference(inputs.model)


def _plan(model: nnx.Module, config: TrainConfig, inputs: Inputs) -> Recipe:
    assert config.size is not None and config.to is not None
    target, limit = targets.target(config.to), planning.parse_size(config.size)
    options = schema.select(DataOptions, config)
    plan = planning.plan(as_model(model), inputs.data, target, limit, config.plan_batches, options)
    _log.info("The plan takes %s bytes.", f"{plan.bytes:,}")
    return plan.recipe


def _recipe(model: nnx.Module, config: TrainConfig, inputs: Inputs, refines: bool) -> Recipe:
    """`refines` says that the steps only bring a calibrated model closer to its teacher."""
    recipe = recipe_of(model) if inputs.recipe is None else resolve(inputs.recipe, model)
    present = set(_formats(model).values())

    def with_state(rule: Rule) -> Rule:
        # Calibration chooses codes that make up for each other, which scales that move them would undo.
        tuned = (
            refines and rule.format and rule.format not in present and rule.format.default_state == "learned"
        )
        return dataclasses.replace(rule, state=config.state or rule.state or ("tuned" if tuned else None))

    return dataclasses.replace(
        recipe,
        rules=tuple(map(with_state, recipe.rules)),
        frozen=tuple(dict.fromkeys(recipe.frozen + config.freeze)),
        adapter_rank=recipe.adapter_rank if config.adapter_rank is None else config.adapter_rank,
    )


def _newly_quantized(before: nnx.Module, after: nnx.Module) -> Collection[str]:
    """The weights and sites that have a format which they did not have."""
    old = _formats(before)
    return {path for path, format in _formats(after).items() if format not in (None, old.get(path))}


def _formats(model: nnx.Module) -> dict[str, Format | None]:
    weights = {path: slot.format for path, slot in slots(model).items()}
    return weights | {path: site.format for path, site in sites(model).items()}


def _check_objective(
    objective: Objective, config: TrainConfig, teacher: nnx.Module | None, newly_quantized: bool
) -> None:
    if objective.distill == 1 and objective.user_loss is not None:
        raise InputError("with distill=1 your loss would have no share; give a distill below 1")
    is_own_teacher = config.teacher is None and teacher is not None
    if objective.distill == 1 and is_own_teacher and (not newly_quantized or config.quantize_from):
        raise InputError(
            "there is nothing to learn: the model would be its own teacher; give --teacher or "
            + ("a --distill below 1" if newly_quantized else "--recipe")
        )
    if objective.distill and teacher is None:
        raise InputError("a model with random weights needs --teacher to distil from")
