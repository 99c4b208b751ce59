"""One table that maps a model's tensors to a file's, and serves both directions."""

import dataclasses
import fnmatch
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from samebits.errors import InputError, some
from samebits.quant.format import Shape


@dataclasses.dataclass(frozen=True)
class Row:
    """The file's tensor `theirs` is `view(*ours)`.

    A view only moves elements about: it transposes, reshapes, slices, stacks or pads with zeros. Reading
    runs it on the elements' indices, so nobody writes its inverse. Without a view, the tensors are equal.
    """

    theirs: str
    ours: str | tuple[str, ...]
    view: Callable[..., np.ndarray] | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.ours,) if isinstance(self.ours, str) else self.ours

    def write(self, get: Callable[[str], np.ndarray]) -> np.ndarray:
        arrays = [get(path) for path in self.paths]
        return np.asarray(arrays[0] if self.view is None else self.view(*arrays), order="C")


@dataclasses.dataclass(frozen=True)
class Layout:
    """`ignored` has patterns of the file's tensors that are left unread on purpose.

    `copies` maps a tensor that the file may have to the one that it is tied to, and has to equal.
    """

    rows: Sequence[Row]
    ignored: tuple[str, ...] = ()
    copies: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def write(self, get: Callable[[str], np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        """The file's tensors, one at a time, from `get(our path)`."""
        return ((row.theirs, row.write(get)) for row in self.rows)

    def check_names(self, names: Collection[str]) -> None:
        wanted = {row.theirs for row in self.rows}.union(self.copies)
        unknown = [
            n for n in names if n not in wanted and not any(fnmatch.fnmatchcase(n, p) for p in self.ignored)
        ]
        if unknown:
            raise InputError(
                f"unknown tensor {some(sorted(unknown))}; the file does not fit its configuration"
            )
        if missing := [row.theirs for row in self.rows if row.theirs not in names]:
            raise InputError(
                f"the tensor {some(missing)} is missing; the file does not fit its configuration"
            )

    def read(
        self, tensors: Mapping[str, np.ndarray], shapes: Mapping[str, Shape]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Our tensors, each as soon as it is whole. Every element of `shapes` is filled exactly once."""
        self.check_names(tensors.keys())
        for copy, original in self.copies.items():
            if copy in tensors and not np.array_equal(tensors[copy], tensors[original]):
                raise InputError(f"{copy} differs from {original}, to which the configuration ties it")
        partial: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        done: set[str] = set()
        for row in self.rows:
            if again := done.intersection(row.paths):
                raise AssertionError(f"the layout fills {sorted(again)} twice")
            tensor = tensors[row.theirs]
            if row.view is None:
                _check_shape(row, tensor, shapes[row.paths[0]])
                done.add(row.paths[0])
                yield row.paths[0], tensor
                continue
            for path, places, values in _trace(row, tensor, shapes):
                size = math.prod(shapes[path])
                whole, filled = partial.pop(path, None) or (
                    np.empty(size, tensor.dtype),
                    np.zeros(size, bool),
                )
                count = np.count_nonzero(filled) + len(places)
                whole[places], filled[places] = values, True
                if np.count_nonzero(filled) != count:
                    raise AssertionError(f"the layout fills elements of {path} twice")
                if count < size:
                    partial[path] = whole, filled
                else:
                    done.add(path)
                    yield path, whole.reshape(shapes[path])
        if unfilled := [path for path in shapes if path not in done]:
            raise InputError(f"the file has no values for {some(unfilled)}")


def _check_shape(row: Row, tensor: np.ndarray, shape: Shape) -> None:
    if tensor.shape != tuple(shape):
        raise InputError(f"{row.theirs} has shape {list(tensor.shape)}, where the model needs {list(shape)}")


def _trace(
    row: Row, tensor: np.ndarray, shapes: Mapping[str, Shape]
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """For each of the row's paths: the flat places that the tensor fills, and their values."""
    # Elements are numbered from 1, so that padding shows as 0.
    bounds = np.cumsum([1, *(math.prod(shapes[path]) for path in row.paths)]).tolist()
    spans = dict(zip(row.paths, itertools.pairwise(bounds), strict=True))
    dtype = np.min_scalar_type(bounds[-1])
    index = row.write(lambda path: np.arange(*spans[path], dtype=dtype).reshape(shapes[path]))
    _check_shape(row, tensor, index.shape)
    if tensor[index == 0].any():
        raise InputError(f"{row.theirs} has values where the model has only zeros")
    for path, (start, end) in spans.items():
        mine = (index >= start) & (index < end)
        yield path, index[mine] - start, tensor[mine]
