"""The constants of `QuantizeLinear` and `DequantizeLinear`, and a graph without those pairs."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
import onnx
from flax import nnx

from samebits.errors import InputError
from samebits.layers.slots import slots, static_sites
from samebits.quant.format import Encoded, State
from samebits.quant.static import ChannelInt, StaticInt
from samebits.targets.onnx.graph import OnnxFile, nodes_at_any_depth

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"


def is_used(model: nnx.Module) -> bool:
    return bool(static_sites(model)) or any(isinstance(x.format, ChannelInt) for x in slots(model).values())


def _dtype(bits: int, *, signed: bool) -> np.dtype:
    return np.dtype(getattr(jnp, f"{'' if signed else 'u'}int{bits}"))


def site_arrays(format: StaticInt, state: State) -> dict[str, np.ndarray]:
    zero_point = np.asarray(int(state["zero_point"])).astype(_dtype(format.bits, signed=format.symmetric))
    return {part: np.asarray(x) for part, x in state.items()} | {"zero_point": zero_point}


def site_from(arrays: Mapping[str, np.ndarray]) -> Encoded:
    """A site's format and state, from a pair's scale and zero point.

    Signed codes with a zero point become unsigned ones, which give the same values.
    """
    scale, zero_point = arrays["scale"], arrays.get("zero_point", np.uint8(0))
    if scale.size != 1 or scale.dtype != np.float32 or "int" not in zero_point.dtype.name or scale <= 0:
        raise InputError("does not have integers with one float32 scale, which is all that a site can hold")
    limits, zero = jnp.iinfo(zero_point.dtype), int(zero_point.astype(int).item())
    symmetric = limits.min < 0 and zero == 0
    format = StaticInt(bits=limits.bits, symmetric=symmetric, smooth="factors" in arrays)  # type: ignore[arg-type]
    state = {"scale": scale.reshape(()), "zero_point": np.float32(0 if symmetric else zero - limits.min)}
    return Encoded(format, None, dict(arrays) | state)


def weight_arrays(encoded: Encoded, *, transposed: bool) -> dict[str, np.ndarray]:
    format = encoded.format
    assert isinstance(format, ChannelInt)
    codes = encoded.codes.reshape(len(encoded.codes), -1).T if transposed else encoded.codes
    return {
        "codes": (codes + np.int16(format.stored_zero)).astype(
            _dtype(format.bits, signed=not format.unsigned)
        ),
        "scale": encoded.state["scale"][:, 0],
    }


def has_pairs(graph: OnnxFile) -> bool:
    return any(node.op_type == DEQUANTIZE for node in graph.all_nodes)


def rounds_with(graph: OnnxFile, parts: Mapping[str, str]) -> bool:
    """Whether both nodes of a pair take those constants."""
    grid = [parts["scale"], parts["zero_point"]]
    return {node.op_type for node in graph.all_nodes if node.input[1:] == grid} >= {QUANTIZE, DEQUANTIZE}


def remove_pairs(proto: onnx.ModelProto) -> None:
    """Makes each pair on an activation an identity, in place. Quantized weights stay."""
    nodes = nodes_at_any_depth(proto)
    quantized = {node.output[0] for node in nodes if node.op_type == QUANTIZE}
    for node in nodes:
        if node.op_type == QUANTIZE or (node.op_type == DEQUANTIZE and node.input[0] in quantized):
            node.op_type, node.domain = "Identity", ""
            del node.input[1:], node.attribute[:]


def count_products(graph: OnnxFile) -> tuple[int, int]:
    """Counts the products of a rounded input and an integer weight: 8-bit matrix products, and others.

    The CPU provider fuses no 16-bit pair, and a convolution only if its output is rounded too.
    """
    makers = {name: node for node in graph.all_nodes for name in node.output}

    def dequantized(name: str) -> onnx.NodeProto | None:
        node = makers.get(name)
        if node is not None and node.op_type == "Transpose":
            return dequantized(node.input[0])
        return node if node is not None and node.op_type == DEQUANTIZE else None

    def is_rounded(node: onnx.NodeProto) -> bool:
        return node.input[0] in makers and makers[node.input[0]].op_type == QUANTIZE

    fusable = []
    for node in (node for node in graph.all_nodes if node.op_type in ("MatMul", "Conv")):
        x, weight = map(dequantized, node.input[:2])
        if x is not None and weight is not None and is_rounded(x) and not is_rounded(weight):
            zero_point = graph.constants.get(x.input[-1], onnx.TensorProto())
            is_narrow = zero_point.data_type in (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
            fusable.append(node.op_type == "MatMul" and is_narrow)
    return sum(fusable), len(fusable) - sum(fusable)
