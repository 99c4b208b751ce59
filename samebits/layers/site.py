"""`Site`: a place where a recipe can round an activation."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from samebits.layers.quantizer import Buffer, Quantizer
from samebits.quant.format import Encoded, Format, Shape, State, StateMode
from samebits.quant.static import StaticInt


class Site(nnx.Module):
    """A named place on an activation. It rounds the activation if it has a format, and else does nothing.

    A `StaticInt` has a quantizer, whose state is calibrated, learned and saved. Any other format fits its
    state at each call. A layer's input and a tied table's output have `channels`, and can be smoothed.
    """

    stack: Shape = ()
    """The state's first axes, if the site serves a stack of layers."""
    needs_naming = False
    """If set, a format that is not static reaches it only through a rule that spells out its name."""
    can_be_exported = True

    def __init__(self, channels: int | None = None) -> None:
        self.channels = channels
        self.format: Format | None = None
        self.key: Buffer | None = nnx.data(None)
        self.quantizer: Any = nnx.data(None)

    def set_format(self, format: Format | None, mode: StateMode | None = None) -> None:
        """Any earlier state is dropped. To go around the rounding in a copy, call `stop_rounding`."""
        self.format, self.quantizer = format, nnx.data(None)
        self.key = nnx.data(Buffer(jnp.zeros(2, jnp.uint32)) if format and format.stochastic else None)
        if isinstance(format, StaticInt):
            self.quantizer = Quantizer(
                format, mode or "learned", format.unset(self.stack, self.channels or 0)
            )

    @property
    def state(self) -> State:
        """A static site's `scale`, `zero_point` and any `factors`, as a file holds them."""
        return self.quantizer.format.stored(self.quantizer.held_state())

    @property
    def factors(self) -> Array | None:
        """What a smoothed site multiplies its channels by."""
        return self.state["factors"] if isinstance(self.format, StaticInt) and self.format.smooth else None

    @property
    def is_calibrated(self) -> bool:
        return bool(np.all(np.asarray(self.state["scale"]) != 0))

    def update(self, **parts: Any) -> None:
        """Replaces those parts of a static site's state."""
        state = self.state
        new = {name: jnp.asarray(x, jnp.float32).reshape(state[name].shape) for name, x in parts.items()}
        self.quantizer.restart(state | new)

    def layer_paths(self, path: str) -> list[str]:
        """The site's own path, or `path.N` for each layer of a stack."""
        return [f"{path}.{number}" for number in range(math.prod(self.stack))] if self.stack else [path]

    def layer_states(self, path: str) -> dict[str, Encoded]:
        """A static site's format and state, by `layer_paths`."""
        state = jax.tree.map(np.asarray, self.state)
        each = ({name: x[index] for name, x in state.items()} for index in np.ndindex(self.stack))
        return {
            x: Encoded(self.format, None, own) for x, own in zip(self.layer_paths(path), each, strict=True)
        }

    def stop_rounding(self) -> None:
        """In a throwaway copy of a model. The factors stay, since the layer's weights are divided by them."""
        factors = self.factors
        if self.format is not None:
            self.set_format(None)
        if factors is not None:
            self.quantizer = _Multiplied(factors)

    def __call__(self, x: Array) -> Array:
        if self.quantizer is not None:
            return self.quantizer(x.astype(jnp.float32)).astype(x.dtype)
        if self.format is None:
            return x
        wide = x.astype(jnp.float32)
        state = self.format.fit(lax.stop_gradient(wide))
        if self.key is not None:
            state = {**state, "key": self.key[...]}
        return self.format.apply(wide, state).astype(x.dtype)


class NamedSite(Site):
    """A site that a recipe reaches only by name.

    So the wildcards of stored recipes, which were written before it existed, keep their meaning.
    """

    needs_naming = True


def residual_sites(count: int) -> "nnx.List[Site]":
    """A block's sites on the residual stream: one after each of its sums."""
    return nnx.List([NamedSite() for _ in range(count)])


class _Multiplied(nnx.Module):
    def __init__(self, factors: Array) -> None:
        self.factors = Buffer(factors)

    def __call__(self, x: Array) -> Array:
        return x * self.factors[...]
