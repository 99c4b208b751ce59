"""The training loop: data order, steps, evaluation, checkpoints and signals."""

import dataclasses
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from samebits import files
from samebits.errors import RunError
from samebits.train import checkpoints, folder
from samebits.train.checkpoints import Progress
from samebits.train.config import TrainConfig
from samebits.train.progress import bar
from samebits.train.step import Stepper, rate_factor
from samebits.train.task import Batch, Dataset, Metrics, Objective, Task

_log = logging.getLogger(__name__)

_LONGEST_BAD_STREAK = 10


@dataclasses.dataclass(kw_only=True)
class Loop:
    """Takes `task.model` from `progress.step` to `config.steps`."""

    run: Path
    config: TrainConfig
    task: Task
    objective: Objective
    data: Dataset
    eval_data: Dataset | None
    progress: Progress
    write_model: Callable[[Path], None]
    on_checkpoint: Callable[[Progress], None]

    def start(self) -> None:
        """Scores and stores step 0."""
        self._evaluate()
        self._save(None)

    def finish(self) -> None:
        from tensorboardX import SummaryWriter

        config, progress = self.config, self.progress
        if progress.step >= config.steps:
            return
        stepper = Stepper(self.task.model, self.task.teacher, self.task.loss, self.objective, config)
        stepper.optimizer_state = checkpoints.read_optimizer(self.run, progress.step, stepper.optimizer_state)
        streak = 0
        with (
            closing(SummaryWriter(str(self.run / folder.LOGS), purge_step=progress.step + 1)) as events,
            closing(self._batches()) as batches,
            _deferred_signals() as stop,
            bar("Training", config.steps, progress.step) as show,
        ):
            while progress.step < config.steps:
                result = stepper(progress.step, [next(batches) for _ in range(config.accumulate)])
                rate = config.learning_rate * rate_factor(progress.step, config)
                progress.step += 1
                streak = 0 if result.applied else streak + 1
                if result.applied:
                    progress.loss = (
                        result.loss if progress.loss is None else 0.9 * progress.loss + 0.1 * result.loss
                    )
                    scalars = {
                        "loss": result.loss,
                        "gradient_norm": result.gradient_norm,
                        "learning_rate": rate,
                    }
                    _write_events(events, "train", scalars, progress.step)
                    show(progress.step, f"loss {progress.loss:.4g}")
                else:
                    self._count_bad_step(streak)
                last = progress.step == config.steps
                if last or progress.step % config.eval_every == 0:
                    _write_events(events, "eval", self._evaluate(), progress.step)
                # A checkpoint in the middle of a bad streak would replace the last good one.
                if last or stop.is_set() or (progress.step % config.save_every == 0 and not streak):
                    self._save(stepper.optimizer_state)
                    if stop.is_set() and not last:
                        raise RunError(
                            f"stopped and saved at step {progress.step}; run the same command to go on"
                        )

    def _count_bad_step(self, streak: int) -> None:
        self.progress.skipped_steps += 1
        _log.warning("Step %d is skipped: its loss or gradient is not finite.", self.progress.step)
        if streak >= min(_LONGEST_BAD_STREAK, max(self.config.steps - 1, 1)):
            raise RunError(
                f"{streak} steps in a row were not finite; {self.run} keeps step "
                f"{folder.checkpoint_steps(self.run)[-1]}. Start a new run with a lower --learning-rate"
            )

    def _batches(self) -> Any:
        """Each batch depends on the seed and its number alone, so a resumed run sees the same ones."""
        import grain

        config, size = self.config, self.task.batch_size
        order = grain.MapDataset.range(len(self.data.examples)).shuffle(seed=config.seed).repeat()

        def batch(number: int) -> Batch:
            examples = [self.data.examples[order[number * size + row]] for row in range(size)]  # type: ignore[index]
            augment = np.random.default_rng([config.seed, number]) if config.augment else None
            return self.task.batch(examples, self.objective, augment)

        numbers = grain.MapDataset.range(
            self.progress.step * config.accumulate, config.steps * config.accumulate
        )
        return iter(
            numbers.map(batch).to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2))
        )

    def _evaluate(self) -> Metrics:
        if self.eval_data is None:
            return {}
        progress, metrics = self.progress, self.task.evaluate(self.eval_data)
        shown = (f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, float))
        _log.info("Step %d: %s", progress.step, ", ".join(shown))
        best = min((self._score(earlier) for earlier in progress.evaluations), default=np.inf)
        progress.evaluations += ({"step": progress.step, **metrics},)
        if self._score(metrics) < best or progress.best_step is None:
            progress.best_step = progress.step
            with files.staged(self.run / folder.BEST) as new:
                self.write_model(new)
        return metrics

    def _score(self, metrics: Metrics) -> float:
        """The training objective, as far as the evaluation data gives it. Lower is better."""
        distance = metrics.get("kl", metrics.get("state_error"))
        terms = (
            (self.objective.distill, distance),
            (1 - self.objective.distill, metrics.get("loss", metrics.get("wer"))),
        )
        score = sum(share * value for share, value in terms if share and value is not None)
        return score if np.isfinite(score) else np.inf

    def _save(self, optimizer_state: Any | None) -> None:
        checkpoints.save(self.run, self.progress, self.write_model, optimizer_state)
        self.on_checkpoint(self.progress)


def _write_events(events: Any, group: str, scalars: Metrics, step: int) -> None:
    for name, value in scalars.items():
        if isinstance(value, float):
            events.add_scalar(f"{group}/{name}", value, step)


@contextmanager
def _deferred_signals() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM only sets the event. A second one acts as usual."""
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    usual = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def handle(*_: object) -> None:
        stop.set()
        restore()

    for number in numbers:
        signal.signal(number, handle)
    try:
        yield stop
    finally:
        restore()
