"""A copy of a model for running many short passes, which would otherwise round every weight each time."""

from typing import TypeVar

from flax import nnx
from jax import Array

from samebits.layers.quantizer import Buffer
from samebits.layers.slots import slots

M = TypeVar("M", bound=nnx.Module)


class _Decoded(nnx.Module):
    """Stands in for a quantizer, with its result."""

    def __init__(self, value: Array) -> None:
        self.value = Buffer(value)

    def __call__(self, w: Array) -> Array:
        return self.value[...]


def settled(model: M) -> M:
    """The same forward pass, with weights decoded once; sites still round. Do not train or save it."""
    copy = nnx.clone(model)
    for slot in slots(copy).values():
        if slot.quantizer is not None:
            name = "head_quantizer" if slot.is_head else "quantizer"
            setattr(slot.weight, name, _Decoded(slot.quantizer.decoded(slot.weight.unquantized())))
    return copy
