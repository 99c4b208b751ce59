"""`inspect`: each weight's shape, format and size."""

import dataclasses
import math

from flax import nnx

from samebits import files
from samebits.api.quantize import RecipeLike, resolve
from samebits.layers.apply import apply_recipe
from samebits.layers.slots import sites, slots
from samebits.quant.format import Format, Shape
from samebits.storage.loading import load


@dataclasses.dataclass(frozen=True)
class WeightSummary:
    path: str
    shape: Shape
    format: Format | None
    bits: int
    """Of the codes and the state together."""
    frozen: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Summary:
    weights: tuple[WeightSummary, ...]
    activations: dict[str, Format]
    parameters: int
    """A tied embedding counts once."""

    @property
    def bytes(self) -> int:
        return sum(-(-weight.bits // 8) for weight in self.weights)


def inspect(model: nnx.Module | files.PathLike, *, recipe: RecipeLike | None = None) -> Summary:
    """What a model stores, and which of its activations are quantized: as it is, or under `recipe`."""
    model = model if isinstance(model, nnx.Module) else load(model)
    if recipe is not None:
        model = nnx.clone(model)
        apply_recipe(model, resolve(recipe, model), state="abstract")
    stored = [slot for slot in slots(model).values() if not slot.is_alias]
    return Summary(
        tuple(WeightSummary(s.path, s.shape, s.format, s.size_in_bits(), s.weight.frozen) for s in stored),
        {path: site.format for path, site in sites(model).items() if site.format is not None},
        sum(math.prod(slot.shape) for slot in stored if not slot.is_head),
    )
