"""Token ids cut and packed into windows of one length, which are kept in a temporary file.

A plain text file is one stream, and its windows do not overlap. Documents are packed several to a window, and
cannot see each other. A longer one is cut into pieces that overlap by one token, so that each token is scored
once. A row with a prompt is cut from its end, which keeps the last answer with its context. A token takes 9
bytes in a temporary file, which `TMPDIR` moves.
"""

import hashlib
import io
import math
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np

from samebits.errors import RunError

_OPEN_WINDOWS = 64
"""How many partly filled windows wait for a document that fits."""


class Windows(Sequence[np.void]):
    """Records with three arrays `[length]`.

    `ids` are the tokens. `segments` numbers the window's documents from 1, and is 0 on its final padding.
    `scored` is true for a token that the loss asks the model to predict, which a document's first never is.
    """

    def __init__(self, file: IO[bytes], dtype: np.dtype, fingerprint: str, most_documents: int) -> None:
        self.most_documents = most_documents
        self._file, self._dtype, self.fingerprint = file, dtype, fingerprint
        self._numbers, self._lock = range(file.seek(0, io.SEEK_END) // dtype.itemsize), threading.Lock()
        weakref.finalize(self, file.close)

    @property
    def length(self) -> int:
        return self._dtype["ids"].shape[0]

    def keep_first(self, count: int) -> None:
        self._numbers = self._numbers[:count]

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self._read([self._numbers[index]])[0]
        return self._read(self._numbers[index])

    def _read(self, numbers: Sequence[int]) -> np.ndarray:
        """A mapping of the file would come to count as the process's memory, page by page."""
        data = bytearray()
        with self._lock:
            for number in numbers:
                self._file.seek(number * self._dtype.itemsize)
                data += self._file.read(self._dtype.itemsize)
        return np.frombuffer(data, self._dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """The file has no name by which another process could open it, so a pickle holds its contents."""
        return Windows, (io.BytesIO(self[:].tobytes()), self._dtype, self.fingerprint, self.most_documents)

    def __repr__(self) -> str:
        return f"Windows({len(self)}, {self.fingerprint})"


def write_scratch(file: IO[bytes], data: bytes) -> None:
    """Appends to an unbuffered temporary file."""
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        raise RunError(
            f"{tempfile.gettempdir()}: cannot hold the tokenized data ({error.strerror}); "
            "set TMPDIR to a folder with more room"
        ) from None


class Packer:
    """Puts each piece into the fullest window that has room for it. It keeps the first `limit` windows."""

    def __init__(self, length: int, limit: int | None = None) -> None:
        self.length, self._wanted = length, math.inf if limit is None else limit
        self.split_answers = 0
        """How many documents with an unscored prompt were longer than a window."""
        self._dtype = np.dtype(
            [("ids", "<i4", (length,)), ("segments", "<i4", (length,)), ("scored", "?", (length,))]
        )
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._digest, self._most_documents = hashlib.sha256(), 1
        self._open: list[tuple[int, np.ndarray]] = []
        """The room that is left in each, and its record."""

    @property
    def full(self) -> bool:
        return self._wanted <= 0

    def add_stream(self, parts: Iterable[Sequence[int] | np.ndarray]) -> None:
        """Running text: consecutive windows that do not overlap."""
        rest = np.zeros(0, np.int32)
        for part in parts:
            rest = np.concatenate([rest, np.asarray(part, np.int32)])
            whole = len(rest) - len(rest) % self.length
            for ids in rest[:whole].reshape(-1, self.length):
                self._add(ids, np.ones(self.length, bool))
            rest = rest[whole:]
            if self.full:
                return
        self._add(rest, np.ones(len(rest), bool))

    def add_document(self, ids: Sequence[int] | np.ndarray, scored: np.ndarray | None = None) -> None:
        """A long document is cut into pieces that overlap by one token, so every token is scored once."""
        ids, step = np.asarray(ids, np.int32), self.length - 1
        scored = np.ones(len(ids), bool) if scored is None else scored
        starts = range(0, len(ids) - 1, step)
        if len(ids) > self.length and not scored[1:].all():
            # Counting from the end keeps the last answer with as much of its prompt as there is room for.
            starts = range(len(ids) - self.length, -step, -step)[::-1]
            self.split_answers += 1
        for start in starts:
            piece = slice(max(start, 0), start + self.length)
            self._add(ids[piece], scored[piece])

    def _add(self, ids: np.ndarray, scored: np.ndarray) -> None:
        if not scored[1:].any():
            return
        fitting = [index for index, (room, _) in enumerate(self._open) if room >= len(ids)]
        if fitting:
            room, record = self._open.pop(min(fitting, key=self._room))
        else:
            room, record = self.length, np.zeros((), self._dtype)
        start = self.length - room
        place = slice(start, start + len(ids))
        record["ids"][place], record["scored"][place] = ids, scored
        record["segments"][place], record["scored"][start] = record["segments"].max() + 1, False
        if room - len(ids) < 2:
            self._write(record)
            return
        self._open.append((room - len(ids), record))
        if len(self._open) > _OPEN_WINDOWS:
            self._write(self._open.pop(min(range(len(self._open)), key=self._room))[1])

    def _room(self, index: int) -> int:
        return self._open[index][0]

    def _write(self, record: np.ndarray) -> None:
        if self.full:
            return
        self._digest.update(data := record.tobytes())
        self._wanted -= 1
        self._most_documents = max(self._most_documents, int(record["segments"].max()))
        write_scratch(self._file, data)

    def finish(self) -> Windows:
        """The windows take over the file, which has no name and so cannot be left behind."""
        for _, record in self._open:
            self._write(record)
        return Windows(self._file, self._dtype, self._digest.hexdigest(), self._most_documents)
