"""The graph: values, nodes, and a builder that leaves out what would change nothing.

A node is a named operation of `samebits.layers`, or one of these. Operands of the same rank broadcast, and so
do scalars. Sizes, such as a reshape's `shape`, are int64 vectors in the graph.

    input(name)   constant(array)   weight(path)   shape(x)   range(count)   cast(x)   select(where, yes, no)
    add sub mul div rem pow max min   eq ne lt le gt ge   and or xor not      `div` and `rem` round toward 0
    neg abs sign floor ceil round exp log sqrt tanh logistic erf sin cos      `round` takes ties to even
    reshape(x, shape)                 where 0 keeps an axis's size, and -1 stands for the rest
    broadcast(x, shape)   transpose(x; order)   concat(*xs; axis)   pad(x, before, after, value)
    slice(x, starts, stops; axes, steps)   take(x, indices; axis)   gather_nd(x, indices)
    scatter(x, indices, updates; kind)   with an index for every axis; `kind` is set, add, mul, min or max
    top_k(x; count)                      the indices along the last axis, and the first of equal values first
    reduce(x; kind, axes)   argmax(x; axis)   cumsum(x; axis, reverse)   matmul(a, b)
    conv(x, weight; strides, padding, dilations, groups)   pool(x; kind, window, strides, padding)
    smoothed(x; path)   rounded(x; path)  a static site's factors along the last axis, and its rounding
"""

import ast
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

Size = Any
"""A whole number, or JAX's expression in the free sizes of the inputs."""
is_free = jax.export.is_symbolic_dim
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@dataclasses.dataclass(eq=False)
class Node:
    op: str
    inputs: tuple["Value", ...]
    attributes: Mapping[str, Any]
    line: str = ""
    """The line of the model that made it."""
    outputs: tuple["Value", ...] = ()


@dataclasses.dataclass(eq=False)
class Value:
    node: Node = dataclasses.field(repr=False)
    shape: tuple[Size, ...]
    dtype: np.dtype

    @property
    def path(self) -> str | None:
        """The weight's path, if this is a weight, perhaps in another shape."""
        return self.node.attributes["path"] if self.node.op == "weight" else None

    @property
    def array(self) -> np.ndarray | None:
        return self.node.attributes["array"] if self.node.op == "constant" else None


@dataclasses.dataclass(frozen=True)
class Graph:
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    nodes: Sequence[Node]
    """Those that the outputs need, each after its inputs."""


def _widened(dtype: Any) -> np.dtype:
    return np.dtype(np.float32 if np.dtype(dtype).name == "bfloat16" else dtype)


def _stacked_weights(x: Value) -> Sequence[Value]:
    """The weights that it is a stack of, if any. A slice of one layer is then a weight again."""
    node = x.node.inputs[0].node if x.node.op == "reshape" else x.node
    are_layers = node.op == "concat" and all(part.path and part.shape[0] == 1 for part in node.inputs)
    return (
        node.inputs
        if are_layers and node.attributes["axis"] == 0 and not len(node.inputs) % x.shape[0]
        else ()
    )


class Builder:
    """Adds nodes. Asking for the same node twice gives the same values."""

    def __init__(self) -> None:
        self.line = ""
        self._nodes: dict[Any, Node] = {}
        self.inputs: dict[str, Value] = {}

    def node(
        self, op: str, inputs: Iterable[Value], results: Iterable[Any], **attributes: Any
    ) -> list[Value]:
        """`results` has the shape and the dtype of each output."""
        inputs, results = tuple(inputs), tuple((tuple(shape), _widened(dtype)) for shape, dtype in results)
        settings = tuple(x.tobytes() if isinstance(x, np.ndarray) else x for x in attributes.values())
        if (key := (op, inputs, results, settings)) not in self._nodes:
            node = self._nodes[key] = Node(op, inputs, attributes, self.line)
            node.outputs = tuple(Value(node, *result) for result in results)
        return list(self._nodes[key].outputs)

    def op(self, op: str, *inputs: Value, shape: Any = None, dtype: Any = None, **attributes: Any) -> Value:
        """A node with one output, by default with the inputs' broadcast shape and the last one's dtype."""
        shape = jax.lax.broadcast_shapes(*(x.shape for x in inputs)) if shape is None else shape
        return self.node(op, inputs, [(shape, inputs[-1].dtype if dtype is None else dtype)], **attributes)[0]

    def again(self, node: Node, inputs: Iterable[Value]) -> list[Value]:
        """A node of another graph, on other inputs."""
        if node.op == "reshape":
            return [self.reshape(next(iter(inputs)), node.outputs[0].shape)]
        if node.op == "cast":
            return [self.cast(next(iter(inputs)), node.outputs[0].dtype)]
        if node.op == "transpose":
            return [self.transpose(next(iter(inputs)), node.attributes["order"])]
        return self.node(node.op, inputs, [(x.shape, x.dtype) for x in node.outputs], **node.attributes)

    def finish(self, outputs: Mapping[str, Value]) -> Graph:
        needed = {value.node for value in outputs.values()}
        for node in reversed(self._nodes.values()):
            if node in needed:
                needed.update(value.node for value in node.inputs)
        return Graph(self.inputs, outputs, [node for node in self._nodes.values() if node in needed])

    def input(self, name: str, shape: Sequence[Size], dtype: Any) -> Value:
        self.inputs[name] = self.op("input", shape=shape, dtype=dtype, name=name)
        return self.inputs[name]

    def constant(self, values: Any, dtype: Any = None) -> Value:
        array = np.asarray(values, dtype)
        array = array.astype(_widened(array.dtype), copy=False)
        return self.op("constant", shape=array.shape, dtype=array.dtype, array=array)

    def cast(self, x: Value, dtype: Any) -> Value:
        if x.node.op == "cast" and x.dtype == np.float32 and x.node.inputs[0].dtype == np.float16:
            x = x.node.inputs[0]  # Widening changed no value.
        if x.dtype == (dtype := _widened(dtype)):
            return x
        return self.op("cast", x, dtype=dtype) if x.array is None else self.constant(x.array.astype(dtype))

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        if x.node.op == "reshape":
            x = x.node.inputs[0]
        if x.shape == (shape := tuple(shape)):
            return x
        if x.array is not None:
            return self.constant(x.array.reshape(shape))
        if x.path is not None:
            return self.op("weight", shape=shape, dtype=x.dtype, path=x.path)
        # With a constant for the shape, the runtime computes no sizes.
        short = [0 if is_free(n) and x.shape[i : i + 1] == (n,) else n for i, n in enumerate(shape)]
        if sum(map(is_free, short)) == 1:
            short = [-1 if is_free(n) else n for n in short]
        return self.op("reshape", x, self.sizes(short), shape=shape, dtype=x.dtype)

    def broadcast(self, x: Value, shape: Sequence[Size]) -> Value:
        if x.shape == tuple(shape):
            return x
        x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
        if x.shape == tuple(shape):
            return x
        grown = [1 if old == new else new for old, new in zip(x.shape, shape, strict=True)]
        return self.op("broadcast", x, self.sizes(grown), shape=shape, dtype=x.dtype)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if x.node.op == "transpose":
            x, order = x.node.inputs[0], [x.node.attributes["order"][axis] for axis in order]
        if list(order) == sorted(order):
            return x
        shape = [x.shape[axis] for axis in order]
        return self.op("transpose", x, shape=shape, order=tuple(map(int, order)))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return parts[0] if len(parts) == 1 else self.op("concat", *parts, shape=shape, axis=axis)

    def slice(self, x: Value, spans: Mapping[int, tuple[Size, Size, int]], shape: Sequence[Size]) -> Value:
        """`spans` has the start, the stop and the step along some axes."""
        spans = {axis: span for axis, span in spans.items() if span != (0, x.shape[axis], 1)}
        if not spans:
            return x
        if (layers := _stacked_weights(x)) and list(spans) == [0] and spans[0][2] == 1 and shape[0]:
            (start, stop, _), each = spans[0], len(layers) // x.shape[0]
            return self.reshape(self.concat(layers[start * each : stop * each], 0), shape)

        def bound(axis: int, n: Size) -> Size:
            """Counted from the end, a free position may be a constant."""
            behind = n - x.shape[axis]
            return (behind or np.iinfo(np.int32).max) if is_free(n) and not is_free(behind) else n

        starts, stops = (self.sizes([bound(axis, span[i]) for axis, span in spans.items()]) for i in (0, 1))
        steps = tuple(span[2] for span in spans.values())
        return self.op("slice", x, starts, stops, shape=shape, dtype=x.dtype, axes=tuple(spans), steps=steps)

    def range(self, count: Size, dtype: Any) -> Value:
        if not is_free(count):
            return self.constant(np.arange(count), dtype)
        return self.cast(self.op("range", self.size(count), shape=[count]), dtype)

    def sizes(self, sizes: Sequence[Size]) -> Value:
        if not any(map(is_free, sizes)):
            return self.constant(sizes, np.int64)
        return self.concat([self.reshape(self.size(n), [1]) for n in sizes], 0)

    def size(self, size: Size) -> Value:
        """An int64 scalar, computed from the shapes of the inputs."""
        return self._evaluate(ast.parse(str(size).replace("^", "**"), mode="eval").body)

    def _evaluate(self, term: ast.expr) -> Value:
        match term:
            case ast.Constant(value=value):
                return self.constant(value, np.int64)
            case ast.Name(id=name):
                x, axis = next(
                    (x, axis)
                    for x in self.inputs.values()
                    for axis, size in enumerate(x.shape)
                    if str(size) == name
                )
                shape = self.op("shape", x, shape=[len(x.shape)], dtype=np.int64)
                return self.op("take", shape, self.size(axis), shape=(), axis=0)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self.op("sub", self.size(0), self._evaluate(operand))
            case ast.BinOp(left=left, op=ast.Pow(), right=ast.Constant(value=int(power))):
                return functools.reduce(functools.partial(self.op, "mul"), [self._evaluate(left)] * power)
            case ast.BinOp(left=left, op=ast.Add() | ast.Sub() | ast.Mult() as kind, right=right):
                op = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"}[type(kind)]
                return self.op(op, self._evaluate(left), self._evaluate(right))
            case ast.Call(func=ast.Name(id="max" | "min" as op), args=arguments):
                return self.op(op, *map(self._evaluate, arguments))
            case ast.Call(func=ast.Name(id="floordiv" | "mod" as op), args=arguments):
                a, b = map(self._evaluate, arguments)
                rest = self.op("rem", self.op("add", self.op("rem", a, b), b), b)
                return rest if op == "mod" else self.op("div", self.op("sub", a, rest), b)
        raise ValueError(f"unknown size {ast.unparse(term)}")


def rewrite(
    graph: Graph, rule: Callable[[Builder, Node, list[Value]], Mapping[Value, Value] | None]
) -> Graph:
    """A new graph, in which `rule(builder, node, new_inputs)` may replace each node.

    The rule returns the new values for old ones, or None to keep the node. What is left unused goes.
    """
    b = Builder()
    new = {x: b.input(name, x.shape, x.dtype) for name, x in graph.inputs.items()}
    for node in graph.nodes:
        b.line, inputs = node.line, [new[x] for x in node.inputs]
        new |= rule(b, node, inputs) or dict(zip(node.outputs, b.again(node, inputs), strict=True))
    return b.finish({name: new[x] for name, x in graph.outputs.items()})
