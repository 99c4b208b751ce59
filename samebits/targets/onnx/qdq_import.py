"""A graph that a static quantizer has filled with `QuantizeLinear` and `DequantizeLinear`, taken apart again.

What remains is a float graph, which the other readers know. Its codes and scales are then put back.
"""

import contextlib
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import NodeProto, numpy_helper

from samebits.errors import InputError, at
from samebits.quant.format import Encoded
from samebits.quant.static import ChannelInt
from samebits.targets.onnx import qdq
from samebits.targets.onnx.graph import OnnxFile, attribute
from samebits.targets.static_import import Roundings, beside, channel_weight

_PRODUCTS = ("MatMul", "Gemm", "Conv")
_OPERATOR_FORM = ("QLinearMatMul", "QLinearConv", "QGemm", "MatMulInteger", "ConvInteger")


class Quantized:
    """`plain` is the graph without its pairs, and with each weight decoded under its earlier name."""

    def __init__(self, graph: OnnxFile) -> None:
        self._graph = graph
        self._weights: dict[str, NodeProto] = {}
        self._pairs: dict[str, NodeProto] = {}
        """Each `DequantizeLinear` of an activation, by its output."""
        for node in graph.all_nodes:
            if node.op_type in _OPERATOR_FORM:
                raise InputError(
                    f"{graph.path}: has {node.op_type}; quantize it statically, in the QDQ format"
                )
            if node.op_type == qdq.QUANTIZE and node.input[0] not in graph.consumers:
                raise InputError(f"{graph.path}: rounds inside a branch or a loop; leave this graph in float")
        self.plain = self._without_pairs() if qdq.has_pairs(graph) else graph

    def _without_pairs(self) -> OnnxFile:
        graph, proto, earlier = self._graph, onnx.ModelProto(), dict[str, str]()
        proto.CopyFrom(graph.proto)
        del proto.graph.node[:]
        for node in graph.nodes:
            source = earlier.get(node.input[0], node.input[0]) if node.input else ""
            if node.op_type == qdq.DEQUANTIZE and source in graph.constants:
                name = source.removesuffix("_quantized")
                earlier[node.output[0]] = name = name if name != source else node.output[0]
                if self._weights.setdefault(name, node) is node:
                    proto.graph.initializer.append(numpy_helper.from_array(self._decoded(node), name))
            elif node.op_type in (qdq.QUANTIZE, qdq.DEQUANTIZE):
                if source in graph.constants:
                    raise InputError(f"{graph.path}: keeps {source} in float; leave out AddQDQPairToWeight")
                earlier[node.output[0]] = source
                self._pairs |= {node.output[0]: node} if node.op_type == qdq.DEQUANTIZE else {}
            else:
                proto.graph.node.append(node)
                proto.graph.node[-1].input[:] = [earlier.get(name, name) for name in node.input]
        for output in proto.graph.output:
            output.name = earlier.get(output.name, output.name)
        return OnnxFile(graph.path, proto)

    def _arrays(self, node: NodeProto, first: int) -> dict[str, np.ndarray]:
        names = dict(list(zip(("codes", "scale", "zero_point"), node.input, strict=False))[first:])
        if attribute(node, "block_size", 0) or not self._graph.constants.keys() >= {*names.values()} - {""}:
            raise InputError(f"{node.name}: has scales that are computed or in blocks; quantize per channel")
        return {part: self._graph.values(self._graph.constants[x], x) for part, x in names.items() if x}

    def _decoded(self, node: NodeProto) -> np.ndarray:
        arrays = self._arrays(node, 0)
        shape = [1] * arrays["codes"].ndim
        if arrays["scale"].size > 1:
            shape[attribute(node, "axis", 1)] = -1
        steps = arrays["codes"].astype(int) - arrays.get("zero_point", np.zeros(1)).astype(int).reshape(shape)
        return steps.astype(np.float32) * arrays["scale"].astype(np.float32).reshape(shape)

    def _product(self, name: str) -> NodeProto | None:
        """The node of the original graph that multiplies by the plain graph's constant."""
        for node in self.plain.nodes:
            if node.op_type in _PRODUCTS and (weight := self.plain.constant(node, 1)) and weight.name == name:
                return self._graph.producers[node.output[0]]
        return None

    def _rounding(self, pair: NodeProto) -> Encoded:
        with at(f"{self._graph.path}: {pair.name}"):
            return qdq.site_from(self._arrays(pair, 1))

    def _pair_after(self, product: NodeProto, has_bias: bool) -> NodeProto | None:
        steps, node = (
            ["Add"] * (has_bias and len(product.input) < 3) + [qdq.QUANTIZE, qdq.DEQUANTIZE],
            product,
        )
        for kind in steps:
            readers = self._graph.consumers[node.output[0]]
            if [reader.op_type for reader in readers] != [kind]:
                return None
            node = readers[0]
        return node

    def restore(self, tensors: dict[str, Encoded], names: Mapping[str, str]) -> Roundings:
        """Gives the matrices among `tensors` their codes, in place. `names` has each tensor's constant."""
        inputs, outputs = dict[str, NodeProto](), dict[str, NodeProto]()
        for path, name in names.items() if self.plain is not self._graph else ():
            if (product := self._product(name)) is None:
                continue
            if name in self._weights and path in tensors:
                with at(f"{self._graph.path}: {name}"):
                    tensors[path] = self._with_codes(tensors[path], self._weights[name], product)
            inputs |= {beside(path, "input"): pair} if (pair := self._pairs.get(product.input[0])) else {}
            has_bias = beside(path, "bias") in names
            outputs |= {beside(path, "output"): pair} if (pair := self._pair_after(product, has_bias)) else {}
        taken = {pair.input[0] for pair in inputs.values()}
        outputs = {path: pair for path, pair in outputs.items() if pair.input[0] not in taken}
        taken |= {pair.input[0] for pair in outputs.values()}
        return Roundings(
            {path: self._rounding(pair) for path, pair in (inputs | outputs).items()},
            others=len({pair.input[0] for pair in self._pairs.values()} - taken),
        )

    def _with_codes(self, tensor: Encoded, node: NodeProto, product: NodeProto) -> Encoded:
        arrays = self._arrays(node, 0)
        steps = arrays["codes"].astype(int) - arrays.get("zero_point", np.zeros(1)).astype(int).flat[0]
        bits, values = 4 if "4" in arrays["codes"].dtype.name else 8, tensor.decode()
        stated = ChannelInt(unsigned=True) if arrays["codes"].dtype == np.uint8 else None
        for codes in (steps, steps.T):  # A matrix is stored either way round.
            with contextlib.suppress(InputError):
                found = channel_weight(codes, arrays["scale"], values.shape, stated, bits)
                if np.abs(2 * codes + 1).max() < 2**bits and np.array_equal(found.decode(), values):
                    return found
        raise InputError(
            f"{product.op_type} has weights with zero points, or with scales along its inputs; "
            "quantize them as symmetric QInt8 or QInt4"
        )
