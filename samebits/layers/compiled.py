"""Compiled inference on a model."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from samebits.layers.stack import Layer

_FEW_LAYERS = 10


def lean_options(platform: str | None = None) -> dict[str, Any] | None:
    """Options for XLA's compiler, for that platform or else for the devices at hand."""
    platform = platform or jax.local_devices()[0].platform
    if platform == "gpu":
        # Products go to cuBLAS. XLA's own fail to compile for some row counts if an operand is a
        # concatenation, as the gradient of any split is.
        return {"xla_gpu_enable_triton_gemm": False}
    if platform != "cpu":
        return None
    return {
        # The default schedule starts everything that is ready. It would decode every layer's weights at once,
        # and undo rematerialization.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        "xla_cpu_prefer_vector_width": 512,
    }


def lean_jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, scheduled for the least memory. It cannot be called inside another `jit`."""
    # Asking for the devices before the first call would start JAX on import.
    jitted = functools.cache(lambda: jax.jit(function, compiler_options=lean_options(), **options))
    return lambda *arguments: jitted()(*arguments)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function(model, *arrays)` under `jax.jit`, at full matmul precision. The model is left unchanged."""

    @functools.partial(lean_jit, static_argnums=0)
    def pure(graph: Any, variables: Any, *arrays: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(nnx.merge(graph, variables, copy=True), *arrays)

    @functools.wraps(function)
    def call(model: nnx.Module, *arrays: Any) -> Any:
        return pure(*nnx.split(model), *arrays)

    return call


def compiled_by_layer(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `compiled`, but a deep model compiles only its distinct layers, in a fraction of the time."""
    whole = compiled(function)

    @functools.wraps(function)
    def call(model: nnx.Module, *arrays: Any) -> Any:
        layers = [module for _, module in nnx.iter_modules(model) if isinstance(module, Layer)]
        if len(layers) <= _FEW_LAYERS:
            return whole(model, *arrays)
        copy = nnx.clone(model)
        copy.set_attributes(compiled_alone=True)
        with jax.default_matmul_precision("highest"):
            return function(copy, *arrays)

    return call
