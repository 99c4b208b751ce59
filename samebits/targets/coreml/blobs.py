"""`weight.bin`: a header, then a 64-byte record and a payload for each blob, each on a 64-byte boundary."""

import math
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from samebits import files
from samebits.errors import InputError
from samebits.quant.format import Shape
from samebits.quant.packing import pack, packed_size, unpack

PATH = "@model_path/weights/weight.bin"
"""How a program names its weight file."""

CODES = {
    "fp16": 1,
    "fp32": 2,
    "uint8": 3,
    "int8": 4,
    "int16": 6,
    "uint16": 7,
    "int4": 8,
    "uint1": 9,
    "uint2": 10,
    "uint4": 11,
    "uint3": 12,
    "uint6": 13,
    "int32": 14,
    "uint32": 15,
}
_SUB_BYTE = {"int4": 4, "uint1": 1, "uint2": 2, "uint3": 3, "uint4": 4, "uint6": 6}
DTYPES = (*CODES, "bool", "string", "fp64", "int64", "uint64")

_ALIGNMENT, _VERSION, _SENTINEL = 64, 2, 0xDEADBEEF
_MAX_RANK, _MAX_VALUES = 32, 1 << 48
_HEADER = struct.Struct("<II56x")  # blobs, version
_RECORD = struct.Struct("<IIQQQ32x")  # sentinel, dtype, payload bytes, payload offset, spare bits


def check_path(path: str) -> None:
    if path != PATH:
        raise InputError(f"a constant lies in {path!r}; only {PATH} is read")


def numpy_dtype(dtype: str) -> np.dtype:
    if dtype in _SUB_BYTE:
        return np.dtype(np.int8 if dtype == "int4" else np.uint8)
    return np.dtype(str if dtype == "string" else dtype.replace("fp", "float"))


def bits_of(dtype: str) -> int:
    return _SUB_BYTE.get(dtype) or 8 * numpy_dtype(dtype).itemsize


def to_bytes(values: np.ndarray, dtype: str) -> np.ndarray:
    """The payload of a tensor, as uint8 `[bytes]`."""
    if dtype in _SUB_BYTE:
        return pack(values, _SUB_BYTE[dtype])
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def from_bytes(payload: np.ndarray, dtype: str, shape: Shape) -> np.ndarray:
    if dtype in _SUB_BYTE:
        return unpack(payload, _SUB_BYTE[dtype], math.prod(shape), signed=dtype == "int4").reshape(shape)
    return payload.view(numpy_dtype(dtype)).reshape(shape)


class BlobFile:
    """A weight file, memory-mapped."""

    def __init__(self, path: Path) -> None:
        self.path = files.check_file(path)
        self._bytes = np.asarray(np.memmap(path, np.uint8, "r"))
        self._need(_HEADER.size, "its header")
        if (version := _HEADER.unpack_from(self._bytes.data)[1]) != _VERSION:
            raise InputError(f"{path}: is not a Core ML weight file (version {version}, not {_VERSION})")

    def _need(self, end: int, what: str) -> None:
        if end > self._bytes.size:
            raise InputError(
                f"{self.path}: is truncated: it has {self._bytes.size:,} bytes, and {what} ends at "
                f"{end:,}; copy the file again"
            )

    def payload(self, offset: int, dtype: str, shape: Shape, name: str = "a tensor") -> np.ndarray:
        """The bytes of the blob whose record is at `offset`, after checking it against the program."""
        if len(shape) > _MAX_RANK or math.prod(filter(None, shape)) > _MAX_VALUES:
            raise InputError(
                f"{self.path}: {name} has the impossible shape {list(shape)!s:.80}; the program is damaged"
            )
        size = packed_size(math.prod(shape), bits_of(dtype))
        self._need(offset + _RECORD.size + size, name)
        sentinel, code, stored, start, _ = _RECORD.unpack_from(self._bytes.data, offset)
        if (sentinel, code, stored, start) != (_SENTINEL, CODES.get(dtype), size, offset + _RECORD.size):
            raise InputError(
                f"{self.path}: offset {offset} does not hold {name} ({dtype} {list(shape)}); "
                "the file is damaged, or belongs to another program"
            )
        return self._bytes[start : start + size]

    def read(self, offset: int, dtype: str, shape: Shape) -> np.ndarray:
        return from_bytes(self.payload(offset, dtype, shape), dtype, shape)


class BlobWriter:
    """Appends blobs to an open file, which is complete after each one."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._count = file, 0
        self._end = file.write(_HEADER.pack(0, _VERSION))

    def write(self, payload: np.ndarray, dtype: str, count: int) -> int:
        """Writes `to_bytes` of `count` values, and returns the offset by which a program names them."""
        offset = self._end + -self._end % _ALIGNMENT
        spare = -count * bits_of(dtype) % 8
        self._file.seek(self._end)
        self._file.write(bytes(offset - self._end))
        self._file.write(_RECORD.pack(_SENTINEL, CODES[dtype], payload.size, offset + _RECORD.size, spare))
        self._file.write(np.ascontiguousarray(payload).data)
        self._end, self._count = self._file.tell(), self._count + 1
        self._file.seek(0)
        self._file.write(_HEADER.pack(self._count, _VERSION))
        return offset
