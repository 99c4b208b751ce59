"""Doing the same work on many tensors as one operation, for a compiler whose time grows with their number."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from samebits.layers.variables import Tree


def _groups(trees: Mapping[str, Any]) -> list[list[str]]:
    """The paths that differ only in a layer's number, and whose values have one structure and shapes."""
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for path in sorted(trees, key=lambda path: re.sub(r"\d+", lambda x: x[0].zfill(9), path)):
        leaves, structure = jax.tree.flatten(trees[path])
        role = re.sub(r"\.\d+\.", ".", path, count=1)
        groups[role, structure, *((x.shape, x.dtype) for x in leaves)].append(path)
    return list(groups.values())


def map_modules(function: Callable[[Any], Array], modules: Mapping[str, nnx.Module]) -> dict[str, Array]:
    """`function(module)` by path. The same module of every layer is stacked for one call."""
    parts = {path: nnx.split(module) for path, module in modules.items()}
    results: dict[str, Array] = {}
    for paths in _groups(parts):
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(parts[path] for path in paths))
        values = jax.vmap(lambda part: function(nnx.merge(*part)))(stacked)
        # Without the barrier, XLA compiles the function again into whatever reads a slice.
        results |= zip(paths, jnp.unstack(lax.optimization_barrier(values)), strict=True)
    return results


class Stacks:
    """Turns arrays by path into stacks, each of which has the same array of every layer, and back."""

    def __init__(self, like: Tree) -> None:
        self._groups = _groups(like)

    def stack(self, tree: Tree) -> list[Array]:
        return [jnp.stack([tree[path] for path in paths]) for paths in self._groups]

    def unstack(self, stacks: list[Array], split: Callable[[Array], Any] = jnp.unstack) -> Tree:
        pairs = zip(self._groups, stacks, strict=True)
        return {path: x for paths, stack in pairs for path, x in zip(paths, split(stack), strict=True)}


def hidden_slices(stack: Array) -> list[Array]:
    """As `jnp.unstack`, with the indices hidden from the compiler.

    One kernel then serves whatever is done to each slice. Otherwise XLA makes one for each index, or merges
    them into large ones, and either takes most of the time to compile.
    """
    pairs = (lax.optimization_barrier((stack, np.uint32(index))) for index in range(len(stack)))
    return [lax.dynamic_index_in_dim(*pair, keepdims=False) for pair in pairs]
