"""An ONNX file: who feeds whom, and its constants, read one at a time from inside its folder."""

import dataclasses
import graphlib
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import NodeProto, TensorProto, helper, numpy_helper

from samebits import files
from samebits.errors import InputError
from samebits.quant.format import Shape
from samebits.quant.packing import packed_size

FOUR_BIT_TYPES = (TensorProto.INT4, TensorProto.UINT4)
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)

_MAX_GRAPH_BYTES = 1 << 31
"""Protocol buffers can hold no more."""


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """A stored tensor as one node gets it. Input `index` of `reader` is the first step of its way there."""

    name: str
    tensor: TensorProto
    reader: NodeProto
    index: int
    transposed: bool = False

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.dims)[:: -1 if self.transposed else 1]

    @property
    def size(self) -> int:
        return math.prod(self.tensor.dims)

    @property
    def dtype(self) -> np.dtype:
        return helper.tensor_dtype_to_np_dtype(self.tensor.data_type)

    @property
    def is_float(self) -> bool:
        return self.tensor.data_type in FLOAT_TYPES

    def flipped(self) -> "Constant":
        return dataclasses.replace(self, transposed=not self.transposed)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    """Reads a node's attribute, which has to have the type of `default` if there is one."""
    value = next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)
    if default is not None and not isinstance(value, type(default)):
        raise InputError(f"{node.name} has {name} = {value!r}; the file is damaged")
    return value


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def byte_size(tensor: TensorProto) -> int:
    item = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return packed_size(math.prod(tensor.dims), 4 if tensor.data_type in FOUR_BIT_TYPES else 8 * item)


class OnnxFile:
    """An ONNX graph, indexed by who produces and who reads each value.

    Opening one reads no external data, and checks that all of it is said to lie in the graph's folder.
    """

    def __init__(self, path: Path, edited: onnx.ModelProto | None = None) -> None:
        """`edited` takes the place of what the file holds."""
        self.path = files.check_file(path)
        self.proto = _parsed(path) if edited is None else edited
        body, values = self.proto.graph, list(_values(self.proto))
        if not body.node or not body.output:
            raise InputError(f"{path}: is truncated or is not an ONNX model")
        if any(map(_is_damaged, values)) or not all(node.output for node in body.node):
            raise InputError(f"{path}: is damaged; copy or export it again")
        self.metadata = {entry.key: entry.value for entry in self.proto.metadata_props}
        self.constants = {tensor.name: tensor for tensor in body.initializer} | {
            node.output[0]: node.attribute[0].t
            for node in body.node
            if node.op_type == "Constant" and attribute(node, "value") is not None
        }
        self.inputs = [value for value in body.input if value.name not in self.constants]
        self.producers = {name: node for node in body.node for name in node.output if name}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in body.node:
            for name in node.input:
                self.consumers[name].append(node)
        self.nodes = self._in_order()
        self.all_nodes = nodes_at_any_depth(self.proto)
        self.external = [value for value in values if isinstance(value, TensorProto) and is_external(value)]
        for tensor in self.external:
            self.place(tensor)

    def _in_order(self) -> list[NodeProto]:
        nodes = list(self.proto.graph.node)
        maker = {name: number for number, node in enumerate(nodes) for name in node.output if name}
        needs = {number: [maker[n] for n in node.input if n in maker] for number, node in enumerate(nodes)}
        try:
            return [nodes[number] for number in graphlib.TopologicalSorter(needs).static_order()]
        except graphlib.CycleError:
            raise InputError(f"{self.path}: its nodes form a cycle; the file is damaged") from None

    def constant(self, node: NodeProto, index: int) -> Constant | None:
        """The tensor behind a node's input, if only nodes that keep its values lie between them."""
        transposed = False
        while index < len(node.input):
            name = node.input[index]
            if name in self.constants:
                return Constant(name, self.constants[name], node, index, transposed)
            if name not in self.producers:
                break
            node, index = self.producers[name], 0
            if node.op_type == "Transpose" and attribute(node, "perm", [1, 0]) == [1, 0]:
                transposed = not transposed
            elif not self._keeps_values(node):
                break
        return None

    def _keeps_values(self, node: NodeProto) -> bool:
        if node.op_type == "Reshape":  # Packed codes are reshaped to serve both a lookup and a product.
            return self.constants.get(node.input[0], TensorProto()).data_type == TensorProto.UINT8
        widens = node.op_type == "Cast" and attribute(node, "to") == TensorProto.FLOAT
        return widens or node.op_type == "Identity"

    def place(self, tensor: TensorProto) -> tuple[Path, int]:
        """The file and the offset of an external tensor."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), entries.get("offset", "0")
        file = files.inside(self.path.parent, location, self.path)
        # A hub cache links the graph and its data into one other folder, which ONNX Runtime allows too.
        homes = (self.path.parent.resolve(), self.path.resolve().parent)
        if not any(file.resolve().is_relative_to(home) for home in homes):
            raise InputError(f"{self.path}: {location!r} links outside its folder; copy the file in instead")
        if not offset.isdecimal() or entries.get("length") not in (None, str(byte_size(tensor))):
            raise InputError(f"{self.path}: the offset or length of {tensor.name} is wrong; it is damaged")
        return file, int(offset)

    def has_data(self, tensor: TensorProto) -> bool:
        if not is_external(tensor):
            return True
        file, offset = self.place(tensor)
        return file.is_file() and offset + byte_size(tensor) <= file.stat().st_size

    def check_data(self, tensor: TensorProto) -> None:
        if self.has_data(tensor):
            return
        file, _ = self.place(tensor)
        if not file.exists():
            raise InputError(
                f"{file}: no such file; {self.path.name} keeps {tensor.name} in it, so copy it too"
            )
        raise InputError(
            f"{files.check_file(file)}: is truncated before the end of {tensor.name}; copy it again"
        )

    def external_bytes(self, tensor: TensorProto) -> bytes:
        self.check_data(tensor)
        path, offset = self.place(tensor)
        with files.check_file(path).open("rb") as file:
            file.seek(offset)
            return file.read(byte_size(tensor))

    def array(self, constant: Constant) -> np.ndarray:
        values = self.values(constant.tensor, constant.name)
        return values.T if constant.transposed else values

    def values(self, tensor: TensorProto, name: str) -> np.ndarray:
        if is_external(tensor):
            tensor = TensorProto(
                data_type=tensor.data_type, dims=tensor.dims, raw_data=self.external_bytes(tensor)
            )
        try:
            return numpy_helper.to_array(tensor)
        except ValueError:
            raise InputError(f"{self.path}: {name} does not fill its shape; it is damaged") from None


def _parsed(path: Path) -> onnx.ModelProto:
    if path.stat().st_size > _MAX_GRAPH_BYTES:
        raise InputError(f"{path}: is larger than any ONNX graph; give the graph, not its weight file")
    try:
        return onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise InputError(f"{path}: is truncated or is not an ONNX model") from None


def nodes_at_any_depth(proto: onnx.ModelProto) -> list[NodeProto]:
    nodes = list(proto.graph.node)
    for node in nodes:
        nodes.extend(inner for entry in node.attribute for inner in entry.g.node)
    return nodes


def _values(message: Any) -> Iterator[Any]:
    """Every message and string at any depth: in attributes, subgraphs and functions too."""
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_MESSAGE, field.TYPE_STRING):
            continue
        value = getattr(message, field.name)
        repeated = hasattr(value, "append")
        if not repeated and not message.HasField(field.name):
            continue
        for child in value if repeated else [value]:
            yield child
            if field.type == field.TYPE_MESSAGE:
                yield from _values(child)


def _is_damaged(value: Any) -> bool:
    if isinstance(value, TensorProto):
        return value.data_type not in helper.get_all_tensor_dtypes() or min(value.dims, default=0) < 0
    return isinstance(value, bytes)  # So protobuf gives a string that is not UTF-8.
