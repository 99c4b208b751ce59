"""The tensors that a graph's `weight` nodes refer to."""

from typing import Any

import numpy as np
from flax import nnx

from samebits.errors import InputError
from samebits.layers.apply import check_finite
from samebits.layers.slots import slots
from samebits.layers.variables import variables
from samebits.quant.format import Encoded


def plain_parameters(model: nnx.Module) -> dict[str, nnx.Variable[Any]]:
    """The float32 variables outside any slot, by path: the biases and norms of Flax's own layers, say."""
    inside = {id(v) for slot in slots(model).values() for v in variables(slot.weight).values()}
    return {
        path: variable
        for path, variable in variables(model).items()
        if id(variable) not in inside and getattr(variable.get_value(), "dtype", None) == np.float32
    }


class Weights:
    """A model's tensors by path, as they ship."""

    def __init__(self, model: nnx.Module) -> None:
        self.slots, self.plain = slots(model), plain_parameters(model)

    def __getitem__(self, path: str) -> Encoded:
        if path in self.slots:
            encoded = self.slots[path].encoded()
            check_finite(self.slots[path], encoded.decode())
            return encoded
        if np.isnan(values := np.asarray(self.plain[path].get_value())).any():
            raise InputError(f"{path}: the weight is not finite; use an earlier checkpoint")
        return Encoded(None, values)
