"""What a run has done so far."""

import dataclasses
from pathlib import Path
from typing import Any

from samebits import files, schema
from samebits.errors import at
from samebits.storage import run_folder

FILE = "progress.json"


@dataclasses.dataclass(kw_only=True)
class Progress:
    """A run's step, losses and evaluations. It is stored in each checkpoint, and copied into `run.json`."""

    step: int = 0
    guided: bool | None = False
    """Whether calibration was guided, up to format version 2. Since then the stages say, and this is None."""
    skipped_steps: int = 0
    loss: float | None = None
    evaluations: tuple[dict[str, Any], ...] = ()
    best_step: int | None = None
    curve: tuple[dict[str, Any], ...] = ()
    """A few hundred steps' loss, gradient norm and rate; some also have the share of changed codes."""

    @classmethod
    def new(cls) -> "Progress":
        return cls(guided=None)


def read_progress(checkpoint: Path) -> Progress:
    from samebits.storage import arrays

    if not is_version_1(checkpoint):
        arrays.check(checkpoint := checkpoint / run_folder.OPTIMIZER, only=FILE)
    data = files.read_json(checkpoint / FILE)
    with at(checkpoint / FILE):
        return schema.build(Progress, data)


def is_version_1(checkpoint: Path) -> bool:
    """True for a checkpoint of format version 1, which has its progress in a file without a checksum."""
    return (checkpoint / FILE).is_file()
