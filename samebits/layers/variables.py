"""A model's variables as flat trees, keyed by dotted path."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

Tree = dict[str, Any]


def dotted(path: Iterable[object]) -> str:
    return ".".join(map(str, path))


def variables(
    model: nnx.Module, kind: type[nnx.Variable[Any]] = nnx.Variable
) -> dict[str, nnx.Variable[Any]]:
    """The variables of that class. One that several modules share is listed once."""
    return {dotted(parts): node for parts, node in nnx.iter_graph(model) if isinstance(node, kind)}


def values_of(found: Mapping[str, nnx.Variable[Any]]) -> Tree:
    return {path: variable.get_value() for path, variable in found.items()}


def assign(found: Mapping[str, nnx.Variable[Any]], values: Mapping[str, Any]) -> None:
    for path, value in values.items():
        found[path].set_value(value)


def with_values(model: nnx.Module, values: Mapping[str, Any]) -> Any:
    """A copy of the model in which those variables have other values."""
    copy = nnx.clone(model)
    assign(variables(copy), values)
    return copy


def is_key(value: Any) -> bool:
    """Whether it is an array of random keys, which NumPy and files cannot hold as they are."""
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def to_storable(value: Any) -> Any:
    return jax.random.key_data(value) if is_key(value) else value


def from_storable(stored: Any, like: Any) -> Any:
    """Undoes `to_storable`, for a value of the kind of `like`."""
    return jax.random.wrap_key_data(jnp.asarray(stored), dtype=like.dtype) if is_key(like) else stored
