"""Running every model of a report on the data, and gathering what the page shows."""

import dataclasses
import logging
import shlex
from pathlib import Path
from typing import Literal

from flax import nnx

from samebits.data.rows import Rows, Source
from samebits.errors import InputError
from samebits.layers.summary import Summary, summarize
from samebits.models.base import LanguageModel, Model
from samebits.reports import samples, weights
from samebits.reports.run import Run
from samebits.reports.stages import Lineup, Stage
from samebits.storage.run_folder import IN_MEMORY
from samebits.storage.sources import ModelLike
from samebits.tasks.base import Dataset, Task
from samebits.tasks.options import DataOptions
from samebits.tasks.scores import Scores
from samebits.tasks.setup import task_for

_log = logging.getLogger(__name__)

_TRAINING_SAMPLE = 64
"""Recordings or windows."""

Role = Literal["given", "evaluation", "training"]


@dataclasses.dataclass(frozen=True)
class Data:
    path: Source
    role: Role
    options: DataOptions
    dataset: Dataset


@dataclasses.dataclass(kw_only=True)
class Findings:
    run: Run
    family: str
    modality: str | None
    """None for a user's own model."""
    summary: Summary
    compared: list[str]
    """The weights that the page lists."""
    data: Data | None
    command: str | None
    """The `samebits eval` that gives the scores of the run's last step."""
    reference: str | None
    """In words, the model that KL is measured from."""
    notes: list[str]
    stages: list[Stage] = dataclasses.field(default_factory=list)
    scores: dict[Stage, Scores] = dataclasses.field(default_factory=dict)
    errors: dict[Stage, dict[str, float]] = dataclasses.field(default_factory=dict)
    outputs: list[samples.Sample] = dataclasses.field(default_factory=list)
    outputs_note: str = ""

    @property
    def is_speech(self) -> bool:
        return self.modality == "speech"

    def add_stage(self, stage: Stage, model: nnx.Module, original: nnx.Module | None) -> None:
        """Lists the stage, with the errors of its weights if there is a float model to compare them with."""
        self.stages.append(stage)
        if original is not None and stage.kind not in ("teacher", "float"):
            self.errors[stage] = weights.weight_errors(model, original, self.compared)


def examine(run: Run, path: Source | None, teacher: ModelLike | None, options: DataOptions) -> Findings:
    lineup = Lineup(run, teacher)
    last, notes = lineup.last, lineup.notes
    path, role, options = _chosen_data(run, path, options)
    task = task_for(last, lineup.teacher, options)
    lineup.share_head_and_tokenizer(replace_tokenizer=bool(options.tokenizer or run.config.tokenizer))
    data = _read(run, task, path, role, notes)
    findings = Findings(
        run=run,
        family=last.family,
        modality=last.modality,
        summary=summarize(last),
        compared=weights.compared_paths(last),
        data=data,
        command=None if data is None or isinstance(data.path, Rows) else _command(lineup, data),
        reference=lineup.reference,
        notes=notes,
    )
    prompts = samples.prompts_of(data.dataset.examples) if data and not findings.is_speech else []
    written = {}
    for stage, model in lineup.stages():
        _log.info("Measuring: %s.", stage.label.lower())
        findings.add_stage(stage, model, lineup.original)
        if data is not None:
            findings.scores[stage] = type(task)(model, lineup.teacher, task.options).example_scores(
                data.dataset
            )
        if isinstance(model, LanguageModel):
            written[stage] = [samples.continued(model, prompt) for prompt in prompts]
    if data is None:
        findings.outputs_note = "There are no sample outputs, because no data was scored."
    elif isinstance(last, LanguageModel):
        findings.outputs = samples.continuation_samples(last, prompts, written)
        if "tokenizer.json" not in last.assets:
            findings.outputs_note = (
                "Music is shown as the names of its notes, without their timing."
                if last.plays_music
                else "The model has no tokenizer, so these are token ids. Name one with --tokenizer."
            )
    else:
        _add_transcripts(findings, last, data.dataset)
    return findings


def _add_transcripts(findings: Findings, model: Model, dataset: Dataset) -> None:
    heard = {stage: scores.transcripts for stage, scores in findings.scores.items() if scores.transcripts}
    if heard:
        findings.outputs = samples.transcript_samples(dataset.examples, heard)
        if not dataset.labelled:
            findings.notes.append("The data has no transcripts, so there is no WER or loss.")
        return
    lack, flag = ("tokenizer", "--tokenizer") if model.has_head else ("head", "--head-from")
    findings.outputs_note = f"The model has no {lack}, so there are no transcripts. Name one with {flag}."
    findings.notes.append(f"The model has no {lack}, so there is no WER or loss. Name one with {flag}.")


def _chosen_data(run: Run, path: Source | None, options: DataOptions) -> tuple[Source, Role, DataOptions]:
    """The data, and the options with the run's own in place of those that are unset."""
    config = run.config
    options = dataclasses.replace(
        options,
        batch_size=options.batch_size or config.batch_size,
        sequence_length=options.sequence_length or config.sequence_length,
    )
    if path is not None:
        return path, "given", options
    limit, held_out = config.max_examples, run.source("eval_data")
    if held_out is None:
        limit = min(limit or _TRAINING_SAMPLE, _TRAINING_SAMPLE)
    options = dataclasses.replace(
        options,
        max_examples=options.max_examples or limit,
        skip_bad_rows=options.skip_bad_rows or config.skip_bad_rows,
    )
    return Path(str(held_out or run.source("data"))), "evaluation" if held_out else "training", options


def _read(run: Run, task: Task, path: Source, role: Role, notes: list[str]) -> Data | None:
    """Data that the caller named has to be good. The run's own is left out if it no longer is."""
    try:
        if str(path) == IN_MEMORY:
            raise InputError("A script gave it as rows in memory")
        dataset = task.read(path)
    except InputError as error:
        if role == "given":
            raise
        note = f"There are no scores, because the run's {role} data cannot be read; name it with --data."
        _log.warning("%s %s", note, error)
        notes.append(f"{note} {error}.")
        return None
    if not task.model.has_head and task.teacher is None:
        notes.append("There are no scores, because a bare encoder has none; give --head-from or --teacher.")
        return None
    if dataset.skipped:
        notes.append(f"Rows of the data that could not be used, and were left out: {dataset.skipped:,}.")
    same: tuple[tuple[str, Role], ...] = (("data", "training"), ("eval_data", "evaluation"))
    for setting, known in same:
        source = run.source(setting)
        if dataset.fingerprint == run.contents.get(setting) or (
            source and isinstance(path, Path) and Path(source).resolve() == path.resolve()
        ):
            return Data(path, known, task.options, dataset)
    return Data(path, role, task.options, dataset)


def _command(lineup: Lineup, data: Data) -> str:
    words = ["samebits", "eval", str(lineup.run.folder), "--data", str(data.path)]
    if lineup.teacher is not None:
        words += ["--teacher", lineup.teacher_source or "TEACHER"]
    for name, value in vars(data.options).items():
        if value:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)
