"""Static sites in a graph.

A site becomes `rounded(x; path)`, after `smoothed(x; path)` if it has factors. A target looks the path up in
`Weights.site`. Under a trace, each takes a reference beside `x`, which a loop over layers can cut.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from samebits.errors import InputError
from samebits.graph.nodes import Builder, Graph, Node, Value, rewrite
from samebits.layers import operations
from samebits.layers.quantizer import Buffer
from samebits.layers.site import Site
from samebits.quant.static import StaticInt


class Reference(nnx.Module):
    """Stands in for a static site's quantizer."""

    def __init__(self, path: str, site: Site) -> None:
        assert isinstance(site.format, StaticInt)
        each = [
            operations.bind("weight", jax.ShapeDtypeStruct((), "f4"), path=x) for x in site.layer_paths(path)
        ]
        self.reference = Buffer(jnp.stack(each).reshape(site.stack) if site.stack else each[0])
        self.ops = ("smoothed", "rounded") if site.format.smooth else ("rounded",)

    def __call__(self, x: Array) -> Array:
        for op in self.ops:
            x = operations.bind(op, x, x, self.reference.get_value())
        return x


def resolved(graph: Graph) -> Graph:
    """Returns the graph with each site's `Reference` replaced by the site's path."""

    def rule(b: Builder, node: Node, inputs: list[Value]) -> Mapping[Value, Value] | None:
        if node.op not in ("smoothed", "rounded"):
            return None
        if inputs[1].path is None:
            raise InputError(
                f"{node.line}: layers that run side by side cannot be exported with static sites"
            )
        return {node.outputs[0]: b.op(node.op, inputs[0], path=inputs[1].path)}

    return next_to_uses(rewrite(graph, rule))


def next_to_uses(graph: Graph) -> Graph:
    """Moves rounding past transposes and reshapes, since runtimes fuse it only with the very next node."""

    def rule(b: Builder, node: Node, inputs: list[Value]) -> Mapping[Value, Value] | None:
        if node.op not in ("transpose", "reshape") or (rounding := inputs[0].node).op != "rounded":
            return None
        moved = b.again(node, [*rounding.inputs, *inputs[1:]])
        return {node.outputs[0]: b.op("rounded", *moved, **rounding.attributes)}

    return rewrite(graph, rule) if any(node.op == "rounded" for node in graph.nodes) else graph
