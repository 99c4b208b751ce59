"""`finetune`: from a `TrainConfig` to a finished run folder."""

import dataclasses
import functools
import logging
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from samebits import files, schema, yamls
from samebits.api.quantize import is_preset, resolve
from samebits.calibration.sequential import calibrate
from samebits.errors import InputError, at
from samebits.layers.apply import apply_recipe, recipe_of
from samebits.layers.placement import sharded_weights
from samebits.layers.slots import sites, slots
from samebits.models.base import Model, SpeechModel
from samebits.quant.format import Format
from samebits.quant.recipe import Recipe, Rule
from samebits.storage import hub, run_folder, saved_model
from samebits.storage.loading import NEW, create
from samebits.tasks.base import Dataset, Objective, Task
from samebits.tasks.setup import as_model, task_for
from samebits.train import checkpoints, devices
from samebits.train import record as run_record
from samebits.train.checkpoints import Progress
from samebits.train.config import TrainConfig
from samebits.train.loop import Loop

_log = logging.getLogger(__name__)


def read_config(path: files.PathLike) -> TrainConfig:
    """Reads a YAML or JSON config. Its relative paths are relative to the file."""
    path = Path(path)
    data = yamls.read_yaml(path)
    with at(path):
        config = schema.build(TrainConfig, data)
    moved: dict[str, Any] = {}
    for name in ("data", "eval_data", "out"):
        if (value := getattr(config, name)) is not None:
            moved[name] = path.parent / value.expanduser()
    for name in ("model", "teacher", "head_from", "tokenizer", "recipe"):
        value = getattr(config, name)
        if value is None or value.startswith(NEW) or (name == "recipe" and is_preset(value)):
            continue
        if (beside := path.parent / Path(value).expanduser()).exists() or not hub.looks_like_hub_id(value):
            moved[name] = str(beside)
    return dataclasses.replace(config, **moved)


def finetune(config: TrainConfig | files.PathLike | None = None, **settings: Any) -> Model:
    """Trains as `samebits train` does, and returns the model of the last step.

    `config` is a `TrainConfig` or a config file, and `settings` override its fields. If `out` holds an
    unfinished run with the same settings, it is resumed.
    """
    base = (
        config
        if isinstance(config, TrainConfig)
        else TrainConfig()
        if config is None
        else read_config(config)
    )
    given = {name: str(value) if isinstance(value, Path) else value for name, value in settings.items()}
    config = schema.build(TrainConfig, {**schema.plain(base), **given})
    if config.model is None or config.data is None or config.out is None:
        missing = [
            flag
            for flag, value in (("MODEL", config.model), ("--data", config.data), ("--out", config.out))
            if value is None
        ]
        raise InputError(f"training needs {' and '.join(missing)}, on the command line or in the config file")
    run_record.check_place(config.out)
    if Path(config.model).resolve().is_relative_to(config.out.resolve()):
        raise InputError(f"{config.out}: holds the model to start from; choose another --out")
    devices.join(asked=config.distributed)
    with sharded_weights(devices.mesh_of(jax.local_devices())):
        job = _prepare(config, config.data)
        with run_record.locked(config.out):
            model = _run(config, job, config.out)
            devices.barrier("finished")
    return model


@dataclasses.dataclass(frozen=True)
class _Job:
    """A run's checked inputs. Making it writes nothing."""

    task: Task
    objective: Objective
    data: Dataset
    eval_data: Dataset | None
    to_calibrate: Collection[str]
    contents: dict[str, Any]


def _prepare(config: TrainConfig, data_path: Path) -> _Job:
    is_new = str(config.model).startswith(NEW)
    model = _starting_model(config)
    start, as_loaded = saved_model.fingerprint(model), nnx.clone(model)
    apply_recipe(model, _recipe(model, config), state="keep")
    if config.steps and all(slot.weight.frozen for slot in slots(model).values()):
        raise InputError("every weight is frozen, so there is nothing to train")
    newly_quantized = _newly_quantized(as_loaded, model)
    teacher = as_model(config.teacher) if config.teacher else None
    if teacher is None and not is_new and (newly_quantized or config.distill):
        teacher = as_loaded
    task = task_for(model, teacher, config, train_batch_norm=config.train_batch_norm)
    objective = _objective(config, model, teacher, bool(newly_quantized))
    task.check(objective, augment=config.augment)
    if is_new:
        task.prepare_new_model(data_path)
    data = task.read(data_path, need_labels=objective.distill < 1)
    eval_data = None if config.eval_data is None else task.read(config.eval_data)
    if eval_data is not None and not eval_data.labelled and not objective.distill:
        raise InputError(f"{config.eval_data}: has no transcripts, so it cannot choose the best checkpoint")
    by_default = config.calibrate is None and not is_new
    to_calibrate = set(slots(model)) if config.calibrate else newly_quantized if by_default else ()
    contents = {
        "model": start,
        "teacher": saved_model.fingerprint(teacher) if config.teacher and teacher else None,
        "head_from": model.origin.head_sha256 if config.head_from else None,
        "tokenizer": model.assets.sha256("tokenizer.json") if config.tokenizer else None,
        "recipe": schema.plain(recipe_of(model)),
        "data": data.fingerprint,
        "eval_data": eval_data and eval_data.fingerprint,
    }
    return _Job(task, objective, data, eval_data, to_calibrate, contents)


def _run(config: TrainConfig, job: _Job, run: Path) -> Model:
    task, calibrates = job.task, bool(job.to_calibrate)
    guided = calibrates and config.guided_rounding and job.objective.distill > 0
    devices.barrier("locked")
    record = run_record.RunRecord(
        run, config, job.contents, skipped_rows=job.data.skipped, calibrated=calibrates
    )
    progress = checkpoints.read_progress(run)
    if progress is not None and guided and not progress.guided and progress.step == 0 < config.steps:
        progress = None  # The first release stored step 0 before its guided rounding.
    if progress is not None:
        task.model = as_model(run)
    devices.barrier("read")
    if progress is not None:
        if isinstance(task.model, SpeechModel):
            task.model.set_options(language=None, task=None, train_batch_norm=config.train_batch_norm)
        if progress.step >= config.steps:
            _log.info("%s has finished already, at step %d.", run, progress.step)
            record.write(progress)
            return task.model
        record.note_resumption(progress.step)
        _log.info("Resuming at step %d.", progress.step)
    record.write(progress)
    _log.info("Training on %d examples by %s.", len(job.data.examples), _describe(job.objective))
    loop = Loop(
        run=run,
        config=config,
        task=task,
        objective=job.objective,
        data=job.data,
        eval_data=job.eval_data,
        progress=progress or Progress(guided=guided),
        write_model=functools.partial(saved_model.write, task.model),
        on_checkpoint=record.write,
    )
    devices.describe(task.batch_size)
    loop.check_memory()
    if progress is None and calibrates:
        calibrate(
            task.model,
            task.calibration_inputs(job.data, config.calibration_batches, guided=guided),
            only=slots(task.model).keys() & job.to_calibrate,
            guided=guided,
            progress=run / run_folder.CALIBRATION if devices.is_main_process() else None,
        )
    if loop.progress.step == 0:
        loop.start(keep=calibrates and config.steps > 0, stored=progress is not None)
    if devices.is_main_process():
        shutil.rmtree(run / run_folder.CALIBRATION, ignore_errors=True)
    loop.finish()
    return task.model


def _starting_model(config: TrainConfig) -> Model:
    source = str(config.model)
    if source.startswith(NEW):
        return create(source.removeprefix(NEW), config.architecture, seed=config.seed)
    if config.architecture:
        raise InputError(
            f"`architecture` is for models that start as `{NEW}FAMILY`, and {source} has its own"
        )
    return as_model(source)


def _recipe(model: Model, config: TrainConfig) -> Recipe:
    recipe = recipe_of(model) if config.recipe is None else resolve(config.recipe, model)
    present = set(_formats(model).values())
    refines = (
        config.distill in (None, 1)
        and config.calibrate is not False
        and not str(config.model).startswith(NEW)
    )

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


def _newly_quantized(before: Model, after: Model) -> Collection[str]:
    """The weights and sites that have a format which they did not have."""
    old = _formats(before)
    return {path for path, format in _formats(after).items() if format not in (None, old[path])}


def _formats(model: Model) -> dict[str, Format | None]:
    weights = {path: slot.format for path, slot in slots(model).items()}
    return weights | {path: site.format for path, site in sites(model).items()}


def _objective(config: TrainConfig, model: Model, teacher: Model | None, newly_quantized: bool) -> Objective:
    distill = float(teacher is not None) if config.distill is None else config.distill
    if isinstance(model, SpeechModel) and not model.has_head and distill < 1:
        raise InputError(
            "there is nothing to learn: a bare encoder has no task loss. Give --teacher, or a narrower "
            "--recipe to distil from the encoder as loaded, or --head-from CHECKPOINT to train on transcripts"
        )
    if distill == 1 and config.teacher is None and teacher is not None and not newly_quantized:
        raise InputError(
            "there is nothing to learn: the model would be its own teacher; give --teacher or --recipe"
        )
    if distill and teacher is None:
        raise InputError("a model with random weights needs --teacher to distil from")
    return Objective(distill=distill, hidden_weight=config.hidden_weight)


def _describe(objective: Objective) -> str:
    if objective.distill == 1:
        return "distillation alone (--distill 0 trains on the data's own labels)"
    return (
        f"{objective.distill:.0%} distillation and the data's labels"
        if objective.distill
        else "the data's labels"
    )
