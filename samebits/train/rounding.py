"""Rounding one matrix so that its products, not its entries, stay close."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import linalg

from samebits.quant.format import Format, Shape, State

_DAMPING = 0.01
_BLOCK = 128
_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.5)


class Problem:
    """Least `||Q x - W x'||^2`, for a layer's inputs `x` in the quantized model and `x'` in the float one.

    `gram` is the sum of `x x^T`, and `drift` that of `(x' - x) x^T`. First `W` moves to the real-valued
    optimum, which takes up the earlier layers' errors. Then it is rounded by GPTQ (Frantar et al., 2022) in
    the order of the inputs' energy: each column takes up what it can of the errors of those before it.
    """

    def __init__(self, gram: np.ndarray, drift: np.ndarray) -> None:
        # The ridge keeps the solution near W along inputs that are dead, or that the data hardly covers.
        ridge = _DAMPING * float(np.trace(gram)) / len(gram) or 1.0
        self._importance = np.diag(gram) + np.float32(ridge)
        self._order = np.argsort(-self._importance, kind="stable")
        self._drift = drift
        back = self._order[::-1]
        self._factor = linalg.cholesky(gram[np.ix_(back, back)] + ridge * np.eye(len(gram)), lower=True)
        # With the Hessian as U D U^T for a unit upper triangle U, column j moves by errors @ U[:, j].
        upper = self._factor[::-1, ::-1]
        self._feedback = np.triu(upper / np.diag(upper), 1).T.astype(np.float32)

    def solve(self, format: Format, w: Array) -> tuple[State, np.ndarray, np.ndarray]:
        """The state, latent values that round to the solution under it, and the solution."""
        rows = np.array(w).reshape(len(w), -1)
        if self._drift.any():
            back = self._order[::-1]
            rows[:, back] += linalg.cho_solve((self._factor, True), (rows @ self._drift)[:, back].T).T
        state = _fit_clipped(format, jnp.asarray(rows.reshape(w.shape)), self._importance)
        spare = -rows.shape[1] % _BLOCK
        columns = np.pad(rows.T[self._order], ((0, spare), (0, 0)))
        results = _sweep(
            format,
            w.shape,
            columns,
            np.pad(self._feedback, (0, spare)),
            np.pad(self._order, (0, spare)),
            state,
        )
        before, after = (np.asarray(x)[np.argsort(self._order)].T for x in results)
        # A latent weight keeps its place inside its rounding cell, unless it was clipped from far outside.
        miss = np.abs(before - after)
        latent = np.where(miss <= 3 * np.median(miss, axis=1, keepdims=True), before, after)
        return state, latent.reshape(w.shape), after.reshape(w.shape)


def _fit_clipped(format: Format, w: Array, importance: np.ndarray) -> State:
    """The state under which plain rounding has the least error, weighted by each input's `importance`.

    Each group tries ranges narrower than its extremes. A format without groups is fitted as usual.
    """
    size = format.inputs_per_group(w.shape)
    if size is None:
        return format.fit(w)
    errors = [_group_errors(format, size, w, format.fit(w * shrink), importance) for shrink in _SHRINKS]
    best = np.array(_SHRINKS, np.float32)[np.argmin(errors, axis=0)]
    return format.fit(w * np.repeat(best, size, axis=1)[:, : len(importance)].reshape(w.shape))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _group_errors(format: Format, size: int, w: Array, state: State, importance: Array) -> Array:
    error = jnp.square(format.decode(format.encode(w, state), state) - w).reshape(len(w), -1) * importance
    return jnp.pad(error, ((0, 0), (0, -error.shape[1] % size))).reshape(len(w), -1, size).sum(-1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sweep(
    format: Format, shape: Shape, columns: Array, feedback: Array, order: Array, state: State
) -> tuple[Array, Array]:
    def block(errors: Array, start: Array) -> tuple[Array, tuple[Array, Array]]:
        own, weights, indices = (
            lax.dynamic_slice_in_dim(x, start, _BLOCK) for x in (columns, feedback, order)
        )
        targets = own + jnp.dot(weights, errors, precision="highest")
        near = lax.dynamic_slice_in_dim(weights, start, _BLOCK, axis=1)

        def column(recent: Array, j: Array) -> tuple[Array, tuple[Array, Array]]:
            before = targets[j] + jnp.dot(near[j], recent, precision="highest")
            after = format.round_column(before, indices[j], state, shape)
            return recent.at[j].set(own[j] - after), (before, after)

        recent, results = lax.scan(column, jnp.zeros_like(own), jnp.arange(_BLOCK))
        return lax.dynamic_update_slice_in_dim(errors, recent, start, axis=0), results

    before, after = lax.scan(block, jnp.zeros_like(columns), jnp.arange(0, len(columns), _BLOCK))[1]
    count = math.prod(shape[1:])
    return before.reshape(columns.shape)[:count], after.reshape(columns.shape)[:count]
