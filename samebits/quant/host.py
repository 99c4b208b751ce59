"""Fitting in NumPy, where sorting and counting are many times faster than in XLA."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def on_host(function: Callable[[np.ndarray], np.ndarray], w: Array, result: jax.ShapeDtypeStruct) -> Array:
    """`function(w)`, also inside a trace. It has no gradient."""

    def call(values: Any) -> np.ndarray:
        return function(np.asarray(values, np.float32))

    if isinstance(w, jax.core.Tracer):
        return jax.pure_callback(call, result, jax.lax.stop_gradient(w), vmap_method="sequential")
    return jnp.asarray(call(w))
