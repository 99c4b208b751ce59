"""Writing external data a tensor at a time, for a new graph or in the layout of an existing one."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import TensorProto, numpy_helper

from samebits.errors import InputError
from samebits.targets.onnx.graph import Constant, OnnxFile, byte_size, is_external
from samebits.targets.onnx.names import DATA, GRAPH

_ALIGNMENT = 64
_WIDEST_GAP = 1 << 16
"""The padding that other writers put between tensors, to align them with pages, is no more than this."""


class DataFile:
    def __init__(self, file: BinaryIO, name: str, end: int = 0) -> None:
        self.file, self.name, self.end = file, name, end

    def store(self, tensor: TensorProto, data: bytes, offset: int | None = None) -> None:
        """Writes `data` at `offset`, or else at the end, and points the tensor at it."""
        if offset is None:
            offset = self.end + -self.end % _ALIGNMENT
        self.file.seek(offset)
        self.file.write(data)
        self.end = max(self.end, offset + len(data))
        tensor.data_location = TensorProto.EXTERNAL
        del tensor.external_data[:]
        for key, value in (("location", self.name), ("offset", offset), ("length", len(data))):
            tensor.external_data.add(key=key, value=str(value))

    def append(self, name: str, array: np.ndarray) -> TensorProto:
        full = numpy_helper.from_array(array)
        tensor = TensorProto(name=name, data_type=full.data_type, dims=full.dims)
        self.store(tensor, full.raw_data)
        return tensor


def rewrite(graph: OnnxFile, values: Iterable[tuple[Constant, np.ndarray]], out: Path) -> None:
    """Saves the graph in `out` with new values for some constants. The others keep theirs.

    Tensors keep their offsets, so the same values give the same file. Exporters store equal tensors once;
    where those have come to differ, each gets a tensor of its own.
    """
    offsets, end = _offsets(graph)
    name = _data_name(graph)
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    with (out / name).open("wb") as file:
        data_file = DataFile(file, name, end)
        first_digests, reader_digests = dict[str, bytes](), dict[tuple[str, int], bytes]()
        for constant, array in values:
            array = (array.T if constant.transposed else array).astype(constant.dtype, copy=False)
            array = array.reshape(tuple(constant.tensor.dims))
            data = numpy_helper.from_array(array).raw_data
            digest, reader = hashlib.sha256(data).digest(), (constant.reader.output[0], constant.index)
            if reader_digests.setdefault(reader, digest) != digest:
                raise InputError(
                    f"{graph.path}: two weights that differ share its {constant.name}; leave out --like"
                )
            if constant.name not in first_digests:
                first_digests[constant.name] = digest
                if is_external(constant.tensor):
                    data_file.store(constant.tensor, data, offsets.pop(id(constant.tensor)))
                else:
                    constant.tensor.CopyFrom(numpy_helper.from_array(array, constant.tensor.name))
            elif first_digests[constant.name] != digest:
                own = f"{reader[0]}.input{constant.index}"
                graph.proto.graph.initializer.append(data_file.append(own, array))
                constant.reader.input[constant.index] = own
        for tensor in graph.external:
            if id(tensor) in offsets:
                data_file.store(tensor, graph.external_bytes(tensor), offsets[id(tensor)])
    if not data_file.end:
        (out / name).unlink()
    (out / GRAPH).write_bytes(graph.proto.SerializeToString())


def _offsets(graph: OnnxFile) -> tuple[dict[int, int], int]:
    """Where each external tensor goes, by its `id`, in one file; and the size of that file."""
    offsets, end = {}, 0
    for tensor in sorted(graph.external, key=graph.place):
        _, offset = graph.place(tensor)
        offsets[id(tensor)] = offset if 0 <= offset - end <= _WIDEST_GAP else end + -end % _ALIGNMENT
        end = offsets[id(tensor)] + byte_size(tensor)
    return offsets, end


def _data_name(graph: OnnxFile) -> str:
    """The name of the graph's one data file, which applications spell out, unless the export needs it."""
    places = {graph.place(tensor)[0].relative_to(graph.path.parent) for tensor in graph.external}
    if len(places) == 1 and (place := places.pop()).suffix not in (".onnx", ".json", ".txt") and place.name:
        return place.as_posix()
    return DATA
