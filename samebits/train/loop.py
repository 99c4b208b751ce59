"""A stage of optimizer steps, with logging, evaluation and checkpoints between them."""

import dataclasses
import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import jax
import numpy as np

from samebits import progress as bars
from samebits.errors import InputError, RunError
from samebits.tasks.base import Metrics
from samebits.train import code_changes, devices, signals
from samebits.train.batches import Batches
from samebits.train.evaluation import Evaluator
from samebits.train.events import Events
from samebits.train.progress import Progress
from samebits.train.stages import Steps
from samebits.train.stepper import Stepper, StepResult
from samebits.train.store import Store

_log = logging.getLogger(__name__)

OnStep = Callable[[int, Metrics], object]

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
    end: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """The fields of `TrainConfig` that say what happens at which step."""

    steps: int
    accumulate: int
    eval_every: int
    save_every: int


@dataclasses.dataclass(kw_only=True)
class StepLoop:
    """Takes the stepper's model from `progress.step` to the end of the stage, and saves it there."""

    stage: Steps
    options: LoopOptions
    stepper: Stepper
    batches: Batches
    learning_rates: np.ndarray | None
    """For the log, by the number of finished updates."""
    progress: Progress
    store: Store
    evaluator: Evaluator
    on_step: OnStep | None

    def __post_init__(self) -> None:
        self._running: deque[StepResult] = deque()
        self._bad_streak = 0
        self._first_loss: float | None = None
        self._first_codes: dict[str, np.ndarray] = {}
        self._events = Events(None, 0)

    def run(self) -> None:
        progress, stepper = self.progress, self.stepper
        if self.stage.quantized:
            self._first_codes = self.store.first_codes(stepper.model, anew=progress.step == self.stage.start)
        if progress.step:
            stepper.start(*self.store.optimizer(stepper.model, stepper.step.state))
        self._events = self.store.events(progress.step + 1)
        with closing(self._events), signals.deferred():
            # The run may have been stopped in the evaluation that followed its last step.
            if self._due(progress.step).evaluation and self.evaluator.lacks(quantized=self.stage.quantized):
                self._evaluate()
            if progress.step == self.stage.stop:
                self._save()
            self._take_steps()

    def _take_steps(self) -> None:
        """The host starts steps ahead of the device, and reads their results some steps later."""
        progress, stop, each = self.progress, self.stage.stop, self.options.accumulate
        ahead = _STEPS_AHEAD if self.stepper.step.options.device.is_accelerator else 0
        first, running = progress.step, self._running
        with (
            closing(self.batches.iterate(first * each, stop * each)) as batches,
            bars.bar("Training", self.options.steps, first) as show,
        ):
            for step in range(first + 1, stop + 1):
                with self._saving_on_failure():
                    passes = [next(batches) for _ in range(each)]
                    running.append(self.stepper(step - 1, passes))
                if not ahead:  # A signal that comes during this step then makes it the last.
                    jax.block_until_ready(running[-1])
                due = self._due(step)
                while len(running) > (1 if any(due) else ahead):
                    self._notify(self._finish_step())
                if any(due):
                    self.stepper.sync()
                    metrics = self._finish_step(count_codes=due.code_count)
                    scores = self._evaluate() if due.evaluation else {}
                    # A checkpoint in the middle of a bad streak would replace the last good one.
                    if due.end or (due.checkpoint and not self._bad_streak):
                        self._save()
                    self._notify(metrics | {f"eval_{name}": x for name, x in scores.items()})
                bars.advance((step - first) / (stop - first))
                show(progress.step, "" if progress.loss is None else f"loss {progress.loss:.4g}")
                if due.end and step < stop:
                    raise signals.Stopped

    def _due(self, step: int) -> _Due:
        options, last = self.options, step == self.stage.stop
        counts = last or step % max(-(-options.steps // _CODE_COUNTS), _CODE_COUNTS) == 0
        # Asking the other processes waits for the devices.
        asks = jax.process_count() == 1 or step % _STEPS_BETWEEN_POLLS == 0
        return _Due(
            code_count=counts and bool(self._first_codes),
            evaluation=self.evaluator.data is not None and (last or step % options.eval_every == 0),
            checkpoint=step % options.save_every == 0,
            end=last or (asks and devices.any_process(signals.requested())),
        )

    def _evaluate(self) -> Metrics:
        step, stage = self.progress.step, self.stage
        with self._saving_on_failure(), signals.deferred(jax.process_count() > 1):
            scores = self.evaluator.evaluate(
                self.stepper.model, step, quantized=stage.quantized, is_last=step == stage.stop
            )
        self._events.add("eval", scores, step)
        return scores

    def _save(self) -> None:
        """The stage's last step is pending until it has been evaluated and, after float steps, rounded."""
        is_complete = self.stage.quantized and not self.evaluator.lacks(quantized=True)
        pending = self.progress.step == self.stage.stop and not is_complete
        last = self.store.last_checkpoint()
        if last is None or (last.step, last.pending) != (self.progress.step, pending):
            self.store.save(self.stepper.snapshot(), self.stepper.state, self.progress, pending=pending)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Around what a signal may stop at once, and around reading data, which may have vanished."""
        try:
            yield
        except (InputError, OSError, signals.Stopped) as error:
            if jax.process_count() > 1:  # The others would not join in the save.
                raise
            while self._running:
                self._notify(self._finish_step())
            if not self._bad_streak:
                self.stepper.sync()
                self._save()
            if isinstance(error, signals.Stopped):
                raise
            cause = str(error).partition("\n")[0]
            raise (InputError if isinstance(error, InputError) else RunError)(
                f"{cause}. {self.store.keeps()}; mend that, and run the same command to go on"
            ) from None

    def _finish_step(self, *, count_codes: bool = False) -> Metrics:
        """Waits for the oldest running step, adds it to the progress, and returns its scalars."""
        result = self._running.popleft().fetch()
        self.progress.step += 1
        self._bad_streak = 0 if result.applied else self._bad_streak + 1
        if not result.applied:
            self._count_bad_step()
            return {"loss": result.loss, "gradient_norm": result.gradient_norm}
        self._events.add("train", scalars := self._record_step(result, count_codes), self.progress.step)
        return scalars

    def _notify(self, metrics: Metrics) -> None:
        if self.on_step is not None:
            self.on_step(self.progress.step, dict(metrics))

    def _record_step(self, result: StepResult, count_codes: bool) -> Metrics:
        steps, progress = self.options.steps, self.progress
        progress.loss = result.loss if progress.loss is None else 0.9 * progress.loss + 0.1 * result.loss
        self._check_divergence(result.loss)
        scalars = {"loss": result.loss, "gradient_norm": result.gradient_norm}
        if self.learning_rates is not None:
            scalars["learning_rate"] = float(self.learning_rates[progress.step - progress.skipped_steps - 1])
        if count_codes:
            scalars["changed_codes"] = code_changes.share(self.stepper.model, self._first_codes)
            if progress.step == steps:
                _log.info("The steps changed %.2f%% of the codes.", 100 * scalars["changed_codes"])
        if count_codes or progress.step % -(-steps // (_CURVE_POINTS - _CODE_COUNTS)) == 0:
            progress.curve += ({"step": progress.step, **scalars},)
        return scalars

    def _check_divergence(self, loss: float) -> None:
        if self._first_loss is None:
            self._first_loss = loss
        if min(loss, self.progress.loss or 0) > _DIVERGED * max(abs(self._first_loss), 1):
            raise RunError(
                f"the run has diverged: its loss went from {self._first_loss:.3g} to {loss:.3g}; "
                f"{self.store.keeps()}. Start a new run with a lower --learning-rate"
            )

    def _count_bad_step(self) -> None:
        self.progress.skipped_steps += 1
        _log.warning("Step %d is skipped: its loss or gradient is not finite.", self.progress.step)
        if self._bad_streak >= min(_LONGEST_BAD_STREAK, max(self.options.steps - 1, 1)):
            raise RunError(
                f"{self._bad_streak} steps in a row were not finite; {self.store.keeps()}. "
                "Start a new run with a lower --learning-rate"
            )
