"""A format together with its state, as a module."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from samebits.quant import format as formats
from samebits.quant.exact import floor_power_of_two, straight_through
from samebits.quant.format import Codes, Encoded, Format, State, StateMode


class Buffer(nnx.Variable[Any]):
    """An array that no optimizer changes."""


class StateOffset(nnx.Param[Any]):
    """How far a learned scale or table has moved from its start, relative to its size."""


class Quantizer(nnx.Module):
    """Holds a format's state and applies the format.

    Learned state is `start + unit * offset`, and only the offset is a parameter. It starts at zero, so
    imported state stays exact; any learning rate is a relative one; and weight decay pulls it back to the
    start. The unit is a power of two, so the sum is the same with and without a fused multiply-add.

    In the mode `tuned`, codes are chosen under the start and decoded under the learned state. A scale can
    then move without flipping a code, and its gradient is exact.
    """

    def __init__(self, format: Format, mode: StateMode, state: State, *, trainable: bool = True) -> None:
        self.format = format
        self.mode = mode
        leaves = jax.tree.leaves(state)
        self.structure: Any = jax.tree.structure(state)
        self.start = nnx.List([Buffer(_on_device(leaf)) for leaf in leaves])
        self.offsets: nnx.Dict[StateOffset] = nnx.Dict()
        if mode in ("learned", "tuned") and trainable:
            units = jax.eval_shape(format.learning_units, state)
            for index, unit in enumerate(self.structure.flatten_up_to(units)):  # type: ignore[attr-defined]
                if unit is not None:
                    self.offsets[str(index)] = StateOffset(jnp.asarray(np.zeros(leaves[index].shape, "f4")))
        self.key = nnx.data(Buffer(jnp.zeros(2, jnp.uint32)) if format.stochastic else None)
        # A file's codes, where other codes with the same values would be chosen. They last until training.
        self.kept: nnx.List[Buffer] | None = nnx.data(None)

    def state(self, w: Array) -> State:
        """The state that the forward pass uses for `w`."""
        return self._keyed(
            self.format.fit(lax.stop_gradient(w)) if self.mode == "refit" else self.held_state()
        )

    def _keyed(self, state: State) -> State:
        return state if self.key is None else {**state, "key": self.key[...]}

    def _start_state(self) -> State:
        return self._keyed(self.structure.unflatten([buffer[...] for buffer in self.start]))

    def held_state(self) -> State:
        leaves = [buffer[...] for buffer in self.start]
        if len(self.offsets):
            units = self.structure.flatten_up_to(self.format.learning_units(self.structure.unflatten(leaves)))
            for name, offset in self.offsets.items():
                index = int(name)
                leaves[index] = _moved(leaves[index], units[index], offset[...])
        return self.structure.unflatten(leaves)

    def __call__(self, w: Array) -> Array:
        if self.mode != "tuned":
            return self.format.apply(w, self.state(w))
        start = self._start_state()
        value = self.format.decode(self.format.encode(lax.stop_gradient(w), start), self.state(w))
        return straight_through(value, value + self.format.apply(w, start))

    def _encode(self, w: Array) -> tuple[Codes, State]:
        state = self.state(w)
        return formats.encode(self.format, w, self._start_state() if self.mode == "tuned" else state), state

    def decoded(self, w: Array) -> Array:
        """The value of a call, without its gradient, and as fast outside `jit` as inside.

        A weight that is its own value, as an imported one is, is not held twice.
        """
        value = formats.decode(self.format, *self._encode(w))
        return w if not isinstance(value, jax.core.Tracer) and _same_floats(value, w) else value

    def codes_and_state(self, w: Array) -> tuple[Codes, State]:
        """What a file stores for `w`, on the devices that hold `w`."""
        codes, state = self._encode(w)
        if self.kept is not None:
            kept = jax.tree.unflatten(jax.tree.structure(codes), [buffer[...] for buffer in self.kept])
            if jnp.array_equal(*(formats.decode(self.format, c, state) for c in (kept, codes))):
                codes = kept
        return codes, state

    def encoded(self, w: Array) -> Encoded:
        return Encoded(self.format, *jax.tree.map(np.asarray, self.codes_and_state(w)))

    def restart(self, state: State) -> None:
        """Makes `state` the new start."""
        for buffer, leaf in zip(self.start, self.structure.flatten_up_to(state), strict=True):
            buffer.set_value(jnp.asarray(leaf))
        for offset in self.offsets.values():
            offset.set_value(jnp.asarray(np.zeros(offset.shape, "f4")))
        self.kept = nnx.data(None)

    def keep(self, codes: Codes) -> None:
        self.kept = nnx.List([Buffer(jnp.asarray(leaf)) for leaf in jax.tree.leaves(codes)])


@jax.jit
def _same_floats(a: Array, b: Array) -> Array:
    return (lax.bitcast_convert_type(a, jnp.uint32) == lax.bitcast_convert_type(b, jnp.uint32)).all()


def _on_device(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jnp.asarray(leaf)


@jax.jit
def _moved(start: Array, unit: Array, offset: Array) -> Array:
    moved = (start + floor_power_of_two(unit) * offset).astype(start.dtype)
    return straight_through(jnp.where(offset == 0, start, moved), moved)  # -0.0 stays -0.0
