"""Rewrites toward ONNX Runtime's fused operators, which its CUDA and WebGPU providers have kernels for."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from samebits.errors import InputError
from samebits.graph.nodes import Builder, Graph, Node, Value, rewrite

Replaced = Mapping[Value, Value] | None

_SWAP = (0, 2, 1, 3)
_MOST_TABLE_ROWS = 8192


@dataclasses.dataclass(frozen=True)
class Decoder:
    """What a language model's graph needs for `GroupQueryAttention`."""

    lengths: Callable[[Builder], tuple[Value, Value]]
    """int32: the index of each row's last token, and the length of the past and the new tokens together."""
    max_positions: int
    dtype: type[np.floating] = np.float32
    """What attention computes in."""


def fuse(graph: Graph, decoder: Decoder | None = None) -> Graph:
    def rule(b: Builder, node: Node, inputs: list[Value]) -> Replaced:
        if decoder is not None and node.op == "cached_attention":
            return _grouped_attention(b, node, inputs, decoder)
        if decoder is not None and node.op == "layer_norm":
            return _skip_norm(b, node, *inputs)
        return _RULES[node.op](b, node, *inputs) if node.op in _RULES else None

    return rewrite(graph, rule)


def _flat(b: Builder, x: Value) -> Value:
    """`[batch, time, heads, size]` as `[batch, time, heads * size]`."""
    return b.reshape(x, (*x.shape[:2], int(np.prod(x.shape[2:]))))


def _replace(node: Node, *outputs: Value) -> Replaced:
    return dict(zip(node.outputs, outputs, strict=True))


def _with_vector(b: Builder, node: Node, *operands: Value) -> Replaced:
    """The runtime fuses a bias only if it is the second operand, and has one axis."""
    x, weight = sorted(operands, key=lambda operand: operand.path is not None)
    if x.path is not None or weight.path is None or len(x.shape) != len(weight.shape):
        return None
    sizes = list(itertools.dropwhile(lambda size: size == 1, weight.shape)) or weight.shape
    return _replace(node, *b.again(node, [x, b.reshape(weight, sizes)]))


def _embed(b: Builder, node: Node, table: Value, ids: Value) -> Replaced:
    is_narrowed = ids.node.op == "cast" and ids.node.inputs[0].dtype == np.int64
    return _replace(node, *b.again(node, [table, ids.node.inputs[0]])) if is_narrowed else None


def _linear(b: Builder, node: Node, x: Value, matrix: Value) -> Replaced:
    """With two axes, the runtime would make the product and its bias a `Gemm`, which stays in float."""
    if x.node.op != "rounded" or len(x.shape) != 2:
        return None
    rows = b.reshape(x, (x.shape[0], 1, x.shape[1]))
    product = b.op("linear", rows, matrix, shape=(x.shape[0], 1, matrix.shape[0]))
    return _replace(node, b.reshape(product, node.outputs[0].shape))


def _skip_norm(b: Builder, node: Node, x: Value, weight: Value, bias: Value) -> Replaced:
    if x.node.op != "add" or len(x.shape) != 3 or any(part.shape != x.shape for part in x.node.inputs):
        return None
    found = b.node(
        "skip_layer_norm", [*x.node.inputs, weight, bias], [(x.shape, x.dtype)] * 2, **node.attributes
    )
    return {node.outputs[0]: found[0], node.inputs[0]: found[1]}


def _rope(b: Builder, node: Node, x: Value, positions: Value) -> Replaced:
    """Being computed, the angles set no limit on the length."""
    rotary = node.attributes["rotary"]
    column = b.reshape(b.cast(b.broadcast(positions, x.shape[:2]), np.float32), (*x.shape[:2], 1))
    angles = b.op("mul", column, b.constant(rotary.frequencies()), shape=(*x.shape[:2], rotary.size // 2))
    inputs = _flat(b, x), b.op("cos", angles), b.op("sin", angles)
    rotated = b.op("rotary", *inputs, shape=inputs[0].shape, heads=x.shape[2], rotary=rotary)
    return _replace(node, b.reshape(rotated, x.shape))


def _grouped_attention(b: Builder, node: Node, inputs: Sequence[Value], decoder: Decoder) -> Replaced:
    (_, heads, _, size), kv_heads = inputs[0].shape, inputs[1].shape[1]
    if size % 8:  # GroupQueryAttention has no kernel for it.
        if decoder.dtype != np.float32:
            raise InputError(
                f"CUDA's attention needs a head size that 8 divides, not {size}; drop --contract"
            )
        return None
    q, k, v = (_flat(b, b.transpose(x, _SWAP)) for x in inputs[:3])
    shape, tables = q.shape, []
    rotates_all = q.node.op == k.node.op == "rotary" and q.node.attributes["rotary"].size == size
    if rotates_all and size % 16 == 0 and decoder.max_positions <= _MOST_TABLE_ROWS:
        tables = list(map(b.constant, q.node.attributes["rotary"].tables(decoder.max_positions)))
        q, k = q.node.inputs[0], k.node.inputs[0]
    qkv = [q, k, v] if (whole := _side_by_side([q, k, v])) is None else [_flat(b, whole)]
    floats, tables = ([b.cast(x, decoder.dtype) for x in part] for part in ([*qkv, *inputs[3:5]], tables))
    found = b.node(
        "grouped_attention",
        [*floats, *decoder.lengths(b), *tables],
        [(x, decoder.dtype) for x in (shape, *(x.shape for x in node.outputs[1:]))],
        heads=heads,
        kv_heads=kv_heads,
        **node.attributes,
        packed=whole is not None,
        rotates=bool(tables),
    )
    y, *present = (b.cast(x, np.float32) for x in found)
    return _replace(node, b.transpose(b.reshape(y, (*shape[:2], heads, size)), _SWAP), *present)


def _side_by_side(parts: Sequence[Value]) -> Value | None:
    """The value that they were cut from, in this order along its third axis, if there is one."""
    cuts = [(x.node.inputs[0] if x.node.op == "reshape" else x).node for x in parts]
    if any(cut.op != "slice" or cut.attributes != {"axes": (2,), "steps": (1,)} for cut in cuts):
        return None
    whole, ends = cuts[0].inputs[0], list(itertools.accumulate(cut.outputs[0].shape[2] for cut in cuts))
    in_order = all(np.array_equal(cut.inputs[2].array, [end]) for cut, end in zip(cuts, ends, strict=True))  # type: ignore[arg-type]
    return (
        whole
        if in_order and all(cut.inputs[0] is whole for cut in cuts) and ends[-1] == whole.shape[2]
        else None
    )


def _causal_conv(b: Builder, node: Node, x: Value, taps: Value, earlier: Value) -> Replaced:
    x, earlier = (b.transpose(part, (0, 2, 1)) for part in (x, earlier))
    inputs = x, b.reshape(taps, (taps.shape[0], 1, taps.shape[1])), earlier
    found = b.node("causal_conv", inputs, [(part.shape, part.dtype) for part in (x, earlier)])
    return _replace(node, *(b.transpose(part, (0, 2, 1)) for part in found))


def _delta_rule(
    b: Builder, node: Node, q: Value, k: Value, v: Value, g: Value, beta: Value, state: Value
) -> Replaced:
    heads, key_heads = v.shape[2], k.shape[2]
    if heads > key_heads:
        shared, shape = b.constant(np.arange(heads) // (heads // key_heads)), (*v.shape[:3], k.shape[3])
        q, k = (b.op("take", x, shared, shape=shape, dtype=x.dtype, axis=2) for x in (q, k))
    inputs = [*(_flat(b, x) for x in (q, k, v)), state, g, beta]
    y, state = b.node("delta_rule", inputs, [(x.shape, x.dtype) for x in inputs[2:4]], heads=heads)
    return _replace(node, b.reshape(y, v.shape), state)


_RULES: dict[str, Callable[..., Replaced]] = {
    "add": _with_vector,
    "causal_conv": _causal_conv,
    "delta_rule": _delta_rule,
    "embed": _embed,
    "linear": _linear,
    "mul": _with_vector,
    "rope": _rope,
}
