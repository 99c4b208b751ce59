"""Doing the same work on many tensors as one operation, for a compiler whose time grows with their number."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax


def map_modules(function: Callable[[Any], Array], modules: Mapping[str, nnx.Module]) -> dict[str, Array]:
    """`function(module)` by name. Modules of the same structure and shapes are stacked for one call."""
    groups: dict[Hashable, dict[str, Any]] = defaultdict(dict)
    for name, module in modules.items():
        structure, state = nnx.split(module)
        leaves, tree = jax.tree.flatten(state)
        groups[structure, tree, *((x.shape, x.dtype) for x in leaves)][name] = state
    results: dict[str, Array] = {}
    for (structure, *_), states in groups.items():  # type: ignore[has-type, misc]
        stacked = jax.tree.map(lambda *leaves: _stack(leaves), *states.values())
        values = jax.vmap(lambda state, structure=structure: function(nnx.merge(structure, state)))(stacked)
        # Without the barrier, XLA compiles the function again into whatever reads a slice.
        results |= zip(states, jnp.unstack(lax.optimization_barrier(values)), strict=True)
    return results


@jax.custom_vjp
def _stack(leaves: tuple[Array, ...]) -> Array:
    return jnp.stack(leaves)


def _unstack(_: None, stacked: Array) -> tuple[Any]:
    """The indices are hidden from the compiler, so that one optimizer kernel serves every slice."""
    if stacked.dtype == jax.dtypes.float0:
        return (None,)
    stacked, indices = lax.optimization_barrier((stacked, list(np.arange(len(stacked), dtype=np.uint32))))
    return (tuple(lax.dynamic_index_in_dim(stacked, index, keepdims=False) for index in indices),)


_stack.defvjp(lambda leaves: (_stack(leaves), None), _unstack)


def global_norm(tree: Any) -> Array:
    """As `optax.tree.norm`, with one sum for each shape."""
    by_shape = defaultdict(list)
    for leaf in jax.tree.leaves(tree):
        by_shape[leaf.shape].append(leaf)
    return jnp.sqrt(sum(jnp.square(jnp.stack(leaves)).sum() for leaves in by_shape.values()))
