"""The quadratic forms in which a matrix's error is measured, and their factorization."""

import functools
import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from samebits.errors import RunError

_log = logging.getLogger(__name__)

INPUT_DAMPING, OUTPUT_DAMPING = 0.01, 0.1
_SHRINKAGE = 0.5
"""The diagonal grows by this times the dimensions for each position, since chance correlations do too."""


class Factored(NamedTuple):
    """A Hessian with its entries in some `order`, as `L^T D L` for a unit lower triangle `L`.

    Given the errors of the entries before it, entry `j` does best to move by `L[j] @ errors`. The factors of
    a block-diagonal Hessian have a first axis more.
    """

    order: Array
    lower: Array
    pivots: Array
    """The diagonal of `D`: what an error costs after the later entries have made up for it."""

    @property
    def costs(self) -> np.ndarray:
        """The pivots, in the entries' own order."""
        return np.take_along_axis(np.asarray(self.pivots), np.argsort(self.order), -1).ravel()

    def matrix(self) -> Array:
        """The Hessian itself, in the entries' own order."""
        return _multiplied_out(self)

    def solve(self, rows: Array) -> Array:
        """`rows` times the Hessian's inverse."""
        return _solved(self, rows)


class Hessian(NamedTuple):
    """A mean of outer products over `positions` vectors, and the ridge that is added to it."""

    total: Array
    positions: float
    damping: float
    """Relative to the mean of the diagonal. It keeps a solution near its start where the data says little."""

    def _ridge(self, times: float = 1) -> tuple[float, float]:
        return self.damping * times, _SHRINKAGE * self.total.shape[-1] / self.positions

    @property
    def diagonal(self) -> np.ndarray:
        return np.asarray(_diagonal(self.total, *self._ridge()))

    def damped(self) -> Array:
        return jnp.fill_diagonal(self.total, self.diagonal, inplace=False)

    def factored(self, group: int = 1) -> Factored:
        """With the largest diagonal entries first, but each run of `group` entries stays together."""
        for times in (1, 10, 100):
            found = factor(self.total, *self._ridge(times), group)
            if np.isfinite(found.pivots).all():
                if times > 1:
                    _log.warning("A layer's statistics are nearly singular, so they are damped more.")
                return found
        raise RunError("a layer's statistics are too large to be factorized in float32")


class Spectrum(NamedTuple):
    """A Hessian as `S V diag(values) V^T S`, where `S = diag(sizes)` has the roots of its diagonal."""

    sizes: Array
    values: Array
    vectors: Array
    transposed: Array


@jax.jit
def spectrum(hessian: Array) -> Spectrum:
    """Computes the `Spectrum` of one matrix, or of each block along the first axis."""
    if hessian.ndim > 2:
        return lax.map(spectrum, hessian)
    sizes = jnp.sqrt(jnp.diag(hessian))
    values, vectors = jnp.linalg.eigh(hessian / sizes / sizes[:, None], symmetrize_input=False)
    return Spectrum(sizes, values.clip(0), vectors, lax.optimization_barrier(vectors).T)


@jax.jit
def _multiplied_out(hessian: Factored) -> Array:
    if hessian.order.ndim > 1:
        return lax.map(_multiplied_out, hessian)
    root = (hessian.lower * jnp.sqrt(hessian.pivots)[:, None]).T[jnp.argsort(hessian.order)]
    return root @ root.T


@jax.jit
def _diagonal(total: Array, damping: float, shrinkage: float) -> Array:
    energies = jnp.diagonal(total, axis1=-2, axis2=-1)
    return (1 + shrinkage) * energies + jnp.where(energies.any(), damping * energies.mean(), 1)


@functools.partial(jax.jit, static_argnums=3)
def factor(total: Array, damping: float, shrinkage: float, group: int) -> Factored:
    def of_block(block: tuple[Array, Array]) -> Factored:
        total, diagonal = block
        groups = diagonal.reshape(-1, group)
        first = jnp.argsort(-groups.mean(1), stable=True)
        order = (group * first[:, None] + jnp.argsort(-groups[first], axis=1, stable=True)).ravel()
        back = order[::-1]
        ascending = jnp.where(jnp.eye(len(total), dtype=bool), diagonal[back], total[back].T[back])
        root = lax.linalg.cholesky(ascending, symmetrize_input=False)
        roots = jnp.diag(root)
        return Factored(order, (root / roots).T[::-1, ::-1], jnp.square(roots[::-1]))

    blocks = total, _diagonal(total, damping, shrinkage)
    return of_block(blocks) if total.ndim == 2 else lax.map(of_block, blocks)


@jax.jit
def _solved(hessian: Factored, rows: Array) -> Array:
    divide = functools.partial(solve_triangular, hessian.lower, lower=True, unit_diagonal=True)
    return divide(divide(rows.T[hessian.order], trans="T") / hessian.pivots[:, None])[
        jnp.argsort(hessian.order)
    ].T
