"""Builds an IR's inputs, states and weights. Weights are stored as NNCF writes them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino.op.util import Variable, VariableInfo

from samebits.graph.nodes import Value, is_free
from samebits.graph.weights import Weights
from samebits.quant.format import Encoded, Shape
from samebits.quant.nncf import NNCFInt
from samebits.targets import record, static
from samebits.targets.openvino import fake_quantize
from samebits.targets.openvino.bindings import FLOATS
from samebits.targets.openvino.ir import Blob

BEAMS = "beam_idx"


class Lowering:
    def __init__(self, weights: Weights, states: Mapping[str, str]) -> None:
        self.weights, self.states = weights, states
        self.parameters: dict[str, Any] = {}
        self.variables: dict[str, Any] = {}
        self.sinks: list[Any] = []
        self.tensors: dict[str, record.Tensor] = {}
        self.sites: dict[str, record.Tensor] = {}
        self._values: dict[str, Any] = {}
        self._names: dict[str, str] = {}

    def _named(self, name: str, node: Any) -> Any:
        self._names[node.get_name()] = name
        return node

    def named_by(self, weight: Value, node: Any) -> Any:
        """As optimum-intel names a node: by the module whose weight it uses."""
        if weight.path is None:
            return node
        return self._named(f"__module.{weight.path.removesuffix('.weight')}/{node.get_type_name()}", node)

    def name_the_rest(self, model: Any) -> None:
        """OpenVINO's own names count the nodes of the whole process, so two exports would differ."""
        for number, node in enumerate(model.get_ordered_ops()):
            node.set_friendly_name(self._names.get(node.get_name(), f"{node.get_type_name()}_{number}"))
            if node.get_type_name() == "Loop":
                self.name_the_rest(node.get_function())

    def parameter(self, name: str, shape: Any, dtype: Any) -> None:
        self.parameters[name] = self._named(name, ops.parameter(_partial(shape), np.dtype(dtype)))
        self.parameters[name].output(0).set_names({name})

    def input(self, name: str, x: Value) -> Any:
        if name not in self.states:
            return self.parameters[name]
        batch = ops.gather(ops.shape_of(next(iter(self.parameters.values()))), integers([0]), integers(0))
        empty = ops.concat([batch, integers([0 if is_free(size) else size for size in x.shape[1:]])], 0)
        state = self._read(name, name + self.states[name], ops.broadcast(np.float32(0), empty), x)
        return ops.gather(state, self.parameters[BEAMS], integers(0))

    def remember(self, name: str, first: Any, x: Value) -> Any:
        """A state that the first call computes, and that later calls only read."""
        self.assign(name, (state := self._read(name, name, first, x)).output(0))
        return state

    def assign(self, name: str, x: Any) -> None:
        # The library takes only a node with one output here.
        node = x.get_node() if x.get_node().get_output_size() == 1 else ops.convert(x, "f32")
        self.sinks.append(ops.assign(node, self.variables[name]))

    def _read(self, name: str, identifier: str, first: Any, x: Value) -> Any:
        info = VariableInfo()
        info.data_shape, info.data_type, info.variable_id = _partial(x.shape), ov.Type.f32, identifier
        self.variables[name] = Variable(info)
        return ops.read_value(first, self.variables[name])

    def weight(self, path: str, shape: Shape) -> Any:
        if path not in self._values:
            encoded = self.weights[path]
            store = self._decompressed if isinstance(encoded.format, NNCFInt) else self._floats
            store = self._for_integer_kernels if encoded.format in static.INT8_FORMATS else store
            parts: dict[str, str] = {}
            self._values[path] = store(path, encoded, shape, parts)
            self.tensors[path] = record.Tensor(path, encoded.codes.shape, encoded.format, parts)
        found = self._values[path]
        return found if tuple(found.shape) == shape else ops.reshape(found, integers(shape), False)

    def site(self, path: str) -> Mapping[str, Any]:
        """A static site's constants, by what they hold."""
        if path not in self.sites:
            (format, state), parts = self.weights.site(path), dict[str, str]()
            arrays = fake_quantize.site_arrays(format, state)
            self._values[path] = {k: self._constant(path, k, x, "f32", parts) for k, x in arrays.items()}
            self.sites[path] = record.Tensor(path, np.shape(state.get("factors")), format, parts)
        return self._values[path]

    def rounded(self, x: Any, path: str) -> Any:
        ends = self.site(path)["low"], self.site(path)["high"]
        return ops.fake_quantize(x, *ends, *ends, 2 ** self.weights.site(path)[0].bits)

    def _for_integer_kernels(self, path: str, encoded: Encoded, shape: Shape, parts: dict[str, str]) -> Any:
        codes = encoded.codes.reshape(shape if shape[:1] == encoded.codes.shape[:1] else encoded.codes.shape)
        scale = encoded.state["scale"].reshape(-1, *[1] * (codes.ndim - 1))
        wide = ops.convert(self._constant(path, "codes", codes, "i8", parts), "f32")
        return ops.multiply(wide, self._constant(path, "scale", scale, "f32", parts))

    def _constant(self, path: str, part: str, values: np.ndarray, kind: str, parts: dict[str, str]) -> Any:
        tensor = ov.Tensor(getattr(ov.Type, kind), ov.Shape(values.shape))
        tensor.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(Blob.of(values, kind).data, np.uint8)
        parts[part] = f"self.{path}" if part == "codes" else f"self.{path}/{part}"
        return self._named(parts[part], ov.op.Constant(tensor, shared_memory=False))

    def _floats(self, path: str, encoded: Encoded, shape: Shape, parts: dict[str, str]) -> Any:
        kind = next(kind for kind, format in FLOATS.items() if format == encoded.format)
        node = self._constant(path, "codes", encoded.decode().reshape(shape), kind, parts)
        if encoded.format is not None:
            node = ops.convert(node, "f32")
            node.get_rt_info()["decompression_0"] = ""
        return node

    def _decompressed(self, path: str, encoded: Encoded, shape: Shape, parts: dict[str, str]) -> Any:
        format, codes = encoded.format, encoded.codes
        assert isinstance(format, NNCFInt)
        if shape == (len(codes), math.prod(codes.shape[1:])):  # A pointwise convolution, as a matrix.
            codes = codes.reshape(shape)
        kind = f"{'i' if format.symmetric else 'u'}{format.bits}"
        stored = codes.reshape(len(codes), -1, format.group_size) if format.group_size else codes
        state = {
            part: x.reshape(len(codes), -1, *[1] * (stored.ndim - 2)) for part, x in encoded.state.items()
        }
        x = ops.convert(self._constant(path, "codes", stored, kind, parts), "f16")
        if not format.symmetric:
            x = ops.subtract(
                x, ops.convert(self._constant(path, "zero_point", state["zero_point"], kind, parts), "f16")
            )
        x = ops.multiply(x, self._constant(path, "scale", state["scale"], "f16", parts))
        return ops.convert(ops.reshape(x, integers(codes.shape), False) if format.group_size else x, "f32")


def integers(values: Any) -> Any:
    return ops.constant(np.array(values, np.int64))


def _partial(shape: Any) -> Any:
    return ov.PartialShape([-1 if is_free(size) else size for size in shape])
