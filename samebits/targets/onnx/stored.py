"""One weight in a graph, found from the node that uses it: its format, and its tensors in both directions."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from onnx import NodeProto, TensorProto

from samebits.errors import InputError, at
from samebits.layers.apply import check_finite
from samebits.layers.slots import Slot
from samebits.quant.format import Encoded, Format, Shape
from samebits.quant.half import BFloat16, Float16
from samebits.quant.ort import ORTGatherInt, ORTInt
from samebits.targets.onnx import nbits
from samebits.targets.onnx.graph import FOUR_BIT_TYPES, Constant, OnnxFile, attribute

HALF_TYPES: dict[Format | None, np.dtype] = {Float16(): np.dtype("f2"), BFloat16(): np.dtype(jnp.bfloat16)}


def shipped(slot: Slot) -> Encoded:
    """The slot's tensor, unless a value or a scale is not finite in the type that the file has."""
    check_finite(slot, np.asarray(slot.weight.unquantized()))
    encoded = slot.encoded()
    if isinstance(encoded.format, ORTInt):
        check_finite(slot, np.asarray(encoded.format.stored(encoded.state)["scale"]))
    elif encoded.format in HALF_TYPES:
        check_finite(slot, encoded.decode())
    return encoded


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """`shape` is ours: a matrix is `[out, in]`. A float weight has only the part `codes`."""

    node: NodeProto
    shape: Shape
    format: Format | None
    parts: Mapping[nbits.Part, Constant]

    @property
    def rounds_inputs(self) -> bool:
        return attribute(self.node, "accuracy_level") == 4

    def is_shared_with(self, other: "Stored") -> bool:
        return [part.name for part in self.parts.values()] == [part.name for part in other.parts.values()]

    def read(self, graph: OnnxFile) -> Encoded:
        arrays = {part: graph.array(constant) for part, constant in self.parts.items()}
        if isinstance(self.format, ORTInt):
            with at(f"{graph.path}: {self.parts['codes'].name}"):
                return nbits.from_arrays(arrays, self.format, self.shape)
        values = np.ascontiguousarray(arrays["codes"])
        return Encoded(self.format, values.view(np.uint16), {}) if self.format else Encoded(None, values)

    def check_fits(self, slot: Slot) -> None:
        if slot.shape != self.shape:
            raise InputError(
                f"{slot.path} has shape {list(self.shape)} here and {list(slot.shape)} in the model; "
                "give this model's own graph, or leave out --like"
            )
        ours = slot.weight.quantizer.format if slot.is_alias and slot.weight.quantizer else slot.format
        # The two quantizers round differently, but what they store is read alike.
        both_integers = isinstance(ours, ORTInt) and isinstance(self.format, ORTInt)
        if ours == self.format or (both_integers and vars(ours) == vars(self.format)):
            return
        if self.format is None and ours in HALF_TYPES:
            return
        raise InputError(
            f"{slot.path} is {self.format or 'float32'} here and {ours or 'float32'} in the model; give the "
            "model the graph's formats by naming the .onnx file as --recipe, or leave out --like"
        )

    def values(self, slot: Slot) -> Iterator[tuple[Constant, np.ndarray]]:
        """The new contents of its tensors."""
        encoded, codes = shipped(slot), self.parts["codes"]
        if not isinstance(self.format, ORTInt):
            yield codes, encoded.decode()
            return
        arrays = nbits.to_arrays(encoded, four_bit_types=codes.tensor.data_type in FOUR_BIT_TYPES)
        for part, constant in self.parts.items():
            # A table's rows need not be padded to whole blocks.
            rows = arrays[part].reshape(self.shape[0], -1)[:, : constant.size // self.shape[0]]
            if rows.size != constant.size:
                raise InputError(
                    f"{constant.name} has the wrong shape, {list(constant.shape)}; it is damaged"
                )
            yield constant, rows


def floats(graph: OnnxFile, node: NodeProto, index: int, rank: int | None = None) -> Stored | None:
    """The float weight at one input of a node."""
    constant = graph.constant(node, index)
    if constant is None or not constant.is_float or rank not in (None, len(constant.shape)):
        return None
    format = next((format for format, dtype in HALF_TYPES.items() if dtype == constant.dtype), None)
    return Stored(node, constant.shape, format, {"codes": constant})


def matrix(graph: OnnxFile, node: NodeProto) -> Stored | None:
    """The weight of a matrix product."""
    if node.op_type == "MatMulNBits":
        if any(node.input[4:5]):
            raise InputError(f"{node.name} reorders its inputs with g_idx; quantize without that")
        return _integers(graph, node, 1, (attribute(node, "N", 0), attribute(node, "K", 0)))
    weight = floats(graph, node, 1, rank=2) if node.op_type in ("MatMul", "Gemm") else None
    if weight is None or attribute(node, "transB"):
        return weight
    return dataclasses.replace(
        weight, shape=weight.shape[::-1], parts={"codes": weight.parts["codes"].flipped()}
    )


def table(graph: OnnxFile, node: NodeProto, width: int) -> Stored | None:
    """The weight of a lookup in rows of `width` values."""
    if node.op_type == "GatherBlockQuantized" and (codes := graph.constant(node, 0)) and codes.shape:
        if attribute(node, "gather_axis", 0) or attribute(node, "quantize_axis", 1) not in (1, -1):
            raise InputError(f"{node.name} has blocks across its rows; quantize it with quantize_axis 1")
        return _integers(graph, node, 0, (codes.shape[0], width))
    weight = floats(graph, node, 0, rank=2) if node.op_type == "Gather" else None
    return weight if weight and weight.shape[1] == width else None


def _integers(graph: OnnxFile, node: NodeProto, codes_at: int, shape: Shape) -> Stored:
    codes, scales, zero_points = (graph.constant(node, index) for index in (codes_at, 2, 3))
    if codes is None or scales is None or (zero_points is None and any(node.input[3:4])) or min(shape) < 1:
        raise InputError(f"{node.name} does not have its weight in constants; the file is damaged")
    parts: dict[nbits.Part, Constant] = {"codes": codes, "scales": scales}
    kind = codes.tensor.data_type
    if zero_points is not None:
        parts["zero_points"] = zero_points
    allowed = (TensorProto.UINT8, TensorProto.INT4 if zero_points is None else TensorProto.UINT4)
    if kind not in allowed or (zero_points is not None and zero_points.tensor.data_type != kind):
        found = ", ".join(f"{constant.dtype} {part}" for part, constant in parts.items())
        raise InputError(f"{node.name} has {found}; quantize with ONNX Runtime's default algorithm")
    fields: dict[str, Any] = {
        "bits": attribute(node, "bits", 4),
        "block_size": attribute(node, "block_size", 128),
        "symmetric": zero_points is None,
        "scale_dtype": scales.dtype.name,
    }
    with at(node.name):
        return Stored(node, shape, (ORTGatherInt if kind in FOUR_BIT_TYPES else ORTInt)(**fields), parts)
