"""The layers of a new graph. A weight goes to the data file as soon as a node uses it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from samebits import schema
from samebits.layers.attention import rotary_frequencies
from samebits.layers.slots import sites, slots
from samebits.models.base import LanguageModel
from samebits.quant.ort import ORTGatherInt, ORTInt
from samebits.targets.onnx import nbits
from samebits.targets.onnx.datafile import DataFile
from samebits.targets.onnx.names import METADATA_KEY
from samebits.targets.onnx.presets import input_site
from samebits.targets.onnx.stored import HALF_TYPES, are_copies, shipped

MICROSOFT = "com.microsoft"
TOKENS, LAST_INDEX, TOTAL_LENGTH = "tokens", "seqlens_k", "total_sequence_length"

_OPSET = 21
_LATER_OPSETS = {"Attention": 23, "RMSNormalization": 23, "RotaryEmbedding": 23}
"""A graph asks for more than `_OPSET` only if it has one of these, so that older runtimes load the others."""


def rotary_tables(size: int, base: float, positions: int) -> tuple[np.ndarray, np.ndarray]:
    """Cosines and sines `[positions, size / 2]` of the float32 angles that the models use."""
    angles = (np.arange(positions, dtype=np.float32)[:, None] * rotary_frequencies(size, base)).astype("f8")
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def _operator(path: str, format: ORTInt) -> dict[str, Any]:
    return {"name": path, "domain": MICROSOFT, "bits": format.bits, "block_size": format.block_size}


class Builder:
    """Methods take and give the names of values. A node that uses one weight is named by its path."""

    def __init__(self, model: LanguageModel, data: DataFile) -> None:
        self.model, self.slots, self.sites, self.data = model, slots(model), sites(model), data
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.inputs = [helper.make_tensor_value_info(TOKENS, TensorProto.INT64, [1, "sequence"])]
        self.states: list[ValueInfoProto] = []
        self._tensors: dict[str, list[str]] = {}
        self._positions: str | None = None
        # A tied head is stored apart only if its own format has given it other bits than the table's.
        self._owners = {
            head: slot
            for slot in self.slots.values()
            if (head := slot.weight.tied_as)
            and not slot.is_head
            and (self.slots[head].is_alias or are_copies(slot.encoded(), self.slots[head].encoded()))
        }

    def op(
        self, kind: str, *inputs: str, name: str = "", outputs: Sequence[str] = (), **attributes: Any
    ) -> str:
        """Adds a node, and returns its first output."""
        name = name or f"{kind}_{len(self.nodes)}"
        outputs = outputs or [f"{name}/output"]
        self.nodes.append(helper.make_node(kind, inputs, outputs, name, **attributes))
        return outputs[0]

    def constant(self, values: Any, dtype: type = np.int64) -> str:
        """A small tensor of the graph's structure. It stays in the graph's own file."""
        name = f"constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def tensor(self, name: str, array: np.ndarray) -> str:
        """A tensor in the data file. The runtime widens a 16-bit one to float32 once, as it loads."""
        self.initializers.append(self.data.append(name, array))
        return self.op("Cast", name, to=TensorProto.FLOAT) if array.dtype in HALF_TYPES.values() else name

    def weight(self, path: str) -> str:
        """A float weight."""
        return self._parts(path)[0]

    def _parts(self, path: str, *, four_bit_types: bool = False) -> list[str]:
        if path not in self._tensors:
            encoded = shipped(self.slots[path])
            if isinstance(encoded.format, ORTInt):
                arrays = nbits.to_arrays(encoded, four_bit_types=four_bit_types)
                suffixes = {"codes": f"Q{encoded.format.bits}"}
                named = {f"{path}_{suffixes.get(part, part)}": array for part, array in arrays.items()}
            else:
                named = {path: encoded.codes.view(HALF_TYPES.get(encoded.format, np.float32))}
            self._tensors[path] = [self.tensor(name, array) for name, array in named.items()]
        return self._tensors[path]

    def state(self, name: str, *shape: int | None) -> tuple[str, str]:
        """Declares `past_<name>` and `present_<name>`. None stands for the axis that grows."""
        for values, tense, length in ((self.inputs, "past", "past"), (self.states, "present", "total")):
            dims = [1, *(f"{length}_sequence" if size is None else size for size in shape)]
            values.append(helper.make_tensor_value_info(f"{tense}_{name}", TensorProto.FLOAT, dims))
        return f"past_{name}", f"present_{name}"

    def reshape(self, x: str, *last: int) -> str:
        """`[1, sequence, *last]`."""
        return self.op("Reshape", x, self.constant([0, 0, *last]))

    def split(self, x: str, *sizes: int) -> list[str]:
        outputs = [f"{x}/part_{number}" for number in range(len(sizes))]
        self.op("Split", x, self.constant(sizes), outputs=outputs, axis=-1)
        return outputs

    def silu(self, x: str) -> str:
        return self.op("Mul", x, self.op("Sigmoid", x))

    def positions(self) -> str:
        """int64 `[1, sequence]`."""
        if self._positions is None:
            end = self.op("Cast", TOTAL_LENGTH, to=TensorProto.INT64)
            count = self.op("Gather", self.op("Shape", TOKENS), self.constant(1))
            steps = self.op("Range", self.op("Sub", end, count), end, self.constant(1))
            self._positions = self.op("Unsqueeze", steps, self.constant([0]))
        return self._positions

    def embed(self, module: str, ids: str) -> str:
        path = f"{module}.weight"
        slot = self.slots[path]
        format, (entries, width) = slot.format, slot.shape
        if not isinstance(format, ORTInt):
            return self.op("Gather", self.weight(path), ids, name=path)
        options: dict[str, Any] = _operator(path, format)
        if isinstance(format, ORTGatherInt) and slot.weight.tied_as not in self._owners:
            codes, *state = self._parts(path, four_bit_types=True)
            return self.op("GatherBlockQuantized", codes, ids, *state, **options)
        codes, *state = self._parts(path)
        flat = self.op("Reshape", codes, self.constant([entries, -1]))
        rows = self.op("GatherBlockQuantized", flat, ids, *state, **options)
        if width % format.block_size:
            return self.op("Slice", rows, self.constant([0]), self.constant([width]), self.constant([-1]))
        return rows

    def linear(self, module: str, x: str, output: str | None = None) -> str:
        path, outputs = f"{module}.weight", [output] if output else []
        slot = self._owners.get(path, self.slots[path])
        if isinstance(format := slot.format, ORTInt):
            site = self.sites.get(input_site(path))
            options: dict[str, Any] = _operator(path, format) | {"N": slot.shape[0], "K": slot.shape[1]}
            if site is not None and site.format is not None:
                options["accuracy_level"] = 4
            y = self.op("MatMulNBits", x, *self._parts(slot.path), outputs=outputs, **options)
        else:
            y = self.op("MatMul", x, self._columns(slot.path), name=path, outputs=outputs)
        bias = f"{module}.bias"
        return self.op("Add", y, self.weight(bias), name=bias) if bias in self.slots else y

    def _columns(self, path: str) -> str:
        """A float matrix as `[in, out]`. Unless it is a table, it is stored so for the vendor's quantizer."""
        if path in self._tensors:
            return self.op("Transpose", self.weight(path), perm=[1, 0])
        encoded = shipped(self.slots[path])
        return self.tensor(path, encoded.codes.view(HALF_TYPES.get(encoded.format, np.float32)).T)

    def layer_norm(self, module: str, x: str, added: str | None, eps: float) -> tuple[str, str]:
        """The norm of `x + added`, and that sum."""
        weights = self.weight(f"{module}.weight"), self.weight(f"{module}.bias")
        if added is None:
            return self.op("LayerNormalization", x, *weights, name=module, epsilon=eps), x
        outputs = [f"{module}/output", "", "", f"{module}/sum"]
        options: dict[str, Any] = {"name": module, "outputs": outputs, "domain": MICROSOFT, "epsilon": eps}
        return self.op("SkipLayerNormalization", x, added, *weights, **options), outputs[3]

    def rms_norm(self, module: str, x: str, eps: float) -> str:
        path = f"{module}.weight"
        return self.op("RMSNormalization", x, self.weight(path), name=path, epsilon=eps)

    def angles(self, size: int, base: float) -> tuple[str, str]:
        """Cosines and sines `[1, sequence, size / 2]`. Being computed, they set no limit on the length."""
        column = self.reshape(self.op("Cast", self.positions(), to=TensorProto.FLOAT), 1)
        angles = self.op("Mul", column, self.constant(rotary_frequencies(size, base), np.float32))
        return self.op("Cos", angles), self.op("Sin", angles)

    def attend(
        self,
        layer: int,
        qkv: Sequence[str],
        shape: tuple[int, int, int],
        scale: float,
        tables: Sequence[str] = (),
    ) -> str:
        """Causal attention through the layer's cache. `shape` is query heads, key heads and their size.

        `qkv` is three values, or one that holds them side by side. With rotary `tables`, 16 divides the size.
        """
        heads, kv_heads, size = shape
        keys, values = (self.state(f"{kind}_{layer}", kv_heads, None, size) for kind in ("key", "value"))
        name = f"attention_{layer}"
        options: dict[str, Any] = {"name": name, "kv_num_heads": kv_heads, "scale": scale}
        options["outputs"] = [f"{name}/output", keys[1], values[1]]
        if size % 8:  # GroupQueryAttention has no kernel for it.
            qkv = qkv if len(qkv) == 3 else self.split(qkv[0], heads * size, kv_heads * size, kv_heads * size)
            return self.op(
                "Attention", *qkv, "", keys[0], values[0], q_num_heads=heads, is_causal=1, **options
            )
        inputs = [*[*qkv, "", ""][:3], keys[0], values[0], LAST_INDEX, TOTAL_LENGTH, *tables]
        options |= {"domain": MICROSOFT, "num_heads": heads, "do_rotary": int(bool(tables))}
        return self.op("GroupQueryAttention", *inputs, **options)

    def save(self, path: Path) -> None:
        """Ends a graph whose head has written `logits`."""
        model, declare = self.model, helper.make_tensor_value_info
        # As inputs, the lengths cost no node; computed from shapes, they would run on the CPU.
        lengths = [declare(LAST_INDEX, TensorProto.INT32, [1]), declare(TOTAL_LENGTH, TensorProto.INT32, [])]
        logits = declare("logits", TensorProto.FLOAT, [1, "sequence", model.vocab_size])
        graph = helper.make_graph(
            self.nodes, model.family, [*self.inputs, *lengths], [logits, *self.states], self.initializers
        )
        opset = max(_LATER_OPSETS.get(node.op_type, _OPSET) for node in self.nodes)
        proto = helper.make_model(
            graph,
            producer_name="samebits",
            opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)],
            ir_version=helper.find_min_ir_version_for([helper.make_opsetid("", opset)]),
        )
        description = {"family": model.family, "config": schema.plain(model.config)}
        helper.set_model_props(proto, {METADATA_KEY: json.dumps(description)})
        path.write_bytes(proto.SerializeToString())
