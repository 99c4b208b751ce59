"""Compiled inference on a model."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function(model, *arrays)` under `jax.jit`, at full matmul precision. The model is left unchanged."""

    @functools.partial(jax.jit, static_argnums=0)
    def pure(graph: Any, variables: Any, *arrays: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(nnx.merge(graph, variables, copy=True), *arrays)

    @functools.wraps(function)
    def call(model: nnx.Module, *arrays: Any) -> Any:
        return pure(*nnx.split(model), *arrays)

    return call
