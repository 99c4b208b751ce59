"""The repeated block of a model: the unit that the backward pass can compute again instead of storing."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx


class Layer(nnx.Module):
    """A subclass writes `forward`. `model.set_attributes(recompute=True)` turns rematerialization on."""

    recompute = False
    compiled_alone = False
    """Outside `jit`, call a compiled function that all layers of this structure share."""
    mesh: Any = None
    """With a mesh, the examples of the first input are held to the mesh's first axis."""

    forward: Callable[..., Any]

    def __call__(self, x: jax.Array, *rest: Any) -> Any:
        if self.mesh is not None:  # Otherwise XLA may follow the weights' sharding, and split the features.
            x = jax.lax.with_sharding_constraint(
                x, jax.NamedSharding(self.mesh, jax.P(self.mesh.axis_names[0]))
            )
        if self.recompute or self.compiled_alone:
            return traced_once(self, x, *rest, recompute=self.recompute)
        return self.forward(x, *rest)


def traced_once(layer: Layer, *inputs: Any, recompute: bool) -> Any:
    """`layer.forward(*inputs)`, with one trace for all layers of the same structure."""
    return (_recomputed if recompute else _stored)(*nnx.split(layer), *inputs)


def is_layer_call(equation: Any) -> bool:
    """Whether an equation of a jaxpr is a layer under `traced_once`, or that layer's backward pass."""
    return equation.params.get("name") == _layer_forward.__name__


def _layer_forward(structure: nnx.GraphDef[Any], state: nnx.State, *inputs: Any) -> Any:
    return nnx.merge(structure, state).forward(*inputs)


_stored = jax.jit(_layer_forward, static_argnums=0)
_recomputed = jax.jit(jax.checkpoint(_layer_forward, static_argnums=0), static_argnums=0)
