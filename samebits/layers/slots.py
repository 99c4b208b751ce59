"""A model's weights and sites by path: listing them, reading what ships, and putting a file's values in."""

import dataclasses
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samebits.errors import InputError
from samebits.layers.flax_weight import FlaxWeight, Layers
from samebits.layers.placement import place, to_host
from samebits.layers.quantizer import Quantizer
from samebits.layers.site import Site
from samebits.layers.variables import dotted, variables
from samebits.layers.weight import Weight
from samebits.quant.format import Encoded, Format, Shape, State, StateMode, same_bits
from samebits.quant.half import Unrounded
from samebits.quant.recipe import Kind
from samebits.quant.stacked import Stacked
from samebits.quant.static import StaticInt


@dataclasses.dataclass(frozen=True)
class Slot:
    """One use of a `Weight`. A tied embedding has a second slot, with `is_head` set, for the output head."""

    path: str
    weight: Weight
    is_head: bool = False

    @property
    def shape(self) -> Shape:
        """Of one layer, if the weight is a stack."""
        return self.weight.shape[len(self.weight.stack) :]

    @property
    def kind(self) -> Kind:
        return "linear" if self.is_head else self.weight.kind

    @property
    def quantizer(self) -> Quantizer | None:
        return self.weight.head_quantizer if self.is_head else self.weight.quantizer

    @property
    def format(self) -> Format | None:
        if self.quantizer is None or self.is_float_head:
            return None
        format = self.quantizer.format
        return format.format if isinstance(format, Stacked) else format

    def for_whole(self, format: Format) -> Format:
        """What stores the whole weight, if each layer has that format."""
        return Stacked(format, len(self.shape)) if self.weight.stack else format

    @property
    def is_float_head(self) -> bool:
        """Whether this is a tied head that uses the float weight, of which the table has a rounded copy."""
        return self.quantizer is not None and isinstance(self.quantizer.format, Unrounded)

    @property
    def is_alias(self) -> bool:
        """Whether this is a tied head without a format, which uses the table's values and stores nothing."""
        return self.is_head and self.quantizer is None

    def size_in_bits(self) -> int:
        if self.format is not None:
            return math.prod(self.weight.stack) * self.format.size_in_bits(self.shape)
        return 0 if self.is_alias else 32 * math.prod(self.weight.shape)

    def encoded(self) -> Encoded:
        """The codes and the state that the forward pass uses. Nothing is fitted again."""
        quantizer = self.weight.quantizer if self.is_alias else self.quantizer
        w = self.weight.unquantized()
        return Encoded(None, to_host(w)) if quantizer is None or self.is_float_head else quantizer.encoded(w)

    def value(self) -> np.ndarray:
        """The float32 values that the forward pass uses, after any fold."""
        return self.encoded().decode()

    def checkpoint_value(self) -> np.ndarray:
        """`value` as an upstream checkpoint holds it, before the fold."""
        if self.weight.fold is None:
            return self.value()
        if self.quantizer is None or self.weight.fold.invert is None:
            return to_host(self.weight.parameter())
        return np.asarray(self.weight.fold.invert(jnp.asarray(self.value())))

    def set_latent(self, values: np.ndarray | Array) -> None:
        """Sets the parameter, as an upstream checkpoint holds it."""
        if values.shape != self.weight.shape:
            raise InputError(
                f"{self.path}: has shape {list(values.shape)}, not the model's {list(self.weight.shape)}"
            )
        wide = values.astype(np.float32)  # A copy, for NumPy arrays: JAX may go on using their memory.
        self.weight.latent.set_value(place(wide))
        if self.weight.adapter is not None:
            self.weight.adapter.clear()

    def set_unquantized(self, values: np.ndarray | Array) -> None:
        """Sets the parameter so that the quantizer sees `values`."""
        if self.weight.gain is not None:
            self.weight.gain.set_value(jnp.ones(self.weight.gain.get_value().shape, jnp.float32))
        if (invert := None if self.weight.fold is None else self.weight.fold.invert) is None:
            self.weight.fold = None
        self.set_latent(values if invert is None else invert(jnp.asarray(values)))

    def set_format(self, format: Format, mode: StateMode, state: State) -> None:
        quantizer = Quantizer(self.for_whole(format), mode, state, trainable=not self.weight.frozen)
        if self.is_head:
            self.weight.head_quantizer = quantizer
        else:
            self.weight.quantizer = quantizer

    def adopt(self, encoded: Encoded) -> None:
        """Takes a file's tensor, in the slot's own format, so that `encoded()` gives it back unchanged."""
        if self.quantizer is not None:
            self.quantizer.restart(encoded.state)
        if not self.is_head:
            self.set_unquantized(encoded.decode())
        if self.quantizer is not None:
            self.pin(encoded)

    def pin(self, encoded: Encoded) -> None:
        """Makes the slot encode as given, moving only latent values that would round another way here."""
        quantizer = self.quantizer
        assert quantizer is not None
        found = self.encoded()
        if same_bits((found.codes, found.state), (encoded.codes, encoded.state)):
            return
        if not same_bits(found.state, encoded.state):
            quantizer.restart(encoded.state)
            quantizer.mode = "fixed" if quantizer.mode == "refit" else quantizer.mode
            found = self.encoded()
        wanted = encoded.decode()
        if (moved := found.decode() != wanted).any():
            self.set_unquantized(np.where(moved, wanted, self.weight.unquantized()))
        quantizer.keep(encoded.codes)
        if not same_bits(self.encoded().codes, encoded.codes):
            raise InputError(
                f"{self.path}: its stored values do not survive {self.format}; is the file damaged?"
            )


def slots(model: nnx.Module) -> dict[str, Slot]:
    """Every weight by its path, with layers in numerical order."""
    found: dict[str, Slot] = {}
    modules = dict(nnx.iter_modules(model))
    for parts in sorted(modules, key=lambda parts: [f"{p:08}" if isinstance(p, int) else p for p in parts]):
        weight = modules[parts]
        if isinstance(weight, Weight):
            if isinstance(modules.get(parts[:-2]), Layers):
                parts = (*parts[:-3], parts[-1])
            elif isinstance(modules.get(parts[:-1]), FlaxWeight):
                parts = parts[:-1]
            path = dotted(parts)
            found[path] = Slot(path, weight)
            if weight.tied_as:
                found[weight.tied_as] = Slot(weight.tied_as, weight, is_head=True)
    return found


def sites(model: nnx.Module) -> dict[str, Site]:
    """Every activation site by its path."""
    return {dotted(parts): module for parts, module in nnx.iter_modules(model) if isinstance(module, Site)}


def static_sites(model: nnx.Module) -> dict[str, Site]:
    """The sites whose formats have a fixed range, by path."""
    return {path: site for path, site in sites(model).items() if isinstance(site.format, StaticInt)}


def site_states(model: nnx.Module) -> dict[str, Encoded]:
    """The format and the state of each static site, or of each of its layers."""
    return {k: x for path, site in static_sites(model).items() for k, x in site.layer_states(path).items()}


def uncalibrated(model: nnx.Module) -> list[str]:
    """The static sites that have no range yet."""
    return [path for path, site in static_sites(model).items() if not site.is_calibrated]


def outside_slots(model: nnx.Module) -> dict[str, nnx.Variable[Any]]:
    """The variables that belong to no slot or site, by path: the biases and norms of Flax's layers, say."""
    owners = (module for _, module in nnx.iter_modules(model) if isinstance(module, Weight | Site))
    inside = {id(v) for owner in owners for v in variables(owner).values()}
    return {path: variable for path, variable in variables(model).items() if id(variable) not in inside}


def plain_parameters(model: nnx.Module) -> dict[str, nnx.Variable[Any]]:
    """The variables of `outside_slots` that an export stores by their paths. Others become constants."""
    found = outside_slots(model).items()
    return {
        path: v for path, v in found if str(getattr(v.get_value(), "dtype", "")) in ("float32", "bfloat16")
    }


def initialize(model: nnx.Module, seed: int) -> None:
    """Gives every weight its starting values, which depend only on the seed and the path."""
    for path, slot in slots(model).items():
        if not slot.is_head:
            generator = np.random.default_rng([seed, zlib.crc32(path.encode())])
            slot.set_latent(slot.weight.init(generator, slot.shape))


def reseed(model: nnx.Module, key: Array) -> None:
    """Gives each stochastic format a new random key. In a loop of your own, call it before each step.

    Args:
        model: A quantized model, which is changed in place.
        key: A JAX key, from which each format's own is derived.
    """
    for parts, module in nnx.iter_modules(model):
        if isinstance(module, Site | Quantizer) and module.key is not None:
            own = jax.random.fold_in(key, zlib.crc32(dotted(parts).encode()) >> 1)
            module.key.set_value(jax.random.key_data(own))
