"""The layout of a run folder."""

from pathlib import Path

from samebits.errors import InputError

RECORD, CHECKPOINTS, BEST, LOGS = "run.json", "checkpoints", "best", "logs"
START = "start"
"""The calibrated model, in a run that goes on to train it."""
CALIBRATION = "calibration"
"""The progress of calibration, until step 0 is saved."""
CODE_SAMPLE = "first-codes.npz"


def checkpoint_steps(run: Path) -> list[int]:
    """The steps of the whole checkpoints, in order. One being written has a hidden name."""
    folder = run / CHECKPOINTS
    return (
        sorted(int(path.name) for path in folder.iterdir() if path.name.isdigit()) if folder.is_dir() else []
    )


def model_at(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / str(step) / "model"


def latest_model(path: Path) -> Path:
    """The saved model of a run's last step, or `path` itself if it is not a run."""
    if not (path / RECORD).is_file():
        return path
    if not (steps := checkpoint_steps(path)):
        raise InputError(f"{path}: the run has no checkpoint yet; run the same `train` command again")
    return model_at(path, steps[-1])
