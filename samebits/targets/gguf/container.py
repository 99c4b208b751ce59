"""A GGUF file's metadata and tensors, through the `gguf` package."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samebits import files
from samebits.errors import InputError, require, some

FILE = "model.gguf"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
"""How the name of each file of a split model ends."""
_FLOATS = {"F32": np.float32, "F16": np.uint16, "BF16": np.uint16}


class Tensor(NamedTuple):
    type: str
    """ggml's name for it."""
    data: np.ndarray
    """Float32 values, the uint16 patterns of narrower floats, or uint8 `[rows, bytes]` of blocks."""


@dataclasses.dataclass(frozen=True)
class File:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    types: Mapping[str, list[Any]] = dataclasses.field(default_factory=dict)
    """How a file stored each key, and its items. Other keys get the usual type for their values."""

    @classmethod
    def read(cls, path: Path) -> "File":
        """Tensors are mapped, not loaded. Any part of a split model gives the whole."""
        first, *others = parts = [cls._read_part(part) for part in parts_of(path)]
        tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
        if (count := first.metadata.get("split.count") or 1) != len(parts):
            raise InputError(
                f"{path}: is one of {count} parts; keep the names that llama-gguf-split gave them, "
                "or join them with llama-gguf-split --merge"
            )
        numbers = [part.metadata.get("split.no", 0) for part in parts]
        if others and (numbers, first.metadata.get("split.tensors.count")) != ([*range(count)], len(tensors)):
            raise InputError(f"{path}: its parts are not those of one model; split or fetch it again")
        metadata = {key: x for key, x in first.metadata.items() if not (others and key.startswith("split."))}
        return cls(metadata, tensors, first.types)

    @classmethod
    def _read_part(cls, path: Path) -> "File":
        gguf = require("gguf", "gguf")
        files.check_file(path)
        try:
            reader = gguf.GGUFReader(path)
            fields = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
            metadata = {name: field.contents() for name, field in fields.items()}
        except (ValueError, IndexError, KeyError, OverflowError, MemoryError) as error:
            raise InputError(f"{path}: is truncated or is not a GGUF file ({str(error)[:200]})") from None
        if reader.byte_order != "I":
            raise InputError(f"{path}: is for a big-endian machine; convert it with gguf-convert-endian")
        tensors = {
            x.name: Tensor(
                kind := x.tensor_type.name, x.data.view(_FLOATS.get(kind, x.data.dtype), np.ndarray)
            )
            for x in reader.tensors
        }
        return cls(metadata, tensors, {name: field.types for name, field in fields.items()})

    def write(self, path: Path) -> None:
        gguf = require("gguf", "gguf")
        writer = gguf.GGUFWriter(path, self.metadata["general.architecture"])
        writer.data_alignment = self.metadata.get("general.alignment", writer.data_alignment)
        for key, value in self.metadata.items():
            if key != "general.architecture" and value != []:  # The format has no type for an empty list.
                usual = (
                    gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                )
                writer.add_key_value(key, value, *self.types.get(key, [usual]))
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, tensor.data, raw_dtype=gguf.GGMLQuantizationType[tensor.type])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def parts_of(path: Path) -> list[Path]:
    """All files of the split model to which this one belongs, or else this one."""
    count = int(found[2]) if (found := _PART.search(path.name)) else 0
    names = (_PART.sub(f"-{number:05}-of-{count:05}", path.name) for number in range(1, count + 1))
    return [path.with_name(name) for name in names] or [path]


def file_of(path: Path) -> Path:
    """The file itself, or a folder's one GGUF file. A vision projector beside it does not count."""
    if path.is_file():
        return path
    found = sorted({parts_of(x)[0].name for x in path.glob("*.gguf") if not x.name.startswith("mmproj")})
    if len(found) > 1:
        raise InputError(f"{path}: holds {some(found)}; name one of them")
    return path / (found[0] if found else FILE)
