"""The interface of a number format, and a tensor held in one."""

import abc
import dataclasses
import functools
import importlib
import math
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from samebits import schema
from samebits.errors import InputError, suggest
from samebits.quant.exact import straight_through

Shape = tuple[int, ...]
State = Any
"""Scales, zero points, tables or masks: a pytree of arrays whose shapes follow from the weight's shape."""
Codes = Any
"""What is stored for each weight: an array, or a pytree of arrays."""
StateMode = Literal["fixed", "learned", "tuned", "refit"]


class Format(abc.ABC):
    """A way to store a tensor. Subclass it as a frozen dataclass and write `fit`, `encode` and `decode`.

    Training computes with `decode(encode(w))`, and export writes that same `encode`. Weights are float32
    and have their output channels first: `[out, in]` or `[out, in, *kernel]`. With the state held, encoding
    a decoded value has to give that value again. The other methods have working defaults.
    """

    default_state: ClassVar[StateMode] = "fixed"
    """What happens to the state in training, where a rule does not say."""
    searches_scales: ClassVar[bool] = False
    """Whether `fit_weighted` searches for each group's scale, so that calibration need not."""
    exact_fit: ClassVar[bool] = True
    """Whether `fit` gives the same bits on every device. A search sums in the device's own order."""

    @abc.abstractmethod
    def fit(self, w: Array) -> State:
        """The state for `w`. It has to be traceable only for activations and under `state="refit"`."""

    @abc.abstractmethod
    def encode(self, w: Array, state: State) -> Codes:
        """The codes of `w` under that state."""

    @abc.abstractmethod
    def decode(self, codes: Codes, state: State) -> Array:
        """The values that the codes stand for."""

    def apply(self, w: Array, state: State) -> Array:
        """The training value. Its gradient is the identity for `w`, and `decode`'s own for the state."""
        value = self.decode(self.encode(*lax.stop_gradient((w, state))), state).astype(w.dtype)
        return straight_through(value, w + value)

    def fit_weighted(self, w: Array, importance: np.ndarray) -> State:
        """`fit`, where an error in each column of `w`, as `[out, -1]`, costs its positive `importance`."""
        return self.fit(w)

    def check(self, shape: Shape) -> None:  # noqa: B027
        """Raises `InputError` if a tensor of this shape cannot be stored."""

    def abstract_state(self, shape: Shape) -> State:
        """The structure, shapes and dtypes of the state."""
        try:
            return jax.eval_shape(self.fit, jax.ShapeDtypeStruct(shape, jnp.float32))
        except jax.errors.JAXTypeError:
            sample = jnp.linspace(-1, 1, math.prod(shape), dtype=jnp.float32).reshape(shape)
            return jax.eval_shape(lambda state: state, self.fit(sample))

    def learning_units(self, state: State) -> State:
        """For each array of the state, the size against which it is learned, or None if it is not learned."""
        return jax.tree.map(lambda x: jnp.abs(x) if jnp.issubdtype(x.dtype, jnp.floating) else None, state)

    def stored(self, state: State) -> State:
        """The state as a file holds it, where that is narrower than the state that picks the codes."""
        return state

    def size_in_bits(self, shape: Shape) -> int:
        """The size of the codes and the state in a file."""
        state = self.abstract_state(shape)
        codes = jax.eval_shape(self.encode, jax.ShapeDtypeStruct(shape, jnp.float32), state)
        return sum(8 * x.size * x.dtype.itemsize for x in jax.tree.leaves((codes, state)))

    def inputs_per_group(self, shape: Shape) -> int | None:
        """How many consecutive values of a row share a scale, or None if the format has no such groups."""
        return None

    def round_column(self, column: Array, index: Array, state: State, shape: Shape) -> Array:
        """The decoded value of `column: [out]`, standing at `index` in the weight flattened to `[out, -1]`.

        Calibration calls it once for each column, so override it with something faster.
        """
        w = jnp.zeros((shape[0], math.prod(shape[1:])), column.dtype).at[:, index].set(column)
        return self.decode(self.encode(w.reshape(shape), state), state).reshape(w.shape)[:, index]

    def column_rounder(self, state: State, shape: Shape, rows: Array) -> Partial:
        """`round_column` for only these `rows`, as a function of their values and the column's index.

        Calibration rounds some rows at a time. Override it to prepare, once, what all the columns share.
        """

        def rounded(state: State, values: Array, index: Array) -> Array:
            column = jnp.zeros(shape[0], values.dtype).at[rows].set(values)
            return self.round_column(column, index, state, shape)[rows]

        return Partial(rounded, state)

    @property
    def code_bits(self) -> int | None:
        """The width of a code that picks one of a few levels, or None if the format has no such codes."""
        return None

    @property
    def stochastic(self) -> bool:
        """Whether `encode` draws from `state["key"]`, the uint32 `[2]` data of a key that the slot sets."""
        return False

    def to_data(self) -> dict[str, Any]:
        if not dataclasses.is_dataclass(self):
            if vars(self):
                raise InputError(f"{type(self).__name__} cannot be saved; make it a frozen dataclass")
            return {"type": _name(type(self))}
        return {"type": _name(type(self)), **schema.plain_fields(self)}

    @classmethod
    def from_data(cls, data: Any) -> "Format":
        """Reads `{"type": name, **fields}`. It finds a user's class if that is defined, and imports none."""
        fields = dict(data) if isinstance(data, Mapping) else {"type": data}
        if "type" not in fields:
            raise InputError("a format needs a `type`, as in {type: NNCFInt, bits: 4}")
        kind = _find(str(fields.pop("type")))
        return schema.build(kind, fields) if dataclasses.is_dataclass(kind) else kind()


def _name(kind: type) -> str:
    return kind.__name__ if kind.__module__.startswith("samebits.") else f"{kind.__module__}.{kind.__name__}"


def _descendants(kind: type[Format]) -> Iterator[type[Format]]:
    for child in kind.__subclasses__():
        if not child.__abstractmethods__:
            yield child
        yield from _descendants(child)


def _find(name: str) -> type[Format]:
    for module in pkgutil.iter_modules(importlib.import_module("samebits.quant").__path__):
        importlib.import_module(f"samebits.quant.{module.name}")
    known = {_name(kind): kind for kind in _descendants(Format)}  # type: ignore[type-abstract]
    # A script is `__main__` when it is run and has another name when it is imported.
    outside = {kind.__name__: kind for full, kind in known.items() if "." in full}
    if kind := known.get(name) or outside.get(name.rpartition(".")[2]):
        return kind
    if "." in name:
        raise InputError(f"the format {name} is not defined; import the module that defines it first")
    raise InputError(f"unknown format {name!r}; {suggest(name, known)}")


@functools.partial(jax.jit, static_argnums=0)
def encode(format: Format, w: Array, state: State) -> Codes:
    """`format.encode`, compiled once for each format and shape."""
    return format.encode(w, state)


@functools.partial(jax.jit, static_argnums=0)
def decode(format: Format, codes: Codes, state: State) -> Array:
    """`format.decode` as float32, compiled once for each format and shape."""
    return format.decode(codes, state).astype(jnp.float32)


def same_bits(a: Any, b: Any) -> bool:
    """Whether two pytrees of arrays have the same shapes, dtypes and bytes."""
    left, right = (list(map(np.asarray, jax.tree.leaves(tree))) for tree in (a, b))
    return len(left) == len(right) and all(
        x.shape == y.shape and x.dtype == y.dtype and x.tobytes() == y.tobytes()
        for x, y in zip(left, right, strict=True)
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Encoded:
    """A tensor as it ships, in NumPy arrays. Without a format, `codes` are the float32 values."""

    format: Format | None
    codes: Codes
    state: State = None

    def decode(self) -> np.ndarray:
        if self.format is None:
            return np.asarray(self.codes, np.float32)
        return np.asarray(decode(self.format, self.codes, self.state))


def are_copies(a: Encoded, b: Encoded) -> bool:
    return a.format == b.format and same_bits((a.codes, a.state), (b.codes, b.state))
