"""From settings to a `Job`: loading and checking the model, the teacher and the data. It writes nothing."""

import dataclasses
import logging
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from samebits import files, schema, targets
from samebits.calibration.methods import learned_codes
from samebits.calibration.planning import choice as planning
from samebits.calibration.sequential import roundable, rounding_error
from samebits.errors import InputError
from samebits.layers import foreign
from samebits.layers.apply import apply_recipe, is_quantized, recipe_of, tune_scales
from samebits.layers.slots import sites, slots, uncalibrated
from samebits.layers.variables import variables
from samebits.machine import current_device
from samebits.models.base import LanguageModel, Model, SpeechModel
from samebits.models.conformer import Conformer
from samebits.quant.format import Format
from samebits.quant.recipe import Recipe
from samebits.quant.static import StaticInt
from samebits.storage import manifest, run_folder, saved_model
from samebits.storage.loading import NEW, create, read_from
from samebits.storage.sources import as_model, copy_for_inference
from samebits.targets.base import ExportOptions, Target
from samebits.targets.recipes import resolve
from samebits.tasks.base import Dataset, Objective, Task, batch_loss
from samebits.tasks.options import DataOptions
from samebits.tasks.setup import task_for
from samebits.train import device_check, migration
from samebits.train.arguments import Inputs
from samebits.train.config import TrainConfig
from samebits.train.job import Job
from samebits.train.record import Begun, read_begun, stored_plan
from samebits.train.stages import Choices, Facts, choose_stages, ending_at, needs_labels

_log = logging.getLogger(__name__)


def prepare(config: TrainConfig, inputs: Inputs, spare: int = 0) -> Job:
    """Loads and checks a run's inputs, and chooses its settings and stages.

    A module that the user gave is copied, and stays as it is. A run that has begun keeps its choices.

    Up to `spare` examples are set aside.
    """
    begun = read_begun(files.as_path(config.out, "out"))
    version = manifest.FORMAT_VERSION if begun is None else begun.first_version
    model, is_new = _starting_model(config, inputs), str(config.model).startswith(NEW)
    _hear_padding(model, config, version)
    if version < 3:
        foreign.keep_as_stored(model)
    elif inputs.recipe is not None:
        foreign.release(model)
    start, as_loaded = saved_model.fingerprint(model), nnx.clone(model)
    if config.size is not None:
        inputs = dataclasses.replace(
            inputs, recipe=stored_plan(config, start) or _plan(model, config, inputs, spare)
        )
    recipe = _recipe(model, config, inputs)
    apply_recipe(model, migration.recipe(recipe) if version < 3 else recipe, state="keep")
    target = _checked_target(model, config.to)
    if current_device().is_accelerator:
        device_check.check_formats(model, jax.local_devices()[0])
    newly_quantized = _newly_quantized(as_loaded, model)

    teacher = None if inputs.teacher is None else copy_for_inference(inputs.teacher, "teacher")
    if begun is not None:
        migration.add_sequence_length(begun, model, teacher)
        config = begun.filled(config)
    if teacher is None and not is_new and (newly_quantized or config.distill):
        teacher = as_loaded
    task = task_for(
        model, teacher, schema.select(DataOptions, config), train_batch_norm=config.train_batch_norm
    )
    if is_new or (isinstance(inputs.model, Model) and inputs.model.origin.sha256 is None):
        task.prepare_new_model(inputs.data)
    if target is not None and version >= 3:
        target.adopt_tokenization(model)
    date = task.fix_reading(None if begun is None else begun.date, earlier_rules=version < 3)
    labels = needs_labels(
        config, has_teacher=inputs.teacher is not None, has_own_loss=inputs.loss is not None
    )
    data = task.read(inputs.data, need_labels=labels)
    if inputs.loss is None:
        data = task.for_training(data, as_written=config.labels_as_written, is_new=is_new)
    data, spare_data = _set_aside(task, data, spare)

    facts = _facts(task, data, inputs, as_loaded, is_new=is_new, newly_quantized=bool(newly_quantized))
    choices = _choices(config, facts, begun)
    config = choices.config
    assert config.distill is not None
    objective = Objective(distill=config.distill, hidden_weight=config.hidden_weight, user_loss=inputs.loss)
    if choices.tunes_scales:
        tune_scales(model, unless=set(_formats(as_loaded).values()))
    _check_objective(task, objective, config, bool(newly_quantized))
    if labels is None and objective.distill < 1 and inputs.loss is None and not data.has_answers:
        task.check_labels(inputs.data)
    task.settle(data)
    if not objective.distill and inputs.teacher is None and not _has_use_for_teacher(model, inputs):
        task.teacher = None

    training, eval_data = _split(task, data, inputs, objective, choices.held_out)
    job = Job(
        config=config,
        stages=choices.stages,
        steps_per_pass=choices.steps_per_pass,
        task=task,
        objective=objective,
        optimizer=inputs.optimizer,
        data=training,
        eval_data=eval_data,
        held_out=choices.held_out,
        spare_data=spare_data,
        newly_quantized=newly_quantized,
        date=date,
        began_as=None if begun is None else begun.config,
        first_version=version,
        contents={"model": start},
    )
    job.contents |= _contents(job)
    return job


def _choices(config: TrainConfig, facts: Facts, begun: Begun | None) -> Choices:
    if begun is None:
        return choose_stages(config, facts)
    if begun.stages is None:
        return migration.choices(config, facts, begun)
    chosen = choose_stages(config, facts, begun.held_out)
    return dataclasses.replace(chosen, stages=ending_at(begun.stages, chosen.config.steps or 0))


def _facts(
    task: Task, data: Dataset, inputs: Inputs, as_loaded: nnx.Module, *, is_new: bool, newly_quantized: bool
) -> Facts:
    model = task.model
    is_built_in = isinstance(model, Model)
    matrices = [slot for slot in slots(model).values() if slot.kind != "vector" and not slot.is_head]
    rounded = [slot for slot in matrices if slot.format and is_built_in and newly_quantized and not is_new]
    sizes = [math.prod(slot.shape) for slot in rounded]
    of_sites, weight_size = [site.format for site in sites(model).values() if site.format], None
    if isinstance(model, LanguageModel) and data.has_answers:
        weight_size = float(np.median([_root_mean_square(slot.weight.unquantized()) for slot in matrices]))
    return Facts(
        is_built_in=is_built_in,
        is_new=is_new,
        writes_text=isinstance(model, LanguageModel),
        hears_speech=isinstance(model, SpeechModel),
        is_float_checkpoint=is_built_in and model.origin.sha256 is not None and not is_quantized(as_loaded),
        newly_quantized=newly_quantized,
        can_calibrate=bool(roundable(model)),
        has_narrow_codes=any(learned_codes.suits(slot.format) for slot in matrices),
        rounds_activations=bool(of_sites),
        has_wide_sites=all(isinstance(x, StaticInt) and x.bits >= 8 for x in of_sites),
        lacks_ranges=bool(uncalibrated(model)),
        rounding_error=math.sqrt(np.dot(sizes, list(map(rounding_error, rounded))) / max(sum(sizes), 1)),
        weight_size=weight_size,
        has_answers=data.has_answers,
        buckets=tuple((len(bucket.indices), bucket.batch_size) for bucket in task.buckets(data)),
        is_packed=(data.rows or 0) > len(data.examples),
        has_teacher=inputs.teacher is not None,
        has_own_loss=inputs.loss is not None,
        has_own_optimizer=inputs.optimizer is not None,
    )


@jax.jit
def _root_mean_square(w: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(w).mean())


def _has_use_for_teacher(model: nnx.Module, inputs: Inputs) -> bool:
    """Even without distillation, it gives evaluations their KL."""
    return isinstance(model, SpeechModel) or (isinstance(model, Model) and inputs.eval_data is not None)


def _set_aside(task: Task, data: Dataset, most: int) -> tuple[Dataset, Dataset | None]:
    """The rest of the data, and from 1 to `most` of its examples, which are at most about a quarter."""
    if not most:
        return data, None
    if (count := len(task.buckets(data)[0].indices)) < 2:
        raise InputError("the data has one example, which leaves none to score the result on; give more")
    chosen = task.spread_indices(data, min(most, max(count // 4, 1)) + 1)[1:]
    return data.without(chosen), data.only(chosen)


def _split(
    task: Task, data: Dataset, inputs: Inputs, objective: Objective, held_out: int
) -> tuple[Dataset, Dataset | None]:
    """The data to train on, and that to evaluate on."""
    if inputs.eval_data is None:
        chosen = task.spread_indices(data, held_out + 2)[1:-1]
        return (data.without(chosen), data.only(chosen)) if held_out else (data, None)
    eval_data = task.read(inputs.eval_data, need_labels=False if inputs.loss is None else None)
    if not eval_data.labelled and not objective.distill and inputs.loss is None:
        raise InputError(f"{inputs.eval_data}: has no transcripts, so it cannot choose the best checkpoint")
    return data, eval_data


def _checked_target(model: nnx.Module, to: str | None) -> Target | None:
    """Any model may train through any format, so a target that was only inferred gets a warning."""
    if (target := targets.target_for(model) if to is None else targets.target(to)) is None:
        return None
    try:
        target.check_model(model, is_trained=False)
    except InputError as error:
        if to is not None:
            raise
        _log.warning("This run will not export to %s: %s", target.name, error)
        return None
    return target


def _hear_padding(model: nnx.Module, config: TrainConfig, version: int) -> None:
    """Makes a Conformer hear the padding that its Core ML program will. Before version 3, no run did."""
    if version < 3 and isinstance(model, SpeechModel):
        model.hear_padding(None)
    if given := [f"--{name}" for name in ("like", "contract", "window") if getattr(config, name)]:
        if not isinstance(model, Conformer) or config.to not in (None, "coreml"):
            raise InputError(f"in training, {given[0]} is only for a Conformer in Core ML; leave it out")
        like = config.like and files.as_path(config.like, "like")
        program = ExportOptions(like=like, contract=config.contract, window=config.window)
        model.hear_padding(targets.target("coreml").padded_to(model, program))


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
        "recipe": recipe_of(model).to_data(),
        "data": job.data.fingerprint,
        "eval_data": job.eval_data.fingerprint if job.eval_data and config.eval_data else None,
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
    model = copy_for_inference(inputs.model)
    if unfinished := run_folder.why_unfinished(read_from(model)):
        _log.warning("%s, so this run starts from its last checkpoint.", unfinished)
    return model


def _plan(model: nnx.Module, config: TrainConfig, inputs: Inputs, spare: int) -> Recipe:
    assert config.size is not None and config.to is not None
    target, limit = targets.target(config.to), planning.parse_size(config.size)
    options = schema.select(DataOptions, config)

    def read(task: Task) -> Dataset:
        return _set_aside(task, task.read(inputs.data), spare)[0]

    plan = planning.plan(as_model(model), read, target, limit, config.plan_batches, options)
    _log.info("The plan takes %s bytes.", f"{plan.bytes:,}")
    return plan.recipe


def _recipe(model: nnx.Module, config: TrainConfig, inputs: Inputs) -> Recipe:
    recipe = recipe_of(model) if inputs.recipe is None else resolve(inputs.recipe, model)
    return dataclasses.replace(
        recipe,
        rules=tuple(dataclasses.replace(rule, state=config.state or rule.state) for rule in recipe.rules),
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


def _check_objective(task: Task, objective: Objective, config: TrainConfig, newly_quantized: bool) -> None:
    if config.steps and not variables(task.model, nnx.Param):
        raise InputError("every weight is frozen, so there is nothing to train")
    task.check(objective, augment=config.augment)
    if objective.distill == 1 and objective.user_loss is not None:
        raise InputError("with distill=1 your loss would have no share; give a distill below 1")
    is_own_teacher = config.teacher is None and task.teacher is not None
    if objective.distill == 1 and is_own_teacher and (not newly_quantized or config.quantize_from):
        raise InputError(
            "there is nothing to learn: the model would be its own teacher; give --teacher or "
            + ("a --distill below 1" if newly_quantized else "--recipe")
        )
    if objective.distill and task.teacher is None:
        raise InputError("a model with random weights needs --teacher to distil from")
