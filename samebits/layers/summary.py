"""A table of a model's weights, with their formats and sizes."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from samebits.layers.slots import outside_slots, sites, slots
from samebits.output import text_table
from samebits.quant.format import Format, Shape
from samebits.quant.half import BFloat16, Float16


@dataclasses.dataclass(frozen=True)
class WeightSummary:
    """One stored tensor. `bits` counts its codes and its scales or tables together."""

    path: str
    shape: Shape
    format: Format | None
    bits: int
    frozen: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Summary:
    """What `samebits.inspect` returns. `print` shows it as a table."""

    weights: tuple[WeightSummary, ...]
    activations: dict[str, Format]
    parameters: int
    """A tied embedding counts once."""

    @property
    def bytes(self) -> int:
        return sum(-(-weight.bits // 8) for weight in self.weights)

    def __str__(self) -> str:
        rows = [["weight", "shape", "format", "bits", ""]]
        for weight in self.weights:
            shape, bits = " x ".join(map(str, weight.shape)), f"{weight.bits / weight.size:.2f}"
            rows.append([weight.path, shape, str(weight.format or "float32"), bits, "frozen" * weight.frozen])
        parts = [text_table(rows)]
        if self.activations:
            formats = [(path, str(format)) for path, format in self.activations.items()]
            parts.append(text_table([("activation", "format"), *formats]))
        total = f"total: {self.parameters:,} parameters, {self.bytes / 1e6:.2f} MB ({self.bytes:,} bytes)"
        encoder = sum(weight.bits for weight in self.weights if weight.path.startswith("encoder.")) // 8
        if 0 < encoder < self.bytes:
            total += f"\nencoder alone: {encoder / 1e6:.2f} MB"
        return "\n\n".join([*parts, total])


def summarize(model: nnx.Module) -> Summary:
    stored = [slot for slot in slots(model).values() if not slot.is_alias]
    weights = [
        WeightSummary(s.path, s.weight.shape, s.format, s.size_in_bits(), s.weight.frozen) for s in stored
    ]
    plain = [
        _plain(path, variable)
        for path, variable in outside_slots(model).items()
        if isinstance(variable, nnx.Param | nnx.BatchStat) and np.size(variable.get_value())
    ]
    return Summary(
        (*weights, *plain),
        {path: site.format for path, site in sites(model).items() if site.format is not None},
        sum(math.prod(slot.weight.shape) for slot in stored if not slot.is_head) + sum(x.size for x in plain),
    )


def _plain(path: str, variable: nnx.Variable[Any]) -> WeightSummary:
    x = jnp.asarray(variable.get_value())
    format = {"float16": Float16(), "bfloat16": BFloat16()}.get(x.dtype.name)
    return WeightSummary(path, x.shape, format, 8 * x.nbytes, not isinstance(variable, nnx.Param))
