"""Named arrays in an Orbax checkpoint, with a SHA-256 of every file. Each process writes its own shards."""

import contextlib
import glob
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from samebits import files, output
from samebits.errors import InputError, some
from samebits.layers.variables import Tree, from_storable, to_storable
from samebits.storage import manifest

_INDEX, _PLACEHOLDER = "checksums.json", "placeholder"


class Handler(ocp.PyTreeCheckpointHandler):
    """Writes one item of a checkpoint. Call `arguments` for each save, once the one before has finished."""

    def __init__(self) -> None:
        super().__init__(use_compression=False)  # Weights hardly compress.

    def arguments(self, arrays: Mapping[str, Any], write_files: Callable[[Path], None]) -> Any:
        """What the manager's `save` takes. `write_files` adds small files to the item, in the background."""
        arrays = {name: _for_orbax(to_storable(x)) for name, x in arrays.items()}
        self._write_files = write_files
        self._empty = {name: [x.shape, x.dtype.name] for name, x in arrays.items() if not x.size}
        # Orbax refuses an array without entries, and an item without arrays.
        return ocp.args.PyTreeSave(
            {name: x for name, x in arrays.items() if x.size} or {_PLACEHOLDER: np.zeros(1)}
        )

    def finalize(self, directory: Any) -> None:
        """Orbax calls this in the first process, when all shards are written and before it commits them."""
        super().finalize(directory)
        self._write_files(folder := Path(directory))
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        hashes = {path.relative_to(folder).as_posix(): files.sha256(path) for path in paths}
        output.write_json(folder / _INDEX, {"files": hashes, "empty_arrays": self._empty})


def _for_orbax(x: Any) -> Any:
    """With several processes, Orbax takes an array of which each has its own copy only from NumPy."""
    is_shared = isinstance(x, jax.Array) and (jax.process_count() == 1 or not x.is_fully_addressable)
    return x if is_shared else np.asarray(x)


def check(folder: Path, only: str | None = None) -> None:
    """Raises an `InputError` if a file of the item, or the `only` one named, is not as it was written."""
    hashes = files.read_json(folder / _INDEX).get("files")
    if not isinstance(hashes, dict) or not hashes:
        raise InputError(f"{folder / _INDEX}: is damaged; restore it from a copy")
    if changed := manifest.changed_files(folder, {only: hashes.get(only, "")} if only else hashes):
        raise InputError(
            f"{folder}: is damaged: the checksum of {some(changed)} has changed since it was saved; "
            "restore it from a copy"
        )


def read(folder: Path, like: Mapping[str, jax.ShapeDtypeStruct] | None = None) -> Tree:
    """The item's arrays, once its checksums are right: in NumPy, or else on the devices that `like` names."""
    check(folder)
    with restoring(folder) as path:
        empty = {
            name: np.empty(*kind) for name, kind in files.read_json(folder / _INDEX)["empty_arrays"].items()
        }
        handler = ocp.PyTreeCheckpointHandler()
        wanted: dict[str, Any] = dict.fromkeys(handler.metadata(path).tree, ocp.RestoreArgs(np.ndarray))
        if like is not None and (differing := sorted((like.keys() ^ {*wanted, *empty}) - {_PLACEHOLDER})):
            raise InputError(f"{folder}: was saved with another optimizer or model: {some(differing)} differ")
        for name, x in (like or {}).items():
            if name not in empty and x.sharding is not None:
                wanted[name] = ocp.ArrayRestoreArgs(sharding=x.sharding)
        arrays = handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=wanted)) | empty
    if like is None:
        return arrays
    return {name: from_storable(jnp.asarray(arrays.pop(name)), x) for name, x in like.items()}


@contextlib.contextmanager
def restoring(folder: Path) -> Iterator[Any]:
    """Yields the folder for Orbax to read. Whatever Orbax raises becomes an `InputError`."""
    from etils import epath

    with for_orbax(folder) as path:
        try:
            yield epath.Path(path)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise InputError(
                f"{folder}: cannot be restored ({error!s:.300}); restore it from a copy"
            ) from None


@contextlib.contextmanager
def for_orbax(folder: Path) -> Iterator[Path]:
    """Yields the folder's absolute path, or a link to it if Orbax would take a part of that for a pattern."""
    folder = folder.resolve()
    if glob.escape(str(folder)) == str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, "checkpoints")).symlink_to(folder, target_is_directory=True)
        yield link
