"""The training loop: data order, steps, evaluation, checkpoints and signals."""

import dataclasses
import functools
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from samebits import output
from samebits.errors import RunError
from samebits.progress import bar
from samebits.storage import run_folder
from samebits.tasks.base import Batch, Dataset, Metrics, Objective, Task
from samebits.train import checkpoints, code_changes, devices, memory
from samebits.train.checkpoints import Progress
from samebits.train.config import TrainConfig
from samebits.train.step import rate_factor
from samebits.train.stepper import Stepper, StepResult

_log = logging.getLogger(__name__)

_LONGEST_BAD_STREAK = 10
_CURVE_POINTS, _CODE_COUNTS = 500, 10


@dataclasses.dataclass(kw_only=True)
class Loop:
    """Takes `task.model` from `progress.step` to `config.steps`. Of several processes, one writes."""

    run: Path
    config: TrainConfig
    task: Task
    objective: Objective
    data: Dataset
    eval_data: Dataset | None
    progress: Progress
    write_model: Callable[[Path], None]
    on_checkpoint: Callable[[Progress], None]

    def check_memory(self) -> None:
        """Says what a step needs, and settles `config.remat`."""
        if self.progress.step < self.config.steps:
            step = self._stepper().step
            memory.check(step, lambda: self._batch(0))
            self.config = dataclasses.replace(self.config, remat=step.recompute)

    def start(self, *, keep: bool, stored: bool) -> None:
        """Scores and saves step 0, unless it is `stored`. With `keep`, a copy of it stays for good."""
        if keep:
            self._store(run_folder.START)
        if not stored:
            self._evaluate()
            self._save(None)

    def finish(self) -> None:
        config, progress = self.config, self.progress
        if progress.step >= config.steps:
            return
        first_codes, stepper, streak = self._first_codes(), self._stepper(), 0
        like, places = stepper.state.moments, stepper.moments_among_all()
        stepper.set_moments(checkpoints.read_optimizer(self.run, progress.step, like, places))
        with (
            self._events() as log,
            closing(self._batches()) as batches,
            _deferred_signals() as signalled,
            bar("Training", config.steps, progress.step) as show,
        ):
            while progress.step < config.steps:
                result = stepper(progress.step, [next(batches) for _ in range(config.accumulate)])
                progress.step += 1
                streak = 0 if result.applied else streak + 1
                last, stop = progress.step == config.steps, devices.any_process(signalled.is_set())
                counts = last or progress.step % max(-(-config.steps // _CODE_COUNTS), _CODE_COUNTS) == 0
                evaluates = last or progress.step % config.eval_every == 0
                # A checkpoint in the middle of a bad streak would replace the last good one.
                saves = last or stop or (progress.step % config.save_every == 0 and not streak)
                if counts or evaluates or saves:
                    stepper.sync()
                if result.applied:
                    log("train", self._note(result, first_codes if counts else {}))
                    show(progress.step, f"loss {progress.loss:.4g}")
                else:
                    self._count_bad_step(streak)
                if evaluates:
                    log("eval", self._evaluate())
                if saves:
                    self._save(stepper.state.moments)
                if stop and not last:
                    raise RunError(
                        f"stopped and saved at step {progress.step}; run the same command to go on"
                    )

    def _stepper(self) -> Stepper:
        task, mesh = self.task, devices.mesh_of(jax.devices(), self.task.batch_size)
        return Stepper(task.model, task.teacher, task.loss, self.objective, self.config, mesh)

    def _first_codes(self) -> dict[str, np.ndarray]:
        path = self.run / run_folder.CODE_SAMPLE
        if self.progress.step:
            return code_changes.read(path) if path.is_file() else {}
        codes = code_changes.sample(self.task.model)
        if devices.is_main_process():
            code_changes.write(path, codes)
        return codes

    def _note(self, result: StepResult, first_codes: dict[str, np.ndarray]) -> Metrics:
        """Adds a finished step to the progress, and returns its scalars."""
        config, progress = self.config, self.progress
        progress.loss = result.loss if progress.loss is None else 0.9 * progress.loss + 0.1 * result.loss
        rate = config.learning_rate * rate_factor(progress.step - 1, config)
        scalars = {"loss": result.loss, "gradient_norm": result.gradient_norm, "learning_rate": rate}
        if first_codes:
            scalars["changed_codes"] = code_changes.share(self.task.model, first_codes)
            if progress.step == config.steps:
                _log.info("The steps changed %.2f%% of the codes.", 100 * scalars["changed_codes"])
        if first_codes or progress.step % -(-config.steps // (_CURVE_POINTS - _CODE_COUNTS)) == 0:
            progress.curve += ({"step": progress.step, **scalars},)
        return scalars

    @contextmanager
    def _events(self) -> Iterator[Callable[[str, Metrics], None]]:
        from tensorboardX import SummaryWriter

        def log(group: str, scalars: Metrics) -> None:
            for name, value in scalars.items():
                if isinstance(value, float):
                    events.add_scalar(f"{group}/{name}", value, self.progress.step)

        place, step = str(self.run / run_folder.LOGS), self.progress.step
        with closing(
            SummaryWriter(place, purge_step=step + 1, write_to_disk=devices.is_main_process())
        ) as events:
            yield log

    def _count_bad_step(self, streak: int) -> None:
        self.progress.skipped_steps += 1
        _log.warning("Step %d is skipped: its loss or gradient is not finite.", self.progress.step)
        if streak >= min(_LONGEST_BAD_STREAK, max(self.config.steps - 1, 1)):
            raise RunError(
                f"{streak} steps in a row were not finite; {self.run} keeps step "
                f"{run_folder.checkpoint_steps(self.run)[-1]}. Start a new run with a lower --learning-rate"
            )

    @functools.cached_property
    def _order(self) -> Any:
        import grain

        return grain.MapDataset.range(len(self.data.examples)).shuffle(seed=self.config.seed).repeat()

    def _batch(self, number: int) -> Batch:
        """It depends on the seed and the number alone, so a resumed run sees the same ones."""
        config, size = self.config, self.task.batch_size
        examples = [self.data.examples[self._order[number * size + row]] for row in range(size)]
        augment = np.random.default_rng([config.seed, number]) if config.augment else None
        return self.task.batch(examples, self.objective, augment)

    def _batches(self) -> Any:
        import grain

        config = self.config
        numbers = grain.MapDataset.range(
            self.progress.step * config.accumulate, config.steps * config.accumulate
        )
        # A batch may run the teacher, and two threads that start collectives can wait for each other forever.
        threads = int(jax.device_count() == 1 or not self.objective.distill)
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        return iter(numbers.map(self._batch).to_iter_dataset(options))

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
            self._store(run_folder.BEST)
        return metrics

    def _store(self, name: str) -> None:
        if devices.is_main_process():
            with output.staged(self.run / name) as new:
                self.write_model(new)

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
