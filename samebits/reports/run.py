"""What a run folder says about itself, read once, since training may still be writing to it."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from samebits import files, schema
from samebits.errors import InputError, at
from samebits.storage import manifest, run_folder
from samebits.storage.loading import NEW
from samebits.train.config import TrainConfig


@dataclasses.dataclass(frozen=True)
class Point:
    """An entry of a curve: its step, and those of its values that can be drawn."""

    step: int
    values: dict[str, float]

    @classmethod
    def from_data(cls, data: Any) -> Self:
        if not isinstance(data, Mapping) or not isinstance(data.get("step"), int):
            raise InputError(f"expected a step and its values, found {data!r}")
        return cls(
            data["step"], {k: v for k, v in data.items() if isinstance(v, int | float) and math.isfinite(v)}
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """A run folder, as a report reads it.

    `step` and `last_model` are the last checkpoint's. The fields after them are keys of `run.json`.
    """

    folder: Path
    step: int
    last_model: Path
    config: TrainConfig
    paths: dict[str, str | None] = dataclasses.field(default_factory=dict)
    contents: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The fingerprint of what each setting named when the run was trained."""
    calibrated: bool | None = None
    """None if the record does not say."""
    best_step: int | None = None
    skipped_steps: int = 0
    curve: tuple[Point, ...] = ()
    evaluations: tuple[Point, ...] = ()

    def __post_init__(self) -> None:
        if self.source("model") is None or self.source("data") is None:
            raise InputError("names no model or no data; restore it from a copy")

    @classmethod
    def read(cls, path: Path) -> Self:
        if not (path / run_folder.RECORD).is_file():
            problem = f"is not a run, as it has no {run_folder.RECORD}" if path.exists() else "no such folder"
            raise InputError(f"{path}: {problem}; give the --out folder of `samebits train`")
        record = files.read_json(path / run_folder.RECORD)
        manifest.check_version(record, path / run_folder.RECORD)
        last = run_folder.latest_model(path)
        if isinstance(record.get("config"), dict):
            record["config"] = _known(TrainConfig, record["config"])
        with at(path / run_folder.RECORD):
            return schema.build(
                cls, _known(cls, record) | {"folder": path, "step": int(last.parent.name), "last_model": last}
            )

    @property
    def is_new(self) -> bool:
        return str(self.config.model).startswith(NEW)

    @property
    def is_finished(self) -> bool:
        return run_folder.why_unfinished(self.last_model) is None

    def source(self, setting: str) -> str | None:
        """The path or hub id that a setting such as `model` or `data` names."""
        found = self.paths.get(setting) or getattr(self.config, setting)
        return None if found is None else str(found)


def _known(kind: type, data: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keys that a report has no use for, or that another version wrote."""
    return {field.name: data[field.name] for field in dataclasses.fields(kind) if field.name in data}
