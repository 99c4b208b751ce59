"""The tensors that a graph's `weight` nodes refer to."""

import numpy as np
from flax import nnx

from samebits.errors import InputError
from samebits.layers.apply import check_finite
from samebits.layers.slots import plain_parameters, slots
from samebits.layers.stacks import unstacked
from samebits.quant.format import Encoded


class Weights:
    """A model's tensors by path, as they ship. Each layer of a stack is one."""

    def __init__(self, model: nnx.Module) -> None:
        self.slots, self.plain = slots(unstacked(model)), plain_parameters(model)

    def __getitem__(self, path: str) -> Encoded:
        if path in self.slots:
            encoded = self.slots[path].encoded()
            check_finite(self.slots[path], encoded.decode())
            return encoded
        if np.isnan(values := np.asarray(self.plain[path].get_value(), np.float32)).any():
            raise InputError(f"{path}: the weight is not finite; use an earlier checkpoint")
        return Encoded(None, values)
