"""What a run prints: its plan before the work, and its results afterwards."""

import dataclasses
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from samebits.layers.apply import is_quantized
from samebits.layers.dequantized import in_float
from samebits.layers.summary import summarize
from samebits.models.base import Model
from samebits.storage import run_folder
from samebits.tasks.base import Dataset, Metrics, Objective
from samebits.train import devices, memory
from samebits.train.evaluation import scores_of
from samebits.train.job import Job
from samebits.train.progress import Progress
from samebits.train.stages import Calibrate, Stage, Steps

_log = logging.getLogger(__name__)

_SAMPLE_BATCHES = 2
_LABELS = {"kl": "KL from the teacher", "state_error": "Relative error of the outputs", "loss": "Loss"}


def before(job: Job, remaining: Sequence[Stage], progress: Progress | None) -> None:
    """Describes the data, the stages and the memory. It refuses what cannot fit, and settles `remat`."""
    held_out = f", and {job.held_out} more are held out for evaluation" if job.held_out else ""
    _log.info("Data: %s%s.", job.task.describe(job.data), held_out)
    for number, stage in enumerate(job.stages, start=1):
        _log.info("Stage %d: %s%s.", number, _in_words(stage, job), "" if stage in remaining else " (done)")
    if progress is not None:
        _log.info("Resuming at step %d.", progress.step)
    devices.describe(job.batch_size)
    if not memory.is_worth_estimating(job.task.model):
        return
    needs = []
    if steps := [stage for stage in remaining if isinstance(stage, Steps)]:
        step = job.stepper(quantized=steps[-1].quantized).step
        saves = steps[-1].stop > job.config.save_every
        needs.append(memory.fit_step(step, job.batches.one_of_each_shape(), saves=saves))
        job.config, job.recompute_above = (
            dataclasses.replace(job.config, remat=step.recompute),
            step.recompute_above,
        )
    for stage in (stage for stage in remaining if isinstance(stage, Calibrate) and stage.batches):
        batch, count = job.task.inputs(next(job.task.spread(job.data, 1))), _from_data(stage, job)
        count += stage.own_batches
        needs.append(memory.of_calibration(job.task.model, batch, count, guided=stage.guided))
    if needs:
        memory.announce(needs)


def _from_data(stage: Calibrate, job: Job) -> int:
    """How many batches calibration gets from the data."""
    return min(
        stage.batches - stage.own_batches, -(-len(job.task.buckets(job.data)[0].indices) // job.batch_size)
    )


def _in_words(stage: Stage, job: Job) -> str:
    if isinstance(stage, Calibrate):
        if not stage.batches:
            return "round the weights to the recipe's formats"
        own = f" and {stage.own_batches} of the model's own text" * bool(stage.own_batches)
        what = "activations' ranges" if stage.ranges_only else "rounding"
        return f"calibrate the {what} on {_from_data(stage, job)} batches of the data{own}" + (
            ", and learn the codes" * stage.learns_codes
        )
    steps, through = stage.stop - stage.start, stage.quantized and is_quantized(job.task.model)
    passes = f"{steps / job.steps_per_pass:.3g}"
    return (
        f"{_aim(job.objective, job.data)} {'through the quantizer' if through else 'in float'}: "
        f"{steps:,} steps, which make {passes} pass{'es' * (passes != '1')} over the data"
        + (f", at a peak rate of {job.config.learning_rate:g}" if job.optimizer is None else "")
    )


def _aim(objective: Objective, data: Dataset) -> str:
    if objective.distill == 1:
        return "imitate the teacher (--distill 0 would learn the data itself)"
    own = "the answers" if data.has_answers else "the data"
    aim = f"learn {own}" if objective.user_loss is None else "lower your loss"
    return f"{aim}, with {objective.distill:.0%} distillation," if objective.distill else aim


def _sample(job: Job) -> Dataset | None:
    """A little of the data, for a run whose own evaluations give no score from before its work."""
    first = job.stages[0] if job.stages else None
    if first is None or not _log.isEnabledFor(logging.INFO) or (job.eval_data and isinstance(first, Steps)):
        return None
    data = job.eval_data or job.data
    return data.only(job.task.spread_indices(data, _SAMPLE_BATCHES * job.task.buckets(data)[0].batch_size))


def first_scores(job: Job) -> Metrics:
    """Scores the model that the run starts from: plainly rounded if it distils, and otherwise in float."""
    if (sample := _sample(job)) is None:
        return {}
    model = job.task.model if job.objective.distill else in_float(job.task.model)
    return scores_of(model, job.task, sample, job.objective)


def after(job: Job, folder: Path, progress: Progress, first: Metrics) -> None:
    """Prints the score before and after the run, the size, and the command that exports the model."""
    if not _log.isEnabledFor(logging.INFO):
        return
    model, where = job.task.model, "the evaluation data" if job.config.eval_data else "the held-out data"
    if (sample := _sample(job)) is not None:
        last = scores_of(model, job.task, sample, job.objective)
        where = f"a sample of {where if job.eval_data else 'the training data'}"
    else:
        first, last = (progress.evaluations[index] if progress.evaluations else {} for index in (0, -1))
    names = ("kl", "state_error") if job.objective.distill == 1 else ("loss",)
    if name := next((name for name in names if name in first and name in last), None):
        _log.info("%s on %s: %.4g before, %.4g after.", _LABELS[name], where, first[name], last[name])
    _log.info("The weights take %.1f MB.", summarize(model).bytes / 1e6)
    if progress.best_step not in (None, progress.step):
        _log.info("Step %d scored better than the last, and is kept as the best.", progress.best_step)
        folder = folder / run_folder.BEST
    if isinstance(model, Model):
        _log.info("Next: samebits export %s --out DIR", shlex.quote(str(folder)))
