"""The training loop: steps, with logging, evaluation and checkpoints between them."""

import dataclasses
import logging
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from samebits import output
from samebits.errors import InputError, RunError
from samebits.progress import bar
from samebits.storage import run_folder, saved_model
from samebits.tasks.base import Metrics
from samebits.train import checkpoints, code_changes, devices
from samebits.train.events import Events
from samebits.train.job import Job
from samebits.train.progress import Progress
from samebits.train.signals import deferred_signals
from samebits.train.stepper import Stepper, StepResult

_log = logging.getLogger(__name__)

OnStep = Callable[[int, Metrics], object]
Log = Callable[[str, Metrics], None]

_LONGEST_BAD_STREAK = 10
_DIVERGED = 1000
"""How many times its first value the smoothed loss may reach."""
_CURVE_POINTS, _CODE_COUNTS = 500, 10
_STEPS_AHEAD, _STEPS_BETWEEN_POLLS = 3, 10


class _Due(NamedTuple):
    """What follows a step. For any of these, the loop waits for the device."""

    code_count: bool
    evaluation: bool
    checkpoint: bool
    quantizing: bool
    end: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """The fields of `TrainConfig` that say what happens at which step."""

    steps: int
    accumulate: int
    quantize_from: int
    eval_every: int
    save_every: int


@dataclasses.dataclass(kw_only=True)
class Trainer:
    """Takes the job's model from `progress.step` to `options.steps`. Of several processes, one writes."""

    folder: Path
    job: Job
    options: LoopOptions
    progress: Progress
    writer: checkpoints.Writer
    on_step: OnStep | None
    _bad_streak: int = 0
    _first_loss: float | None = None

    def start(self, *, stored: bool) -> None:
        """Makes step 0, unless it is `stored`: calibrates the model, scores it and saves it."""
        if not self.options.quantize_from:
            if not stored:
                self.job.calibrate(self._calibration_folder())
            if self.job.to_calibrate and self.options.steps:
                self._write_model(run_folder.START)
        if not stored:
            self._evaluate()
            self.writer.save(self.job.task.model, None, self.progress)
        if not self.options.quantize_from:
            self._forget_calibration()

    def train(self) -> None:
        """The host starts steps ahead of the device, and reads their results some steps later."""
        options, progress = self.options, self.progress
        if progress.step >= options.steps:
            return
        first_codes, stepper = self._first_codes(), self._restored_stepper()
        ahead = _STEPS_AHEAD if stepper.step.options.device.is_accelerator else 0
        running: deque[StepResult] = deque()
        numbers = progress.step * options.accumulate, options.steps * options.accumulate
        with (
            self._events() as log,
            closing(self.job.batches.iterate(*numbers)) as batches,
            deferred_signals() as signalled,
            bar("Training", options.steps, progress.step) as show,
        ):
            for step in range(progress.step + 1, options.steps + 1):
                with self._saving_on_failure(stepper, running, log):
                    passes = [next(batches) for _ in range(options.accumulate)]
                running.append(stepper(step - 1, passes))
                if not ahead:  # A signal that comes during this step then makes it the last.
                    jax.block_until_ready(running[-1])
                due = self._due(step, signalled.is_set())
                while len(running) > (1 if any(due) else ahead):
                    self._notify(self._finish_step(running.popleft().fetch(), log, {}))
                if any(due):
                    if due.quantizing:
                        stepper = self._start_quantizing(stepper, is_last=step == options.steps)
                    stepper.sync()
                    metrics = self._finish_step(
                        running.popleft().fetch(), log, first_codes if due.code_count else {}
                    )
                    with self._saving_on_failure(stepper, running, log):
                        log("eval", scores := self._evaluate() if due.evaluation else {})
                    # A checkpoint in the middle of a bad streak would replace the last good one.
                    if due.end or (due.checkpoint and not self._bad_streak):
                        self.writer.save(stepper.snapshot(), stepper.state, progress)
                    self._notify(metrics | {f"eval_{name}": x for name, x in scores.items()})
                show(progress.step, "" if progress.loss is None else f"loss {progress.loss:.4g}")
                if due.end and step < options.steps:
                    raise RunError(f"stopped and saved at step {step}; run the same command to go on")
        self._forget_calibration()

    def _due(self, step: int, signalled: bool) -> _Due:
        options = self.options
        last = step == options.steps
        # Asking the other processes waits for the devices.
        asks = jax.process_count() == 1 or step % _STEPS_BETWEEN_POLLS == 0
        return _Due(
            code_count=last or step % max(-(-options.steps // _CODE_COUNTS), _CODE_COUNTS) == 0,
            evaluation=last or (step % options.eval_every == 0 and self.job.eval_data is not None),
            checkpoint=step % options.save_every == 0,
            quantizing=step == options.quantize_from,
            end=last or (asks and devices.any_process(signalled)),
        )

    def _finish_step(self, result: StepResult, log: Log, first_codes: dict[str, np.ndarray]) -> Metrics:
        self.progress.step += 1
        self._bad_streak = 0 if result.applied else self._bad_streak + 1
        if not result.applied:
            self._count_bad_step(self._bad_streak)
            return {"loss": result.loss, "gradient_norm": result.gradient_norm}
        log("train", scalars := self._record_step(result, first_codes))
        return scalars

    def _notify(self, metrics: Metrics) -> None:
        if self.on_step is not None:
            self.on_step(self.progress.step, dict(metrics))

    def _restored_stepper(self) -> Stepper:
        step, model = self.progress.step, self.job.task.model
        stepper = self.job.stepper(quantized=step >= self.options.quantize_from)
        if step:
            stepper.start(*checkpoints.restore_optimizer(self.folder, step, model, stepper.step.state))
        return stepper

    def _start_quantizing(self, in_float: Stepper, *, is_last: bool) -> Stepper:
        """Ends the float steps. The optimizer's state goes on, or else the moving average is calibrated."""
        _log.info("Step %d: the quantizer is on from here.", self.options.quantize_from)
        in_float.sync(average=is_last)
        self.job.fit_formats()
        self.job.calibrate(self._calibration_folder())
        stepper = self.job.stepper(quantized=True)
        stepper.start(in_float.state.optimizer)
        return stepper

    def _calibration_folder(self) -> Path | None:
        return self.folder / run_folder.CALIBRATION if devices.is_main_process() else None

    def _forget_calibration(self) -> None:
        """Deletes calibration's own progress, once a checkpoint holds its result."""
        if (folder := self._calibration_folder()) is not None and folder.exists():
            self.writer.manager.wait_until_finished()
            shutil.rmtree(folder, ignore_errors=True)

    def _first_codes(self) -> dict[str, np.ndarray]:
        path = self.folder / run_folder.CODE_SAMPLE
        if self.progress.step:
            return code_changes.read(path) if path.is_file() else {}
        codes = code_changes.sample(self.job.task.model)
        if devices.is_main_process():
            code_changes.write(path, codes)
        return codes

    def _record_step(self, result: StepResult, first_codes: dict[str, np.ndarray]) -> Metrics:
        """Adds a finished step to the progress, and returns its scalars."""
        steps, progress = self.options.steps, self.progress
        progress.loss = result.loss if progress.loss is None else 0.9 * progress.loss + 0.1 * result.loss
        self._check_divergence(result.loss)
        scalars = {"loss": result.loss, "gradient_norm": result.gradient_norm}
        if (rates := self.job.learning_rates) is not None:
            scalars["learning_rate"] = float(rates[progress.step - progress.skipped_steps - 1])
        if first_codes:
            scalars["changed_codes"] = code_changes.share(self.job.task.model, first_codes)
            if progress.step == steps:
                _log.info("The steps changed %.2f%% of the codes.", 100 * scalars["changed_codes"])
        if first_codes or progress.step % -(-steps // (_CURVE_POINTS - _CODE_COUNTS)) == 0:
            progress.curve += ({"step": progress.step, **scalars},)
        return scalars

    def _check_divergence(self, loss: float) -> None:
        if self._first_loss is None:
            self._first_loss = loss
        if min(loss, self.progress.loss or 0) > _DIVERGED * max(abs(self._first_loss), 1):
            raise RunError(
                f"the run has diverged: its loss went from {self._first_loss:.3g} to {loss:.3g}; "
                f"{self.folder} keeps step {self.writer.manager.latest_step()}. "
                "Start a new run with a lower --learning-rate"
            )

    @contextmanager
    def _events(self) -> Iterator[Log]:
        folder = self.folder / run_folder.LOGS if devices.is_main_process() else None
        with closing(Events(folder, self.progress.step + 1)) as events:
            yield lambda group, scalars: events.add(group, scalars, self.progress.step)

    @contextmanager
    def _saving_on_failure(self, stepper: Stepper, running: deque[StepResult], log: Log) -> Iterator[None]:
        """Around the reading of data, which may have vanished since it was checked."""
        try:
            yield
        except (InputError, OSError) as error:
            if jax.process_count() > 1:  # The others would not join in the save.
                raise
            while running:
                self._notify(self._finish_step(running.popleft().fetch(), log, {}))
            self.writer.manager.wait_until_finished()
            if not self._bad_streak and self.progress.step != self.writer.manager.latest_step():
                stepper.sync()
                self.writer.save(stepper.snapshot(), stepper.state, self.progress)
            cause = str(error).partition("\n")[0]
            raise (InputError if isinstance(error, InputError) else RunError)(
                f"{cause}. {self.folder} keeps step {self.writer.manager.latest_step()}; "
                "mend that, and run the same command to go on"
            ) from None

    def _count_bad_step(self, streak: int) -> None:
        self.progress.skipped_steps += 1
        _log.warning("Step %d is skipped: its loss or gradient is not finite.", self.progress.step)
        if streak >= min(_LONGEST_BAD_STREAK, max(self.options.steps - 1, 1)):
            raise RunError(
                f"{streak} steps in a row were not finite; {self.folder} keeps step "
                f"{self.writer.manager.latest_step()}. Start a new run with a lower --learning-rate"
            )

    def _evaluate(self) -> Metrics:
        job, progress = self.job, self.progress
        if job.eval_data is None:
            return {}
        metrics = job.task.evaluate_with(job.eval_data, job.objective.user_loss)
        shown = (f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, float))
        _log.info("Step %d: %s", progress.step, ", ".join(shown))
        best = min((self._score(earlier) for earlier in progress.evaluations), default=np.inf)
        progress.evaluations += ({"step": progress.step, **metrics},)
        if self._score(metrics) < best or progress.best_step is None:
            progress.best_step = progress.step
            self._write_model(run_folder.BEST)
        return metrics

    def _write_model(self, name: str) -> None:
        if devices.is_main_process():
            with output.staged(self.folder / name) as new:
                saved_model.write(self.job.task.model, new)

    def _score(self, metrics: Metrics) -> float:
        """The training objective, as far as the evaluation data gives it. Lower is better."""
        distill, distance = self.job.objective.distill, metrics.get("kl", metrics.get("state_error"))
        terms = ((distill, distance), (1 - distill, metrics.get("loss", metrics.get("wer"))))
        score = sum(share * value for share, value in terms if share and value is not None)
        return score if np.isfinite(score) else np.inf
