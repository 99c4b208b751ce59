"""Which constants of a Whisper IR hold which weights. One table serves reading and writing.

Most constants have generated names, so they are found through the layers that use them, which carry the
module's path: `__module.layers.0.fc1/aten::linear/MatMul`.
"""

import dataclasses
import math
import re
from collections.abc import Collection, Iterator
from typing import Any, Literal

import numpy as np

from samebits.errors import InputError, some
from samebits.quant.format import Encoded, Format, Shape
from samebits.quant.half import BFloat16, Float16
from samebits.quant.nncf import NNCFInt
from samebits.quant.static import ChannelInt
from samebits.targets.openvino.ir import Blob, Ir, Layer, dtype_of
from samebits.targets.static_import import channel_weight

Part = Literal["encoder", "decoder"]

FLOATS: dict[str, Format | None] = {"f32": None, "f16": Float16(), "bf16": BFloat16()}
_INTEGERS: dict[str, Any] = {"i4": (4, True), "u4": (4, False), "i8": (8, True), "u8": (8, False)}


@dataclasses.dataclass(frozen=True)
class Binding:
    """The constants of one weight."""

    values: Layer
    shape: Shape
    scale: Layer | None = None
    zero_point: Layer | None = None
    factor: float = 1.0
    """Newer exports fold attention's scale into the query's bias."""

    @property
    def constants(self) -> list[Layer]:
        return [layer for layer in (self.values, self.scale, self.zero_point) if layer is not None]

    @property
    def is_for_integer_kernels(self) -> bool:
        """Such codes are signed, and are decoded in float32. Those that only save room use float16."""
        is_wide = any(x.data.get("destination_type") == "f32" for x, _ in self.values.consumers)
        is_signed = self.values.element_type in ("i4", "i8") and self.zero_point is None
        return is_wide and is_signed and self.scale is not None and self.scale.size in (1, self.shape[0])

    @property
    def format(self) -> Format | None:
        kind, scale = self.values.element_type, self.scale
        if scale is None and kind in FLOATS:
            return FLOATS[kind]
        if self.is_for_integer_kernels:
            return ChannelInt(bits=_INTEGERS[kind][0])
        if scale is not None and kind in _INTEGERS and scale.element_type == "f16":
            bits, symmetric = _INTEGERS[kind]
            grouped = len(self.values.shape) > len(self.shape)
            per_group = self.values.shape[: 1 + grouped]
            offsets = self.zero_point
            fits = (
                offsets is None
                if symmetric
                else offsets is not None and (offsets.shape, offsets.element_type) == (scale.shape, kind)
            )
            if fits and scale.shape[: len(per_group)] == per_group and scale.size == math.prod(per_group):
                return NNCFInt(
                    bits=bits, symmetric=symmetric, group_size=self.values.shape[-1] if grouped else None
                )
        raise InputError(
            f"{self.values.name}: its compression ({kind}) is not supported; "
            "export with --weight-format int4, int8, fp16 or fp32"
        )

    def read(self, ir: Ir, stated: Format | None = None) -> Encoded:
        """`stated` is the format that the graph's record gives it."""
        format, values = self.format, ir.array(self.values).reshape(self.shape)
        if isinstance(format, ChannelInt) and self.scale is not None:
            known = stated if isinstance(stated, ChannelInt) else None
            return channel_weight(values, ir.array(self.scale), self.shape, known, format.bits)
        if self.scale is not None:
            state = {"scale": ir.array(self.scale).astype(np.float32).reshape(len(values), -1)}
            if self.zero_point is not None:
                state["zero_point"] = ir.array(self.zero_point).reshape(len(values), -1)
            return Encoded(format, values, state)
        values = (values.astype(np.float32) / np.float32(self.factor)).astype(values.dtype)
        return Encoded(None, values) if format is None else Encoded(format, values.view(np.uint16), {})

    def write(self, encoded: Encoded) -> dict[Layer, Blob]:
        """The constants' new bytes. It is an error if the graph cannot hold exactly these values."""
        kind = self.values.element_type
        if self.scale is not None and self._same_grid(encoded.format):
            blobs = {
                self.values: Blob.of(encoded.codes, kind),
                self.scale: Blob.of(encoded.state["scale"], "f16"),
            }
            if self.zero_point is not None:
                blobs[self.zero_point] = Blob.of(encoded.state["zero_point"], kind)
            return blobs
        if self.scale is None and isinstance(encoded.format, Float16 | None):
            values = encoded.decode() * np.float32(self.factor)
            with np.errstate(over="ignore"):
                if np.array_equal(values.astype(dtype_of(kind)).astype(np.float32), values):
                    return {self.values: Blob.of(values, kind)}
            if encoded.format == self.format:  # The factor has taken some values below the type's range.
                return {self.values: Blob.of(values, "f32")}
        raise InputError(
            f"the graph holds it as {self.format or 'float32'}, "
            f"and the model as {encoded.format or 'float32'}; "
            "to use the graph's own formats, give the graph as --recipe too"
        )

    def _same_grid(self, format: Format | None) -> bool:
        own = self.format
        if not (isinstance(format, NNCFInt) and isinstance(own, NNCFInt)):
            return False
        return len({(f.bits, f.symmetric, f.inputs_per_group(self.shape)) for f in (format, own)}) == 1


def bind(ir: Ir, part: Part, known: Collection[Layer] = ()) -> dict[str, Binding]:
    """The graph's weights by the model's paths. Any other tensor that is not `known` is an error."""
    bindings = {f"{part}.{path}": binding for layer in ir.layers for path, binding in _weights_of(layer)}
    if not any(path.endswith("self_attn.q_proj.weight") for path in bindings):
        raise InputError(f"is not a Whisper {part} from optimum-intel or samebits")
    if part == "decoder":
        _check_tied(bindings)
    bound = {constant for binding in bindings.values() for constant in binding.constants} | {*known}
    unknown = [
        c.name
        for c in ir.constants
        if c not in bound and c.size > 1 and c.element_type not in ("i32", "i64", "boolean")
    ]
    if unknown:
        raise InputError(
            f"unknown tensor {some(unknown)}; Whisper has no place for it. "
            "Export the graph again without AWQ or LoRA"
        )
    return bindings


def _check_tied(bindings: dict[str, Binding]) -> None:
    head, table = bindings.pop("decoder.proj_out.weight", None), bindings.get("decoder.embed_tokens.weight")
    if head is None or table is None or head.values is not table.values:
        raise InputError(
            "the decoder's output projection is not its embedding table; "
            "export it again with a current optimum-intel"
        )


def _weights_of(layer: Layer) -> Iterator[tuple[str, Binding]]:
    if (
        layer.type == "Add"
        and (table := weight_behind(layer.inputs.get(1)))
        and len(table.shape) == 3
        and min(table.shape[1:]) > 1
    ):
        yield "embed_positions.weight", dataclasses.replace(table, shape=table.shape[1:])
    named = re.match(r"__module\.(?:model\.)?(?:encoder\.|decoder\.)?([\w.]+)/", layer.name)
    if named is None:
        return
    module = named[1]
    if layer.type in ("MatMul", "Convolution") and (matrix := weight_behind(layer.inputs.get(1))):
        if layer.type == "MatMul" and layer.data.get("transpose_b") != "true":
            raise InputError(
                f"{layer.name}: takes its weight as [in, out], which optimum-intel does not write"
            )
        module = "proj_out" if module == "embed_tokens" else module  # As samebits names a tied head.
        yield f"{module}.weight", matrix
        yield from _bias_after(layer, module)
    elif layer.type == "Gather" and (table := weight_behind(layer.inputs.get(0))) and len(table.shape) == 2:
        yield f"{module}.weight", table
    elif layer.type == "MVN" and (gain := _vector_after(layer, "Multiply")):
        yield f"{module}.weight", gain[1]
        yield from _bias_after(gain[0], module)


def _bias_after(layer: Layer, module: str) -> Iterator[tuple[str, Binding]]:
    factor = 1.0
    if (scaling := _vector_after(layer, "Multiply")) and scaling[1].shape == (1,):
        layer, factor = scaling[0], head_size_after(layer) ** -0.5
    if (bias := _vector_after(layer, "Add")) is not None:
        if math.frexp(factor)[0] != 0.5:
            raise InputError(
                f"{module}.bias: is stored times {factor:.4g}, which is not exact; export without --like"
            )
        yield f"{module}.bias", dataclasses.replace(bias[1], factor=factor)


def _vector_after(layer: Layer, kind: str) -> tuple[Layer, Binding] | None:
    """The layer's only consumer, if that applies a constant vector to it, and the vector."""
    if len(layer.consumers) == 1 and (consumer := layer.consumers[0][0]).type == kind:
        vector = weight_behind(consumer.inputs.get(1 - layer.consumers[0][1]))
        if vector is not None and vector.values.size == max(vector.shape, default=1):
            return consumer, dataclasses.replace(vector, shape=(vector.values.size,))
    return None


def weight_behind(output: Layer | None) -> Binding | None:
    """Follows `Const, Convert, Subtract, Multiply, Reshape, Convert`, or any part of that, backwards."""
    layer, parts = output, {}
    for kind in ("Convert", "Convert", "Reshape", "Multiply", "Subtract", "Convert"):
        if layer is not None and layer.type == kind:
            if kind in ("Multiply", "Subtract"):
                parts[kind] = constant_behind(layer.inputs.get(1))
            layer = layer.inputs.get(0)
    if output is None or layer is None or layer.type != "Const" or None in parts.values():
        return None
    if layer.element_type in ("i32", "i64", "boolean"):
        return None
    return Binding(layer, output.shape, parts.get("Multiply"), parts.get("Subtract"))


def is_weight(layer: Layer) -> bool:
    return weight_behind(layer) is not None


def constant_behind(layer: Layer | None) -> Layer | None:
    if layer is not None and layer.type == "Convert":
        layer = layer.inputs.get(0)
    return layer if layer is not None and layer.type == "Const" else None


def head_size_after(projection: Layer) -> int:
    """Finds the size of a head, in the Reshape that splits a query projection's result."""
    layer = projection
    for _ in range(4):
        layer = next((consumer for consumer, port in layer.consumers if consumer.type != "ShapeOf"), layer)
        if layer.type == "Reshape" and len(layer.shape) == 4 and layer.shape[-1] > 0:
            return layer.shape[-1]
    raise InputError(f"{projection.name}: the graph does not show how it is split into heads")


def head_size(ir: Ir) -> int:
    return head_size_after(next(x for x in ir.layers if x.type == "MatMul" and "self_attn.q_proj/" in x.name))


def sizes(ir: Ir, part: Part, bindings: dict[str, Binding]) -> dict[str, int]:
    """The fields of `WhisperConfig` that this graph shows."""

    def shape(path: str) -> Shape:
        if f"{part}.{path}.weight" not in bindings:
            raise InputError(f"the tensor {part}.{path}.weight is missing, so this is not a Whisper {part}")
        return bindings[f"{part}.{path}.weight"].shape

    hidden, width = shape("layers.0.fc1")
    found = {
        "d_model": width,
        f"{part}_layers": sum(path.endswith(".fc1.weight") for path in bindings),
        f"{part}_attention_heads": width // head_size(ir),
        f"{part}_ffn_dim": hidden,
    }
    positions = shape("embed_positions")[0]
    if part == "encoder":
        return found | {"num_mel_bins": shape("conv1")[1], "max_source_positions": positions}
    return found | {"vocab_size": shape("embed_tokens")[0], "max_target_positions": positions}
