"""The layout of a run folder, and its lock."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from samebits import files
from samebits.errors import InputError

RECORD, CHECKPOINTS, BEST, LOGS = "run.json", "checkpoints", "best", "logs"
MODEL, OPTIMIZER = "model", "optimizer"
"""The two folders in a checkpoint."""
START = "start"
"""The calibrated model, in a run that goes on to train it."""
CALIBRATION = "calibration"
"""The progress of calibration, until a checkpoint holds its result."""
BEST_IN_FLOAT = f"{CALIBRATION}/best-in-float"
"""The best model of the float steps, until it is calibrated."""
PENDING = "pending"
"""Like `CHECKPOINTS`, for a stage's last step while its evaluation or its rounding has yet to follow."""
CODE_SAMPLE = "first-codes.npz"
IN_MEMORY = "<in memory>"
"""What a run records for a setting that a script gave as an object."""
_LOCK = ".lock"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    pending: bool


def checkpoint_steps(run: Path, kind: str = CHECKPOINTS) -> list[int]:
    """The steps of the whole checkpoints, in order. One that is being written has a longer name."""
    folder = run / kind
    return (
        sorted(int(path.name) for path in folder.iterdir() if path.name.isdigit()) if folder.is_dir() else []
    )


def last_checkpoint(run: Path) -> Checkpoint | None:
    found = (
        Checkpoint(run / kind / str(step), step, kind == PENDING)
        for kind in (CHECKPOINTS, PENDING)
        for step in checkpoint_steps(run, kind)
    )
    return max(found, key=lambda checkpoint: (checkpoint.step, not checkpoint.pending), default=None)


def latest_model(path: Path) -> Path:
    """The saved model of a run's last step, or `path` itself if it is not a run."""
    if not (path / RECORD).is_file():
        return path
    if (last := last_checkpoint(path)) is None:
        raise InputError(f"{path}: the run has no checkpoint yet; resume it with the same `train` command")
    return last.folder / MODEL


def why_unfinished(model: Path | None) -> str | None:
    """If `model` is a checkpoint of a run that has work left, the start of a sentence that says so."""
    run = model.parents[2] if model and model.name == MODEL and len(model.parents) > 2 else None
    if run is None or not (run / RECORD).is_file() or (last := last_checkpoint(run)) is None:
        return None
    if last.pending:
        return (
            f"{run}: is unfinished: it has taken {last.step} steps, and has yet to round or score the result"
        )
    steps = _recorded(model, "config").get("steps", 0)
    return f"{run}: is unfinished: it stands at step {last.step} of {steps}" if last.step < steps else None


def _recorded(model: Path | None, key: str) -> dict[str, Any]:
    records = (parent / RECORD for parent in (model.parents[:3] if model else ()))
    found = next((files.read_json(path).get(key) for path in records if path.is_file()), None)
    return found if isinstance(found, dict) else {}


def inputs_of(model: Path | None) -> list[str]:
    """The paths that a run read, if `model` is one of its saved models."""
    return [name for name in _recorded(model, "paths").values() if isinstance(name, str)]


def target_of(model: Path | None) -> str | None:
    """The target that a run was told to train for, if `model` is one of its saved models."""
    return _recorded(model, "config").get("to")


def recipe_name(model: Path | None) -> str:
    """The preset or the file that a run was given, if `model` is one of its saved models."""
    return str(_recorded(model, "config").get("recipe"))


def check_place(run: Path) -> None:
    """Refuses a folder that holds anything but a run."""
    if not run.exists() or (run / RECORD).is_file():
        return
    ours = _LOCK, f".{RECORD}"
    if not run.is_dir() or any(not path.name.startswith(ours) for path in run.iterdir()):
        raise InputError(f"{run}: exists and is not a run; choose another --out")


@contextlib.contextmanager
def locked(run: Path) -> Iterator[None]:
    """Makes the run folder, and keeps other processes out of it. The lock ends with the process."""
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
        remove_partial(run)
        yield


def remove_partial(run: Path) -> None:
    """Deletes what a killed process or a full disk left half written."""
    for pattern in (".*.partial-*", "*/.*.partial-*", "*/*.orbax-checkpoint-tmp*"):
        for path in run.glob(pattern):
            shutil.rmtree(path, ignore_errors=True)
