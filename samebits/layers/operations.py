"""Named operations: functions that stay one node when a model is traced for export.

In training, an operation is a plain function call. Under `keeping`, those that a target names become
a single equation of the jaxpr, which a target turns into its runtime's own kernel. Any other is traced like
the rest of the model, so a target needs only those that it has a kernel for.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching

from samebits.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])

CALLS = (
    "jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2",
)  # fmt: skip
"""JAX's primitives that only call a jaxpr."""

keeping = jax.make_user_context(None)
"""`with keeping(pairs):` traces for export. A pair has a name, and None or a function to trace instead."""

operation_p = Primitive("samebits_operation")
operation_p.multiple_results = True
operation_p.def_abstract_eval(
    lambda *_, name, attributes, results: [jax.core.ShapedArray(*result) for result in results]
)


def _batched(arrays: Any, axes: Any, *, name: str, attributes: Any, results: Any) -> Any:
    """Under `jax.vmap`. A static site treats every example alike, and no other operation can be mapped."""
    if name not in ("smoothed", "rounded") or axes[1] is not None:
        raise InputError(f"the operation {name} cannot be exported under a vmap over layers or examples")
    x = jnp.moveaxis(arrays[0], axes[0], 0)
    return [bind(name, x, x, arrays[1])], [0]


batching.primitive_batchers[operation_p] = _batched


def exporting() -> bool:
    """Whether the model is being traced for export. Sizes may then be symbols, which cannot be compared."""
    return keeping.value is not None


def bind(name: str, results: Any, *arrays: Any, **attributes: Any) -> Any:
    """Adds a node to the trace. `results` is a pytree of anything with a shape and a dtype."""
    leaves, structure = jax.tree.flatten(results)
    found = operation_p.bind(
        *arrays,
        name=name,
        attributes=tuple(attributes.items()),
        results=tuple((leaf.shape, leaf.dtype) for leaf in leaves),
    )
    return jax.tree.unflatten(structure, found)


def operation(name: str) -> Callable[[F], F]:
    """Names a function whose positional arguments are arrays, and whose keyword arguments are settings.

    The last arrays may be None. Settings have to be hashable, and a target sees only those that are passed.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def call(*arrays: Any, **attributes: Any) -> Any:
            if (traced := dict(keeping.value or ()).get(name, function)) is not None:
                return traced(*arrays, **attributes)
            with jax.disable_jit(False):
                results = jax.eval_shape(functools.partial(function, **attributes), *arrays)
            return bind(name, results, *(x for x in arrays if x is not None), **attributes)

        return call

    return decorate


gelu = operation("gelu")(jax.nn.gelu)
softmax = operation("softmax")(jax.nn.softmax)
log_softmax = operation("log_softmax")(jax.nn.log_softmax)
softplus = operation("softplus")(jax.nn.softplus)
