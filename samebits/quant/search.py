"""Group integers whose scales can be searched for: the ones with the least squared error."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samebits.errors import InputError
from samebits.quant.format import Shape, State
from samebits.quant.integer import GroupInt

_REACHES = np.array([1, 0.85, 0.89, 0.93, 0.965, 1.03, 1.06, 1.1, 1.15, 1.22, 1.35, 1.55], np.float32)
"""Where a group's extreme is tried, as a multiple of the outermost level."""
_MARGINS = np.array(list(itertools.product((0, -0.4, 0.4, 0.9, 1.8), repeat=2)), np.float32)
"""How many steps the least and the largest value of a group are tried outside the levels."""


class SearchedInt(GroupInt):
    """Each of some ranges gives codes, and least squares then gives the best scale and offset for those."""

    searches_scales: ClassVar[bool] = True
    has_offset: ClassVar[bool] = False

    def block_size(self, shape: Shape) -> int:
        """A row has to be a whole number of blocks."""
        return self.inputs_per_group(shape)

    def check(self, shape: Shape) -> None:
        if len(shape) != 2 or shape[1] % self.block_size(shape):
            raise InputError(
                f"{self} takes matrices whose rows are whole blocks of {self.block_size(shape)}, "
                f"not shape {list(shape)}; choose another format"
            )

    @functools.partial(jax.jit, static_argnums=0)
    def fit_weighted(self, w: Array, importance: np.ndarray) -> State:
        weights = jnp.asarray(importance / importance.max(), jnp.float32)
        return self.search(self._split(w.astype(jnp.float32)), self._split(weights[None]))

    def search(self, groups: Array, weights: Array) -> State:
        """The state as stored. `weights` broadcasts to `groups: [out, groups, size]`."""
        return self.stored(self.search_groups(groups, weights))

    def search_groups(self, groups: Array, weights: Array) -> State:
        """For each group, a float32 scale, and an offset if the format has one."""
        if self.has_offset:
            low, high = self.allowed_offset(groups.min(-1)), groups.max(-1)

            def start(trial: Array) -> State:
                scale = (high - low) / (self.code_range[1] + trial.sum())
                return {"scale": scale, "offset": low + trial[0] * scale}

            trials = jnp.asarray(_MARGINS)
        else:
            ends = self.levels(jnp.array(self.code_range, jnp.float32), {})
            extreme = signed_extreme(groups)

            def start(trial: Array) -> State:
                return {"scale": extreme / trial}

            trials = (ends[:, None] * _REACHES).ravel()
        best = self.best_of(trials, lambda x: self._refitted(groups, weights, start(x)), groups, weights)
        return self._refitted(groups, weights, best)

    def allowed_offset(self, offset: Array) -> Array:
        """The nearest offset that the format can hold, but for rounding."""
        return offset

    def best_of(self, trials: Any, make: Callable[[Any], State], groups: Array, weights: Array) -> State:
        """For each group, the best of `make(trial)`. Of equally good ones, the first."""

        def keep_better(best: tuple[State, Array], trial: Any) -> tuple[tuple[State, Array], None]:
            state = make(trial)
            scale, offset = state["scale"][..., None], state.get("offset", jnp.zeros(()))[..., None]
            error = (weights * jnp.square(self._nearest(groups, state) * scale + offset - groups)).sum(-1)
            return jax.tree.map(functools.partial(jnp.where, error < best[1]), (state, error), best), None

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(make, trials[0]))
        return lax.scan(keep_better, (zeros, jnp.full(groups.shape[:2], math.inf)), trials)[0][0]

    def nearest_levels(self, position: Array) -> Array:
        """The level nearest to each `(w - offset) / scale`."""
        low, high = (code - self.zero({}) for code in self.code_range)
        return jnp.clip(jnp.round(position), low, high)

    def _nearest(self, groups: Array, state: State) -> Array:
        inverse = jnp.where(state["scale"] == 0, 0, 1 / state["scale"])[..., None]
        return self.nearest_levels((groups - state.get("offset", jnp.zeros(()))[..., None]) * inverse)

    def _refitted(self, groups: Array, weights: Array, state: State) -> State:
        def mean(x: Array) -> Array:
            return (weights * x).sum(-1) / jnp.broadcast_to(weights, x.shape).sum(-1)

        levels = self._nearest(groups, state)
        square, product = mean(levels * levels), mean(levels * groups)
        if not self.has_offset:
            return {"scale": jnp.where(square > 0, product / square, state["scale"])}
        level, value = mean(levels), mean(groups)
        variance = square - level * level
        scale = jnp.where(variance > 1e-2, (product - level * value) / variance, state["scale"])
        return {"scale": scale, "offset": self.allowed_offset(value - scale * level)}


def signed_extreme(groups: Array) -> Array:
    """The first value of the largest magnitude along the last axis, and 0.0 among zeros of either sign."""
    first = jnp.take_along_axis(groups, jnp.abs(groups).argmax(-1, keepdims=True), axis=-1)[..., 0]
    return jnp.where(first == 0, 0, first)
