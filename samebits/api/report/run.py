"""What `run.json` says about a run, with its paths made good for any working directory."""

import dataclasses
from pathlib import Path
from typing import Any, Self

from samebits import files
from samebits.api import hub, manifest
from samebits.api.loading import NEW
from samebits.errors import InputError
from samebits.train import folder

START = "start"
"""The run's folder for the calibrated model, before any training."""


@dataclasses.dataclass(frozen=True)
class Run:
    folder: Path
    record: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> Self:
        if not (path / folder.RECORD).is_file():
            problem = f"is not a run, as it has no {folder.RECORD}" if path.exists() else "no such folder"
            raise InputError(f"{path}: {problem}; give the --out folder of `samebits train`")
        record = files.read_json(path / folder.RECORD)
        manifest.check_version(record, path / folder.RECORD)
        if not isinstance(record.get("config"), dict):
            raise InputError(f"{path / folder.RECORD}: has no config; restore it from a copy")
        folder.latest_model(path)
        return cls(path, record)

    @property
    def config(self) -> dict[str, Any]:
        return self.record["config"]

    @property
    def step(self) -> int:
        """Of the last checkpoint."""
        return folder.checkpoint_steps(self.folder)[-1]

    @property
    def is_new(self) -> bool:
        return str(self.config.get("model")).startswith(NEW)

    def content(self, name: str) -> Any:
        """The fingerprint of what a setting named when the run was trained."""
        return self.record.get("contents", {}).get(name)

    def source(self, name: str) -> str | None:
        """What a setting such as `model` or `data` names: a path, a hub id or `new:FAMILY`."""
        if name in (paths := self.record.get("paths") or {}):
            return paths[name]
        value = self.config.get(name)
        if value is None or value.startswith(NEW):
            return value
        path = self._working_directory() / Path(value).expanduser()
        from_hub = not name.endswith("data") and hub.looks_like_hub_id(value) and not path.exists()
        return value if from_hub else str(path)

    def _working_directory(self) -> Path:
        """Where the run was trained, if its relative `out` still shows that."""
        out, here = Path(self.config.get("out") or "").parts, self.folder.resolve().parts
        return Path(*here[: -len(out)]) if 0 < len(out) < len(here) and here[-len(out) :] == out else Path()
