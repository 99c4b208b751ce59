"""`run.json`: what a run trains, and how far it has come."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax

from samebits import files, output, schema
from samebits.errors import InputError
from samebits.storage import manifest, run_folder
from samebits.train import checkpoints, devices
from samebits.train.checkpoints import Progress
from samebits.train.config import TrainConfig

_LOCK = ".lock"
_BY_CONTENT = ("model", "teacher", "data", "eval_data", "recipe", "head_from", "tokenizer")
"""Settings that name files. What the files hold has to stay the same, and their place may change."""
_FREE = ("out", "steps", "eval_every", "save_every", "remat", "distributed")


def check_place(run: Path) -> None:
    if not run.exists() or (run / run_folder.RECORD).is_file():
        return
    ours = _LOCK, f".{run_folder.RECORD}"
    if not run.is_dir() or any(not path.name.startswith(ours) for path in run.iterdir()):
        raise InputError(f"{run}: exists and is not a run; choose another --out")


@contextlib.contextmanager
def locked(run: Path) -> Iterator[None]:
    """Makes the run folder, and keeps other processes out of it. The lock ends with the process."""
    if not devices.is_main_process():
        yield
        return
    try:
        run.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(run / _LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            f"{run}: another process is training it; wait for that, or choose another --out"
        ) from None
    except OSError as error:
        raise InputError(f"{run}: cannot be written ({error.strerror}); choose another --out") from None
    with lock:
        checkpoints.remove_partial(run)
        yield


class RunRecord:
    """`contents` has a hash or a description of what each of the settings in `_BY_CONTENT` names."""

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
        if self.path.is_file():
            earlier = files.read_json(self.path)
            manifest.check_version(earlier, self.path)
            if run_folder.checkpoint_steps(run):
                self._check_same(earlier)
                self.data["resumed_at"] = earlier.get("resumed_at", [])

    def _check_same(self, earlier: dict[str, Any]) -> None:
        # A setting that the run's own version did not have counts as its default.
        then, now = {**schema.plain(TrainConfig()), **earlier.get("config", {})}, self.data["config"]
        changes = [
            f"{name}: was {then[name]!r}, is now {value!r}"
            for name, value in now.items()
            if name not in _FREE + _BY_CONTENT and then[name] != value
        ]
        for name, content in self.data["contents"].items():
            if earlier.get("contents", {}).get(name) != content:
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

    def note_resumption(self, step: int) -> None:
        self.data["resumed_at"].append(step)

    def write(self, progress: Progress | None) -> None:
        if progress is not None:
            self.data |= dataclasses.asdict(progress)
            self.data["finished"] = progress.step >= self.data["config"]["steps"]
        if devices.is_main_process():
            output.write_json(self.path, self.data)


def _absolute(source: str | Path | None) -> str | None:
    """A hub id and `new:FAMILY` stay as they are."""
    if source is None:
        return None
    path = Path(source).expanduser()
    return str(path.resolve() if path.exists() else source)
