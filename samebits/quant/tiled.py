"""A matrix whose file has its columns in another order, so that its blocks hold other weights."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from samebits import schema
from samebits.errors import InputError
from samebits.quant.format import Codes, Format, Shape, State


def tile(x: Any, groups: int, repeats: int, axis: int = -1) -> Any:
    """Along an axis of `groups * repeats` equal runs: each group's first run, then the second, and so on.

    >>> tile(np.arange(6), groups=2, repeats=3).tolist()
    [0, 3, 1, 4, 2, 5]
    """
    axis %= x.ndim
    runs = x.reshape(*x.shape[:axis], groups, repeats, -1, *x.shape[axis + 1 :])
    return runs.swapaxes(axis, axis + 1).reshape(x.shape)


@dataclasses.dataclass(frozen=True)
class Tiled(Format):
    """`format`, on columns that are put in the order of `tile` first. Codes and state are in that order.

    llama.cpp orders a delta layer's value heads so. `groups` is the number of key heads, and `repeats` that
    of the value heads for each.

    >>> from samebits.quant.ggml import Q4_K
    >>> Tiled(Q4_K(), groups=2, repeats=2).fit(jnp.ones((8, 512)))["scale"].shape
    (8, 2)
    """

    format: Format
    groups: int
    repeats: int

    def __post_init__(self) -> None:
        if not isinstance(self.format, Format) or self.format.stochastic:
            raise InputError(f"format is {self.format!r}; it must be a format that rounds deterministically")
        schema.check_positive(self, "groups", "repeats")
        for name in ("default_state", "searches_scales", "exact_fit"):
            object.__setattr__(self, name, getattr(self.format, name))

    def __str__(self) -> str:
        return f"{self.format}, tiled"

    def _tiled(self, x: Any) -> Any:
        return tile(x, self.groups, self.repeats)

    def _untiled(self, x: Any) -> Any:
        return tile(x, self.repeats, self.groups)

    def check(self, shape: Shape) -> None:
        if len(shape) != 2 or shape[1] % (self.groups * self.repeats):
            raise InputError(f"shape {list(shape)} is not a matrix whose columns make equal runs")
        self.format.check(shape)

    def abstract_state(self, shape: Shape) -> State:
        return self.format.abstract_state(shape)

    def fit(self, w: Array) -> State:
        return self.format.fit(self._tiled(w))

    def fit_weighted(self, w: Array, importance: np.ndarray) -> State:
        return self.format.fit_weighted(self._tiled(w), self._tiled(importance))

    def encode(self, w: Array, state: State) -> Codes:
        return self.format.encode(self._tiled(w), state)

    def decode(self, codes: Codes, state: State) -> Array:
        return self._untiled(self.format.decode(codes, state))

    def apply(self, w: Array, state: State) -> Array:
        return self._untiled(self.format.apply(self._tiled(w), state))

    def learning_units(self, state: State) -> State:
        return self.format.learning_units(state)

    def stored(self, state: State) -> State:
        return self.format.stored(state)

    def size_in_bits(self, shape: Shape) -> int:
        return self.format.size_in_bits(shape)

    def inputs_per_group(self, shape: Shape) -> int | None:
        """Calibration's own search would cut the groups from the columns in their first order."""
        return self.format.inputs_per_group(shape) if self.searches_scales else None

    def round_column(self, column: Array, index: Array, state: State, shape: Shape) -> Array:
        return self.column_rounder(state, shape, jnp.arange(shape[0]))(column, index)

    def column_rounder(self, state: State, shape: Shape, rows: Array) -> Partial:
        return Partial(
            lambda rounder, places, values, index: rounder(values, places[index]),
            self.format.column_rounder(state, shape, rows),
            self._untiled(jnp.arange(shape[1])),
        )
