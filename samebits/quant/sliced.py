"""Equal runs of output channels, each stored as a tensor of its own."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from samebits import schema
from samebits.errors import InputError, at
from samebits.quant.format import Codes, Format, Shape, State


@dataclasses.dataclass(frozen=True)
class Sliced(Format):
    """Cuts the output channels into `parts` slices, one for each attention head, say, each in `format`.

    Codes and state are those of the slices, stacked along a new first axis.

    >>> from samebits.quant.palette import Palette
    >>> Sliced(Palette(bits=4), parts=2).fit(jnp.ones((8, 8)))["table"].shape
    (2, 1, 16)
    """

    format: Format
    parts: int

    def __post_init__(self) -> None:
        if not isinstance(self.format, Format) or self.format.stochastic:
            raise InputError(f"format is {self.format!r}; it must be a format that rounds deterministically")
        schema.check_positive(self, "parts")
        object.__setattr__(self, "default_state", self.format.default_state)

    def __str__(self) -> str:
        return f"{self.format}, in {self.parts} slices"

    def slice_shape(self, shape: Shape) -> Shape:
        return (shape[0] // self.parts, *shape[1:])

    @property
    def code_bits(self) -> int | None:
        return self.format.code_bits

    def check(self, shape: Shape) -> None:
        if shape[0] % self.parts:
            raise InputError(
                f"{shape[0]} output channels do not divide into {self.parts} slices; "
                f"choose a number of parts that divides {shape[0]}"
            )
        with at(f"each of its {self.parts} slices"):
            self.format.check(self.slice_shape(shape))

    def abstract_state(self, shape: Shape) -> State:
        state = self.format.abstract_state(self.slice_shape(shape))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((self.parts, *x.shape), x.dtype), state)

    def fit(self, w: Array) -> State:
        self.check(w.shape)
        return jax.tree.map(_stack, *map(self.format.fit, jnp.split(w, self.parts)))

    def fit_weighted(self, w: Array, importance: np.ndarray) -> State:
        states = [self.format.fit_weighted(part, importance) for part in jnp.split(w, self.parts)]
        return jax.tree.map(_stack, *states)

    def encode(self, w: Array, state: State) -> Codes:
        return self._each(self.format.encode)(self._split(w), state)

    def decode(self, codes: Codes, state: State) -> Array:
        return jax.lax.collapse(self._each(self.format.decode)(codes, state), 0, 2)

    def apply(self, w: Array, state: State) -> Array:
        return self._each(self.format.apply)(self._split(w), state).reshape(w.shape)

    def learning_units(self, state: State) -> State:
        return self._each(self.format.learning_units)(state)

    def stored(self, state: State) -> State:
        return self._each(self.format.stored)(state)

    def size_in_bits(self, shape: Shape) -> int:
        return self.parts * self.format.size_in_bits(self.slice_shape(shape))

    def inputs_per_group(self, shape: Shape) -> int | None:
        return self.format.inputs_per_group(self.slice_shape(shape))

    def round_column(self, column: Array, index: Array, state: State, shape: Shape) -> Array:
        def round_part(part: Array, state: State) -> Array:
            return self.format.round_column(part, index, state, self.slice_shape(shape))

        return self._each(round_part)(self._split(column), state).ravel()

    def column_rounder(self, state: State, shape: Shape, rows: Array) -> Partial:
        own = self.slice_shape(shape)

        def rounded(rounders: Partial, values: Array, index: Array) -> Array:
            by_slice = self._each(lambda rounder: rounder(values, index))(rounders)
            return by_slice[rows // own[0], jnp.arange(len(rows))]

        return Partial(
            rounded, self._each(lambda s: self.format.column_rounder(s, own, rows % own[0]))(state)
        )

    def _split(self, w: Array) -> Array:
        return w.reshape(self.parts, *self.slice_shape(w.shape))

    def _each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function, axis_size=self.parts)


def _stack(*leaves: Array) -> Array:
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    return jnp.stack(leaves) if traced else jnp.asarray(np.stack(leaves))
