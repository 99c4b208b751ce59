"""Keeping conversations whole: window lengths that are chosen from the data, and a bucket for each length.

Most rows are packed into windows of one length. The few that are longer go into longer windows of their own,
so that they do not slow the rest.
"""

import array
import hashlib
import math
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from samebits.data.text_windows import Packer, Windows, write_scratch
from samebits.errors import InputError

_TOKEN = np.dtype([("ids", "<i4"), ("scored", "?")])
_USUAL_ROWS = 0.95
"""The share of the rows that the shortest windows hold."""
_MULTIPLE = 64


class Buckets(Sequence[np.void]):
    """The windows of each length in turn. `parts[0]` has the most tokens."""

    def __init__(self, parts: Sequence[Windows]) -> None:
        self.parts = sorted(filter(None, parts), key=lambda part: -len(part) * part.length)
        self.most_documents = max((part.most_documents for part in self.parts), default=1)
        hashes = [part.fingerprint for part in self.parts]
        joined = hashlib.sha256("".join(hashes).encode()).hexdigest()
        self.fingerprint = hashes[0] if len(hashes) == 1 else joined

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        index = range(len(self))[index]
        for part in self.parts:
            if index < len(part):
                return part[index]
            index -= len(part)


def window_lengths(rows: Sequence[int], shortest: int, longest: int) -> list[int]:
    """Lengths from `shortest` to `longest` that hold rows of these sizes. Each one costs a compilation.

    The first holds nearly all rows, and two of the average size, so that packing leaves little padding.

    >>> window_lengths([90] * 50 + [200], 256, 8192)
    [256]
    >>> window_lengths([200] * 50 + [600], 256, 8192)
    [640]
    >>> window_lengths([90] * 99 + [400, 3000], 256, 8192)
    [256, 512, 3008]
    """

    def doubled(size: float) -> int:
        return min(shortest << max(math.ceil(math.log2(size / shortest)), 0), longest)

    first = doubled(max(np.quantile(rows, _USUAL_ROWS), 2 * np.mean(rows)))
    last = min(-(-max(rows) // _MULTIPLE) * _MULTIPLE, longest)
    if last <= 1.5 * first:
        return [max(first, last)]
    return sorted({first, *(min(doubled(size), last) for size in set(rows) if size > first)})


class WholeRows:
    """Takes documents as `Packer` does, and keeps those with an answer whole, up to `longest` tokens.

    They wait in a temporary file until all their lengths are known. Other text is cut as usual, by `packer`.
    """

    def __init__(self, packer: Packer, longest: int, owner: str, limit: int | None) -> None:
        self._packer, self._longest, self._owner, self._limit = packer, longest, owner, limit
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._sizes, self._tokens = array.array("q"), 0

    @property
    def full(self) -> bool:
        """Whether there are enough rows for `limit` windows of the first length."""
        if self._limit is None or not self._sizes or self._tokens < self._limit * self._packer.length:
            return False
        return self._tokens >= self._limit * self._lengths()[0]

    def _lengths(self) -> list[int]:
        return window_lengths(self._sizes, self._packer.length, self._longest) if self._sizes else []

    def add(self, ids: np.ndarray, scored: np.ndarray | None) -> None:
        if len(ids) > self._longest:
            raise InputError(
                f"has {len(ids)} tokens, and the {self._owner} takes {self._longest}; shorten it, or have "
                f"such rows cut with --sequence-length {self._longest}"
            )
        row = np.empty(len(ids), _TOKEN)
        row["ids"], row["scored"] = ids, True if scored is None else scored
        write_scratch(self._file, row.tobytes())
        self._sizes.append(len(ids))
        self._tokens += len(ids)

    def finish(self) -> Buckets:
        lengths, packers = self._lengths(), {self._packer.length: self._packer}
        packers = {length: packers.get(length) or Packer(length, self._limit) for length in lengths} | packers
        with self._file:
            for row in self._rows():
                fitting = next(length for length in lengths if length >= len(row))
                packers[fitting].add_document(row["ids"], row["scored"])
        parts = Buckets([packer.finish() for packer in packers.values()]).parts
        room = self._limit or sum(map(len, parts))
        for part in parts:
            part.keep_first(room)
            room -= len(part)
        return Buckets(parts)

    def _rows(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        return (np.frombuffer(self._file.read(size * _TOKEN.itemsize), _TOKEN) for size in self._sizes)
