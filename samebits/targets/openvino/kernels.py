"""Each operation of a graph as OpenVINO's nodes. A rule takes the lowering, the node and its new inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino import opset15

from samebits.graph.nodes import Node
from samebits.targets.openvino.builder import Lowering, integers

_PLAIN = {
    "abs": ops.abs, "add": ops.add, "and": ops.logical_and, "ceil": ops.ceiling, "cos": ops.cos,
    "eq": ops.equal, "erf": ops.erf, "exp": ops.exp, "floor": ops.floor, "gather_nd": ops.gather_nd,
    "ge": ops.greater_equal, "gt": ops.greater, "le": ops.less_equal, "log": ops.log, "logistic": ops.sigmoid,
    "lt": ops.less, "max": ops.maximum, "min": ops.minimum, "mul": ops.multiply, "ne": ops.not_equal,
    "neg": ops.negative, "not": ops.logical_not, "or": ops.logical_or, "pow": ops.power, "rem": ops.mod,
    "round": ops.round, "select": ops.select, "shape": ops.shape_of, "sign": ops.sign, "sin": ops.sin,
    "softplus": ops.softplus, "sqrt": ops.sqrt, "sub": ops.subtract, "tanh": ops.tanh, "xor": ops.logical_xor,
}  # fmt: skip


def _divide(_: Lowering, node: Node, a: Any, b: Any) -> Any:
    """OpenVINO rounds an integer quotient down, so the remainder is taken off first."""
    return ops.divide(a if node.outputs[0].dtype.kind == "f" else ops.subtract(a, ops.mod(a, b)), b)


def _conv(
    g: Lowering, node: Node, x: Any, weight: Any, *, strides: Any, padding: Any, dilations: Any, groups: int
) -> Any:
    settings = list(strides), *map(list, zip(*padding, strict=True)), list(dilations)
    if groups == 1:
        return g.named_by(node.inputs[1], ops.convolution(x, weight, *settings))
    outputs, *rest = node.inputs[1].shape
    grouped = ops.reshape(weight, integers([groups, outputs // groups, *rest]), False)
    return g.named_by(node.inputs[1], ops.group_convolution(x, grouped, *settings))


def _pool(_: Lowering, node: Node, x: Any, *, kind: str, window: Any, strides: Any, padding: Any) -> Any:
    pads = list(map(list, zip(*padding, strict=True)))
    if kind == "max":
        return ops.max_pool(x, list(strides), [1] * len(window), *pads, list(window)).output(0)
    return ops.avg_pool(x, list(strides), *pads, list(window), exclude_pad=False)


def _layer_norm(g: Lowering, node: Node, x: Any, weight: Any, bias: Any, *, eps: float) -> Any:
    unit = g.named_by(node.inputs[1], ops.mvn(x, integers([-1]), True, eps, "inside_sqrt"))
    return ops.add(ops.multiply(unit, weight), bias)


def _rms_norm(_: Lowering, node: Node, x: Any, weight: Any, *, eps: float) -> Any:
    """The pattern that the plugins fuse."""
    mean = ops.reduce_mean(ops.power(x, np.float32(2)), integers([-1]), True)
    return ops.multiply(
        ops.multiply(x, ops.divide(np.float32(1), ops.sqrt(ops.add(mean, np.float32(eps))))), weight
    )


def _attention(_: Lowering, node: Node, q: Any, k: Any, v: Any, bias: Any = None, *, scale: float) -> Any:
    """Given the scale, the CPU plugin would transpose and scale all the keys again for each new token."""
    q = ops.multiply(q, np.float32(scale))
    return ops.scaled_dot_product_attention(q, k, v, bias, ops.constant(np.float32(1)))


def _argmax(_: Lowering, node: Node, x: Any, *, axis: int) -> Any:
    return ops.squeeze(ops.topk(x, 1, axis, "max", "value", "i64", stable=True).output(1), integers([axis]))


def _scatter(_: Lowering, node: Node, *inputs: Any, kind: str) -> Any:
    return opset15.scatter_nd_update(*inputs, {"set": "none", "add": "sum", "mul": "prod"}.get(kind, kind))


def _delta_rule(_: Lowering, node: Node, q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any) -> list[Any]:
    """A loop over the tokens, each as `[batch, 1, heads, size]`."""
    _, _, heads, value_size = node.inputs[2].shape
    _, _, key_heads, key_size = node.inputs[0].shape
    if heads > key_heads:
        q, k = (
            ops.gather(x, integers(np.arange(heads) // (heads // key_heads)), integers(2)) for x in (q, k)
        )
    tails: list[list[int]] = [[key_size], [key_size], [value_size], [], []]
    tokens = [ops.parameter([-1, 1, heads, *tail], np.float32) for tail in tails]
    before = ops.parameter([-1, heads, key_size, value_size], np.float32)
    shapes = [key_size, 1], [key_size, 1], [1, value_size], [1, 1], [1, 1]
    query, key, value, decay, rate = (
        ops.reshape(x, integers([-1, heads, *shape]), False) for x, shape in zip(tokens, shapes, strict=True)
    )
    decayed = ops.multiply(before, ops.exp(decay))
    correction = ops.multiply(rate, ops.subtract(value, ops.matmul(key, decayed, True, False)))
    after = ops.add(decayed, ops.multiply(key, correction))
    y = ops.reshape(ops.matmul(query, after, True, False), integers([-1, 1, heads, value_size]), False)
    results = [ops.result(x) for x in (ops.constant(True), after, y)]
    count = ops.gather(ops.shape_of(v), integers(1), integers(0))
    loop = ops.loop(count.output(0), ops.constant(True).output(0))
    loop.set_function(ov.Model(results, [*tokens, before], "delta_rule"))
    loop.set_special_body_ports([-1, 0])
    for token, x in zip(tokens, (q, k, v, g, beta), strict=True):
        loop.set_sliced_input(token, as_output(x), 0, 1, 1, -1, 1)
    loop.set_merged_input(before, as_output(state), results[1].output(0))
    outputs = [
        loop.get_concatenated_slices(results[2].output(0), 0, 1, 1, -1, 1),
        loop.get_iter_value(results[1].output(0), -1),
    ]
    loop.validate_and_infer_types()
    return outputs


def as_output(x: Any) -> Any:
    return x if isinstance(x, ov.Output) else x.output(0)


RULES: dict[str, Callable[..., Any]] = {
    **{op: lambda g, node, *inputs: _PLAIN[node.op](*inputs) for op in _PLAIN},
    "argmax": _argmax,
    "attention": _attention,
    "broadcast": lambda g, _, x, shape: ops.broadcast(x, shape, broadcast_spec="BIDIRECTIONAL"),
    "cast": lambda g, node, x: ops.convert(x, node.outputs[0].dtype),
    "concat": lambda g, _, *parts, axis: ops.concat(list(parts), axis),
    "constant": lambda g, _, *, array: ops.constant(np.array(array)),
    "conv": _conv,
    "cumsum": lambda g, _, x, *, axis, reverse: ops.cumsum(x, integers(axis), reverse=reverse),
    "delta_rule": _delta_rule,
    "div": _divide,
    "embed": lambda g, node, table, ids: g.named_by(node.inputs[0], ops.gather(table, ids, integers(0))),
    "gelu": lambda g, _, x, *, approximate=True: ops.gelu(x, "tanh" if approximate else "erf"),
    "input": lambda g, node, *, name: g.input(name, node.outputs[0]),
    "layer_norm": _layer_norm,
    "linear": lambda g, node, x, matrix: g.named_by(node.inputs[1], ops.matmul(x, matrix, False, True)),
    "log_softmax": lambda g, _, x: ops.log_softmax(x, -1),
    "matmul": lambda g, _, a, b: ops.matmul(a, b, False, False),
    "pad": lambda g, _, x, before, after, value: ops.pad(x, before, after, "constant", value),
    "pool": _pool,
    "range": lambda g, _, count: ops.range(integers(0), count, integers(1), "i64"),
    "reduce": lambda g, _, x, *, kind, axes: getattr(ops, f"reduce_{kind}")(x, integers(axes)),
    "remember": lambda g, node, x, *, state: g.remember(state, x, node.outputs[0]),
    "reshape": lambda g, _, x, shape: ops.reshape(x, shape, True),
    "rms_norm": _rms_norm,
    "rounded": lambda g, _, x, *, path: g.rounded(x, path),
    "scatter": _scatter,
    "slice": lambda g, _, *inputs, axes, steps: ops.slice(*inputs, integers(steps), integers(axes)),
    "smoothed": lambda g, _, x, *, path: ops.multiply(x, g.site(path)["factors"]),
    "softmax": lambda g, _, x: ops.softmax(x, -1),
    "take": lambda g, _, x, indices, *, axis: ops.gather(x, indices, integers(axis)),
    "top_k": lambda g, _, x, *, count: ops.topk(x, count, -1, "max", "value", "i32", stable=True).output(1),
    "transpose": lambda g, _, x, *, order: ops.transpose(x, integers(order)),
    "weight": lambda g, node, *, path: g.weight(path, node.outputs[0].shape),
}
