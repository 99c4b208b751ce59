"""Rounding one matrix so that its products, not its entries, stay close."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import linalg

from samebits.quant.format import Format, Shape, State

_DAMPING = 0.01
_BLOCK = 128
_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.5)
_ROW_BLOCKS = 8
_OUTPUT_DAMPING = 0.1


class Importance(NamedTuple):
    """What a unit of squared error in each column costs."""

    alone: np.ndarray
    compensated: np.ndarray
    """After the columns that are rounded later have made up for it."""


class _Metric:
    """A quadratic form as `U D U^T`, for a unit upper triangle `U`, with its largest diagonal entries first.

    Given the errors of the entries before it, entry `j` does best to move by `errors @ U[:, j]`.
    """

    def __init__(self, gram: np.ndarray, damping: float) -> None:
        # The ridge keeps the solution near its start along directions that the data hardly covers.
        ridge = damping * float(np.trace(gram)) / len(gram) or 1.0
        self.diagonal = np.diag(gram) + np.float32(ridge)
        self.order = np.argsort(-self.diagonal, kind="stable")
        back = self.order[::-1]
        ordered = gram[back][:, back].astype(np.float64)
        np.fill_diagonal(ordered, self.diagonal[back])
        factor = linalg.cholesky(ordered.T, lower=True, overwrite_a=True, check_finite=False)
        self._factor = factor.astype(np.float32)
        self.upper = (self._factor / np.diag(self._factor))[::-1, ::-1]
        self.pivots = np.diag(self._factor)[::-1][np.argsort(self.order)] ** 2

    def divide(self, rows: np.ndarray) -> np.ndarray:
        """`rows` times the inverse of the form."""
        back = self.order[::-1]
        return linalg.cho_solve((self._factor, True), rows.T[back], check_finite=False)[np.argsort(back)].T


class Problem:
    """Least `||Q x - W x'||^2`, for a layer's inputs `x` in the quantized model and `x'` in the float one.

    `gram` is the sum of `x x^T`, and `drift` that of `(x' - x) x^T`. First `W` moves to the real-valued
    optimum, which takes up the earlier layers' errors. Then it is rounded by GPTQ (Frantar et al., 2022) in
    the order of the inputs' energy: each column takes up what it can of the errors of those before it.
    """

    def __init__(self, gram: np.ndarray, drift: np.ndarray) -> None:
        self._inputs, self._drift = _Metric(gram, _DAMPING), drift
        self.importance = Importance(self._inputs.diagonal, self._inputs.pivots)
        self._spare = -len(gram) % _BLOCK
        self._feedback = jnp.asarray(np.pad(np.triu(self._inputs.upper, 1).T, (0, self._spare)))

    def solve(
        self, format: Format, w: Array, outputs: np.ndarray | None = None
    ) -> tuple[State, np.ndarray, np.ndarray]:
        """The state, latent values that round to the solution under it, and the solution.

        `outputs` is a quadratic form in which to measure the outputs' errors. Rows are then rounded in
        blocks, each of which takes up the errors of those before it, as in YAQA (Tseng et al., 2025).
        """
        rows = np.array(w).reshape(len(w), -1)
        if self._drift.any():
            rows += self._inputs.divide(rows @ self._drift)
        state = fit(format, jnp.asarray(rows.reshape(w.shape)), self.importance)
        if outputs is None:
            before, after = self._round(format, w.shape, state, rows, None)
        else:
            metric, before, after = _Metric(outputs, _OUTPUT_DAMPING), rows.copy(), rows.copy()
            for block in np.array_split(np.arange(len(rows)), min(_ROW_BLOCKS, len(rows))):
                done, these = metric.order[: block[0]], metric.order[block]
                moves = metric.upper[: block[0], block].T @ (rows[done] - after[done])
                own = metric.upper[np.ix_(block, block)]
                targets = rows[these] + linalg.solve_triangular(own, moves, trans="T")
                before[these], after[these] = self._round(format, w.shape, state, targets, these)
        # A latent weight keeps its place inside its rounding cell, unless it was clipped from far outside.
        miss = np.abs(before - after)
        latent = np.where(miss <= 3 * np.median(miss, axis=1, keepdims=True), before, after)
        return state, latent.reshape(w.shape), after.reshape(w.shape)

    def _round(
        self, format: Format, shape: Shape, state: State, rows: np.ndarray, places: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """What each entry of `rows` was moved to, and what that rounded to. `places` are their indices."""
        order = self._inputs.order
        columns = np.pad(rows.T[order], ((0, self._spare), (0, 0)))
        results = _sweep(
            format, shape, columns, self._feedback, np.pad(order, (0, self._spare)), state, places
        )
        before, after = (np.asarray(x)[np.argsort(order)].T for x in results)
        return before, after


def fit(format: Format, w: Array, importance: Importance) -> State:
    """The state under which plain rounding has the least error, weighted by each input's `importance`.

    Each group tries ranges narrower than its extremes. A format without groups fits itself.
    """
    size = format.inputs_per_group(w.shape)
    if size is None:
        # Measured on Whisper, tables do better with the plain energies, and clipping with the other.
        return format.fit_weighted(w, importance.alone)
    costs = importance.compensated
    errors = [_group_errors(format, size, w, format.fit(w * shrink), costs) for shrink in _SHRINKS]
    best = np.array(_SHRINKS, np.float32)[np.argmin(errors, axis=0)]
    return format.fit(w * np.repeat(best, size, axis=1)[:, : len(costs)].reshape(w.shape))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _group_errors(format: Format, size: int, w: Array, state: State, importance: Array) -> Array:
    error = jnp.square(format.decode(format.encode(w, state), state) - w).reshape(len(w), -1) * importance
    return jnp.pad(error, ((0, 0), (0, -error.shape[1] % size))).reshape(len(w), -1, size).sum(-1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sweep(
    format: Format,
    shape: Shape,
    columns: Array,
    feedback: Array,
    order: Array,
    state: State,
    places: Array | None,
) -> tuple[Array, Array]:
    def rounded(values: Array, index: Array) -> Array:
        if places is None:
            return format.round_column(values, index, state, shape)
        whole = jnp.zeros(shape[0], values.dtype).at[places].set(values, unique_indices=True)
        return format.round_column(whole, index, state, shape)[places]

    def block(errors: Array, start: Array) -> tuple[Array, tuple[Array, Array]]:
        own, weights, indices = (
            lax.dynamic_slice_in_dim(x, start, _BLOCK) for x in (columns, feedback, order)
        )
        targets = own + jnp.dot(weights, errors, precision="highest")
        near = lax.dynamic_slice_in_dim(weights, start, _BLOCK, axis=1)

        def column(recent: Array, j: Array) -> tuple[Array, tuple[Array, Array]]:
            before = targets[j] + jnp.dot(near[j], recent, precision="highest")
            after = rounded(before, indices[j])
            return recent.at[j].set(own[j] - after), (before, after)

        recent, results = lax.scan(column, jnp.zeros_like(own), jnp.arange(_BLOCK))
        return lax.dynamic_update_slice_in_dim(errors, recent, start, axis=0), results

    before, after = lax.scan(block, jnp.zeros_like(columns), jnp.arange(0, len(columns), _BLOCK))[1]
    count = math.prod(shape[1:])
    return before.reshape(columns.shape)[:count], after.reshape(columns.shape)[:count]
