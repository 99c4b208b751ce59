"""Taking a run folder, new or unfinished, through its stages. Each begins and ends with a checkpoint."""

import contextlib
import dataclasses
import logging
import shutil
from pathlib import Path

from flax import nnx

from samebits import files, schema
from samebits import progress as bars
from samebits.errors import InputError, RunError
from samebits.layers.placement import sharded_weights
from samebits.machine import release_freed_memory
from samebits.storage import run_folder
from samebits.train import account, checkpoints, compilations, devices, migration, signals, store
from samebits.train.arguments import Inputs
from samebits.train.config import TrainConfig
from samebits.train.evaluation import Evaluator
from samebits.train.job import Job
from samebits.train.loop import LoopOptions, OnStep, StepLoop
from samebits.train.preparation import prepare
from samebits.train.progress import Progress, read_progress
from samebits.train.record import RunRecord
from samebits.train.stages import Calibrate, Stage, Steps

_log = logging.getLogger(__name__)

_STEPS_IN_A_CALIBRATION_BATCH = {True: 2.5, False: 1.5}
"""For the estimate of the time: what a batch of calibration costs, by whether it is guided."""


def train(config: TrainConfig, inputs: Inputs, on_step: OnStep | None, *, spare: int | None = None) -> Job:
    """See `samebits.finetune`. With `spare`, that many examples are set aside, and the caller scores."""
    run_folder.check_place(folder := files.as_path(config.out, "out"))
    if isinstance(inputs.model, str) and Path(inputs.model).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{config.out}: holds the model to start from; choose another --out")
    devices.join(asked=config.distributed)
    try:
        with signals.stopping_on_signals(), sharded_weights(devices.mesh_of_this_host()):
            job = prepare(config, inputs, spare or 0)
            with run_folder.locked(folder) if devices.is_main_process() else contextlib.nullcontext():
                devices.barrier("locked")
                with store.naming_a_full_disk(folder):
                    _train_in(folder, job, on_step, scores=spare is None)
                devices.barrier("finished")
    except signals.Stopped:
        last = run_folder.last_checkpoint(folder)
        saved = "" if last is None else f" and saved at step {last.step}"
        raise RunError(f"stopped{saved}; run the same command to go on") from None
    return job


def _train_in(folder: Path, job: Job, on_step: OnStep | None, *, scores: bool) -> None:
    record, last = RunRecord(folder, job), run_folder.last_checkpoint(folder)
    progress = None if last is None else read_progress(last.folder)
    outdated = progress is not None and migration.lacks_guided_rounding(progress, job.stages)
    if last is not None and not outdated:
        checkpoints.restore_model(folder, last.folder, job.task.model)
    devices.barrier("read")
    if last is not None and outdated:
        if devices.is_main_process():
            shutil.rmtree(last.folder)
        last = progress = None
    stages = _remaining(job.stages, last)
    if progress is not None and not stages:
        _log.info("%s has finished already, at step %d.", folder, progress.step)
        record.write(progress)
        return
    if progress is not None:
        progress = migration.current_progress(progress, job.stages)
        record.note_resumption(progress.step)
    record.write(progress, pending=last is not None and last.pending)
    account.before(job, stages, progress)
    devices.barrier("recorded")
    with compilations.kept_by_each_process(folder), store.opened(folder, record) as opened:
        runner = _Runner(job, progress or Progress.new(), opened, on_step)
        if last is None and scores:
            record.note_first_scores(account.first_scores(job))
        runner.run(stages, has_checkpoint=last is not None)
    if scores:
        account.after(job, folder, runner.progress, record.first_scores)


def _remaining(stages: tuple[Stage, ...], last: run_folder.Checkpoint | None) -> list[Stage]:
    def is_done(stage: Stage) -> bool:
        end = stage.stop if isinstance(stage, Steps) else stage.step
        return last is not None and (last.step > end or (last.step == end and not last.pending))

    return [stage for stage in stages if not is_done(stage)]


@dataclasses.dataclass
class _Runner:
    job: Job
    progress: Progress
    store: store.Store
    on_step: OnStep | None

    def __post_init__(self) -> None:
        job = self.job
        rounds_last = bool(job.stages) and isinstance(job.stages[-1], Calibrate)
        self._evaluator = Evaluator(
            job.task, job.eval_data, job.objective, self.progress, self.store, rounds_last=rounds_last
        )

    def run(self, stages: list[Stage], *, has_checkpoint: bool) -> None:
        # A first calibration starts from the model's own files, whose hash the record has.
        if not has_checkpoint and not (stages and isinstance(stages[0], Calibrate)):
            in_float = any(isinstance(stage, Steps) and not stage.quantized for stage in stages)
            self._evaluator.evaluate(self.job.task.model, 0, quantized=not in_float)
            self.store.save(self.job.task.model, None, self.progress, pending=False)
        costs = list(map(self._cost, stages))
        with bars.whole():
            for stage, cost in zip(stages, costs, strict=True):
                with bars.part(cost / max(sum(costs), 1)), signals.deferred(False):
                    self._take_steps(stage) if isinstance(stage, Steps) else self._calibrate(stage)
                self.store.tidy()
                release_freed_memory()

    def _cost(self, stage: Stage) -> float:
        """In batches of training."""
        if isinstance(stage, Steps):
            return (stage.stop - max(stage.start, self.progress.step)) * self.job.config.accumulate
        return stage.batches * _STEPS_IN_A_CALIBRATION_BATCH[stage.guided]

    def _take_steps(self, stage: Steps) -> None:
        job = self.job
        if self.progress.step == 0 and isinstance(job.stages[0], Calibrate):
            self.store.write_model(run_folder.START, job.task.model)
        StepLoop(
            stage=stage,
            options=schema.select(LoopOptions, job.config),
            stepper=job.stepper(quantized=stage.quantized),
            batches=job.batches,
            learning_rates=job.learning_rates,
            progress=self.progress,
            store=self.store,
            evaluator=self._evaluator,
            on_step=self.on_step,
        ).run()

    def _calibrate(self, stage: Calibrate) -> None:
        """The optimizer's state waits on the disk meanwhile, and then goes into the new checkpoint."""
        job, model, better = self.job, self.job.task.model, self._evaluator.better_float_step()
        if better is not None:
            _log.info("Step %d was better than the last, so it is calibrated too.", better)
            self.store.read_model(run_folder.BEST_IN_FLOAT, best := nnx.clone(model))
            with bars.part(0.5):
                job.calibrate(best, stage, self.store.calibration_progress)
            self._evaluator.evaluate(best, better, quantized=True)
            del best
        stepper = job.stepper() if stage.step else None
        if stepper is not None and job.config.ema_decay and stage != job.stages[-1]:
            # The steps go on from the parameters. Only a run that ends here ships their moving average.
            stepper.start(*self.store.optimizer(model, stepper.step.state))
            stepper.sync(average=False)
        with bars.part(1 if better is None else 0.5):
            job.calibrate(model, stage, self.store.calibration_progress)
        self._evaluator.evaluate(model, stage.step, quantized=True)
        if stepper is None:
            return self.store.save(model, None, self.progress, pending=False)
        stepper = job.stepper()
        stepper.start(self.store.optimizer(model, stepper.step.state)[0])
        return self.store.save(stepper.snapshot(), stepper.state, self.progress, pending=False)
