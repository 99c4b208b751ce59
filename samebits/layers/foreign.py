"""Slots for the `nnx.Linear`, `nnx.Conv` and `nnx.Embed` layers of a user's own model."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from samebits.layers.weight import Weight
from samebits.quant.format import Shape
from samebits.quant.recipe import Kind

_LAYERS: tuple[tuple[type, str, Kind], ...] = (
    (nnx.Linear, "kernel", "linear"),
    (nnx.Conv, "kernel", "conv"),
    (nnx.Embed, "embedding", "embedding"),
)
_PRODUCTS = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.ConvTranspose, nnx.Embed)


class FlaxWeight(nnx.Module):
    """Stands in for a Flax parameter. The layer reads it with `[...]`, and gets the quantized value.

    Flax keeps kernels as `[*window, in, out]`. The `Weight` inside is `[out, in, *window]`.
    """

    def __init__(self, parameter: nnx.Variable[Any], kind: Kind) -> None:
        value = parameter[...]
        rank = value.ndim
        order = (0, 1) if kind == "embedding" else (rank - 1, rank - 2, *range(rank - 2))
        self.shape: Shape = value.shape
        self.dtype = value.dtype
        self.axes = tuple(np.argsort(order).tolist())
        self.weight = Weight(value.shape, kind, trainable=isinstance(parameter, nnx.Param))
        self.weight.latent.set_value(value.transpose(order).astype(jnp.float32))

    def __getitem__(self, index: Any) -> Array:
        return self.weight().transpose(self.axes).astype(self.dtype)[index]

    def get_value(self) -> Array:
        return self[...]

    @property
    def value(self) -> Array:
        return self[...]


def add_slots(model: nnx.Module) -> None:
    """Gives each plain Flax layer a slot. Layers that shared a parameter share the slot."""
    made: dict[int, tuple[nnx.Variable[Any], FlaxWeight]] = {}
    for _, module in list(nnx.iter_modules(model)):
        for layer, name, kind in _LAYERS:
            if isinstance(module, layer) and isinstance(parameter := getattr(module, name), nnx.Variable):
                if id(parameter) not in made:
                    made[id(parameter)] = parameter, FlaxWeight(parameter, kind)
                setattr(module, name, made[id(parameter)][1])


def set_compute_dtype(model: nnx.Module, dtype: str) -> None:
    """Makes Flax's products and lookups run in `dtype`, where they would have run in float32."""
    for _, module in nnx.iter_modules(model):
        if isinstance(module, _PRODUCTS) and module.dtype in (None, jnp.float32):
            module.dtype = jnp.dtype(dtype)


def sow_inputs(model: nnx.Module) -> None:
    """Makes plain Flax layers call `Weight.sow_input`, through the products that Flax lets one replace.

    It is for a throwaway copy of the model. Grouped convolutions are no single product, and are left out.
    """
    for _, module in nnx.iter_modules(model):
        if isinstance(module, nnx.Linear) and isinstance(module.kernel, FlaxWeight):
            module.dot_general = functools.partial(_sowing_product, module.kernel.weight, module.dot_general)
        elif (
            isinstance(module, nnx.Conv)
            and isinstance(module.kernel, FlaxWeight)
            and module.feature_group_count == 1
        ):
            convolve = module.conv_general_dilated
            module.conv_general_dilated = functools.partial(
                _sowing_convolution, module.kernel.weight, convolve
            )


def _sowing_product(weight: Weight, product: Any, x: Array, *arguments: Any, **options: Any) -> Array:
    weight.sow_input(x)
    return product(x, *arguments, **options)


def _sowing_convolution(
    weight: Weight, convolve: Any, x: Array, kernel: Array, strides: Any, padding: Any, **options: Any
) -> Array:
    geometry = {name: options.get(name) for name in ("lhs_dilation", "rhs_dilation", "dimension_numbers")}
    weight.sow_input(lax.conv_general_dilated_patches(x, kernel.shape[:-2], strides, padding, **geometry))
    return convolve(x, kernel, strides, padding, **options)
