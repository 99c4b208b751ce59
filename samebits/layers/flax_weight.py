"""A `Weight` that stands in for a parameter of one of Flax's own layers."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samebits.layers.weight import Weight
from samebits.quant.format import Shape
from samebits.quant.recipe import Kind


@dataclasses.dataclass(frozen=True)
class Axes:
    """How one layer's parameter, of `shape`, becomes `[out, in, *window]`. The others are the window's axes.

    A stack of layers has more axes in front, which stay there.
    """

    shape: Shape
    outputs: tuple[int, ...]
    inputs: tuple[int, ...]

    @property
    def _order(self) -> tuple[int, ...]:
        named = (*self.outputs, *self.inputs)
        return (*named, *(axis for axis in range(len(self.shape)) if axis not in named))

    @property
    def _merged(self) -> Shape:
        sizes = (math.prod(self.shape[axis] for axis in axes) for axes in (self.outputs, self.inputs))
        return (*sizes, *(self.shape[axis] for axis in self._order[len(self.outputs) + len(self.inputs) :]))

    def to_ours(self, x: Array) -> Array:
        depth = x.ndim - len(self.shape)
        x = x.transpose(*range(depth), *(depth + axis for axis in self._order))
        return x.reshape(*x.shape[:depth], *self._merged)

    def to_flax(self, x: Array) -> Array:
        depth = x.ndim - len(self._merged)
        x = x.reshape(*x.shape[:depth], *(self.shape[axis] for axis in self._order))
        return x.transpose(*range(depth), *(depth + np.argsort(self._order)).tolist())


class FlaxWeight(nnx.Module):
    """A `Weight` in the place of a Flax layer's parameter.

    The layer reads it with `[...]`, and gets the quantized value in its own layout and dtype.
    """

    def __init__(self, parameter: nnx.Variable[Any], kind: Kind, axes: Axes) -> None:
        value = parameter[...]
        self.axes, self.dtype = axes, value.dtype
        self.weight = Weight(value.shape, kind, trainable=isinstance(parameter, nnx.Param))
        self.weight.latent.set_value(axes.to_ours(value).astype(jnp.float32))
        self.weight.stack = value.shape[: value.ndim - len(axes.shape)]

    def __getitem__(self, index: Any) -> Array:
        return self.axes.to_flax(self.weight()).astype(self.dtype)[index]

    def get_value(self) -> Array:
        return self[...]

    @property
    def value(self) -> Array:
        return self[...]

    @property
    def shape(self) -> Shape:
        return (*self.weight.shape[: -len(self.axes._merged)], *self.axes.shape)


class Layers(nnx.Module):
    """Stands in for a stack's weight in a throwaway copy: one for each layer, in row-major order."""

    def __init__(self, each: list[Weight], stack: Shape) -> None:
        self.each, self.stack = nnx.List(each), stack
