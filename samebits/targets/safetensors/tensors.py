"""Tensors in safetensors files, read one at a time."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jax.numpy  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from samebits import files
from samebits.errors import InputError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Tensors(Mapping[str, np.ndarray]):
    """All the tensors of some files, in their stored dtypes."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in paths:
            try:
                with safe_open(files.check_file(path), "numpy") as file:
                    for name in file.keys():  # noqa: SIM118
                        if name in self._paths:
                            raise InputError(f"{path}: {name} is also in {self._paths[name].name}")
                        self._paths[name], self.shapes[name] = path, tuple(file.get_slice(name).get_shape())
            except SafetensorError as error:
                raise InputError(f"{path}: is truncated or is not a safetensors file ({error})") from None

    def __getitem__(self, name: str) -> np.ndarray:
        with safe_open(self._paths[name], "numpy") as file:
            try:
                return file.get_tensor(name)
            except (SafetensorError, TypeError, AttributeError):
                raise InputError(
                    f"{name} has the unsupported type {file.get_slice(name).get_dtype()}"
                ) from None

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


def weight_files(path: Path) -> list[Path]:
    """The files of a checkpoint folder, sharded or not, or the one file that `path` names."""
    if path.is_file():
        return [path]
    if (path / SINGLE).exists():
        return [path / SINGLE]
    if not (path / INDEX).exists():
        if pickled := min(path.glob("pytorch_model*.bin"), default=None):
            raise InputError(
                f"{pickled}: is a pickle, which is not read; write {SINGLE} with `save_pretrained`"
            )
        return [path / SINGLE]
    shards = files.read_json(path / INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise InputError(f"{path / INDEX}: has no weight_map")
    return [files.inside(path, name, path / INDEX) for name in sorted(set(map(str, shards.values())))]


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    try:
        save_file({name: np.asarray(x, order="C") for name, x in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{path.name} could not be written ({error})") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library's temporary file is private.
