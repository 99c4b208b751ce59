"""Each operation of a graph as ONNX nodes. A rule takes the lowering, the node, and the node's inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from samebits.errors import InputError
from samebits.graph.nodes import Node, Value
from samebits.layers.rotary import Rotary
from samebits.targets.onnx.builder import MICROSOFT, Lowering, Rules, element_type

_PLAIN = {
    "abs": "Abs", "add": "Add", "and": "And", "broadcast": "Expand", "ceil": "Ceil", "cos": "Cos",
    "div": "Div", "eq": "Equal", "erf": "Erf", "exp": "Exp", "floor": "Floor", "gather_nd": "GatherND",
    "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "log": "Log", "logistic": "Sigmoid",
    "lt": "Less", "matmul": "MatMul", "max": "Max", "min": "Min", "mul": "Mul", "neg": "Neg", "not": "Not",
    "or": "Or", "pow": "Pow", "reshape": "Reshape", "round": "Round", "shape": "Shape", "sign": "Sign",
    "sin": "Sin", "softplus": "Softplus", "sqrt": "Sqrt", "sub": "Sub", "tanh": "Tanh", "xor": "Xor",
}  # fmt: skip


def _select(g: Lowering, _: Node, where: Value, yes: Value, no: Value) -> str:
    if yes.dtype != bool:
        return g.op("Where", where, yes, no)
    return g.op("Or", g.op("And", where, yes), g.op("And", g.op("Not", where), no))


def _pads(padding: Sequence[tuple[int, int]]) -> list[int]:
    return [size for side in zip(*padding, strict=True) for size in side]


def _conv(g: Lowering, _: Node, x: Value, weight: Value, *, padding: Any, groups: int, **steps: Any) -> str:
    return g.op("Conv", x, weight, pads=_pads(padding), group=groups, **steps)


def _pool(g: Lowering, _: Node, x: Value, *, kind: str, window: Any, strides: Any, padding: Any) -> str:
    settings = {"kernel_shape": window, "strides": strides, "pads": _pads(padding)}
    return (
        g.op("MaxPool", x, **settings)
        if kind == "max"
        else g.op("AveragePool", x, count_include_pad=1, **settings)
    )


def _scatter(g: Lowering, _: Node, x: Value, indices: Value, updates: Value, *, kind: str) -> str:
    wide = g.op("Cast", indices, to=element_type(np.int64))
    return g.op("ScatterND", x, wide, updates, reduction="none" if kind == "set" else kind)


def _top_k(g: Lowering, node: Node, x: Value, *, count: int) -> str:
    return g.op("Cast", g.ops(2, "TopK", x, g.constant([count]))[1], to=element_type(node.outputs[0].dtype))


def _cached_attention(
    g: Lowering, _: Node, q: Value, k: Value, v: Value, *past: Value, scale: float, window: int | None
) -> list[str]:
    if window is not None:
        raise InputError("ONNX Runtime's sliding window needs a head size that 8 divides")
    return g.ops(3, "Attention", q, k, v, "", *past, is_causal=1, scale=scale)


def _grouped_attention(
    g: Lowering,
    _: Node,
    *inputs: Value,
    heads: int,
    kv_heads: int,
    scale: float,
    window: int | None,
    packed: bool,
    rotates: bool,
) -> list[str]:
    operands: Sequence[Value | str] = [inputs[0], "", "", *inputs[1:]] if packed else inputs
    settings: Any = {"num_heads": heads, "kv_num_heads": kv_heads, "scale": scale, "do_rotary": int(rotates)}
    settings |= {} if window is None else {"local_window_size": window}
    return g.ops(3, "GroupQueryAttention", *operands, domain=MICROSOFT, **settings)


def _skip_layer_norm(g: Lowering, _: Node, *inputs: Value, eps: float) -> list[str]:
    return g.ops(4, "SkipLayerNormalization", *inputs, domain=MICROSOFT, epsilon=eps, unused=(1, 2))


def _delta_rule(g: Lowering, _: Node, *inputs: Value, heads: int) -> list[str]:
    settings: Any = {"update_rule": "gated_delta", "q_num_heads": heads, "kv_num_heads": heads, "scale": 1.0}
    return g.ops(2, "LinearAttention", *inputs, domain=MICROSOFT, **settings)


def _rotary(g: Lowering, _: Node, *inputs: Value, heads: int, rotary: Rotary) -> str:
    return g.op("RotaryEmbedding", *inputs, num_heads=heads, rotary_embedding_dim=rotary.size)


RULES: Rules = {
    **{op: lambda g, node, *inputs: g.op(_PLAIN[node.op], *inputs) for op in _PLAIN},
    "argmax": lambda g, _, x, *, axis: g.op("ArgMax", x, axis=axis, keepdims=0),
    "attention": lambda g, _, *inputs, scale: g.op("Attention", *inputs, scale=scale),
    "cached_attention": _cached_attention,
    "cast": lambda g, node, x: g.op("Cast", x, to=element_type(node.outputs[0].dtype)),
    "causal_conv": lambda g, _, x, taps, past: g.ops(
        2, "CausalConvWithState", x, taps, "", past, domain=MICROSOFT
    ),
    "concat": lambda g, _, *parts, axis: g.op("Concat", *parts, axis=axis),
    "constant": lambda g, _, *, array: g.constant(array, array.dtype),
    "conv": _conv,
    "cumsum": lambda g, _, x, *, axis, reverse: g.op("CumSum", x, g.constant(axis), reverse=int(reverse)),
    "delta_rule": _delta_rule,
    "embed": lambda g, _, table, ids: g.rows(table, ids),
    "gelu": lambda g, _, x, *, approximate=True: g.op(
        "Gelu", x, approximate="tanh" if approximate else "none"
    ),
    "grouped_attention": _grouped_attention,
    "input": lambda g, _, *, name: name,
    "layer_norm": lambda g, _, *inputs, eps: g.op("LayerNormalization", *inputs, epsilon=eps),
    "linear": lambda g, _, x, matrix: g.product(x, matrix),
    "log_softmax": lambda g, _, x: g.op("LogSoftmax", x),
    "ne": lambda g, _, a, b: g.op("Not", g.op("Equal", a, b)),
    "pad": lambda g, _, x, before, after, value: g.op("Pad", x, g.op("Concat", before, after, axis=0), value),
    "pool": _pool,
    "range": lambda g, _, count: g.op("Range", g.constant(0), count, g.constant(1)),
    "reduce": lambda g, _, x, *, kind, axes: g.op(f"Reduce{kind.title()}", x, g.constant(axes), keepdims=0),
    "rem": lambda g, _, a, b: g.op("Mod", a, b, fmod=1),
    "rms_norm": lambda g, _, *inputs, eps: g.op("RMSNormalization", *inputs, epsilon=eps),
    "rotary": _rotary,
    "rounded": lambda g, _, x, *, path: g.rounded(x, path),
    "scatter": _scatter,
    "select": _select,
    "skip_layer_norm": _skip_layer_norm,
    "slice": lambda g, _, *inputs, axes, steps: g.op("Slice", *inputs, g.constant(axes), g.constant(steps)),
    "smoothed": lambda g, _, x, *, path: g.op("Mul", x, g.site(path)["factors"], name=path),
    "softmax": lambda g, _, x: g.op("Softmax", x),
    "take": lambda g, _, x, indices, *, axis: g.op("Gather", x, indices, axis=axis),
    "top_k": _top_k,
    "transpose": lambda g, _, x, *, order: g.op("Transpose", x, perm=order),
    "weight": lambda g, node, *, path: g.dense(node.outputs[0]),
}
