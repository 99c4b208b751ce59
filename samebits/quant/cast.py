"""What d-Matrix's formats share. They are casts: a runtime applies them to float32 tensors at each call."""

import dataclasses
import functools
import math
import typing
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samebits.errors import InputError, suggest
from samebits.quant.exact import straight_through
from samebits.quant.format import Codes, Format, Shape, State, StateMode

Rounding = Literal["nearest", "stochastic", "up", "down"]
ROUNDINGS: tuple[Rounding, ...] = typing.get_args(Rounding)


class Cast(Format):
    """A format whose state follows from the tensor and is never learned.

    The gradient is the identity, also for values that are clamped or flushed. `str` gives the vendor's name.
    """

    default_state: ClassVar[StateMode] = "refit"

    def cast(self, x: Array, key: Array | None = None) -> Array:
        """`x`, rounded, as float32. Stochastic rounding needs a `jax.random.key`."""
        x = jnp.asarray(x, jnp.float32)
        state = self.fit(lax.stop_gradient(x))
        if self.stochastic:
            if key is None:
                raise InputError(f"{self} rounds stochastically; pass a key")
            state["key"] = jax.random.key_data(key)
        return self.apply(x, state)

    def fit(self, w: Array) -> State:
        return {"key": jnp.zeros(2, jnp.uint32)} if self.stochastic else {}

    @functools.partial(jax.jit, static_argnums=0)
    def apply(self, w: Array, state: State) -> Array:
        held, state = lax.stop_gradient((w, state))
        return straight_through(self.decode(self.encode(held, state), state).astype(w.dtype), w)

    def learning_units(self, state: State) -> State:
        return jax.tree.map(lambda _: None, state)

    def round_column(self, column: Array, index: Array, state: State, shape: Shape) -> Array:
        state = branch(state, index)
        return self.decode(self.encode(column, state), state)


@dataclasses.dataclass(frozen=True)
class Same(Cast):
    """`SAME`, the identity. It keeps a tied head float where the table has a format."""

    def __str__(self) -> str:
        return "SAME"

    def encode(self, w: Array, state: State) -> Array:
        return w

    def decode(self, codes: Array, state: State) -> Array:
        return codes


@dataclasses.dataclass(frozen=True)
class Chained(Cast):
    """A weight that is stored in one format and converted to another for computing."""

    storage: Format
    compute: Format

    def __post_init__(self) -> None:
        if self.storage.stochastic or self.compute.stochastic:
            raise InputError(f"{self}: stochastic rounding is not implemented together with a storage format")

    def __str__(self) -> str:
        return f"{self.storage}, then {self.compute}"

    def check(self, shape: Shape) -> None:
        self.storage.check(shape)
        self.compute.check(shape)

    def fit(self, w: Array) -> State:
        storage = self.storage.fit(w)
        return {"storage": storage, "compute": self.compute.fit(self.storage.apply(w, storage))}

    def encode(self, w: Array, state: State) -> Codes:
        return self.compute.encode(self.storage.apply(w, state["storage"]), state["compute"])

    def decode(self, codes: Codes, state: State) -> Array:
        return self.compute.decode(codes, state["compute"])

    def size_in_bits(self, shape: Shape) -> int:
        return self.storage.size_in_bits(shape)

    def inputs_per_group(self, shape: Shape) -> int | None:
        sizes = [size for part in (self.storage, self.compute) if (size := part.inputs_per_group(shape))]
        return math.lcm(*sizes) if sizes else None

    def round_column(self, column: Array, index: Array, state: State, shape: Shape) -> Array:
        stored = self.storage.round_column(column, index, state["storage"], shape)
        return self.compute.round_column(stored, index, state["compute"], shape)


_cast = jax.jit(Cast.cast, static_argnums=0)


def recast(format: Cast, values: np.ndarray) -> np.ndarray:
    """What a runtime makes of stored values. It is compiled once for each format and shape."""
    return np.asarray(_cast(format, values, jax.random.key(0)))


def branch(state: State, index: Array | int) -> State:
    """The state with a key of its own, if it has a key."""
    if "key" not in state:
        return state
    return {**state, "key": jax.random.key_data(jax.random.fold_in(key_of(state), index))}


def key_of(state: State) -> Array:
    return jax.random.wrap_key_data(state["key"])


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(jnp.asarray(x, jnp.float32), jnp.uint32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def round_fraction(bits: Array, kept: int, rounding: Rounding, state: State) -> Array:
    """Rounds the magnitude of float32 patterns to `kept` fraction bits. `up` also moves exact values."""
    dropped = 23 - kept
    low = jnp.uint32((1 << dropped) - 1)
    if rounding == "nearest":
        bits += (low >> 1) + ((bits >> dropped) & 1)
    elif rounding == "stochastic":
        bits += jax.random.bits(key_of(state), bits.shape, jnp.uint32) & low
    elif rounding == "up":
        bits += low + 1
    return bits & ~low


def check_range(name: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise InputError(f"{name} is {value}; it must be from {low} to {high}")


def check_rounding(rounding: str, allowed: tuple[Rounding, ...] = ROUNDINGS) -> None:
    if rounding not in allowed:
        raise InputError(f"this format has no rounding {rounding!r}; {suggest(rounding, allowed)}")


def flags(rounding: Rounding, **switches: bool) -> str:
    """The end of a vendor's name, such as `(C_N)`: a letter for each switch that is on, then the rounding."""
    letters = "".join(letter if on else "_" for letter, on in switches.items())
    return f"({letters}{rounding[0].upper()})"
