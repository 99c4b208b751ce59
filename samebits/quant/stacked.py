"""The weights of equal layers, stacked along first axes as `nnx.vmap` makes them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from samebits.errors import InputError
from samebits.quant.format import Codes, Encoded, Format, Shape, State


@dataclasses.dataclass(frozen=True)
class Stacked(Format):
    """`format` for each layer alone, whose weight has `rank` axes.

    `nnx.scan` cuts the first axis off every array, so each method takes a stack of any depth, or none. The
    state has the layers' states as `each`, and as `stack` zeros whose shape is that of the stack.
    """

    format: Format
    rank: int

    def __post_init__(self) -> None:
        if self.format.stochastic:
            raise InputError(f"stacked layers cannot be rounded stochastically, as {self.format} does")

    def __str__(self) -> str:
        return str(self.format)

    def abstract_state(self, shape: Shape) -> State:
        stack, each = shape[: -self.rank], self.format.abstract_state(shape[-self.rank :])
        each = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*stack, *x.shape), x.dtype), each)
        return {"each": each, "stack": jax.ShapeDtypeStruct(stack, jnp.uint8)}

    def fit(self, w: Array) -> State:
        if w.ndim == self.rank:
            return {"each": self.format.fit(w), "stack": jnp.zeros((), jnp.uint8)}
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(self.fit, w))

    def encode(self, w: Array, state: State) -> Codes:
        return _each(self.format.encode, state)(w, state["each"])

    def decode(self, codes: Codes, state: State) -> Array:
        return _each(self.format.decode, state)(codes, state["each"])

    def apply(self, w: Array, state: State) -> Array:
        return _each(self.format.apply, state)(w, state["each"])

    def learning_units(self, state: State) -> State:
        return {"each": _each(self.format.learning_units, state)(state["each"]), "stack": None}

    def stored(self, state: State) -> State:
        return {**state, "each": _each(self.format.stored, state)(state["each"])}


def _each(function: Callable[..., Any], state: State) -> Callable[..., Any]:
    for size in reversed(state["stack"].shape):
        function = jax.vmap(function, axis_size=size)
    return function


def stacked(layers: list[Encoded], stack: Shape) -> Encoded:
    """The tensor of a whole stack, from those of its layers in row-major order. `stack` may have no axes."""
    if not stack:
        return layers[0]
    if len(formats := {layer.format for layer in layers}) > 1:
        raise InputError("the layers of one stack have different formats")

    def joined(*leaves: Any) -> Any:
        return np.stack(leaves).reshape(*stack, *leaves[0].shape)

    codes, each = jax.tree.map(joined, *((layer.codes, layer.state) for layer in layers))
    if (format := formats.pop()) is None:
        return Encoded(None, codes)
    state = {"each": each, "stack": np.zeros(stack, np.uint8)}
    return Encoded(Stacked(format, layers[0].decode().ndim), codes, state)
