"""Rounding one matrix so that its products, not its entries, stay close."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from samebits.errors import RunError
from samebits.quant.format import Format, State

_log = logging.getLogger(__name__)

_DAMPING, _OUTPUT_DAMPING = 0.01, 0.1
_SHRINKAGE = 0.5
"""The diagonal grows by this times the dimensions for each position, since chance correlations do too."""
_BLOCK = 128
_ROW_BLOCKS = 8
_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.5)


class Importance(NamedTuple):
    """What a unit of squared error in each column costs."""

    alone: np.ndarray
    compensated: np.ndarray
    """After the columns that are rounded later have made up for it."""


class Metric(NamedTuple):
    """A quadratic form, with its largest diagonal entries first, as `L^T D L` for a unit lower triangle `L`.

    Given the errors of the entries before it, entry `j` does best to move by `L[j] @ errors`.
    """

    order: Array
    lower: Array
    pivots: Array
    """The diagonal of `D`."""
    diagonal: Array
    """The form's own."""

    @property
    def importance(self) -> Importance:
        back = np.argsort(self.order)
        return Importance(np.asarray(self.diagonal)[back], np.asarray(self.pivots)[back])


class Solution(NamedTuple):
    state: State
    rounded: Array
    targets: Array
    """What each entry had been moved to when it was rounded."""


def input_metric(gram: Array, count: Any) -> Metric:
    """From the sum of `x x^T` over `count` positions."""
    return _metric(gram, count, _DAMPING)


def output_metric(gram: Array, count: Any) -> Metric:
    """From the sum of `g g^T / |g|` over `count` positions."""
    return _metric(gram, count, _OUTPUT_DAMPING)


def _metric(gram: Array, count: Any, damping: float) -> Metric:
    shrinkage = _SHRINKAGE * len(gram) / float(count)
    for factor in (1, 10, 100):
        metric = _factor(gram, damping * factor, shrinkage)
        if np.isfinite(metric.pivots).all():
            if factor > 1:
                _log.warning(
                    "A layer's statistics are nearly singular, so they are damped %d times as much.", factor
                )
            return metric
    raise RunError("a layer's statistics are too large to be factorized in float32")


@jax.jit
def _factor(gram: Array, damping: float, shrinkage: float) -> Metric:
    # The ridge keeps the solution near its start along directions that the data hardly covers.
    energies = jnp.diag(gram)
    diagonal = (1 + shrinkage) * energies + jnp.where(energies.any(), damping * energies.mean(), 1)
    order = jnp.argsort(-diagonal, stable=True)
    back = order[::-1]
    ascending = jnp.where(jnp.eye(len(gram), dtype=bool), diagonal[back], gram[back].T[back])
    factor = lax.linalg.cholesky(ascending, symmetrize_input=False)
    roots = jnp.diag(factor)
    return Metric(order, (factor / roots).T[::-1, ::-1], jnp.square(roots[::-1]), diagonal[order])


def solve(
    format: Format, w: Array, inputs: Metric, drift: Array | None = None, outputs: Metric | None = None
) -> Solution:
    """Least `||Q x - W x'||^2`, for a layer's inputs `x` in the quantized model and `x'` in the float one.

    `inputs` is made from the sum of `x x^T`, and `drift` is that of `W (x' - x) x^T`. First `W` moves to the
    real-valued optimum, which takes up the earlier layers' errors. Then it is rounded by GPTQ (Frantar et
    al., 2022) in the order of the inputs' energy: each column takes up what it can of the errors before it.

    `outputs` is a quadratic form in which to measure the outputs' errors. Rows are then rounded in blocks,
    each of which takes up the errors of those before it, as in YAQA (Tseng et al., 2025).
    """
    if drift is not None:
        w = _corrected(w, drift, inputs)
    state = fit(format, w, inputs.importance)
    return Solution(state, *_round(format, w, state, inputs, outputs))


@jax.jit
def latent_values(solution: Solution) -> Array:
    """Each weight's place inside its rounding cell, unless it was clipped from far outside."""
    miss = jnp.abs(solution.targets - solution.rounded)
    usual = miss.mean(range(1, miss.ndim), keepdims=True)
    return jnp.where(miss <= 3 * usual, solution.targets, solution.rounded)


@jax.jit
def _corrected(w: Array, drift: Array, inputs: Metric) -> Array:
    divide = functools.partial(solve_triangular, inputs.lower, lower=True, unit_diagonal=True)
    move = divide(divide(drift.T[inputs.order], trans="T") / inputs.pivots[:, None])
    return w + move[jnp.argsort(inputs.order)].T.reshape(w.shape)


def fit(format: Format, w: Array, importance: Importance) -> State:
    """The state under which plain rounding has the least error, weighted by each input's `importance`.

    Each group tries ranges narrower than its extremes. A format without groups fits itself.
    """
    size = format.inputs_per_group(w.shape)
    if size is None:
        # Measured on Whisper, tables do better with the plain energies, and clipping with the other.
        return format.fit_weighted(w, importance.alone)
    costs = importance.compensated
    if format.searches_scales:
        return format.fit_weighted(w, costs)
    errors = [_group_errors(format, size, w, format.fit(w * shrink), costs) for shrink in _SHRINKS]
    return format.fit(_shrunk(size, w, errors))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _group_errors(format: Format, size: int, w: Array, state: State, importance: Array) -> Array:
    error = jnp.square(format.decode(format.encode(w, state), state) - w).reshape(len(w), -1) * importance
    return jnp.pad(error, ((0, 0), (0, -error.shape[1] % size))).reshape(len(w), -1, size).sum(-1)


@functools.partial(jax.jit, static_argnums=0)
def _shrunk(size: int, w: Array, errors: list[Array]) -> Array:
    best = jnp.array(_SHRINKS)[jnp.stack(errors).argmin(0)]
    return w * jnp.repeat(best, size, axis=1)[:, : w[0].size].reshape(w.shape)


@functools.partial(jax.jit, static_argnums=0)
def _round(
    format: Format, w: Array, state: State, inputs: Metric, outputs: Metric | None
) -> tuple[Array, Array]:
    """`Solution.rounded` and `targets`. The work is on `[in, out]`, in the orders of the two metrics."""
    height, matrix = len(w), w.reshape(len(w), -1)
    spare = -matrix.shape[1] % _BLOCK
    order, feedback = jnp.pad(inputs.order, (0, spare)), jnp.pad(inputs.lower, (0, spare))

    def columns_of(rows: Array) -> Array:
        return jnp.pad(matrix[rows].T[inputs.order], ((0, spare), (0, 0)))

    def sweep(columns: Array, rows: Array) -> tuple[Array, Array]:
        return _sweep(format.column_rounder(state, w.shape, rows), columns, feedback, order)

    def restored(blocks: Array) -> Array:
        return blocks[:, jnp.argsort(inputs.order)].mT.reshape(-1, *w.shape[1:])

    if outputs is None:
        rows = jnp.arange(height)
        rounded, targets = (restored(x[None]) for x in sweep(columns_of(rows), rows))
        return rounded, targets

    size = -(-height // _ROW_BLOCKS)
    count = -(-height // size)
    # The last block is filled up with repeats of a row, which no other row hears of.
    all_rows = jnp.pad(outputs.order, (0, count * size - height)).reshape(count, size)
    coupling = jnp.pad(outputs.lower, (0, count * size - height))

    def block(errors: Array, index: Array) -> tuple[Array, tuple[Array, Array]]:
        links, own = lax.dynamic_slice_in_dim(coupling, index * size, size), columns_of(all_rows[index])
        near = lax.dynamic_slice_in_dim(links, index * size, size, axis=1)
        shares = solve_triangular(near, links, lower=True, unit_diagonal=True)
        results = sweep(own + (shares @ errors).T, all_rows[index])
        return lax.dynamic_update_slice_in_dim(errors, (own - results[0]).T, index * size, axis=0), results

    results = lax.scan(block, jnp.zeros((count * size, len(order))), jnp.arange(count))[1]
    rounded, targets = (restored(x)[jnp.argsort(outputs.order)] for x in results)
    return rounded, targets


def _sweep(
    round_column: Callable[[Array, Array], Array], columns: Array, feedback: Array, order: Array
) -> tuple[Array, Array]:
    """GPTQ on `columns: [in, rows]`. The errors of whole blocks of columns are passed on in one product."""

    span = math.gcd(len(columns), 4 * _BLOCK)

    def block(errors: Array, start: Array) -> tuple[Array, tuple[Array, Array]]:
        own, indices = (lax.dynamic_slice_in_dim(x, start, _BLOCK) for x in (columns, order))

        def add_span(index: Array, moved: Array) -> Array:
            weights = lax.dynamic_slice(feedback, (start, index * span), (_BLOCK, span))
            return moved + weights @ lax.dynamic_slice_in_dim(errors, index * span, span)

        moved = lax.fori_loop(0, -(-start // span), add_span, own)
        near = lax.dynamic_slice(feedback, (start, start), (_BLOCK, _BLOCK))

        def column(recent: Array, j: Array) -> tuple[Array, tuple[Array, Array]]:
            target = moved[j] + near[j] @ recent
            rounded = round_column(target, indices[j])
            return recent.at[j].set(own[j] - rounded), (rounded, target)

        recent, results = lax.scan(column, jnp.zeros_like(own), jnp.arange(_BLOCK))
        return lax.dynamic_update_slice_in_dim(errors, recent, start, axis=0), results

    rounded, targets = lax.scan(block, jnp.zeros_like(columns), jnp.arange(0, len(columns), _BLOCK))[1]
    return rounded.reshape(columns.shape), targets.reshape(columns.shape)
