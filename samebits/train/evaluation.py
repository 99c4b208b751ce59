"""Scoring a run on its evaluation data, and keeping the best model."""

import copy
import logging
import math

from flax import nnx

from samebits.layers.dequantized import in_float
from samebits.storage import run_folder
from samebits.tasks.base import Dataset, Metrics, Objective, Task
from samebits.train.progress import Progress
from samebits.train.store import Store

_log = logging.getLogger(__name__)

_CLEARLY_BETTER = 0.99
"""An earlier float model is worth a calibration of its own if its score is under this share of the last's."""


def scores_of(model: nnx.Module, task: Task, data: Dataset, objective: Objective) -> Metrics:
    """Scores `model` with the task's teacher and settings."""
    task = copy.copy(task)
    task.model = model
    return task.evaluate_with(data, objective.user_loss)


def objective_value(metrics: Metrics, objective: Objective) -> float:
    """The training objective, as far as the scores give it. Lower is better."""
    distill, distance = objective.distill, metrics.get("kl", metrics.get("state_error"))
    terms = ((distill, distance), (1 - distill, metrics.get("loss", metrics.get("wer"))))
    value = sum(share * x for share, x in terms if share and x is not None)
    return value if math.isfinite(value) else math.inf


class Evaluator:
    """Adds evaluations to the progress. Without `data` it does nothing.

    `RUN/best` only ever gets a model that was rounded as the run's last one is. During float steps, the float
    model is scored. If `rounds_last`, the best of those waits for the calibration that ends the run.
    """

    def __init__(
        self,
        task: Task,
        data: Dataset | None,
        objective: Objective,
        progress: Progress,
        store: Store,
        *,
        rounds_last: bool,
    ) -> None:
        self._task, self.data, self._objective = task, data, objective
        self._progress, self._store, self._rounds_last = progress, store, rounds_last

    def lacks(self, *, quantized: bool) -> bool:
        """Whether the present step has yet to be evaluated."""
        return self.data is not None and self._progress.step not in self._values(quantized=quantized)

    def evaluate(self, model: nnx.Module, step: int, *, quantized: bool, is_last: bool = False) -> Metrics:
        if self.data is None:
            return {}
        metrics = scores_of(model if quantized else in_float(model), self._task, self.data, self._objective)
        shown = (f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, float))
        _log.info("Step %d%s: %s", step, "" if quantized else ", in float", ", ".join(shown))
        progress, earlier = self._progress, self._values(quantized=quantized)
        value = objective_value(metrics, self._objective)
        if quantized and (progress.best_step is None or value < earlier[progress.best_step]):
            self._store.write_model(run_folder.BEST, model)
            progress.best_step = step
        elif not quantized and self._rounds_last and not is_last and all(value < x for x in earlier.values()):
            self._store.write_model(run_folder.BEST_IN_FLOAT, model)
        progress.evaluations += ({"step": step, **metrics, **({} if quantized else {"weights": "float"})},)
        return metrics

    def better_float_step(self) -> int | None:
        """The step of the float model that is waiting, if it is clearly better than the present one."""
        values = self._values(quantized=False)
        if not self._rounds_last or (last := values.get(self._progress.step)) is None:
            return None
        best = min(values, key=values.__getitem__)
        return best if best != self._progress.step and values[best] < _CLEARLY_BETTER * last else None

    def _values(self, *, quantized: bool) -> dict[int, float]:
        return {
            entry["step"]: objective_value(entry, self._objective)
            for entry in self._progress.evaluations
            if ("weights" not in entry) == quantized
        }
