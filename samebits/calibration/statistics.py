"""Sums of outer products over the positions of many batches, on the device."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_CHUNK = 512
"""Positions in one product."""
_GROUP_BYTES = 1 << 28
"""Batches are copied into one array to be summed, so no more than this is at a time."""
_PANEL = 1024
"""A wider symmetric matrix is computed in four panels, without most of its upper half."""


class InputStatistics(NamedTuple):
    """Of a stage's inputs, `x` in the quantized model and `x'` in the float one, each with a weight."""

    gram: Array
    """The sum of `x x^T`."""
    drifts: list[Array]
    """For each matrix `W`, the sum of `W (x' - x) x^T`."""
    positions: Array
    """Their `effective_count`."""


def effective_count(weights: Any) -> Any:
    """How many equally weighted positions would tell as much. It takes NumPy's arrays and JAX's."""
    shares = weights / weights.sum()
    return 1 / (shares * shares).sum()


def of_inputs(
    inputs: Sequence[Array], float_inputs: Sequence[Array], weights: Any | None, matrices: Sequence[Array]
) -> InputStatistics:
    """Each of the `inputs` is a batch's `[..., in]`, and `weights` has one item for each of their rows."""
    starts = np.cumsum([0, *(math.prod(x.shape[:-1]) for x in inputs)])
    weights = np.ones(starts[-1], np.float32) if weights is None else weights
    size, total = max(_GROUP_BYTES // max(x.nbytes for x in inputs), 1), None
    for first in range(0, len(inputs), size):
        end = min(first + size, len(inputs))
        own = weights[starts[first] : starts[end]]
        sums = _of_group(inputs[first:end], float_inputs[first:end], own, matrices)
        total = jax.block_until_ready(sums if total is None else jax.tree.map(jnp.add, total, sums))
    assert total is not None
    return InputStatistics(total[0], total[1], effective_count(weights))


@jax.jit
def _of_group(
    inputs: Sequence[Array], float_inputs: Sequence[Array], weights: Array, matrices: Sequence[Array]
) -> tuple[Array, list[Array]]:
    x = _rows(inputs)
    if not matrices:
        return _symmetric(_sum(_lower_panels, [x], weights)), []
    stacked = jnp.concatenate([w.reshape(len(w), -1) for w in matrices])
    early = 2 * len(stacked) < x.shape[1]  # A short matrix is cheaper to apply before the outer product.

    def products(x: Array, wanted: Array) -> Any:
        return _lower_panels(x), _outer((wanted - x) @ stacked.T if early else wanted - x, x)

    panels, drift = _sum(products, [x, _rows(float_inputs)], weights)
    ends = [sum(map(len, matrices[:index])) for index in range(1, len(matrices))]
    return _symmetric(panels), jnp.split(drift if early else stacked @ drift, ends)


@jax.jit
def norms(gradients: Sequence[Array]) -> Array:
    """`|g|` at each position."""
    return jnp.linalg.norm(_rows(gradients), axis=-1)


@jax.jit
def of_outputs(gradients: Sequence[Array], norms: Array) -> Array:
    """The sum of `g g^T / |g|`."""
    return _symmetric(_sum(_lower_panels, [_rows(gradients)], jnp.where(norms > 1e-30, 1 / norms, 0)))


def _rows(batches: Sequence[Array]) -> Array:
    return jnp.concatenate([x.reshape(-1, x.shape[-1]).astype(jnp.float32) for x in batches])


def _sum(function: Callable[..., Any], arrays: Sequence[Array], weights: Array) -> Any:
    """Of a function that is quadratic in some rows. Those of weight zero, such as padding, cost nothing."""
    size = min(_CHUNK, len(weights))
    weights = jnp.pad(weights, (0, -len(weights) % size))
    order = jnp.argsort(weights == 0, stable=True)

    def term(chunk: Any) -> Any:
        rows = lax.dynamic_slice_in_dim(order, chunk * size, size)
        scale = jnp.sqrt(weights[rows])[:, None]
        return function(*(jnp.take(x, rows, axis=0, mode="clip") * scale for x in arrays))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, 0))
    chunks = -(-jnp.count_nonzero(weights) // size)
    return lax.fori_loop(0, chunks, lambda chunk, total: jax.tree.map(jnp.add, total, term(chunk)), zeros)


def _outer(a: Array, b: Array) -> Array:
    return lax.optimization_barrier(a.T) @ b


def _lower_panels(x: Array) -> list[Array]:
    width = x.shape[1]
    step = width if width <= _PANEL else -(-width // 4)
    return [_outer(x[:, start : start + step], x[:, : start + step]) for start in range(0, width, step)]


def _symmetric(panels: Sequence[Array]) -> Array:
    whole = jnp.zeros((panels[-1].shape[1],) * 2)
    for panel in panels:
        start = panel.shape[1] - len(panel)
        # Fused with what follows, a transposition this large takes XLA minutes to compile for a CPU.
        whole = lax.dynamic_update_slice(whole, lax.optimization_barrier(panel.T), (0, start))
        whole = lax.dynamic_update_slice(whole, panel, (start, 0))
    return whole
