"""Scales and tables that suit the cost of an error in each column."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from samebits.quant.format import Format, State

_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.5)


def fit(format: Format, w: Array, alone: np.ndarray, compensated: np.ndarray) -> State:
    """The state under which plain rounding has the least weighted error.

    An error in each column costs `alone`, or `compensated` after later columns have made up for it. Each
    group tries ranges narrower than its extremes. A format without groups fits itself.
    """
    size = format.inputs_per_group(w.shape)
    if size is None:
        # Measured on Whisper, tables do better with the plain energies, and clipping with the other.
        return format.fit_weighted(w, alone)
    if format.searches_scales:
        return format.fit_weighted(w, compensated)
    errors = [_group_errors(format, size, w, format.fit(w * shrink), compensated) for shrink in _SHRINKS]
    return format.fit(_shrunk(size, w, errors))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _group_errors(format: Format, size: int, w: Array, state: State, importance: Array) -> Array:
    error = jnp.square(format.decode(format.encode(w, state), state) - w).reshape(len(w), -1) * importance
    return jnp.pad(error, ((0, 0), (0, -error.shape[1] % size))).reshape(len(w), -1, size).sum(-1)


@functools.partial(jax.jit, static_argnums=0)
def _shrunk(size: int, w: Array, errors: list[Array]) -> Array:
    best = jnp.array(_SHRINKS)[jnp.stack(errors).argmin(0)]
    return w * jnp.repeat(best, size, axis=1)[:, : w[0].size].reshape(w.shape)
