"""The folder in which calibration keeps its progress, and the statistics that it does not need just now."""

import contextlib
import hashlib
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from samebits.errors import InputError, RunError
from samebits.layers.placement import to_host
from samebits.layers.slots import sites, slots

_LAYOUT = 3
"""Raise it when the files, or the method that they are halfway through, change."""


class Saved:
    """A folder of named sets of arrays. Each set is written whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{folder.parent}: cannot be written ({error.strerror})") from None

    def write(self, name: str, arrays: Mapping[str, Any]) -> None:
        partial = self.folder / ".partial"
        try:
            save_file({key: np.asarray(x, order="C") for key, x in arrays.items()}, partial)
        except SafetensorError as error:
            partial.unlink(missing_ok=True)
            raise RunError(
                f"{self.folder.parent}: calibration could not save its progress ({error}); "
                "make room on the disk, and run the same command again"
            ) from None
        partial.replace(self._path(name))

    def has(self, name: str) -> bool:
        return self._path(name).is_file()

    def read(self, name: str, keys: Collection[str] | None = None) -> dict[str, np.ndarray]:
        """All the arrays, or those of the `keys`. Nothing, if nothing has been written under the name."""
        if not self.has(name):
            return {}
        try:
            with safe_open(self._path(name), "numpy") as file:
                return {key: file.get_tensor(key) for key in file.keys() if keys is None or key in keys}  # noqa: SIM118
        except SafetensorError as error:
            raise InputError(
                f"{self._path(name)}: is damaged ({error}); delete {self.folder.parent} to calibrate anew"
            ) from None

    def remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder for what a resumed run does not need. A killed run's is emptied too."""
        shutil.rmtree(folder := self.folder / "scratch", ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"


def fingerprint(model: nnx.Module, batches: Sequence[Any], settings: object) -> str:
    """Hashes all that calibration's result depends on, so that it resumes only the same work."""
    formats = [
        (path, slot.format, slot.quantizer and slot.quantizer.mode) for path, slot in slots(model).items()
    ]
    rounded = [(path, site.format) for path, site in sites(model).items()]
    context = _LAYOUT, jax.__version__, settings, formats, rounded, getattr(model, "config", None)
    digest = hashlib.sha256(repr(context).encode())
    for leaf in jax.tree.leaves((nnx.state(model, nnx.Not(nnx.RngState)), batches)):
        x = np.asarray(to_host(leaf), order="C")
        digest.update(f"{x.shape}{x.dtype}".encode())
        digest.update(x.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]
