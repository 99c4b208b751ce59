"""Which model a graph holds, and which of its tensors is which weight.

An exporter's names are not to be relied on, so Aria and GPT-2 are recognized by the order in which data
flows through their lookups, norms and products. Other families are read from graphs that samebits built,
by the names of their tensors, which ONNX Runtime's quantizer keeps.
"""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from samebits import files, models, schema
from samebits.errors import InputError, at
from samebits.layers.slots import slots
from samebits.targets.onnx import stored
from samebits.targets.onnx.graph import Constant, OnnxFile, attribute
from samebits.targets.onnx.stored import Stored
from samebits.targets.record import KEY
from samebits.targets.sizes import declare

HEAD = "lm_head.weight"

_BIAS_INPUTS = {"Gemm": 2, "MatMulNBits": 5}
_FUSED_BIAS_INPUTS = {"Add": (0, 1), "BiasGelu": (1,), "FastGelu": (1,), "SkipLayerNormalization": (4,)}
_GATES = ("Sigmoid", "QuickGelu", "Swish")
_ACTIVATIONS = {"Relu": "relu", "Erf": "gelu", "BiasGelu": "gelu", "Tanh": "gelu_new", "FastGelu": "gelu_new"}


@dataclasses.dataclass(frozen=True)
class Survey:
    family: str
    config: dict[str, Any]
    """The fields that the graph shows."""
    weights: dict[str, Stored]
    """By our paths, with the head there even if it is tied."""
    rotary: Mapping[str, Constant] = dataclasses.field(default_factory=dict)
    """Any of `cos`, `sin` and `frequencies`."""

    @property
    def table(self) -> str:
        """The path of the tokens' embedding, which is the first."""
        return next(path for path, x in self.weights.items() if x.node.op_type.startswith("Gather"))


class _Norm(NamedTuple):
    weight: Stored
    bias: Stored
    eps: float | None


def survey(graph: OnnxFile) -> Survey:
    described = graph.metadata.get(KEY)
    with at(graph.path):
        own = files.parse_json(described, "its metadata") if described else {}
        if not isinstance(config := own.get("config", {}), dict):
            raise InputError("its metadata has no config; the file is damaged")
        if (family := own.get("family")) not in (None, "aria", "gpt2"):
            return Survey(family, config, dict(_by_name(graph, family, config)), _rotary(graph, None))
        found = _by_flow(graph)
        return dataclasses.replace(found, config=found.config | config)


def _by_name(graph: OnnxFile, name: str, config: dict[str, Any]) -> Iterator[tuple[str, Stored]]:
    users = collections.defaultdict(list)
    for node in graph.nodes:
        if constant := graph.constant(node, 0 if node.op_type.startswith("Gather") else 1):
            users[re.sub(r"_Q\d$", "", constant.name)].append(node)
    family = models.family(name)
    by_path = slots(declare(family, schema.build(family.config_type, config)))
    owners = {slot.weight: path for path, slot in by_path.items() if not slot.is_head}
    for path, slot in by_path.items():
        nodes = users[path] or users[owners[slot.weight]]
        if slot.is_head and "logits" in graph.producers:  # An optimizer may have given it a copy.
            nodes = [*nodes, graph.producers["logits"]]
        if slot.kind == "embedding":
            found = (stored.table(graph, node, slot.shape[1]) for node in nodes)
        else:
            found = (
                stored.matrix(graph, n) if slot.kind == "linear" else stored.floats(graph, n, 1)
                for n in nodes
            )
        if (weight := next(filter(None, found), None)) is None:
            raise InputError(f"no node holds {path}; give the graph as samebits wrote it")
        yield path, weight


def _by_flow(graph: OnnxFile) -> Survey:
    norms = [norm for node in graph.nodes if (norm := _norm(graph, node))]
    matrices = [weight for node in graph.nodes if (weight := stored.matrix(graph, node))]
    width = norms[0].weight.shape[0] if norms else 0
    tables = [weight for node in graph.nodes if (weight := stored.table(graph, node, width))]
    tokens = [table for table in tables if _looks_up_tokens(graph, table.node)]
    biases = [_bias(graph, weight) for weight in matrices]
    layers, odd = divmod(len(norms) - 1, 2)
    if layers > 0 and not odd and len(tokens) == 1:
        if len(matrices) == 5 * layers + 1 and not any(biases):
            return _aria(graph, tokens[0], norms, matrices)
        if len(matrices) == 4 * layers + 1 and len(tables) == 2 and all(biases[:-1]) and not biases[-1]:
            positions = next(table for table in tables if table is not tokens[0])
            return _gpt2(graph, (tokens[0], positions), norms, matrices, biases)
    raise InputError(
        f"with {len(tables)} embeddings, {len(norms)} layer norms and {len(matrices)} matrix products, this "
        "is not Aria or GPT-2, nor a hybrid that samebits wrote. Weights have to be float, in MatMulNBits "
        "nodes or in QDQ pairs, and outside If nodes"
    )


def token_input(graph: OnnxFile) -> str:
    names = [value.name for value in graph.inputs]
    return next((name for name in ("tokens", "input_ids") if name in names), names[0] if names else "")


def _looks_up_tokens(graph: OnnxFile, node: NodeProto) -> bool:
    name = node.input[1]
    while name in graph.producers and graph.producers[name].op_type in ("Cast", "Identity", "Reshape"):
        name = graph.producers[name].input[0]
    return name == token_input(graph)


def _vector(graph: OnnxFile, node: NodeProto, *indices: int) -> Stored | None:
    found = (stored.floats(graph, node, index, rank=1) for index in indices)
    return next((weight for weight in found if weight and weight.shape[0] > 1), None)


def _norm(graph: OnnxFile, node: NodeProto) -> _Norm | None:
    if node.op_type in ("LayerNormalization", "SkipLayerNormalization"):
        first, default = (1, 1e-5) if node.op_type == "LayerNormalization" else (2, 1e-12)
        weight, bias = _vector(graph, node, first), _vector(graph, node, first + 1)
        eps = float(f"{attribute(node, 'epsilon', default):.6g}")
        return _Norm(weight, bias, eps) if weight and bias else None
    # Before opset 17 a norm is spelled out, and ends in Div, Mul and Add.
    after_division = any(
        name in graph.producers and graph.producers[name].op_type == "Div" for name in node.input
    )
    if node.op_type == "Mul" and after_division and (weight := _vector(graph, node, 0, 1)):
        bias = _bias(graph, weight)
        return _Norm(weight, bias, None) if bias else None
    return None


def _bias(graph: OnnxFile, weight: Stored) -> Stored | None:
    node = weight.node
    if node.op_type in _BIAS_INPUTS and (bias := _vector(graph, node, _BIAS_INPUTS[node.op_type])):
        return bias
    after = graph.consumers[node.output[0]]
    found = (_vector(graph, user, *_FUSED_BIAS_INPUTS.get(user.op_type, ())) for user in after)
    return next(filter(None, found), None)


def _heads(graph: OnnxFile) -> int | None:
    """From an attention node, or else from a cache `[batch, heads, past, size]`."""
    counts = [attribute(n, name) for n in graph.nodes for name in ("num_heads", "q_num_heads")]
    shapes = (value.type.tensor_type.shape.dim for value in graph.inputs)
    return next(filter(None, [*counts, *(dims[1].dim_value for dims in shapes if len(dims) == 4)]), None)


def _norm_weights(names: list[str], norms: list[_Norm]) -> dict[str, Stored]:
    pairs = zip(names, norms, strict=True)
    return {f"{name}.{part}": getattr(norm, part) for name, norm in pairs for part in ("weight", "bias")}


def _known(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _aria(graph: OnnxFile, table: Stored, norms: list[_Norm], matrices: list[Stored]) -> Survey:
    blocks = [f"encode_layers.{layer}" for layer in range(len(norms) // 2)]
    weights = _norm_weights([*(f"{b}.norm{n}" for b in blocks for n in (1, 2)), "out_layer_norm"], norms)
    weights |= {"tok_embeddings.weight": table, HEAD: matrices[-1]}
    for layer, block in enumerate(blocks):
        qkv, out, *parallel, down = matrices[5 * layer : 5 * layer + 5]
        # These two read the same input, so they may come in either order.
        gates = [any(n.op_type in _GATES for n in graph.consumers[w.node.output[0]]) for w in parallel]
        if sum(gates) != 1:
            raise InputError(f"layer {layer} has no SiLU gate, so this is not Aria")
        gate, up = parallel if gates[0] else parallel[::-1]
        names = ("mixed_qkv", "att_proj_linear", "ff_gate_proj", "ff_up_proj", "ff_down_proj")
        weights |= {f"{block}.{n}.weight": w for n, w in zip(names, (qkv, out, gate, up, down), strict=True)}
    heads = _heads(graph)
    rotary = _rotary(graph, table.shape[1] // heads // 2 if heads else None)
    config = _known(
        vocab_size=table.shape[0],
        hidden_size=table.shape[1],
        intermediate_size=matrices[2].shape[0],
        num_hidden_layers=len(blocks),
        num_attention_heads=heads,
        max_seq_len=rotary["cos"].shape[0] if "cos" in rotary else None,
        rope_theta=_rotary_base(graph, rotary),
        layer_norm_eps=norms[0].eps,
    )
    return Survey("aria", config, weights, rotary)


def _rotary(graph: OnnxFile, pairs: int | None) -> dict[str, Constant]:
    for node in graph.nodes:
        first = {"GroupQueryAttention": 7, "RotaryEmbedding": 2 if node.domain else 1}.get(node.op_type)
        if first and (cos := graph.constant(node, first)) and (sin := graph.constant(node, first + 1)):
            return {"cos": cos, "sin": sin}
    for node in graph.nodes:
        if node.op_type == "Mul" and any(n.op_type == "Sin" for n in graph.consumers[node.output[0]]):
            for constant in filter(None, (graph.constant(node, index) for index in (0, 1))):
                if constant.is_float and constant.size == pairs:
                    return {"frequencies": constant}
    return {}


def _rotary_base(graph: OnnxFile, rotary: Mapping[str, Constant]) -> float | None:
    source = rotary.get("sin") or rotary.get("frequencies")
    if source is None or not graph.has_data(source.tensor):
        return None
    values = graph.array(source).astype(np.float64)
    frequencies = (np.arcsin(values[1:2]) if "sin" in rotary else values).ravel()
    middle = len(frequencies) // 2
    if not middle or not frequencies[middle] > 0:
        return None
    digits = np.finfo(source.dtype).precision - 1 if source.dtype.kind == "f" else 1
    return float(f"{frequencies[middle] ** (-len(frequencies) / middle):.{digits}g}")


def _gpt2(
    graph: OnnxFile,
    tables: tuple[Stored, Stored],
    norms: list[_Norm],
    matrices: list[Stored],
    biases: list[Stored | None],
) -> Survey:
    blocks = [f"transformer.h.{layer}" for layer in range(len(norms) // 2)]
    weights = _norm_weights([*(f"{b}.ln_{n}" for b in blocks for n in (1, 2)), "transformer.ln_f"], norms)
    weights |= {"transformer.wte.weight": tables[0], "transformer.wpe.weight": tables[1], HEAD: matrices[-1]}
    modules = (
        f"{b}.{name}" for b in blocks for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    )
    for module, weight, bias in zip(modules, matrices, filter(None, biases), strict=False):
        weights |= {f"{module}.weight": weight, f"{module}.bias": bias}
    config = _known(
        vocab_size=tables[0].shape[0],
        n_positions=tables[1].shape[0],
        n_embd=tables[0].shape[1],
        n_layer=len(blocks),
        n_head=_heads(graph),
        n_inner=matrices[2].shape[0],
        activation_function=next(filter(None, map(_activation, graph.nodes)), None),
        layer_norm_epsilon=norms[0].eps,
    )
    return Survey("gpt2", config, weights)


def _activation(node: NodeProto) -> str | None:
    if node.op_type == "Gelu":
        return "gelu_new" if attribute(node, "approximate") == b"tanh" else "gelu"
    return _ACTIVATIONS.get(node.op_type)
