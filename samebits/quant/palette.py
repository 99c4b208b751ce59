"""Indices into a table of float16 values, as Core ML's `constexpr_lut_to_dense` reads them."""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from samebits import schema
from samebits.errors import InputError
from samebits.quant import kmeans
from samebits.quant.exact import round_fp16
from samebits.quant.format import Format, Shape, State, StateMode
from samebits.quant.host import on_host

WIDTHS = (1, 2, 3, 4, 6, 8)
_COMPARED_BITS = 4
"""Up to this width, comparing with every bound is faster than bisection."""
_GRID = 4096


@dataclasses.dataclass(frozen=True)
class Palette(Format):
    """`w = table[index]`, with `2 ** bits` float16 entries fitted by k-means.

    There is one table for the tensor, or one for every `group_size` output channels. Each weight takes the
    nearest entry, and the lower one in a tie. Entries may be in any order and may repeat. Codes are uint8, in
    the weight's shape; the state is `table: [groups, entries]`, which is rounded to float16 at each use.

    >>> w = jnp.array([[-1.0, -0.5, 2.0, 3.0]])
    >>> Palette(bits=1).apply(w, Palette(bits=1).fit(w)).tolist()
    [[-0.75, -0.75, 2.5, 2.5]]
    """

    bits: int = 8
    group_size: int | None = None

    default_state: ClassVar[StateMode] = "learned"

    def __post_init__(self) -> None:
        if self.bits not in WIDTHS:
            raise InputError(f"bits is {self.bits}; a palette has 1, 2, 3, 4, 6 or 8, as Core ML allows")
        schema.check_positive(self, "group_size")

    def __str__(self) -> str:
        return f"palette{self.bits}" + (f" per {self.group_size} channels" if self.group_size else "")

    @property
    def code_bits(self) -> int:
        return self.bits

    def check(self, shape: Shape) -> None:
        if self.group_size and shape[0] % self.group_size:
            raise InputError(
                f"{shape[0]} output channels do not divide into groups of {self.group_size}; "
                f"choose a group size that divides {shape[0]}"
            )

    def abstract_state(self, shape: Shape) -> State:
        groups = shape[0] // self.group_size if self.group_size else 1
        return {"table": jax.ShapeDtypeStruct((groups, 1 << self.bits), jnp.float32)}

    def fit(self, w: Array) -> State:
        return self.fit_weighted(w, None)

    def fit_weighted(self, w: Array, importance: np.ndarray | None) -> State:
        self.check(w.shape)
        table = self.abstract_state(w.shape)["table"]

        def cluster(values: np.ndarray) -> np.ndarray:
            groups = values.reshape(table.shape[0], -1)
            weights = (
                None if importance is None else np.resize(importance / importance.min(), groups.shape[1])
            )
            return np.array([kmeans.centres(group, table.shape[1], weights) for group in groups], np.float32)

        return {"table": on_host(cluster, w, table)}

    def encode(self, w: Array, state: State) -> Array:
        table = round_fp16(state["table"])
        return _nearest(w.astype(jnp.float32).reshape(len(table), -1), table).reshape(w.shape)

    def decode(self, codes: Array, state: State) -> Array:
        table = round_fp16(state["table"])
        return _entries(table, codes.reshape(len(table), -1)).reshape(codes.shape)

    def learning_units(self, state: State) -> State:
        # One unit for a whole table, so that entries near zero move as freely as the others.
        table = state["table"]
        return {"table": jnp.broadcast_to(jnp.abs(table).max(-1, keepdims=True) / 2, table.shape)}

    def stored(self, state: State) -> State:
        return {"table": round_fp16(state["table"])}

    def size_in_bits(self, shape: Shape) -> int:
        return self.bits * math.prod(shape) + 16 * self.abstract_state(shape)["table"].size

    def round_column(self, column: Array, index: Array, state: State, shape: Shape) -> Array:
        return self.decode(self.encode(column, state), state)

    def column_rounder(self, state: State, shape: Shape, rows: Array) -> Partial:
        _, entries, bounds = _cells(round_fp16(state["table"]))
        groups = rows // (self.group_size or shape[0])
        entries, bounds = entries[groups], bounds[groups]
        if self.bits <= _COMPARED_BITS:
            return Partial(lambda bounds, entries, x, _: _compare(x, bounds, entries), bounds.T, entries.T)
        return Partial(
            lambda bounds, entries, x, _: _look_up(entries, _bisect(x[:, None], bounds))[:, 0],
            bounds,
            entries,
        )


def _look_up(tables: Array, indices: Array) -> Array:
    """`tables[g, indices[g, n]]`."""

    def row(table: Array, index: Array) -> Array:
        return table.at[index.astype(jnp.int32)].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.vmap(row)(jnp.asarray(tables), indices)


@jax.custom_jvp
def _entries(tables: Array, codes: Array) -> Array:
    """`_look_up`, with a gradient that suits the device."""
    return _look_up(tables, codes)


@jax.checkpoint
def _selected(tables: Array, codes: Array) -> Array:
    """The gradient of this is a sum. On an accelerator, a scatter into few entries makes all threads wait."""
    numbers = np.arange(tables.shape[1], dtype=codes.dtype)[:, None]
    return jnp.where(codes[:, None] == numbers, tables[..., None], 0).sum(1)


def _by_tables(change: Array, _: Array, tables: Array, codes: Array) -> Array:
    if tables.shape[1] > 1 << _COMPARED_BITS:
        return _look_up(change, codes)
    return lax.platform_dependent(change, codes, cpu=_look_up, default=_selected)


_entries.defjvps(_by_tables, None)


def _ordinal(x: Array) -> Array:
    """An int32 that orders as the float32 does, and that tells -0.0 from 0.0."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _cells(tables: Array) -> tuple[Array, Array, Array]:
    """The entries' ascending order, the entries in it, and the `_ordinal` of each cell's upper end."""
    order = jnp.argsort(_ordinal(tables), axis=-1, stable=True)
    entries = jnp.take_along_axis(tables, order, axis=-1)
    lower, upper = entries[:, :-1], entries[:, 1:]
    return order, entries, jnp.minimum(_ordinal((lower + upper) / 2), _ordinal(upper) - 1)


@jax.jit
def _nearest(w: Array, tables: Array) -> Array:
    """The index of the nearest entry for `w: [groups, n]`."""
    order, _, bounds = _cells(lax.stop_gradient(tables))
    w, order = lax.stop_gradient(w), order.astype(jnp.uint8)
    if tables.shape[1] <= 1 << _COMPARED_BITS:
        return _compare(w, bounds.T[..., None], order.T[..., None])
    return _look_up(order, _bisect(w, bounds))


def _compare(w: Array, bounds: Array, results: Array | np.ndarray) -> Array:
    """`results[cell]`, for `bounds: [cells - 1, ...]` and `results: [cells, ...]` that broadcast to `w`."""
    found, ordinals = jnp.asarray(results[0]), _ordinal(w)
    for bound, result in zip(bounds, results[1:], strict=True):
        found = jnp.where(ordinals > bound, result, found)
    return found


def _bisect(w: Array, bounds: Array) -> Array:
    """The number of the cell of each of `w: [groups, n]`."""
    size = bounds.shape[1] + 1

    def halve(level: Array, rank: Array) -> Array:
        step = (size // 2) >> level
        above = _ordinal(w) > _look_up(bounds, rank + (step - 1))
        return jnp.where(above, rank + step.astype(jnp.uint8), rank)

    levels = np.int32(size.bit_length() - 1)

    def without_a_loop() -> Array:
        # XLA fuses only a few look-ups that depend on each other, so comparisons do the rest.
        compared = max(int(levels) - 2, 0)
        width = size >> compared
        starts = np.arange(0, size, width, dtype=np.uint8)
        rank = jnp.broadcast_to(_compare(w, bounds.T[width - 1 :: width, :, None], starts), w.shape)
        return lax.fori_loop(np.int32(compared), levels, halve, rank, unroll=True)

    def in_a_loop() -> Array:
        """Unrolled, the search is several times slower on a CPU."""
        is_long = w.shape[1] >= 16 * _GRID
        rank, open_levels = _from_a_grid(w, bounds) if is_long else (jnp.zeros(w.shape, jnp.uint8), levels)
        return lax.fori_loop(levels - open_levels, levels, halve, rank)

    return lax.platform_dependent(cpu=in_a_loop, default=without_a_loop)


def _from_a_grid(w: Array, bounds: Array) -> tuple[Array, Array]:
    """Narrows the search with an even grid. Returns where each weight's begins, and how many halvings remain.

    Weights and bounds go through the same rising function, so only bounds at a weight's own point are open.
    """
    ends = lax.bitcast_convert_type(_ordinal(bounds), jnp.float32)  # `_ordinal` is its own inverse.
    low, rate = ends[:, :1], (_GRID - 1) / (ends[:, -1:] - ends[:, :1])

    def point(x: Array) -> Array:
        return jnp.clip((x - low) * rate, 0, _GRID - 1).astype(jnp.int32)

    below = jax.vmap(lambda points: jnp.searchsorted(points, np.arange(_GRID + 1)))(point(ends))
    open_levels = 32 - lax.clz(jnp.diff(below).max())
    starts = jnp.minimum(below, bounds.shape[1] + 1 - (1 << open_levels))
    return _look_up(starts.astype(jnp.uint8), point(w)), open_levels
