"""Slots and sites for Flax's own layers, in a user's own model."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from samebits.layers.flax_weight import Axes, FlaxWeight
from samebits.layers.site import Site
from samebits.layers.variables import dotted, variables
from samebits.layers.weight import Fold, Weight
from samebits.quant.recipe import Kind

_PRODUCTS = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.ConvTranspose, nnx.Embed)
_LATER = (nnx.LinearGeneral, nnx.Einsum, nnx.ConvTranspose)
"""The layers that had no slots before format version 3."""
_STAYS_PLAIN = "_samebits_stays_plain"


class Unreachable(NamedTuple):
    """A kernel that cannot have a slot."""

    kind: Kind
    reason: str


def layers(model: nnx.Module) -> Iterator[tuple[str, Any, str]]:
    """Each layer with a kernel or a table: that parameter's path, the layer, and its name for it."""
    for parts, module in list(nnx.iter_modules(model)):
        if isinstance(module, _PRODUCTS):
            name = "embedding" if isinstance(module, nnx.Embed) else "kernel"
            yield dotted((*parts, name)), module, name


def _layout(layer: Any) -> tuple[Kind, Axes]:
    """Axes that a kernel shares with the batch, as a set of experts does, count among its outputs."""
    if isinstance(layer, nnx.Embed):
        return "embedding", Axes((layer.num_embeddings, layer.features), (0,), (1,))
    if isinstance(layer, nnx.Linear):
        return "linear", Axes((layer.in_features, layer.out_features), (1,), (0,))
    if isinstance(layer, nnx.Conv | nnx.ConvTranspose):
        last, turned = len(layer.kernel_shape) - 1, getattr(layer, "transpose_kernel", False)
        return "conv", Axes(tuple(layer.kernel_shape), (last - turned,), (last - (not turned),))
    if isinstance(layer, nnx.LinearGeneral):
        shape = (*layer.batch_axis.values(), *layer.in_features, *layer.out_features)
        inputs = tuple(range(len(layer.batch_axis), len(shape) - len(layer.out_features)))
    else:
        shape, (_, own, result) = tuple(layer.kernel_shape), layer.einsum_str.replace("->", ",").split(",")
        inputs = tuple(axis for axis, letter in enumerate(_spelled(own, len(shape))) if letter not in result)
    return "linear", Axes(shape, tuple(axis for axis in range(len(shape)) if axis not in inputs), inputs)


def add_slots(model: nnx.Module) -> dict[str, Unreachable]:
    """Gives each layer a slot and two sites, `input` and `output`. Returns the kernels that can have no slot.

    Layers that shared a parameter share the slot.
    """
    norms = [x for _, x in nnx.iter_modules(model) if isinstance(x, nnx.WeightNorm | nnx.SpectralNorm)]
    norm_of = {id(layer): norm for norm in norms for _, layer, _ in layers(norm)}
    made: dict[int, tuple[nnx.Variable[Any], FlaxWeight]] = {}
    unreachable = {}
    for path, layer, name in layers(model):
        if not isinstance(parameter := getattr(layer, name), nnx.Variable) or hasattr(layer, _STAYS_PLAIN):
            continue
        (kind, axes), norm = _layout(layer), norm_of.get(id(layer))
        if reason := _obstacle(layer, parameter, axes, norm):
            unreachable[path] = Unreachable(kind, reason)
            continue
        if id(parameter) not in made:
            made[id(parameter)] = parameter, FlaxWeight(parameter, kind, axes)
        setattr(layer, name, made[id(parameter)][1])
        if isinstance(norm, nnx.WeightNorm):
            layer.kernel.weight.fold = _take_over(norm, axes)
        if not hasattr(layer, "input") and not hasattr(layer, "output"):
            _add_sites(layer, getattr(layer, name).weight)
    return unreachable


def _add_sites(layer: Any, weight: Weight) -> None:
    layer.output = Site()
    layer.output.stack = weight.stack
    if weight.kind != "embedding":
        is_dense = getattr(layer, "feature_group_count", 1) == 1 and not isinstance(layer, nnx.Einsum)
        layer.input = Site(weight.shape[len(weight.stack) + 1] if is_dense else None)
        layer.input.stack = weight.stack


def _obstacle(layer: Any, parameter: nnx.Variable[Any], axes: Axes, norm: Any) -> str | None:
    if parameter.shape[-len(axes.shape) :] != axes.shape:
        return f"has shape {list(parameter.shape)}, which does not end in its layer's {list(axes.shape)}"
    if isinstance(norm, nnx.SpectralNorm):
        return "is rewritten at each call by nnx.SpectralNorm"
    if norm is None:
        return None
    own = nnx.to_flat_state(nnx.state(norm.layer_instance))
    normalized = [path for path, x in own if norm.variable_filter(path, x)]
    if norm.layer_instance is not layer or normalized != [("kernel",)] or parameter.shape != axes.shape:
        return "is under an nnx.WeightNorm that covers more than one kernel"
    return None


@dataclasses.dataclass(frozen=True)
class _Normalized:
    """What `nnx.WeightNorm` does to a kernel, on our layout of it."""

    axes: Axes
    features: tuple[int, ...]
    scales: tuple[float, ...] | None
    epsilon: float

    def __call__(self, w: Array) -> Array:
        kernel = self.axes.to_flax(w)
        summed = tuple(axis for axis in range(kernel.ndim) if axis not in self.features)
        factors = lax.rsqrt(jnp.square(kernel).sum(summed, keepdims=True) + self.epsilon)
        scales = 1 if self.scales is None else np.float32(self.scales).reshape(factors.shape)  # type: ignore[arg-type]
        return self.axes.to_ours(kernel * factors * scales)


def _take_over(norm: nnx.WeightNorm, axes: Axes) -> Fold:
    """Switches the wrapper off, which would rewrite every variable of the slot, and returns its work."""
    features = tuple(int(axis) % len(axes.shape) for axis in np.ravel(norm.feature_axes))
    scales = None if norm.scales is None else tuple(np.ravel(norm.scales["kernel",]).tolist())
    norm.variable_filter, norm.scales = nnx.Nothing(), nnx.data(None)
    return Fold(_Normalized(axes, features, scales, norm.epsilon), None)


def use_sites(model: nnx.Module) -> None:
    """Makes the layers whose sites have a format call them. Such a layer becomes a subclass of its class."""
    for _, layer, _ in layers(model):
        own = [site for _, site in nnx.iter_children(layer) if isinstance(site, Site)]
        plain = vars(type(layer)).get("plain_class", type(layer))
        object.__setattr__(layer, "__class__", _rounding(plain) if any(x.format for x in own) else plain)


@functools.cache
def _rounding(plain: Any) -> type:
    @functools.wraps(plain.__call__)
    def call(self: Any, inputs: Array, *arguments: Any, **options: Any) -> Array:
        if hasattr(self, "input"):  # Its blocks run along what the product sums over, as in a runtime.
            inputs = as_rows(self.input, inputs, summed_axes(self, inputs.ndim))
        return self.output(plain.__call__(self, inputs, *arguments, **options))

    return type(plain)(plain.__name__, (plain,), {"__call__": call, "plain_class": plain})


def _spelled(subscripts: str, rank: int) -> str:
    """An operand's subscripts with a character for each axis: a dot for each that `...` stands for."""
    return subscripts.replace("...", "." * (rank - len(subscripts) + 3))


def einsum_axes(letters: Iterable[str], subscripts: str, rank: int) -> list[int]:
    """The axes that have those letters, in an array of that rank."""
    return list(map(_spelled(subscripts, rank).index, letters))


def summed_axes(layer: Any, rank: int) -> Sequence[int]:
    """The axes of a layer's input that meet its kernel's inputs, in their order."""
    if isinstance(layer, nnx.LinearGeneral):
        return sorted(axis % rank for axis in layer.axis)
    if not isinstance(layer, nnx.Einsum):
        return [-1]
    given, own, result = layer.einsum_str.replace("->", ",").split(",")
    return einsum_axes((x for x in own if x in given and x not in result), given, rank)


def as_rows(function: Callable[[Array], Array], x: Array, axes: Sequence[int]) -> Array:
    """Applies `function` to `x` with those axes merged into a last one, and puts them back."""
    last = range(-len(axes), 0)
    moved = jnp.moveaxis(x, axes, last)
    return jnp.moveaxis(function(lax.collapse(moved, x.ndim - len(axes))).reshape(moved.shape), last, axes)


def keep_as_stored(model: nnx.Module, plain: Collection[str] | None = None) -> None:
    """Leaves the later kinds of layer without slots, as an earlier release stored them.

    That is for those whose kernels are at the `plain` paths, or else for all. It lasts until `release`.
    """
    release(model)
    for path, layer, _ in layers(model):
        if isinstance(layer, _LATER) and (plain is None or path in plain):
            setattr(layer, _STAYS_PLAIN, True)
            if isinstance(held := layer.kernel, FlaxWeight):
                layer.kernel = nnx.Param(held.axes.to_flax(held.weight.unquantized()).astype(held.dtype))
                for name, child in list(nnx.iter_children(layer)):
                    if isinstance(child, Site):
                        delattr(layer, str(name))


def release(model: nnx.Module) -> None:
    """Ends `keep_as_stored`, so that a new recipe reaches every layer."""
    for _, layer, _ in layers(model):
        if hasattr(layer, _STAYS_PLAIN):
            delattr(layer, _STAYS_PLAIN)


def has_all_slots(model: nnx.Module) -> bool:
    return not any(hasattr(layer, _STAYS_PLAIN) for _, layer, _ in layers(model))


def set_compute_dtype(model: nnx.Module, dtype: str) -> None:
    """Makes Flax's products and lookups run in `dtype`, where they would have run in float32."""
    for _, layer, _ in layers(model):
        if layer.dtype in (None, jnp.float32):
            layer.dtype = jnp.dtype(dtype)


def widen(copy: nnx.Module) -> None:
    """Makes the bfloat16 modules and variables of a throwaway copy float32, as an export has them."""
    for _, module in nnx.iter_modules(copy):
        for name in ("dtype", "param_dtype"):
            if getattr(module, name, None) in (jnp.bfloat16, "bfloat16"):
                setattr(module, name, jnp.dtype(jnp.float32))
    for variable in variables(copy).values():
        if getattr(variable.get_value(), "dtype", None) == jnp.bfloat16:
            variable.set_value(variable.get_value().astype(jnp.float32))
