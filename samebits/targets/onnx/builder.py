"""Builds an ONNX file's nodes and constants. A weight goes to the data file at its first use."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from samebits.errors import InputError
from samebits.graph.nodes import Graph, Node, Value, is_free
from samebits.graph.weights import Weights
from samebits.layers.site import Site
from samebits.layers.slots import sites
from samebits.quant.ort import ORTActivations, ORTGatherInt, ORTInt
from samebits.quant.static import ChannelInt
from samebits.targets import record
from samebits.targets.onnx import nbits, qdq
from samebits.targets.onnx.datafile import DataFile
from samebits.targets.onnx.presets import input_site
from samebits.targets.onnx.stored import HALF_TYPES

MICROSOFT = "com.microsoft"

Rules = Mapping[str, Callable[..., str | Sequence[str]]]
"""For each operation of a graph, the function that adds its ONNX nodes."""

_OPSET = 21
_LATER_OPSETS = {"Attention": 23, "RMSNormalization": 23, "RotaryEmbedding": 23}
"""A graph asks for more than `_OPSET` only if it has one of these, so that older runtimes load the others."""
_INLINE_BYTES = 1024


class Lowering:
    """Builds ONNX nodes. Its methods take a graph's values or the names of ONNX values, and give names."""

    def __init__(self, model: nnx.Module, graphs: Sequence[Graph], data: DataFile, rules: Rules) -> None:
        self._rules = rules
        self.weights, self.sites, self.data = Weights(model), sites(model), data
        self.initializers: list[TensorProto] = []
        self.tensors: dict[str, record.Tensor] = {}
        self.static: dict[str, record.Tensor] = {}
        self.opset = _OPSET
        self._nodes: list[NodeProto] = []
        self._names: dict[Value, str] = {}
        self._constants: dict[Any, str] = {}
        self._numbers = itertools.count()
        self._uses = collections.defaultdict(set)
        for node in (node for graph in graphs for node in graph.nodes):
            for index, x in enumerate(node.inputs):
                self._uses[x.path].add((node.op, index))

    def body(self, graph: Graph, name: str, prefix: str = "") -> GraphProto:
        """The graph's nodes and outputs. `prefix` keeps the outputs of two branches apart."""
        self._nodes, self._names = [], {}
        for node in graph.nodes:
            if node.op not in ("weight", "constant"):  # How these are stored depends on their use.
                self._lower(node)
        renamed: dict[str, str] = {}
        for output, x in graph.outputs.items():
            made = self.name(x)
            is_own = made not in renamed and any(made in node.output for node in self._nodes)
            renamed[made if is_own else self.op("Identity", made)] = prefix + output
        for proto in self._nodes:
            for names in (proto.input, proto.output):
                names[:] = [renamed.get(name, name) for name in names]
        return helper.make_graph(
            self._nodes, name, [], [declare(prefix + n, x) for n, x in graph.outputs.items()]
        )

    def _lower(self, node: Node) -> None:
        found = self._rules[node.op](self, node, *node.inputs, **node.attributes)
        self._names.update(zip(node.outputs, [found] if isinstance(found, str) else found, strict=True))

    def name(self, x: Value | str) -> str:
        if isinstance(x, str):
            return x
        if x not in self._names:
            self._lower(x.node)
        return self._names[x]

    def ops(
        self,
        count: int,
        kind: str,
        *inputs: Value | str,
        name: str = "",
        unused: Sequence[int] = (),
        **attributes: Any,
    ) -> list[str]:
        """Adds a node with `count` outputs, and returns all but the `unused` ones."""
        names, name = [self.name(x) for x in inputs], f"{name or kind}_{next(self._numbers)}"
        outputs = ["" if index in unused else f"{name}/output_{index}" for index in range(count)]
        self._nodes.append(helper.make_node(kind, names, outputs, name, **attributes))
        self.opset = max(self.opset, _LATER_OPSETS.get(kind, _OPSET))
        return list(filter(None, outputs))

    def op(self, kind: str, *inputs: Value | str, **attributes: Any) -> str:
        return self.ops(1, kind, *inputs, **attributes)[0]

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        array = np.asarray(values, dtype)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constants:
            name = self._constants[key] = f"constant_{len(self._constants)}"
            small = array.nbytes <= _INLINE_BYTES
            self.initializers.append(
                numpy_helper.from_array(array, name) if small else self.data.append(name, array)
            )
        return self._constants[key]

    def site(self, path: str) -> Mapping[str, str]:
        """The names of a static site's constants, by what they hold."""
        if path not in self.static:
            format, state = self.weights.site(path)
            self.static[path] = record.site(path, format, state, "{path}_{part}")
            for part, array in qdq.site_arrays(format, state).items():
                self.initializers.append(numpy_helper.from_array(array, self.static[path].parts[part]))
        return self.static[path].parts

    def rounded(self, x: Value, path: str) -> str:
        grid = [self.site(path)[part] for part in ("scale", "zero_point")]
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *grid, name=path), *grid, name=path)

    def _as_stored(self, x: Value) -> tuple[record.Tensor, str]:
        """The float32 values of a weight that is not packed in blocks, in the file's own shape."""
        tensor, (codes, *scales) = self._stored(x)
        if not isinstance(format := tensor.format, ChannelInt):
            return tensor, codes
        zeros = self.constant(
            [format.stored_zero] * tensor.shape[0], np.uint8 if format.unsigned else np.int8
        )
        inputs = self._bytes(tensor, codes), *scales, zeros
        return tensor, self.op("DequantizeLinear", *inputs, axis=int(tensor.transposed), name=tensor.path)

    def _bytes(self, tensor: record.Tensor, codes: str) -> str:
        """The runtime has integer kernels for 8 bits and none for 4, so it widens those as it loads."""
        return self.op("Cast", codes, to=TensorProto.INT8) if tensor.format == ChannelInt(bits=4) else codes

    def _stored(self, x: Value) -> tuple[record.Tensor, list[str]]:
        """A weight's record and its parts. The runtime widens 16-bit ones once, as it loads."""
        path = str(x.path)
        if path not in self.tensors:
            encoded, uses = self.weights[path], self._uses[path]
            format = encoded.format
            # ONNX Runtime's own quantizer finds a float matrix only as `[in, out]`.
            transposed = not isinstance(format, ORTInt) and uses == {("linear", 1)}
            arrays: Any
            parts: Any
            if isinstance(format, ORTInt):
                matrix = dataclasses.replace(encoded, codes=encoded.codes.reshape(encoded.codes.shape[:2]))
                is_table = isinstance(format, ORTGatherInt) and ("linear", 1) not in uses
                arrays = nbits.to_arrays(matrix, four_bit_types=is_table)
                parts = {part: f"{path}_{f'Q{format.bits}' if part == 'codes' else part}" for part in arrays}
            elif isinstance(format, ChannelInt):
                transposed &= x.shape == encoded.codes.shape[:2]
                arrays = qdq.weight_arrays(encoded, transposed=transposed)
                parts = {"codes": f"{path}_quantized", "scale": f"{path}_scale"}
            else:
                values = encoded.codes.view(HALF_TYPES.get(format, np.float32)).reshape(x.shape)
                arrays, parts = {"codes": values.T if transposed else values}, {"codes": path}
            self.initializers += [self.data.append(parts[part], array) for part, array in arrays.items()]
            self.tensors[path] = record.Tensor(
                path, encoded.codes.shape, format, {str(k): x for k, x in parts.items()}, transposed
            )
        tensor = self.tensors[path]
        narrow = {TensorProto.FLOAT16, TensorProto.BFLOAT16}
        return tensor, [
            name
            if self._initializer(name).data_type not in narrow
            else self.op("Cast", name, to=TensorProto.FLOAT)
            for name in tensor.parts.values()
        ]

    def _initializer(self, name: str) -> TensorProto:
        return next(tensor for tensor in reversed(self.initializers) if tensor.name == name)

    def dense(self, x: Value) -> str:
        """A weight's float32 values."""
        if self._has(x, ORTInt):
            tensor, parts = self._stored(x)
            if (site := self.sites.get(input_site(tensor.path))) is not None and _is_level4(site):
                raise InputError(
                    f"{tensor.path}: is not used in one plain matrix product, so ONNX Runtime cannot round "
                    "its inputs; leave that site out of the recipe"
                )
            values, shape = (
                self._gather(tensor, parts, self.constant(np.arange(tensor.shape[0]))),
                tensor.shape[:2],
            )
        else:
            tensor, values = self._as_stored(x)
            values = self.op("Transpose", values) if tensor.transposed else values
            shape = tuple(self._initializer(tensor.parts["codes"]).dims)[:: -1 if tensor.transposed else 1]
        return values if shape == x.shape else self.op("Reshape", values, self.constant(x.shape))

    def _has(self, x: Value, kind: type) -> bool:
        return x.path in self.weights.slots and isinstance(self.weights.slots[str(x.path)].format, kind)

    def _is_packed(self, matrix: Value, kind: type = ORTInt) -> bool:
        return self._has(matrix, kind) and self.weights.slots[str(matrix.path)].shape[:2] == matrix.shape

    def product(self, x: Value, matrix: Value) -> str:
        """`x @ matrix.T`."""
        if self._is_packed(matrix):
            tensor, parts = self._stored(matrix)
            options = _operator(tensor) | {"N": matrix.shape[0], "K": matrix.shape[1]}
            site = self.sites.get(input_site(self.weights.slots[tensor.path].weight.tied_as or tensor.path))
            if site is not None and _is_level4(site):
                options["accuracy_level"] = 4
            return self.op("MatMulNBits", x, *parts, **options)
        if (
            matrix.path is not None
            and self._uses[matrix.path] == {("linear", 1)}
            and not self._has(matrix, ORTInt)
        ):
            tensor, values = self._as_stored(matrix)
            if (
                tensor.transposed
                and tuple(self._initializer(tensor.parts["codes"]).dims) == matrix.shape[::-1]
            ):
                return self.op("MatMul", x, values, name=matrix.path)
        return self.op("MatMul", x, self.op("Transpose", matrix, perm=[1, 0]), name=matrix.path or "")

    def rows(self, table: Value, ids: Value) -> str:
        if self._is_packed(table):
            return self._gather(*self._stored(table), ids)
        if self._is_packed(table, ChannelInt):  # Decoding the whole table at each call would be slow.
            tensor, (codes, scales) = self._stored(table)
            rows = self.op("Gather", self._bytes(tensor, codes), ids, name=table.path)
            rows = self.op("Cast", rows, to=TensorProto.FLOAT)
            if isinstance(tensor.format, ChannelInt) and tensor.format.unsigned:
                rows = self.op("Sub", rows, self.constant(tensor.format.stored_zero, np.float32))
            column = self.op("Unsqueeze", self.op("Gather", scales, ids), self.constant([-1]))
            return self.op("Mul", rows, column)
        return self.op("Gather", table, ids, name=table.path or "")

    def _gather(self, tensor: record.Tensor, parts: Sequence[str], ids: Value | str) -> str:
        codes, *state = parts
        (entries, width), options = tensor.shape[:2], _operator(tensor)
        if self._initializer(codes).data_type != TensorProto.UINT8:
            return self.op("GatherBlockQuantized", codes, ids, *state, **options)
        flat = self.op("Reshape", codes, self.constant([entries, -1]))
        rows = self.op("GatherBlockQuantized", flat, ids, *state, **options)
        if width % options["block_size"]:
            return self.op("Slice", rows, self.constant([0]), self.constant([width]), self.constant([-1]))
        return rows

    def with_tensors(self, described: record.Record) -> record.Record:
        return dataclasses.replace(
            described, tensors=tuple(self.tensors.values()), sites=tuple(self.static.values())
        )

    def save(
        self, body: GraphProto, inputs: Sequence[ValueInfoProto], described: record.Record, path: Path
    ) -> None:
        if clash := {value.name for value in inputs} & {value.name for value in body.output}:
            raise InputError(f"{min(clash)} names both an input and an output; rename one")
        body.input.extend(inputs)
        body.initializer.extend(self.initializers)
        standard = helper.make_opsetid("", self.opset)
        proto = helper.make_model(
            body,
            producer_name="samebits",
            opset_imports=[standard, helper.make_opsetid(MICROSOFT, 1)],
            ir_version=helper.find_min_ir_version_for([standard]),
        )
        helper.set_model_props(proto, {record.KEY: described.dump()})
        path.write_bytes(proto.SerializeToString())


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declare(name: str, x: Value, *, named_sizes: bool = True) -> ValueInfoProto:
    sizes = [(str(n) if named_sizes else None) if is_free(n) else n for n in x.shape]
    return helper.make_tensor_value_info(name, element_type(x.dtype), sizes)


def _is_level4(site: Site) -> bool:
    return isinstance(site.format, ORTActivations)


def _operator(tensor: record.Tensor) -> dict[str, Any]:
    format = tensor.format
    assert isinstance(format, ORTInt)
    return {"name": tensor.path, "domain": MICROSOFT, "bits": format.bits, "block_size": format.block_size}
