"""A model whose weights are decoded once, for passes that would otherwise round every weight each time."""

from collections.abc import Mapping
from typing import TypeVar

from flax import nnx
from jax import Array

from samebits.layers.quantizer import Buffer
from samebits.layers.slots import sites, slots

M = TypeVar("M", bound=nnx.Module)


class _Decoded(nnx.Module):
    """Stands in for a quantizer, with its result."""

    def __init__(self, value: Array) -> None:
        self.value = Buffer(value)

    def __call__(self, w: Array) -> Array:
        return self.value[...]

    decoded = __call__


def dequantized(model: M) -> M:
    """Returns a copy for inference, whose weights are decoded once. Do not train or save it.

    It computes what the model does, and its activations are still rounded.
    """
    copy = nnx.clone(model)
    rounded = {path: slot for path, slot in slots(copy).items() if slot.quantizer is not None}
    substitute(copy, {p: s.quantizer.decoded(s.weight.unquantized()) for p, s in rounded.items()})  # type: ignore[union-attr]
    return copy


def in_float(model: M) -> M:
    """Returns a copy for inference that goes around every quantizer. Do not train or save it."""
    copy = nnx.clone(model)
    substitute(copy, {p: s.weight.unquantized() for p, s in slots(copy).items() if s.quantizer is not None})
    for site in sites(copy).values():
        site.stop_rounding()
    return copy


def substitute(copy: nnx.Module, values: Mapping[str, Array]) -> None:
    """Makes a throwaway copy of a model compute with `values` for those slots."""
    for path, slot in slots(copy).items():
        if path in values:
            setattr(slot.weight, "head_quantizer" if slot.is_head else "quantizer", _Decoded(values[path]))
