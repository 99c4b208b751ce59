"""`run.json`: what a run trains, and how far it has come."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax

from samebits import files, output, schema
from samebits.errors import InputError, at
from samebits.quant.recipe import Recipe
from samebits.storage import manifest, run_folder
from samebits.tasks.base import Metrics
from samebits.train import devices, stages
from samebits.train.config import TrainConfig
from samebits.train.job import Job
from samebits.train.progress import Progress
from samebits.train.stages import Calibrate, Stage

_BY_CONTENT = ("model", "teacher", "recipe", "data", "eval_data", "head_from", "tokenizer")
"""Settings that name files. What the files hold has to stay the same, and their place may change."""
_FREE = (
    "out",
    "to",
    "like",
    "steps",
    "epochs",
    "eval_every",
    "save_every",
    "remat",
    "workers",
    "distributed",
)
_CHOSEN = (
    "distill",
    "learning_rate",
    "state_learning_rate",
    "quantize_from",
    "eval_every",
    "vary_speech",
    "sequence_length",
)
"""Settings that a resumed run takes from its record, unless they are given. So it does with `steps`."""


class RunRecord:
    """Writes `run.json`, and refuses to resume a run whose settings or inputs have changed.

    The job's `contents` have a hash or a description of what each of the settings in `_BY_CONTENT` names, a
    hash of the user's `optimizer`, and the value of the user's `loss` on one batch at the start.
    """

    def __init__(self, run: Path, job: Job) -> None:
        self.path, config = run / run_folder.RECORD, job.config
        self.data: dict[str, Any] = {
            "format_version": manifest.FORMAT_VERSION,
            "first_version": job.first_version,
            "step": 0,
            "finished": False,
            "stages": list(map(stages.to_data, job.stages)),
            "devices": jax.device_count(),
            "calibrated": any(isinstance(stage, Calibrate) and stage.batches for stage in job.stages),
            "resumed_at": [],
            "skipped_rows": job.data.skipped,
            "held_out": job.held_out,
            "date": job.date,
            "first_scores": {},
            "config": schema.plain(config),
            "contents": job.contents,
            "paths": {name: _absolute(getattr(config, name)) for name in _BY_CONTENT if name != "recipe"},
            "versions": manifest.versions(),
        }
        earlier = _read(run)
        if run_folder.last_checkpoint(run) is not None:
            if job.began_as is None:
                raise InputError(f"{run}: another process has begun a run there; run the command again")
            self._check_same(earlier, job.began_as)
            self.data |= {name: earlier[name] for name in ("resumed_at", "first_scores") if name in earlier}
        elif earlier.get("best_step") is not None and (run / run_folder.BEST).exists():
            raise InputError(
                f"{run}: has lost its checkpoints, and a new run would replace {run / run_folder.BEST}; "
                "move that away, or choose another --out"
            )

    def _check_same(self, earlier: dict[str, Any], then: dict[str, Any]) -> None:
        now = self.data["config"]
        changes = [
            f"{name}: was {then[name]!r}, is now {value!r}"
            for name, value in now.items()
            if name not in _FREE + _BY_CONTENT and then[name] != value
        ]
        was, contents = earlier.get("contents", {}), self.data["contents"]
        if not _same_loss(was.get("loss"), contents["loss"]):
            changes.append("loss: is another function")
        if not self._same_optimizer(earlier, same_steps=then["steps"] == now["steps"]):
            changes.append("optimizer: is another one, or has other rates")
        for name in _BY_CONTENT:
            if was.get(name) != contents[name]:
                same_name = then[name] == now[name]
                changes.append(
                    f"{name}: {now[name]!r} has changed"
                    if same_name
                    else f"{name}: was {then[name]!r}, is now {now[name]!r}"
                )
        if changes:
            listing = "".join(f"\n  {change}" for change in changes)
            raise InputError(
                f"{self.path.parent}: holds a run with other settings; "
                f"restore them, or choose another --out:{listing}"
            )

    def _same_optimizer(self, earlier: dict[str, Any], *, same_steps: bool) -> bool:
        """Its hash changes with the libraries, and with a schedule that is stretched over more steps."""
        then, now = (data.get("contents", {}).get("optimizer") for data in (earlier, self.data))
        versions = [
            [d.get("versions", {}).get(name) for name in ("jax", "optax")] for d in (earlier, self.data)
        ]
        if then is None or now is None or (same_steps and versions[0] == versions[1]):
            return then == now
        return True

    def note_resumption(self, step: int) -> None:
        self.data["resumed_at"].append(step)

    @property
    def first_scores(self) -> Metrics:
        """Of the model that the run began with, on a sample of the data."""
        return self.data["first_scores"]

    def note_first_scores(self, scores: Metrics) -> None:
        self.data["first_scores"] = scores

    def write(self, progress: Progress | None, *, pending: bool = False) -> None:
        """`progress` is that of the last checkpoint, which may be a `pending` one."""
        if progress is not None:
            self.data |= {name: x for name, x in dataclasses.asdict(progress).items() if name != "guided"}
            self.data["finished"] = progress.step >= self.data["config"]["steps"] and not pending
        if devices.is_main_process():
            output.write_json(self.path, self.data)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Begun:
    """What a run that has a checkpoint chose when it began."""

    run: Path
    config: dict[str, Any]
    stages: tuple[Stage, ...] | None
    """None before format version 3."""
    held_out: int
    date: str | None
    first_version: int

    def filled(self, config: TrainConfig) -> TrainConfig:
        """The settings, with the run's own in place of those that are left out."""
        in_float = self.config["quantize_from"]
        if config.quantize_from is None and config.steps is not None and config.steps < in_float:
            raise InputError(
                f"{self.run}: holds a run that is in float until step {in_float}, and is rounded only then; "
                f"give --steps {in_float} or more, or choose another --out"
            )
        names = _CHOSEN if config.epochs else (*_CHOSEN, "steps")
        stored = {name: self.config[name] for name in names if getattr(config, name) is None}
        return dataclasses.replace(config, **stored)


def read_begun(run: Path) -> Begun | None:
    if not (record := _read(run)) or run_folder.last_checkpoint(run) is None:
        return None
    with at(run / run_folder.RECORD):
        # A setting that the run's own version did not have counts as its default.
        config = schema.plain(schema.build(TrainConfig, record.get("config")))
        return Begun(
            run=run,
            config=config
            | {"quantize_from": config["quantize_from"] or 0, "vary_speech": bool(config["vary_speech"])},
            stages=tuple(map(stages.from_data, record["stages"])) if "stages" in record else None,
            held_out=record.get("held_out", 0),
            date=record.get("date"),
            first_version=record.get("first_version", record["format_version"]),
        )


def stored_plan(config: TrainConfig, model_hash: str) -> Recipe | None:
    """The recipe that this run planned when it began. Planning again would take long, and might differ."""
    run = files.as_path(config.out, "out")
    if not (earlier := _read(run)):
        return None
    then, contents = earlier.get("config", {}), earlier.get("contents", {})
    # A run without a checkpoint starts anew under other settings. One with a checkpoint refuses them.
    given = {name: value for name, value in schema.plain(config).items() if value is not None}
    goes_on = given.items() <= then.items() or run_folder.last_checkpoint(run)
    if not goes_on or contents.get("model") != model_hash:
        return None
    return dataclasses.replace(schema.build(Recipe, contents["recipe"]), tied_head="shared", target=config.to)


def _read(run: Path) -> dict[str, Any]:
    """The record that is in the folder, or an empty one."""
    if not (path := run / run_folder.RECORD).is_file():
        return {}
    manifest.check_version(record := files.read_json(path), path)
    return record


def _same_loss(then: Any, now: Any) -> bool:
    """Another device sums in another order."""
    are_numbers = isinstance(then, float) and isinstance(now, float)
    return math.isclose(then, now, rel_tol=1e-3, abs_tol=1e-9) if are_numbers else then == now


def _absolute(source: str | Path | None) -> str | None:
    """A hub id and `new:FAMILY` stay as they are."""
    if source is None:
        return None
    path = Path(source).expanduser()
    return str(path.resolve() if path.exists() else source)
