"""Data that a script holds in memory: a list, a `datasets.Dataset`, a Grain `MapDataset` or the like."""

import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from samebits import files
from samebits.errors import InputError, some


class Indexable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Rows:
    """A user's rows, and the `name` by which messages refer to them."""

    items: Indexable
    name: str

    def __str__(self) -> str:
        return self.name

    def indexed(self) -> Iterator[tuple[int, Any]]:
        """Each row with its index. Rows that a Grain `filter` has dropped are left out."""
        is_grain = hasattr(self.items, "to_iter_dataset")
        for index in range(len(self.items)):
            if (row := self.items[index]) is not None or not is_grain:
                yield index, row

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Each row with its place, for messages."""
        return ((f"{self.name}[{index}]", row) for index, row in self.indexed())


DataLike = files.PathLike | Indexable
Source = Path | Rows


def as_source(data: DataLike | Rows, name: str = "data") -> Source:
    """Checks the argument `name` of a public function, and returns it as a path or as `Rows`."""
    if isinstance(data, Rows):
        return data
    if isinstance(data, str | os.PathLike):
        if not (path := files.as_path(data, name)).exists():
            raise InputError(f"{path}: no such file or folder")
        return path
    if isinstance(data, Mapping):
        raise InputError(
            f"{name} is a mapping with the keys {some(list(map(repr, data)))}; give one split of it, "
            "or a list with one item for each example"
        )
    if hasattr(data, "iloc"):
        raise InputError(f"{name} is a pandas object; give `.to_dict('records')` or `.tolist()` of it")
    try:
        count = len(data) if hasattr(data, "__getitem__") and not isinstance(data, bytes) else None
    except TypeError:
        count = None
    if count is None:
        raise InputError(
            f"{name} is a {type(data).__name__}; give a path, or rows with `len` and indexing, such as a "
            "list, a datasets.Dataset or a Grain MapDataset"
        )
    if count == 0:
        raise InputError(f"{name} has no rows")
    if count >= sys.maxsize:
        raise InputError(f"{name} has no end; leave out `repeat`, since training repeats the rows itself")
    return Rows(_with_encoded_audio(data), name)


def _with_encoded_audio(data: Any) -> Any:
    """A `datasets.Dataset` would decode its audio columns through torchcodec, which may not be installed."""
    for name, feature in data.features.items() if hasattr(data, "cast_column") else ():
        if hasattr(feature, "sampling_rate") and feature.decode:
            data = data.cast_column(name, type(feature)(decode=False))
    return data


def to_builtins(value: Any) -> Any:
    """`value` as JSON would hold it: arrays and tuples become lists, and keys without a value are dropped."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_builtins(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else to_builtins(item) for item in value]
    return value
