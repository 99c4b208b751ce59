"""Checks of an export with static activations.

A float's last bit decides the code of a value at a tie, and a flipped code flips others in the next layer. So
`verify` first compares the runtime's outputs strictly, with the rounding taken out on both sides. The check
here then runs the export as it is, under a limit that comes from the model itself.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax import Array

from samebits.layers import foreign
from samebits.layers.slots import slots, static_sites
from samebits.quant.static import ChannelInt
from samebits.targets.base import Check, compare_outputs, relative_l2

_NUDGES = {"onnx": 2.0**-13, "openvino": 2.0**-13, "coreml": 2.0**-9}
"""A relative change of each site's input, well above the runtime's own error, and well below a step."""
_TIMES_NUDGED = 2
_SATURATION = (
    "; on an x86 processor without VNNI, sums saturate unless int8 weights have `reduce_range` or "
    "`unsigned`, as the presets' do"
)


class _Nudged(nnx.Module):
    def __init__(self, quantizer: Any) -> None:
        self.quantizer = quantizer

    def __call__(self, x: Array) -> Array:
        return self.quantizer(x * (1 + _NUDGES[self.quantizer.format.runtime]))


def check_rounded(
    name: str, model: nnx.Module, compute: Callable[[Any], Any], found: Any, least_limit: float
) -> Check:
    """Compares the runtime's outputs with `compute(model)`. Both are arrays, or trees of them."""
    (copy := nnx.clone(model)).eval()
    foreign.widen(copy)
    expected = _joined(compute(copy))
    for site in static_sites(copy).values():
        site.quantizer = _Nudged(site.quantizer)
    limit = max(least_limit, _TIMES_NUDGED * relative_l2(_joined(compute(copy)), expected))
    check = compare_outputs(f"{name}, with rounded activations", _joined(found), expected, limit)
    detail = check.detail + ", which allows for codes that flip at a tie"
    saturates = not check.passed and any(slot.format == ChannelInt() for slot in slots(model).values())
    return dataclasses.replace(check, detail=detail + _SATURATION * saturates)


def _joined(outputs: Any) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(jax.device_get(outputs))])


class Kernels(NamedTuple):
    """How a runtime runs the products of one graph whose inputs and weights are both rounded."""

    runtime: str
    fused: int
    """How many it runs in integers."""
    possible: int
    """How many have two 8-bit operands."""
    others: int
    """How many it has no integer kernel for."""


def check_fusion(graphs: Sequence[Kernels]) -> list[Check]:
    """Passes if the runtime has fused all the products that it can. Without any graphs, there is no check."""
    if not graphs:
        return []
    runtime = graphs[0].runtime
    fused, possible, others = map(sum, zip(*(x[1:] for x in graphs), strict=True))
    detail = f"{runtime} runs {fused} layers in integers, and has kernels for {possible}"
    detail += f"; {others} more run in float on their rounded values" * bool(others)
    return [Check("integer kernels", fused >= possible if possible else None, detail)]
