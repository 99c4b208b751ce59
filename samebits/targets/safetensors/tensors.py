"""Tensors in safetensors files, read one at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import jax.numpy  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from samebits import files, output
from samebits.errors import InputError
from samebits.layers.placement import to_host

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD_BYTES = 5_000_000_000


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


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray], framework: str = "pt") -> None:
    try:
        arrays = {name: np.asarray(to_host(x), order="C") for name, x in tensors.items()}
        save_file(arrays, path, {"format": framework})
    except SafetensorError as error:
        raise OSError(f"{path.name} could not be written ({error})") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library's temporary file is private.


def write_checkpoint(folder: Path, tensors: Iterable[tuple[str, np.ndarray]], framework: str = "pt") -> None:
    """Writes `SINGLE`, or numbered shards and their `INDEX`. Only one shard is in memory at a time."""
    parts: list[tuple[Path, list[str]]] = []
    total = 0
    for shard in _shards(tensors):
        parts.append((folder / f"model-{len(parts) + 1:05}.safetensors", list(shard)))
        write_tensors(parts[-1][0], shard, framework)
        total += sum(x.nbytes for x in shard.values())
    if len(parts) == 1:
        parts[0][0].rename(folder / SINGLE)
        return
    places: dict[str, str] = {}
    for number, (path, names) in enumerate(parts, start=1):
        final = path.rename(folder / f"model-{number:05}-of-{len(parts):05}.safetensors")
        places |= dict.fromkeys(names, final.name)
    output.write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def _shards(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    """Each is emptied when the next is asked for."""
    shard: dict[str, np.ndarray] = {}
    size = 0
    for name, x in tensors:
        if shard and size + x.nbytes > _SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        shard[name] = x
        size += x.nbytes
    yield shard
