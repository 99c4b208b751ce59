"""`run.json`: what a run trains, and how far it has come."""

import dataclasses
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax

from samebits import files, output, schema
from samebits.errors import InputError
from samebits.quant.recipe import Recipe
from samebits.storage import manifest, run_folder
from samebits.train import devices
from samebits.train.config import TrainConfig
from samebits.train.progress import Progress

_BY_CONTENT = ("model", "teacher", "recipe", "data", "eval_data", "head_from", "tokenizer")
"""Settings that name files. What the files hold has to stay the same, and their place may change."""
_FREE = ("out", "to", "steps", "eval_every", "save_every", "remat", "workers", "distributed")


class RunRecord:
    """`contents` has a hash or a description of what each of the settings in `_BY_CONTENT` names, a hash of
    the user's `optimizer`, and the value of the user's `loss` on one batch at the start."""

    def __init__(
        self, run: Path, config: TrainConfig, contents: dict[str, Any], *, skipped_rows: int, calibrated: bool
    ) -> None:
        self.path = run / run_folder.RECORD
        self.data: dict[str, Any] = {
            "format_version": manifest.FORMAT_VERSION,
            "step": 0,
            "finished": False,
            "devices": jax.device_count(),
            "calibrated": calibrated,
            "resumed_at": [],
            "skipped_rows": skipped_rows,
            "config": schema.plain(config),
            "contents": contents,
            "paths": {name: _absolute(getattr(config, name)) for name in _BY_CONTENT if name != "recipe"},
            "versions": manifest.versions(),
        }
        if earlier := _read(run):
            if run_folder.checkpoint_steps(run):
                self._check_same(earlier)
                self.data["resumed_at"] = earlier.get("resumed_at", [])
            elif earlier.get("best_step") is not None and (run / run_folder.BEST).exists():
                raise InputError(
                    f"{run}: has lost its checkpoints, and a new run would replace {run / run_folder.BEST}; "
                    "move that away, or choose another --out"
                )

    def _check_same(self, earlier: dict[str, Any]) -> None:
        # A setting that the run's own version did not have counts as its default.
        then, now = {**schema.plain(TrainConfig()), **earlier.get("config", {})}, self.data["config"]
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

    def write(self, progress: Progress | None) -> None:
        if progress is not None:
            self.data |= dataclasses.asdict(progress)
            self.data["finished"] = progress.step >= self.data["config"]["steps"]
        if devices.is_main_process():
            output.write_json(self.path, self.data)


def stored_choices(config: TrainConfig, names: Collection[str]) -> dict[str, Any]:
    """What a run that has begun took for those settings. Its own version may have had other defaults."""
    run = files.as_path(config.out, "out")
    if not (then := _read(run).get("config")) or not run_folder.checkpoint_steps(run):
        return {}
    chosen = {name: then.get(name, getattr(config, name)) for name in names}
    if chosen.get("steps"):  # A short run goes on to the default number.
        chosen["steps"] = config.steps
    if (last := chosen.get("quantize_from", 0)) > config.steps:
        raise InputError(
            f"{run}: holds a run that is in float until step {last}, and is rounded only then; "
            f"give --steps {last} or more, or choose another --out"
        )
    return chosen


def stored_plan(config: TrainConfig, unset: Collection[str], model_hash: str) -> Recipe | None:
    """The recipe that this run planned when it began. Planning again would take long, and might differ."""
    run = files.as_path(config.out, "out")
    if not (earlier := _read(run)):
        return None
    then, contents = earlier.get("config", {}), earlier.get("contents", {})
    # A run without a checkpoint starts anew under other settings. One with a checkpoint refuses them.
    given = {name: value for name, value in schema.plain(config).items() if name not in unset}
    goes_on = given.items() <= then.items() or run_folder.checkpoint_steps(run)
    return (
        schema.build(Recipe, contents["recipe"]) if goes_on and contents.get("model") == model_hash else None
    )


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
