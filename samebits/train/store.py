"""Everything that a run writes into its folder while it works. Stages call it, and handle no paths."""

import contextlib
import errno
import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from samebits import output
from samebits.errors import InputError, RunError
from samebits.layers.variables import Tree
from samebits.storage import manifest, run_folder, saved_model
from samebits.train import checkpoints, code_changes, devices, signals
from samebits.train.events import Events
from samebits.train.progress import Progress
from samebits.train.record import RunRecord
from samebits.train.state import TrainState

_FULL = (errno.ENOSPC, errno.EDQUOT)


class Store:
    """Saves and reads a run's checkpoints, models and logs.

    Every process calls its methods. Each writes its own shards, and the first writes the rest.
    """

    def __init__(self, folder: Path, record: RunRecord, writer: checkpoints.Writer) -> None:
        self._folder, self._record, self._writer = folder, record, writer

    def last_checkpoint(self) -> run_folder.Checkpoint | None:
        """It waits for one that is being written."""
        with signals.deferred():
            self._writer.manager.wait_until_finished()
        return run_folder.last_checkpoint(self._folder)

    def keeps(self) -> str:
        """For a message: what the folder holds."""
        last = self.last_checkpoint()
        return f"{self._folder} keeps step {0 if last is None else last.step}"

    def save(self, model: nnx.Module, state: TrainState | None, done: Progress, *, pending: bool) -> None:
        """A `pending` checkpoint is that of a step whose evaluation or rounding has yet to follow."""
        with signals.deferred():
            if not pending:
                return self._writer.save(model, state, done)
            self._writer.manager.wait_until_finished()
            on_commit = functools.partial(self._record.write, pending=True)
            with checkpoints.writer(self._folder / run_folder.PENDING, on_commit) as writer:
                return writer.save(model, state, done)

    def optimizer(self, model: nnx.Module, like: TrainState) -> tuple[Any, Tree | None]:
        """What `Stepper.start` takes, from the last checkpoint."""
        last = self.last_checkpoint()
        assert last is not None
        return checkpoints.restore_optimizer(last.folder, model, like)

    def write_model(self, name: str, model: nnx.Module) -> None:
        if devices.is_main_process():
            with output.staged(self._folder / name) as new:
                saved_model.write(model, new)

    def read_model(self, name: str, into: nnx.Module) -> None:
        devices.barrier(f"read {name}")
        saved_model.read(
            self._folder / name, manifest.read(self._folder / name, "model") or {}, into, trial=False
        )

    @property
    def calibration_progress(self) -> Path | None:
        """What `sequential.calibrate` takes."""
        return self._folder / run_folder.CALIBRATION if devices.is_main_process() else None

    def tidy(self) -> None:
        """At the end of a stage, deletes the unfinished work whose result the last checkpoint holds."""
        last = self.last_checkpoint()
        devices.barrier("tidy")
        if last is not None and not last.pending and devices.is_main_process():
            for name in (run_folder.CALIBRATION, run_folder.PENDING):
                shutil.rmtree(self._folder / name, ignore_errors=True)

    def first_codes(self, model: nnx.Module, *, anew: bool) -> dict[str, np.ndarray]:
        """The sample of codes that later ones are compared with."""
        path = self._folder / run_folder.CODE_SAMPLE
        if not anew:
            return code_changes.read(path) if path.is_file() else {}
        codes = code_changes.sample(model)
        if devices.is_main_process():
            code_changes.write(path, codes)
        return codes

    def events(self, first_step: int) -> Events:
        return Events(self._folder / run_folder.LOGS if devices.is_main_process() else None, first_step)


@contextlib.contextmanager
def opened(folder: Path, record: RunRecord) -> Iterator[Store]:
    """Yields the run's `Store`. A checkpoint that was begun is finished, even if the block raises."""
    with checkpoints.writer(folder / run_folder.CHECKPOINTS, record.write) as writer:
        yield Store(folder, record, writer)


@contextlib.contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    """Turns whatever a library raises for a full disk into one line, and frees what it left half written."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        # TensorStore gives the system's message inside its own, and no number.
        cause = next((text for text in map(os.strerror, _FULL) if text in str(error)), None)
        if cause is None:
            raise
        run_folder.remove_partial(folder)
        last = run_folder.last_checkpoint(folder)
        raise RunError(
            f"{folder}: cannot be written ({cause}); make room on that disk, and run the same command "
            + ("again" if last is None else f"to go on from step {last.step}")
        ) from None
