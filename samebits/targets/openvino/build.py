"""A new encoder graph, built with OpenVINO's own library in the shape that optimum-intel gives it."""

import collections
from pathlib import Path
from typing import Any

import numpy as np

from samebits.errors import InputError, require
from samebits.layers.apply import check_finite
from samebits.layers.slots import slots
from samebits.models.whisper import Whisper
from samebits.quant.nncf import NNCFInt
from samebits.targets.openvino.bindings import FLOATS
from samebits.targets.openvino.ir import Blob

Node = Any


def build_encoder(model: Whisper, xml: Path) -> None:
    """`input_features: [batch, mels, frames]` to `last_hidden_state: [batch, frames / 2, width]`."""
    ov, config = require("openvino", "openvino"), model.config
    graph = _Builder(model)
    features = graph.ops.parameter([-1, config.num_mel_bins, model.window], np.float32, name="input_features")
    features.output(0).set_names({"input_features"})
    x = graph.convolution("conv2", graph.convolution("conv1", features, stride=1), stride=2)
    x = graph.op("", "transpose", x, graph.integers("", 0, 2, 1))
    x = graph.op("", "add", x, graph.weight("embed_positions.weight", (1, -1, config.d_model)))
    for index in range(config.encoder_layers):
        layer = f"layers.{index}"
        x = graph.op(
            layer,
            "add",
            x,
            graph.attention(f"{layer}.self_attn", graph.norm(f"{layer}.self_attn_layer_norm", x)),
        )
        hidden = graph.op(
            layer, "gelu", graph.linear(f"{layer}.fc1", graph.norm(f"{layer}.final_layer_norm", x)), "erf"
        )
        x = graph.op(layer, "add", x, graph.linear(f"{layer}.fc2", hidden))
    states = graph.norm("layer_norm", x)
    states.output(0).set_names({"last_hidden_state"})
    result = graph.op("", "result", states)
    built = ov.Model([result], [features], "whisper_encoder")
    try:
        ov.serialize(built, str(xml), str(xml.with_suffix(".bin")))
    except RuntimeError as error:
        raise OSError(f"{xml.name} could not be written; is the disk full? ({error})") from None


class _Builder:
    """Names every node itself, so that the same model always gives the same bytes."""

    def __init__(self, model: Whisper) -> None:
        self.ov, self.ops = require("openvino", "openvino"), require("openvino.opset13", "openvino")
        self.slots, self.config = slots(model), model.config
        self.counts: collections.Counter[str] = collections.Counter()

    def named(self, module: str, kind: str, node: Node) -> Node:
        name = f"__module.{module}/{kind}" if module else kind
        self.counts[name] += 1
        node.set_friendly_name(f"{name}_{self.counts[name]}")
        return node

    def op(self, module: str, kind: str, *arguments: Any, **attributes: Any) -> Node:
        return self.named(module, kind, getattr(self.ops, kind)(*arguments, **attributes))

    def integers(self, module: str, *values: int) -> Node:
        return self.op(module, "constant", np.array(values, np.int64))

    def constant(self, name: str, values: np.ndarray, element_type: str) -> Node:
        tensor = self.ov.Tensor(getattr(self.ov.Type, element_type), self.ov.Shape(values.shape))
        tensor.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(
            Blob.of(values, element_type).data, np.uint8
        )
        node = self.ov.op.Constant(tensor, shared_memory=False)
        node.set_friendly_name(f"self.{name}")
        return node

    def weight(self, name: str, shape: tuple[int, ...] | None = None) -> Node:
        slot = self.slots[f"encoder.{name}"]
        encoded, format = slot.encoded(), slot.format
        values = check_finite(slot, encoded.decode())
        if isinstance(format, NNCFInt) and shape is None:
            return self._decompressed(name, format, encoded.codes, encoded.state)
        element_type = next((kind for kind, known in FLOATS.items() if known == format), None)
        if element_type is None:
            raise InputError(f"{slot.path}: OpenVINO cannot hold it as {format}; use an `openvino-*` recipe")
        node = self.constant(name, values.reshape(shape or slot.shape), element_type)
        if format is not None:
            node = self.op(name, "convert", node, "f32")
            node.get_rt_info()["decompression_0"] = ""
        return node

    def _decompressed(
        self, name: str, format: NNCFInt, codes: np.ndarray, state: dict[str, np.ndarray]
    ) -> Node:
        kind = f"{'i' if format.symmetric else 'u'}{format.bits}"
        stored = codes.reshape(len(codes), -1, format.group_size) if format.group_size else codes
        per_group = (len(codes), -1) + (1,) * (stored.ndim - 2)
        x = self.op(name, "convert", self.constant(name, stored, kind), "f16")
        if not format.symmetric:
            zero_point = self.constant(f"{name}/zero_point", state["zero_point"].reshape(per_group), kind)
            x = self.op(name, "subtract", x, self.op(name, "convert", zero_point, "f16"))
        x = self.op(
            name, "multiply", x, self.constant(f"{name}/scale", state["scale"].reshape(per_group), "f16")
        )
        if format.group_size:
            x = self.op(name, "reshape", x, self.integers(name, *codes.shape), special_zero=False)
        return self.op(name, "convert", x, "f32")

    def convolution(self, module: str, x: Node, stride: int) -> Node:
        x = self.op(module, "convolution", x, self.weight(f"{module}.weight"), [stride], [1], [1], [1])
        return self.op(
            module, "gelu", self.op(module, "add", x, self.weight(f"{module}.bias", (1, -1, 1))), "erf"
        )

    def linear(self, module: str, x: Node) -> Node:
        return self._biased(
            module, self.op(module, "matmul", x, self.weight(f"{module}.weight"), False, True)
        )

    def norm(self, module: str, x: Node) -> Node:
        x = self.op(module, "mvn", x, self.integers(module, -1), True, 1e-5, "inside_sqrt")
        return self._biased(
            module, self.op(module, "multiply", x, self.weight(f"{module}.weight", (1, 1, -1)))
        )

    def _biased(self, module: str, x: Node) -> Node:
        if f"encoder.{module}.bias" not in self.slots:
            return x
        return self.op(module, "add", x, self.weight(f"{module}.bias", (1, 1, -1)))

    def attention(self, module: str, x: Node) -> Node:
        frames, width, heads = (
            self.config.max_source_positions,
            self.config.d_model,
            self.config.encoder_attention_heads,
        )

        def swapped(x: Node) -> Node:
            return self.op(module, "transpose", x, self.integers(module, 0, 2, 1, 3))

        def reshaped(x: Node, *sizes: int) -> Node:
            return self.op(module, "reshape", x, self.integers(module, 0, frames, *sizes), special_zero=True)

        q, k, v = (
            swapped(reshaped(self.linear(f"{module}.{n}_proj", x), heads, width // heads)) for n in "qkv"
        )
        mixed = self.op(module, "scaled_dot_product_attention", q, k, v)
        return self.linear(f"{module}.out_proj", reshaped(swapped(mixed), width))
