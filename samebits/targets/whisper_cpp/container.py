"""The file: a header, mel filters, the vocabulary and the tensors. It is older than GGUF, and not one."""

import dataclasses
import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samebits import files
from samebits.errors import InputError, at, some
from samebits.quant.ggml import TYPES
from samebits.targets.gguf.container import Tensor

FILE = "ggml-model.bin"
MAGIC = b"lmgg"

_NUMBERS = {
    "F32": (0, 0), "F16": (1, 1), "Q4_0": (2, 2), "Q4_1": (3, 3), "Q5_0": (8, 6), "Q5_1": (9, 7),
    "Q8_0": (7, 8), "Q2_K": (10, 10), "Q3_K": (11, 11), "Q4_K": (12, 12), "Q5_K": (13, 13), "Q6_K": (14, 14),
}  # fmt: skip
"""Each type's number in the header, and in a tensor."""
_FLOATS = {"F32": "<f4", "F16": "<u2"}
_BLOCKS_VERSION = 2
"""The header has it in the thousands of a quantized type's number."""
STORED = tuple(name for name in _NUMBERS if name == "F16" or name in TYPES)
"""The types that a file can have. whisper.cpp aborts on one that is float32 throughout."""


class Sizes(NamedTuple):
    """In the header's order."""

    vocabulary: int
    encoder_positions: int
    encoder_width: int
    encoder_heads: int
    encoder_layers: int
    decoder_positions: int
    decoder_width: int
    decoder_heads: int
    decoder_layers: int
    mels: int


@dataclasses.dataclass(frozen=True)
class File:
    sizes: Sizes
    type: str
    """That of all its matrices."""
    filters: np.ndarray
    """`[mels, 201]`."""
    tokens: list[bytes]
    """The ordinary ones. The size of the vocabulary implies the special ones."""
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> "File":
        """Tensors are mapped, not loaded."""
        cursor = _Cursor(files.check_file(path))
        with at(path):
            if bytes(cursor.take(len(MAGIC))) != MAGIC:
                raise InputError("is not a model of whisper.cpp; give a file such as ggml-base.bin")
            *sizes, number = cursor.counts(len(Sizes._fields) + 1)
            type = _name_of(number % 1000, 0)
            if type in TYPES and number // 1000 != _BLOCKS_VERSION:
                raise InputError("has blocks of an earlier ggml; quantize its float model again")
            shape = cursor.counts(2)
            filters = cursor.take(4 * math.prod(shape)).view("<f4").reshape(shape)
            tokens = [bytes(cursor.take(*cursor.counts(1))) for _ in range(*cursor.counts(1))]
            tensors = {}
            while cursor.goes_on:
                name, tensor = _read_tensor(cursor)
                tensors[name] = tensor
        return cls(Sizes(*sizes), type, filters, tokens, tensors)

    def write(self, path: Path) -> None:
        number = _NUMBERS[self.type][0] + 1000 * _BLOCKS_VERSION * (self.type in TYPES)
        with path.open("wb") as file:
            file.write(MAGIC + _packed(*self.sizes, number, *self.filters.shape))
            file.write(self.filters.astype("<f4").tobytes() + _packed(len(self.tokens)))
            file.writelines(_packed(len(token)) + token for token in self.tokens)
            for name, (type, data) in self.tensors.items():
                shape = list(data.shape)
                if type in TYPES:
                    shape[-1] = shape[-1] // TYPES[type].block_bytes * TYPES[type].block_size(())
                file.write(_packed(len(shape), len(name), _NUMBERS[type][1], *shape[::-1]) + name.encode())
                file.write(np.ascontiguousarray(data).data)


class _Cursor:
    def __init__(self, path: Path) -> None:
        self._data, self._place = np.memmap(path, np.uint8, "r").view(np.ndarray), 0

    @property
    def goes_on(self) -> bool:
        return self._place < len(self._data)

    def take(self, size: int) -> np.ndarray:
        if (start := self._place) + size > len(self._data):
            raise InputError("is truncated or damaged: it ends before its contents do; copy it again")
        self._place += size
        return self._data[start : self._place]

    def counts(self, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}I", self.take(4 * count).data)


def _packed(*counts: int) -> bytes:
    return struct.pack(f"<{len(counts)}I", *counts)


def _name_of(number: int, column: int) -> str:
    name = next((name for name, numbers in _NUMBERS.items() if numbers[column] == number), f"number {number}")
    if name not in STORED and (name, column) != ("F32", 1):
        raise InputError(f"has the type {name}; the supported ones are {', '.join(STORED)}")
    return name


def _read_tensor(cursor: _Cursor) -> tuple[str, Tensor]:
    rank, length, number = cursor.counts(3)
    if not 1 <= rank <= 3:
        raise InputError(f"is damaged: a tensor has {rank} axes; copy it again")
    *rows, columns = cursor.counts(rank)[::-1]
    name, type = bytes(cursor.take(length)).decode(errors="replace"), _name_of(number, 1)
    if type in TYPES:
        blocks, rest = divmod(columns, TYPES[type].block_size(()))
        if rest:
            raise InputError(f"is damaged: the rows of {name[:80]} are not whole blocks of {type}")
        columns = blocks * TYPES[type].block_bytes
    dtype = np.dtype(_FLOATS.get(type, np.uint8))
    data = cursor.take(math.prod(rows) * columns * dtype.itemsize).view(dtype)
    return name, Tensor(type, data.reshape(*rows, columns))


def file_of(path: Path) -> Path:
    """The file itself, or a folder's one model."""
    if path.is_file():
        return path
    if len(found := sorted(x.name for x in path.glob("ggml*.bin"))) > 1:
        raise InputError(f"{path}: holds {some(found)}; name one of them")
    return path / (found[0] if found else FILE)
