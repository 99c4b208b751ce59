"""Chains: where a channel can be scaled down and its weights scaled up, without changing the result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from samebits.layers.flax_weight import FlaxWeight
from samebits.layers.site import Site
from samebits.layers.weight import Weight


class Chain(NamedTuple):
    """`source` makes the channels that `site` rounds, and that `layers` multiply.

    A source is a norm or a linear layer, with a row of its `weight` and any `bias` for each channel. Without
    one, the site is smoothed, and scales the channels itself.
    """

    site: Site
    layers: Sequence[Any]
    source: Any = None
    rows: np.ndarray | None = None
    """For each channel, the source's row, if that is not the channel's own number."""
    table: Any = None
    """An embedding that is also the head which reads the site. Its smoothed `output` scales the rows back."""

    def sources(self) -> list[Weight]:
        """The weights whose rows make the channels."""
        return [x for name in ("weight", "bias") if (x := getattr(self.source, name, None)) is not None]

    def matrices(self) -> list[Weight]:
        """The weights whose columns read them."""
        tied = [] if self.table is None else [self.table.weight]
        return [x for x in map(matrix_of, self.layers) if x is not None] + tied


def after_norm(norm: Any, *layers: Any) -> Chain:
    """The chain from a norm to the layers that read it.

    One site serves all the layers, so that a runtime rounds their input once.
    """
    return Chain(norm.output, layers, norm)


def between(source: Any, layer: Any, rows: np.ndarray | None = None) -> Chain:
    return Chain(layer.input, [layer], source, rows)


def matrix_of(layer: Any) -> Weight | None:
    """The weight that a linear layer or a convolution multiplies its `input` by, be it ours or Flax's."""
    if isinstance(kernel := getattr(layer, "kernel", None), FlaxWeight):
        return kernel.weight
    weight = getattr(layer, "weight", None)
    return weight if isinstance(weight, Weight) and weight.kind in ("linear", "conv") else None


def products(model: nnx.Module) -> list[Any]:
    """The linear layers and convolutions that have a site on their input."""
    modules = (module for _, module in nnx.iter_modules(model))
    return [x for x in modules if isinstance(getattr(x, "input", None), Site) and matrix_of(x) is not None]


def along_inputs(factors: Any, weight: Weight) -> Any:
    """Reshapes factors `[*stack, in]` so that they broadcast over the weight's input columns."""
    window = len(weight.shape) - len(weight.stack) - 2
    return factors.reshape(*weight.stack, 1, -1, *[1] * window)
