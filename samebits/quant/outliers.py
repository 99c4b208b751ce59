"""A tensor's largest weights, kept beside another format as sparse float16 values."""

import dataclasses
import math
from collections.abc import Callable
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from samebits.errors import InputError
from samebits.quant.exact import fp16_bits, from_fp16_bits, straight_through
from samebits.quant.format import Codes, Format, Shape, State
from samebits.quant.host import on_host


@dataclasses.dataclass(frozen=True)
class Outliers(Format):
    """`w = dense + sparse`: the sum of a tensor in the format `dense` and a few float16 values.

    A fit picks the `ceil(fraction * n)` largest magnitudes, the first ones in a tie, and fits `dense` with
    zeros in their places. The places then stay. A sparse value is the weight less the dense part under it.

    The state has the ascending flat `positions` and, as `beneath`, what the dense part encodes at each.
    They and the `sparse` codes have `capacity(shape)` items, a few more than a fit uses, since files break
    ties in other ways. Unused positions lie past the end of the tensor.

    >>> from samebits.quant.palette import Palette
    >>> w, format = jnp.array([[0.0, 1.0, 1.0, 50.0]]), Outliers(Palette(bits=1), fraction=0.25)
    >>> format.apply(w, format.fit(w)).tolist()
    [[0.0, 1.0, 1.0, 50.0]]
    """

    dense: Format
    fraction: float = 0.01

    def __post_init__(self) -> None:
        if not isinstance(self.dense, Format) or self.dense.stochastic:
            raise InputError(f"dense is {self.dense!r}; it must be a format that rounds deterministically")
        if not 0 < self.fraction <= 1:
            raise InputError(f"fraction is {self.fraction}; it must be above 0 and at most 1")
        object.__setattr__(self, "default_state", self.dense.default_state)

    def __str__(self) -> str:
        return f"{self.dense} + {100 * self.fraction:g}% outliers"

    def count(self, shape: Shape) -> int:
        """How many outliers a fit picks."""
        # In floats, 0.07 * 100 is above 7.
        return math.ceil(Fraction(str(self.fraction)) * math.prod(shape))

    def capacity(self, shape: Shape) -> int:
        return self.count(shape) * 9 // 8 + 8

    def padded(self, positions: np.ndarray, shape: Shape) -> np.ndarray:
        """The state's `positions`, for outliers at these ascending flat positions."""
        unused = math.prod(shape) + np.arange(self.capacity(shape) - len(positions))
        return np.concatenate([positions, unused]).astype(np.int32)

    @property
    def code_bits(self) -> int | None:
        return self.dense.code_bits

    def check(self, shape: Shape) -> None:
        self.dense.check(shape)

    def abstract_state(self, shape: Shape) -> State:
        return {
            "dense": self.dense.abstract_state(shape),
            "positions": jax.ShapeDtypeStruct((self.capacity(shape),), jnp.int32),
            "beneath": jax.ShapeDtypeStruct((self.capacity(shape),), jnp.float32),
        }

    def fit(self, w: Array) -> State:
        return self._fit(w, self.dense.fit)

    def fit_weighted(self, w: Array, importance: np.ndarray) -> State:
        return self._fit(w, lambda dense: self.dense.fit_weighted(dense, importance))

    def _fit(self, w: Array, fit_dense: Callable[[Array], State]) -> State:
        def pick(values: np.ndarray) -> np.ndarray:
            return self.padded(_largest(values, self.count(values.shape)), values.shape)

        positions = on_host(pick, w, jax.ShapeDtypeStruct((self.capacity(w.shape),), jnp.int32))
        beneath = jnp.asarray(np.zeros(positions.shape, np.float32))
        dense = fit_dense(_put(w, positions, beneath))
        return {"dense": dense, "positions": positions, "beneath": beneath}

    def encode(self, w: Array, state: State) -> Codes:
        positions = state["positions"]
        dense = self.dense.encode(_put(w, positions, state["beneath"]), state["dense"])
        under = _take(self.dense.decode(dense, state["dense"]), positions)
        return {"dense": dense, "sparse": _sparse(_take(w, positions), under)}

    def decode(self, codes: Codes, state: State) -> Array:
        dense, positions = self.dense.decode(codes["dense"], state["dense"]), state["positions"]
        return _put(dense, positions, _take(dense, positions) + from_fp16_bits(codes["sparse"]))

    def apply(self, w: Array, state: State) -> Array:
        """An outlier's gradient goes to its weight alone: the sparse part undoes any move of the dense."""
        positions = state["positions"]
        dense = self.dense.apply(_put(w, positions, lax.stop_gradient(state["beneath"])), state["dense"])
        outliers, under = _take(w, positions), _take(lax.stop_gradient(dense), positions)
        return _put(dense, positions, straight_through(_rounded(outliers, under), outliers))

    def learning_units(self, state: State) -> State:
        return {"dense": self.dense.learning_units(state["dense"]), "positions": None, "beneath": None}

    def stored(self, state: State) -> State:
        return {"dense": self.dense.stored(state["dense"]), "positions": state["positions"]}

    def size_in_bits(self, shape: Shape) -> int:
        """With the positions as a mask of one bit for each weight."""
        return self.dense.size_in_bits(shape) + math.prod(shape) + 16 * self.count(shape)

    def inputs_per_group(self, shape: Shape) -> int | None:
        return self.dense.inputs_per_group(shape)

    def round_column(self, column: Array, index: Array, state: State, shape: Shape) -> Array:
        return self.column_rounder(state, shape, jnp.arange(shape[0]))(column, index)

    def column_rounder(self, state: State, shape: Shape, rows: Array) -> Partial:
        # By column, what lies beneath each outlier of these rows, and NaN in every other place.
        beneath = (
            _put(jnp.full(shape, jnp.nan), state["positions"], state["beneath"]).reshape(shape[0], -1)[rows].T
        )

        def rounded(beneath: Array, round_dense: Partial, values: Array, index: Array) -> Array:
            is_dense = jnp.isnan(under := beneath[index])
            dense = round_dense(jnp.where(is_dense, values, under), index)
            return jnp.where(is_dense, dense, _rounded(values, lax.optimization_barrier(dense)))

        return Partial(rounded, beneath, self.dense.column_rounder(state["dense"], shape, rows))


def _largest(w: np.ndarray, count: int) -> np.ndarray:
    # Without its sign, a float's pattern orders as its magnitude does, NaN included.
    sizes = w.ravel().view(np.int32) & 0x7FFFFFFF
    least = np.partition(sizes, -count)[-count]
    chosen = np.flatnonzero(sizes >= least)
    tied = np.flatnonzero(sizes[chosen] == least)
    return np.delete(chosen, tied[len(tied) - (len(chosen) - count) :])


def _sparse(outliers: Array, under: Array) -> Array:
    return fp16_bits(outliers - under)


def _rounded(outliers: Array, under: Array) -> Array:
    return under + from_fp16_bits(_sparse(outliers, under))


def _take(w: Array, positions: Array) -> Array:
    taken = jnp.ravel(w).at[positions].get(mode="fill", fill_value=0, unique_indices=True)
    # The barrier keeps a scaled integer's product from fusing with the sums that follow.
    return lax.optimization_barrier(taken.astype(jnp.float32))


@jax.jit
def _put(w: Array, positions: Array, values: Array) -> Array:
    flat = w.ravel().at[positions].set(values.astype(w.dtype), mode="drop", unique_indices=True)
    return flat.reshape(w.shape)
