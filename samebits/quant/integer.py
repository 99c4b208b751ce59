"""What all vendors' group integers share: the grouping, the value and the gradient."""

import abc
import functools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from samebits.quant.exact import straight_through
from samebits.quant.format import Format, Shape, State, StateMode


class GroupInt(Format):
    """Integers with one scale for each run of values in a row: `w = (q - zero_point) * scale`.

    A subclass gives one vendor's rounding. Codes have the weight's shape. The state has `scale` and, for
    asymmetric formats, `zero_point`, both `[out, groups]`. A short last group stands alone. Some vendors have
    a float `offset` instead: `w = q * scale + offset`.
    """

    default_state: ClassVar[StateMode] = "learned"

    @property
    @abc.abstractmethod
    def code_range(self) -> tuple[int, int]:
        """The lowest and the highest code."""

    @abc.abstractmethod
    def inputs_per_group(self, shape: Shape) -> int: ...

    @abc.abstractmethod
    def fit_groups(self, groups: Array) -> State:
        """The state for `groups: [out, groups, size]`. A short group is padded with its last value."""

    @abc.abstractmethod
    def round(self, w: Array, state: State) -> Array:
        """Unclipped codes, as floats, under a state that broadcasts to `w`."""

    @abc.abstractmethod
    def stored_scale(self, scale: Array) -> Array:
        """The scale that the runtime multiplies by, as float32, with a straight-through gradient."""

    @property
    def code_bits(self) -> int:
        return (self.code_range[1] - self.code_range[0]).bit_length()

    def zero(self, state: State) -> Array | float:
        """The code of 0.0."""
        return state["zero_point"].astype(jnp.float32) if "zero_point" in state else 0.0

    def levels(self, codes: Array, state: State) -> Array:
        """What the scale multiplies, for codes that are floats."""
        return codes - self.zero(state)

    def group_state(self, state: State) -> State:
        """The state with one entry for each group, for a format that stores it in another way."""
        return state

    @functools.partial(jax.jit, static_argnums=0)
    def fit(self, w: Array) -> State:
        return self.fit_groups(self._split(w.astype(jnp.float32)))

    def encode(self, w: Array, state: State) -> Array:
        codes = self._codes(self._split(w), self._per_group(state))
        return _join(codes, w.shape).astype(jnp.int8 if self.code_range[0] < 0 else jnp.uint8)

    def decode(self, codes: Array, state: State) -> Array:
        return _join(
            self._values(self._split(codes).astype(jnp.float32), self._per_group(state)), codes.shape
        )

    def apply(self, w: Array, state: State) -> Array:
        """The LSQ gradient (Esser et al., 2020), without its constant factor.

        For `w` it is 1, or 0 where the code is clipped. For the scale it is the rounding error in steps,
        or `q - zero_point` where the code is clipped.
        """
        groups, state = self._split(w), self._per_group(state)
        held_groups, held = lax.stop_gradient((groups, state))
        rounded = self.round(held_groups, held)
        codes = jnp.clip(rounded, *self.code_range)
        free = rounded == codes
        position = (held_groups - held.get("offset", 0)) / jnp.where(held["scale"] == 0, 1, held["scale"])
        slope = self.levels(codes, held) - jnp.where(free, position, 0)
        surrogate = jnp.where(free, groups, state.get("offset", 0)) + slope * state["scale"]
        return _join(straight_through(self._values(codes, held), surrogate), w.shape)

    def stored(self, state: State) -> State:
        return {name: x if name == "zero_point" else self.stored_scale(x) for name, x in state.items()}

    def round_column(self, column: Array, index: Array, state: State, shape: Shape) -> Array:
        return self._round_column(self.inputs_per_group(shape), self.group_state(state), column, index)

    def column_rounder(self, state: State, shape: Shape, rows: Array) -> Partial:
        own = jax.tree.map(lambda x: jnp.asarray(x)[rows], self.group_state(state))
        return Partial(functools.partial(self._round_column, self.inputs_per_group(shape)), own)

    def _round_column(self, size: int, group_state: State, column: Array, index: Array) -> Array:
        return self.rounded(column, jax.tree.map(lambda x: x[:, index // size], group_state))

    def rounded(self, w: Array, group_state: State) -> Array:
        """`decode(encode(w))`, under entries of `group_state` that broadcast to `w`."""
        return self._values(self._codes(w, group_state), group_state)

    def nearby(self, state: State, stretch: Array, shift: Array) -> State:
        """A state whose steps are about `stretch` times as large.

        With an offset, the middle of its range also moves by about `shift` steps. Arrays that do not have an
        entry for each group stay as they are.
        """
        moved = {"scale": state["scale"] * stretch}
        if "offset" in state:
            middle = sum(self.code_range) / 2
            moved["offset"] = state["offset"] + state["scale"] * (middle * (1 - stretch) + shift)
        return self.stored(state | moved)

    def _codes(self, w: Array, state: State) -> Array:
        return jnp.clip(self.round(w, state), *self.code_range)

    def _values(self, codes: Array, state: State) -> Array:
        # Rounding can leave -0.0, which an integer code cannot be.
        steps = self.levels(codes, state).astype(jnp.int32).astype(jnp.float32)
        values = steps * self.stored_scale(state["scale"])
        if "offset" not in state:
            return values
        # The selection changes no value. It keeps the product and the sum from fusing into one rounding.
        return jnp.where(jnp.isnan(values), steps + jnp.nan, values) + self.stored_scale(state["offset"])

    def _per_group(self, state: State) -> State:
        return jax.tree.map(lambda x: x[..., None], self.group_state(state))

    def _split(self, w: Array) -> Array:
        size = self.inputs_per_group(w.shape)
        rows = w.reshape(w.shape[0], -1)
        if short := -rows.shape[1] % size:
            rows = jnp.pad(rows, ((0, 0), (0, short)), mode="edge")
        return rows.reshape(w.shape[0], -1, size)


def _join(groups: Array, shape: Shape) -> Array:
    return groups.reshape(shape[0], -1)[:, : math.prod(shape[1:])].reshape(shape)
