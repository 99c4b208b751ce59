"""The rows of a user's own model: pytrees of arrays, which are stacked into batches."""

import hashlib
import numbers
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from samebits import files
from samebits.data import tables
from samebits.data.bad_rows import BadRows
from samebits.data.rows import Rows, Source
from samebits.errors import InputError


class ArrayRows(Sequence[Any]):
    """The first `limit` rows that are like the first one. The others are noted in `bad_rows`.

    All are read once, to check and to hash them, and again when a batch needs them.
    """

    def __init__(self, source: Source, bad_rows: BadRows, limit: int | None = None) -> None:
        self._rows = source if isinstance(source, Rows) else _read_tables(source)
        self._indices: list[int] = []
        digest, first = hashlib.sha256(), None
        for index, row in self._rows.indexed():
            with bad_rows.row(f"{source}[{index}]"):
                arrays = as_arrays(row)
                shapes = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", arrays)
                if shapes != (first := first or shapes):
                    raise InputError(f"is {shapes}, and the first row is {first}; pad them to one shape")
                for leaf in jax.tree.leaves(arrays):
                    digest.update(leaf.tobytes())
                self._indices.append(index)
            if len(self._indices) == limit:
                break
        digest.update(repr(first).encode())
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return as_arrays(self._rows.items[self._indices[index]])


def _read_tables(path: Path) -> Rows:
    found = [path]
    if path.is_dir():
        found = tables.saved_tables(path) or tables.shards_among(files.files_under(path), path)
    if not found or not all(map(tables.is_table, found)):
        raise InputError(
            f"{path}: your own model takes rows in memory, or Parquet or Arrow tables of numbers"
        )
    return Rows([row for table in found for _, row in tables.table_rows(table)], str(path))


def as_arrays(row: Any) -> Any:
    """The row with NumPy arrays of JAX's dtypes as its leaves. A list of numbers is one array."""

    def convert(path: Any, leaf: Any) -> np.ndarray:
        try:
            array = np.asarray(leaf)
        except (ValueError, TypeError):
            array = np.array(None)
        if array.dtype.kind in "OSUMm":
            name = jax.tree_util.keystr(path) or "the row"
            raise InputError(f"{name} is {leaf!r:.60}, not an array of numbers; convert or remove it")
        narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        if array.dtype.kind in "iu" and (narrow != array).any():
            raise InputError(f"{jax.tree_util.keystr(path) or 'the row'} has values beyond {narrow.dtype}")
        return narrow

    arrays = jax.tree.map_with_path(convert, row, is_leaf=_is_list_of_numbers)
    if not jax.tree.leaves(arrays):
        raise InputError(f"is {row!r:.60}, which holds no array")
    return arrays


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list) and (
        not value or isinstance(value[0], numbers.Number | np.generic) or _is_list_of_numbers(value[0])
    )


def stack(rows: Iterable[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
