"""A table of a model's weights, with their formats and sizes."""

import dataclasses
import math

from flax import nnx

from samebits.layers.slots import sites, slots
from samebits.output import text_table
from samebits.quant.format import Format, Shape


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
    return Summary(
        tuple(WeightSummary(s.path, s.shape, s.format, s.size_in_bits(), s.weight.frozen) for s in stored),
        {path: site.format for path, site in sites(model).items() if site.format is not None},
        sum(math.prod(slot.shape) for slot in stored if not slot.is_head),
    )
