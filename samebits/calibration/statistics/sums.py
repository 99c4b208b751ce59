"""Sums of outer products over the positions of many batches.

With `x` a matrix's input and `g` the gradient of its output at one position, the matrix's block of the Fisher
information is taken to be the Kronecker product of the sums of `g g^T / |g|` and of `|g| x x^T`. With
`|g|^2`, a few positions would outweigh the rest. Where they do even so, a lower power of `|g|` is used.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samebits.layers.products import rough_products

_ROWS = 2048
"""Batches are joined until they have this many positions, so that adding to a large sum is worth its time."""
_PANEL = 1024
"""A wider symmetric matrix is computed in four panels, without most of its upper half."""
_MOST_OUTPUTS = 4096
"""The most rows of a matrix whose correlations are measured together."""


class Products(NamedTuple):
    """Sums of outer products with some vectors `x`."""

    panels: list[Array]
    """Those of the sum of `x x^T`, for `symmetric`."""
    others: list[Array | None]
    """The sum of `y x^T`, for each other kind of vector `y`."""


Term = Callable[..., list[list[Any]]]
"""Takes arrays `[positions, ...]`. For each `Products` that is wanted, it gives the `x` and then each `y`."""


class Sum:
    """Adds up a `Term`'s products over batches, each on its own device. It follows `rough_products`."""

    def __init__(self, term: Term) -> None:
        self._term = term
        self._waiting: dict[Any, list[Any]] = {}
        self._totals: dict[Any, list[Products]] = {}

    def add(self, device: Any, *arrays: Any) -> None:
        waiting = self._waiting.setdefault(device, [])
        waiting.append(arrays)
        if sum(x.size // x.shape[-1] for x, *_ in waiting) >= _ROWS:
            self._flush(device)

    def _flush(self, device: Any) -> None:
        total = jax.block_until_ready(self._totals.pop(device, None))
        # On a CPU, XLA transposes several times more slowly if it does anything else in the same program.
        vectors = vectors_of(self._term, self._waiting.pop(device))
        transposed = jax.tree.map(jnp.transpose, vectors)
        if total is None:
            shapes = products_of.eval_shape(transposed, vectors)
            total = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=device), shapes)
        self._totals[device] = added(total, transposed, vectors)

    def total(self, device: Any) -> list[Products]:
        """It can be asked for once."""
        for waiting in list(self._waiting):
            self._flush(waiting)
        parts = (jax.device_put(self._totals.pop(own), device) for own in list(self._totals))
        return functools.reduce(functools.partial(jax.tree.map, jnp.add), parts)


@functools.partial(jax.jit, static_argnums=0)
def vectors_of(term: Term, batches: Sequence[Any]) -> list[list[Any]]:
    def joined(*arrays: Array) -> Array:
        return jnp.concatenate([x.reshape(-1, x.shape[-1]).astype(jnp.float32) for x in arrays])

    dtype = jnp.bfloat16 if rough_products.value else jnp.float32
    return jax.tree.map(lambda x: x.astype(dtype), term(*jax.tree.map(joined, *batches)))


@jax.jit
def products_of(transposed: list[list[Any]], vectors: list[list[Any]]) -> list[Products]:
    product, found = functools.partial(jnp.matmul, preferred_element_type=jnp.float32), []
    for (first, *others), (x, *_) in zip(transposed, vectors, strict=True):
        step = len(first) if len(first) <= _PANEL else -(-len(first) // 4)
        starts = range(0, len(first), step)
        panels = [product(first[start : start + step], x[:, : start + step]) for start in starts]
        found.append(Products(panels, [None if y is None else product(y, x) for y in others]))
    return found


@functools.partial(jax.jit, donate_argnums=0)
def added(total: list[Products], transposed: list[list[Any]], vectors: list[list[Any]]) -> list[Products]:
    return jax.tree.map(jnp.add, total, products_of(transposed, vectors))


def of_inputs(
    weights: Array, own: Sequence[Array | None], wanted: Sequence[Array | None] | None
) -> list[list[Any]]:
    """The `Term` for a matrix's inputs `x`: it sums their products with `x`, `x' - x` and `r' - r`.

    `weights: [positions, 1]` says how much each position counts.

    `own` has the quantized model's `x`, and the residual stream `r` that the product is added to, if any.
    `wanted` has the float model's `x'` and `r'`.
    """
    pairs = zip(own, wanted or (None, None), strict=True)
    vectors = [own[0], *(None if a is None or b is None else b - a for a, b in pairs)]
    return [jax.tree.map(lambda x: x * jnp.sqrt(weights), vectors)]


@functools.cache
def of_outputs(blocks: int, power: float = 1) -> Term:
    """The `Term` for the gradients `g` of a matrix's outputs: it sums `g g^T |g|^(power - 2)`.

    Only `blocks` equal blocks along the diagonal are kept.
    """

    def term(g: Array) -> list[list[Any]]:
        sizes = jnp.linalg.norm(g, axis=-1, keepdims=True)
        factors = lax.rsqrt(sizes) * sizes ** ((power - 1) / 2)
        g = jnp.pad(g * jnp.where(sizes > 1e-30, factors, 0), ((0, 0), (0, -g.shape[1] % blocks)))
        return [[block] for block in jnp.split(g, blocks, axis=1)]

    return term


def output_blocks(height: int, positions: int) -> int:
    """How many blocks a matrix's outputs are measured in. Each has at least two positions for each output."""
    return -(-height // max(min(_MOST_OUTPUTS, positions // 2), 1))


@jax.jit
def norms(g: Array) -> Array:
    """`|g|` at each position."""
    return jnp.linalg.norm(g, axis=-1).ravel()


def effective_count(weights: np.ndarray) -> float:
    """The number of equally weighted positions that would give as precise a mean."""
    return float(1 / np.square(weights / weights.sum()).sum())


@jax.jit
def symmetric(panels: Sequence[Array]) -> Array:
    whole = jnp.zeros((panels[-1].shape[1],) * 2)
    for panel in panels:
        start = panel.shape[1] - len(panel)
        # Fused with what follows, a transposition this large takes XLA minutes to compile for a CPU.
        whole = lax.dynamic_update_slice(whole, lax.optimization_barrier(panel.T), (0, start))
        whole = lax.dynamic_update_slice(whole, panel, (start, 0))
    return whole
