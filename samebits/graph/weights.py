"""The tensors that a graph's `weight` nodes refer to."""

import numpy as np
from flax import nnx

from samebits.errors import InputError
from samebits.layers.apply import check_finite
from samebits.layers.slots import plain_parameters, site_states, slots
from samebits.layers.stacks import unstacked
from samebits.quant.format import Encoded, State
from samebits.quant.static import StaticInt


class Weights:
    """A model's tensors by path, as they ship. Each layer of a stack is one."""

    def __init__(self, model: nnx.Module) -> None:
        self.slots, self.plain = slots(unstacked(model)), plain_parameters(model)
        self._sites = site_states(model)

    def site(self, path: str) -> tuple[StaticInt, State]:
        """A static site's format and its state, in float32 arrays."""
        format, state = self._sites[path].format, self._sites[path].state
        assert isinstance(format, StaticInt)
        if not all(np.isfinite(x).all() for x in state.values()):
            raise InputError(f"{path}: its range is not finite; use an earlier checkpoint")
        if state["scale"] == 0:
            raise InputError(
                f"{path}: has no range yet, since that comes from data. Use `samebits quantize` or "
                "`samebits train`, or call `samebits.calibrate` before the export"
            )
        return format, state

    def __getitem__(self, path: str) -> Encoded:
        if path in self.slots:
            encoded = self.slots[path].encoded()
            check_finite(self.slots[path], encoded.decode())
            return encoded
        if np.isnan(values := np.asarray(self.plain[path].get_value(), np.float32)).any():
            raise InputError(f"{path}: the weight is not finite; use an earlier checkpoint")
        return Encoded(None, values)
