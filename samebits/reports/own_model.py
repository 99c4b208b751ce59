"""What a report finds about a run of a user's own model, which has no family to say how it is scored."""

from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from samebits.data import arrays
from samebits.data.rows import Source
from samebits.errors import InputError
from samebits.layers.apply import is_quantized
from samebits.layers.summary import summarize
from samebits.reports import weights
from samebits.reports.findings import Data, Findings
from samebits.reports.run import Run
from samebits.reports.stages import Stages
from samebits.storage import saved_model
from samebits.storage.loading import load
from samebits.storage.sources import ModelLike, copy_for_inference
from samebits.tasks.base import Dataset, Task, UserLoss, batch_loss
from samebits.tasks.options import DataOptions
from samebits.tasks.scores import Scores
from samebits.tasks.setup import task_for


class _OwnStages(Stages):
    def __init__(self, run: Run, model: nnx.Module, teacher: ModelLike | None) -> None:
        self._model = copy_for_inference(model)
        super().__init__(run, self.saved(run.last_model))
        if saved_model.fingerprint(self._model) == run.contents.get("model"):
            self.loaded = self._model
            self.original = None if is_quantized(self._model) else self._model
        else:
            self.notes.append(
                "The model that was given is not the one that the run began with, so that is left out."
            )
        self.teacher = self.original if teacher is None else copy_for_inference(teacher, "teacher")

    def saved(self, folder: Path) -> Any:
        return load(folder, into=nnx.clone(self._model))


def examine_own(
    run: Run,
    model: nnx.Module,
    source: Source | None,
    teacher: ModelLike | None,
    loss: UserLoss | None,
    options: DataOptions,
) -> Findings:
    lineup, data = _OwnStages(run, model, teacher), None
    if source is None:
        lineup.notes.append("There are no scores, because no data was given.")
    elif loss is None and lineup.teacher is None:
        raise InputError(f"{type(model).__name__} has no score of its own; give loss= or teacher=")
    else:
        dataset = task_for(lineup.last, None, options).read(source)
        data = Data(
            source,
            "training" if dataset.fingerprint == run.contents.get("data") else "given",
            options,
            dataset,
        )
    findings = Findings(
        run=run,
        family=type(model).__name__,
        modality=None,
        summary=summarize(lineup.last),
        compared=weights.compared_paths(lineup.last),
        data=data,
        command=None,
        reference=lineup.reference,
        notes=lineup.notes,
        outputs_note="There are no sample outputs for a model of your own.",
    )
    for stage, each in lineup.stages():
        findings.add_stage(stage, each, lineup.original)
        if data is not None:
            findings.scores[stage] = _scores(task_for(each, lineup.teacher, options), data.dataset, loss)
    return findings


def _scores(task: Task, dataset: Dataset, loss: UserLoss | None) -> Scores:
    """The user's loss is a batch's mean, so each row is a batch of its own."""
    sums = dict(task.example_scores(dataset).sums)
    if loss is not None:
        rows = (arrays.stack(examples) for examples, _ in task.in_order(dataset, 1))
        sums["own_loss"] = np.array([(batch_loss(loss, task.model, row), 1) for row in rows])
    return Scores(sums)
