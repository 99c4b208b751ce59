"""Taking a run folder, new or unfinished, to its last step."""

import contextlib
import logging
import shutil
from pathlib import Path

import jax
from flax import nnx

from samebits import files, schema
from samebits.errors import InputError
from samebits.layers.placement import sharded_weights
from samebits.storage import run_folder
from samebits.tasks.base import Objective
from samebits.train import checkpoints, devices
from samebits.train.arguments import Inputs
from samebits.train.config import TrainConfig
from samebits.train.job import Job, prepare
from samebits.train.loop import LoopOptions, OnStep, Trainer
from samebits.train.progress import Progress, read_progress
from samebits.train.record import RunRecord

_log = logging.getLogger(__name__)


def train(config: TrainConfig, inputs: Inputs, on_step: OnStep | None) -> nnx.Module:
    """See `samebits.finetune`."""
    run_folder.check_place(folder := files.as_path(config.out, "out"))
    if isinstance(inputs.model, str) and Path(inputs.model).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{config.out}: holds the model to start from; choose another --out")
    devices.join(asked=config.distributed)
    with sharded_weights(devices.mesh_of(jax.local_devices())):
        job = prepare(config, inputs)
        with run_folder.locked(folder) if devices.is_main_process() else contextlib.nullcontext():
            devices.barrier("locked")
            _train_in(folder, job, on_step)
            devices.barrier("finished")
    return job.task.model


def _train_in(folder: Path, job: Job, on_step: OnStep | None) -> None:
    config = job.config
    record = RunRecord(
        folder, config, job.contents, skipped_rows=job.data.skipped, calibrated=bool(job.to_calibrate)
    )
    progress = read_progress(folder)
    # Format version 1 stored step 0 before its guided rounding.
    outdated = (
        progress is not None and job.guided and not progress.guided and progress.step == 0 < config.steps
    )
    progress = None if outdated else progress
    if progress is not None:
        checkpoints.restore_model(folder, progress.step, job.task.model)
    devices.barrier("read")
    if outdated and devices.is_main_process():
        shutil.rmtree(run_folder.model_at(folder, 0).parent)
    if progress is not None and progress.step >= config.steps:
        _log.info("%s has finished already, at step %d.", folder, progress.step)
        record.write(progress)
        return
    if progress is not None:
        record.note_resumption(progress.step)
        _log.info("Resuming at step %d.", progress.step)
    record.write(progress)
    _log.info("Training on %d examples by %s.", len(job.data.examples), _describe(job.objective))
    devices.describe(job.task.batch_size)
    if config.steps:
        job.check_memory()
    devices.barrier("recorded")
    with checkpoints.writer(folder, record.write) as writer:
        trainer = Trainer(
            folder=folder,
            job=job,
            options=schema.select(LoopOptions, config),
            progress=progress or Progress(guided=job.guided),
            writer=writer,
            on_step=on_step,
        )
        if trainer.progress.step == 0:
            trainer.start(stored=progress is not None)
        trainer.train()


def _describe(objective: Objective) -> str:
    if objective.distill == 1:
        return "distillation alone (--distill 0 trains on the data's own labels)"
    rest = "the data's labels" if objective.user_loss is None else "your loss"
    return f"{objective.distill:.0%} distillation and {rest}" if objective.distill else rest
