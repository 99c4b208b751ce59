"""Integer arithmetic that stays exact above 2^24.

OpenVINO's CPU plugin adds, subtracts and multiplies integers, and takes the larger or the smaller, as
integers. Everything else goes through float32, which keeps only the sign and the first 24 bits.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from samebits.errors import InputError
from samebits.graph.nodes import COMPARISONS, Builder, Graph, Node, Value, is_free, rewrite
from samebits.targets.record import Argument

_EXACT_UP_TO = 1 << 24
_INEXACT = ("argmax", "cumsum", "matmul", "pow", "reduce", "top_k")
"""These have no exact form here. They are refused where the example's range lets them pass the limit."""


def exact(graph: Graph, arguments: Sequence[Argument]) -> Graph:
    """Rewrites the arithmetic on the integers that come from the inputs' values."""
    bounds = _bounds(graph, arguments)

    def rule(b: Builder, node: Node, inputs: list[Value]) -> Mapping[Value, Value] | None:
        if not any(x in bounds for x in node.inputs):
            return None
        operand = inputs[1] if node.op == "select" else inputs[0]
        if operand.dtype not in (np.int32, np.int64):
            return None
        result, zero = node.outputs[0], b.constant(0, inputs[-1].dtype)
        if node.op == "select":
            where, yes, no = inputs
            return {result: b.op("add", no, b.op("mul", b.cast(where, no.dtype), b.op("sub", yes, no)))}
        if node.op in _INEXACT and max(bounds.get(x, 0) for x in (*node.inputs, result)) > _EXACT_UP_TO:
            raise InputError(
                f"{node.line}: OpenVINO computes this {node.op} of integers in float32, and on the example's "
                "range they may pass 2^24; take a remainder first, or export to onnx"
            )
        if node.op in ("div", "rem"):
            return {result: _divided(b, *inputs)[node.op == "rem"]}
        if node.op in COMPARISONS:
            return {result: _compared(b, node.op, *inputs)}
        if node.op in ("neg", "abs"):
            negated = b.op("sub", zero, inputs[0])
            return {result: negated if node.op == "neg" else b.op("max", inputs[0], negated)}
        return None

    return rewrite(graph, rule)


def _compared(b: Builder, op: str, x: Value, y: Value) -> Value:
    """By whether a difference is zero, which it is in float32 too, even if it has wrapped around."""
    other = {"lt": "max", "ge": "max", "gt": "min", "le": "min"}.get(op)
    difference = b.op("sub", x, y if other is None else b.op(other, x, y))
    return b.op("eq" if op in ("eq", "le", "ge") else "ne", difference, b.constant(0, x.dtype), dtype=bool)


def _divided(b: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """The quotient and the remainder. An estimate in float32 is corrected by its exact remainder."""
    zero = b.constant(0, x.dtype)
    rest, divisor = (b.op("max", v, b.op("sub", zero, v)) for v in (x, y))
    # Each estimate is a little low, so that the remainder never gets below zero.
    inverse, quotient = b.op("div", b.constant(1 - 2.0**-21, np.float32), b.cast(divisor, np.float32)), zero
    for _ in range(2):
        part = b.cast(b.op("floor", b.op("mul", b.cast(rest, np.float32), inverse)), x.dtype)
        quotient, rest = b.op("add", quotient, part), b.op("sub", rest, b.op("mul", part, divisor))
    last = b.cast(_compared(b, "ge", rest, divisor), x.dtype)
    quotient, rest = b.op("add", quotient, last), b.op("sub", rest, b.op("mul", last, divisor))
    one, minus_one = b.constant(1, x.dtype), b.constant(-1, x.dtype)
    signs = [b.op("min", b.op("max", v, minus_one), one) for v in (x, y)]
    return functools.reduce(functools.partial(b.op, "mul"), signs, quotient), b.op("mul", rest, signs[0])


def _bounds(graph: Graph, arguments: Sequence[Argument]) -> dict[Value, float]:
    """The largest magnitude of each integer that depends on the values of an integer input."""
    bounds = {
        graph.inputs[x.name]: max(map(abs, x.range or (1,)))
        for x in arguments
        if np.dtype(x.dtype).kind in "iu"
    }

    def bound(x: Value) -> float:
        if x.array is not None:
            return float(np.abs(x.array.astype(float)).max(initial=0))
        return bounds.get(x) or (bound(x.node.inputs[0]) if x.node.op in ("broadcast", "reshape") else 1)

    for node in graph.nodes:
        if (
            node.op == "shape"
            or not any(x in bounds for x in node.inputs)
            or node.outputs[0].dtype.kind not in "iu"
        ):
            continue
        sizes, kind = [*map(bound, node.inputs)], node.attributes.get("kind")
        terms = math.prod(n for n in node.inputs[0].shape if not is_free(n))
        if node.op == "reduce":
            terms //= math.prod(n for n in node.outputs[0].shape if not is_free(n))
        bounds[node.outputs[0]] = {
            "add": sum(sizes),
            "sub": sum(sizes),
            "mul": math.prod(sizes),
            "rem": sizes[-1],
            "slice": sizes[0],
            "argmax": 1,
            "top_k": 1,
            "pow": math.inf,
            "cumsum": sizes[0] * terms,
            "matmul": math.prod(sizes) * terms,
            "reduce": sizes[0] * terms if kind == "sum" else math.inf if kind == "prod" else sizes[0],
        }.get(node.op, max(sizes))
    return bounds
