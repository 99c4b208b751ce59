"""All that a training step changes, and how it is spread over devices."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import optax
from flax import nnx

from samebits.layers.placement import sharding_of
from samebits.layers.slots import slots
from samebits.layers.variables import Tree, values_of, variables, with_values
from samebits.train import devices


class TrainState(NamedTuple):
    """`params`, `buffers` and `average` are keyed by the variables' paths in the model."""

    params: Tree
    """What the optimizer changes."""
    buffers: Tree
    """The other variables: frozen weights, batch statistics, random keys."""
    optimizer: optax.OptState
    average: Tree
    """The moving average of `params`. It is empty in a run that keeps none."""


def abstract(model: nnx.Module) -> nnx.Module:
    """A copy of the model that has shapes in place of its arrays."""
    values = values_of(variables(model))
    return with_values(model, {path: _shape_of(x) for path, x in values.items()})


def sharded_shapes(model: nnx.Module, mesh: devices.AnyMesh | None) -> Tree:
    """Each variable's shape and sharding. Scales lie with their rows, and tables are on every device."""
    found = variables(model)
    if mesh is None:
        return {path: _shape_of(x) for path, x in values_of(found).items()}
    shardings = {}
    for slot in (slot for slot in slots(model).values() if not slot.is_head):
        for variable in variables(slot.weight).values():
            if (shape := variable.get_value().shape)[:1] == slot.shape[:1]:
                shardings[id(variable)] = sharding_of(
                    shape, mesh, slot.format if shape == slot.shape else None
                )
    everywhere = devices.replicated(mesh)
    return {path: _shape_of(v.get_value(), shardings.get(id(v), everywhere)) for path, v in found.items()}


def sharded_like(params: Tree, optimizer_state: Any, mesh: devices.AnyMesh | None) -> Any:
    """Shapes of an optimizer's state. What it keeps for a parameter, in that one's shape, lies with it."""

    def placed(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        if mesh is None:
            return _shape_of(leaf)
        owners = (params[entry.key] for entry in path if getattr(entry, "key", None) in params)
        alike = (owner.sharding for owner in owners if owner.shape == leaf.shape)
        return _shape_of(leaf, next(alike, devices.replicated(mesh)))

    return jax.tree.map_with_path(placed, optimizer_state)


def flatten(tree: Any) -> Tree:
    """The leaves by name, such as `optimizer/1/mu/lm_head.weight.latent`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def unflatten(like: Any, leaves: Mapping[str, Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(like), [leaves[name] for name in flatten(like)])


def _shape_of(value: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
    value = value if isinstance(value, jax.ShapeDtypeStruct) else jax.typeof(value)
    return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding)
