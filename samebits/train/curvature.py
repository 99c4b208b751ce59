"""Which positions and which outputs of each matrix matter to a loss, read from its backward passes.

With `x` a matrix's input and `g` the gradient of its output at one position, the loss's Hessian is taken to
be the Kronecker product of the sums of `g g^T` and of `|g| x x^T`.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samebits.layers.compiled import lean_jit
from samebits.layers.settled import settled
from samebits.layers.slots import slots
from samebits.train.progress import track

_OUTPUT_ENTRIES = 1 << 28
"""A model whose sums of `g g^T` would hold more numbers than this goes without them."""
_FLOOR = 0.05
"""The least weight of a position, since other data will have gradients where this has none."""


@dataclasses.dataclass(frozen=True)
class Curvature:
    positions: list[np.ndarray]
    """For each batch, the weight of each row of the matrix's inputs."""
    outputs: np.ndarray | None
    """The sum of `g g^T`."""


def measure(
    model: nnx.Module,
    paths: Collection[str],
    loss: Callable[[Any, Any, Any], Array],
    rest: Any,
    batches: Sequence[Any],
) -> dict[str, Curvature]:
    """The curvature of `loss(model, rest, batch)` for those of `paths` whose layers show their outputs."""
    fixed = settled(model)
    fixed.eval()
    graph, variables = nnx.split(fixed)
    heights = [
        slot.shape[0] for path, slot in slots(model).items() if path in paths and not slot.weight.tied_as
    ]
    with_outputs = sum(height**2 for height in heights) <= _OUTPUT_ENTRIES

    def probed(probe: Callable[[str, Array], Array], variables: Any, rest: Any, batch: Any) -> Array:
        copy, seen = nnx.merge(graph, variables, copy=True), set()

        def once(path: str, outputs: Array) -> Array:
            first = path not in seen
            seen.add(path)
            return probe(path, outputs) if first else outputs

        for path, slot in slots(copy).items():
            if path in paths:
                slot.weight.probe = functools.partial(once, path)
        return loss(copy, rest, batch)

    @lean_jit
    def backward(*arguments: Any) -> Any:
        sinks = {}

        def note(path: str, outputs: Array) -> Array:
            count, height = outputs.reshape(-1, outputs.shape[-1]).shape
            sinks[path] = (
                jax.ShapeDtypeStruct((count,), "f4"),
                jax.ShapeDtypeStruct((height * with_outputs,) * 2, "f4"),
            )
            return outputs

        jax.eval_shape(functools.partial(probed, note), *arguments)
        zeros = jax.tree.map(jnp.zeros_like, sinks)
        return jax.grad(lambda sinks: probed(lambda path, y: _drain(y, sinks[path]), *arguments))(zeros)

    sizes: dict[str, list[np.ndarray]] = {}
    sums: dict[str, Any] = {}
    for batch in track(batches, "Measuring the loss's curvature"):
        for path, (squares, products) in jax.device_get(backward(variables, rest, batch)).items():
            sizes.setdefault(path, []).append(squares)
            sums[path] = sums.get(path, 0) + products
    return {path: Curvature(_tempered(sizes[path]), sums[path] if with_outputs else None) for path in sizes}


def _tempered(squares: list[np.ndarray]) -> list[np.ndarray]:
    """`|g|` over its mean. With `|g|^2`, a few positions would outweigh all the others."""
    norms = [np.sqrt(x) for x in squares]
    mean = np.concatenate(norms).mean() or 1
    return [x / mean + np.float32(_FLOOR) for x in norms]


@jax.custom_vjp
def _drain(outputs: Array, sink: tuple[Array, Array]) -> Array:
    """`outputs`. The gradient of `sink` is each position's `|g|^2`, and the sum of `g g^T / |g|`."""
    return outputs


def _drain_backward(sink: tuple[Array, Array], gradient: Array) -> tuple[Array, tuple[Array, Array]]:
    rows = gradient.reshape(-1, gradient.shape[-1]).astype(jnp.float32)
    squares = jnp.square(rows).sum(-1)
    return gradient, (
        squares,
        rows.T @ (rows * jax.lax.rsqrt(squares + 1e-30)[:, None]) if sink[1].size else sink[1],
    )


_drain.defvjp(lambda outputs, sink: (outputs, sink), _drain_backward)
