"""A GGUF file's metadata and tensors, through the `gguf` package."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samebits import files
from samebits.errors import InputError, require, some

FILE = "model.gguf"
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
        """Tensors are mapped, not loaded."""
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
        if metadata.get("split.count", 1) not in (0, 1):
            raise InputError(f"{path}: is one part of a model; join the parts with llama-gguf-split --merge")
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


def file_of(path: Path) -> Path:
    """The file itself, or a folder's one GGUF file. A vision projector beside it does not count."""
    if path.is_file():
        return path
    found = sorted(file.name for file in path.glob("*.gguf") if not file.name.startswith("mmproj"))
    if len(found) > 1:
        raise InputError(f"{path}: holds {some(found)}; name one of them")
    return path / (found[0] if found else FILE)
