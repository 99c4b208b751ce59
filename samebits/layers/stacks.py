"""Stacked layers one by one, for work that has to see each matrix alone: calibration and export."""

import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from samebits.layers.flax_weight import FlaxWeight, Layers
from samebits.layers.slots import Slot, slots
from samebits.layers.weight import Weight
from samebits.quant.format import Encoded
from samebits.quant.stacked import stacked

M = TypeVar("M", bound=nnx.Module)


def layer_paths(slot: Slot) -> list[str]:
    """The slot's paths in `unstacked`: one for each layer of a stack, or else its own."""
    if not slot.weight.stack:
        return [slot.path]
    return [f"{slot.path}.{number}" for number in range(math.prod(slot.weight.stack))]


def unstacked(model: M) -> M:
    """A copy with a slot for each layer of a stack, which cannot be called. Without stacks, the model."""
    if not any(slot.weight.stack for slot in slots(model).values()):
        return model
    copy = nnx.clone(model)
    for _, held in list(nnx.iter_modules(copy)):
        if isinstance(held, FlaxWeight) and held.weight.stack:
            held.weight = Layers(_each_layer(Slot("", held.weight)), held.weight.stack)  # type: ignore[assignment]
    return copy


def _each_layer(whole: Slot) -> list[Weight]:
    encoded, values, found = whole.encoded(), whole.weight.unquantized(), []
    for index in np.ndindex(whole.weight.stack):
        slot = Slot("", Weight(whole.shape, whole.kind))
        slot.set_latent(values[index])
        if whole.format is not None and whole.quantizer is not None:
            codes, state = jax.tree.map(lambda x, at=index: x[at], (encoded.codes, encoded.state["each"]))
            slot.set_format(whole.format, whole.quantizer.mode, state)
            slot.pin(Encoded(whole.format, codes, state))
        found.append(slot.weight)
    return found


def restack(model: nnx.Module, copy: nnx.Module) -> None:
    """Gives the model the weights, codes and scales that its `unstacked` copy has by now."""
    if copy is model:
        return
    theirs = slots(copy)
    for slot in slots(model).values():
        if slot.quantizer is None:
            continue
        parts = [theirs[path] for path in layer_paths(slot)]
        encoded = stacked([part.encoded() for part in parts], slot.weight.stack)
        slot.quantizer.restart(encoded.state)
        slot.set_unquantized(jnp.stack([x.weight.unquantized() for x in parts]).reshape(slot.weight.shape))
        slot.pin(encoded)
