"""A model as d-Matrix's tools see it: modules with named casts. Casts and recipes convert both ways."""

import dataclasses
import re

from flax import nnx

from samebits.errors import InputError
from samebits.layers.slots import sites, slots
from samebits.quant.block import Blocked
from samebits.quant.cast import Cast, Chained, Same
from samebits.quant.format import Format
from samebits.quant.recipe import Recipe, rules_for

INPUTS = ("input", "multiplier", "residual")
ACTIVATIONS = (*INPUTS, "accum", "output")
CASTS = (*ACTIVATIONS, "weight_storage", "weight", "bias")

Casts = dict[str, dict[str, Cast]]
"""Formats by the path of the module and the name of the cast. What is missing is `SAME`."""

_FLAX_NAMES = {"kernel": "weight", "embedding": "weight"}
_WEIGHT_KINDS = {"linear": "Linear", "conv": "Conv", "embedding": "Embedding", "vector": "LayerNorm"}


@dataclasses.dataclass(frozen=True)
class Module:
    path: str
    kind: str
    """The vendor's class, with `GELU` for any activation function."""
    places: dict[str, str]
    """The path of the site or the weight that each cast acts on."""

    @property
    def name(self) -> str:
        """As in the current grammar."""
        return "_gm." + self.path.replace(".matmul", ".actmatmul")

    @property
    def inputs(self) -> list[str]:
        """An embedding has an input cast too, on the ids, which can only be `SAME`."""
        return ["input", *(cast for cast in INPUTS[1:] if cast in self.places)]

    @property
    def parameters(self) -> dict[str, str]:
        return {name: self.places[name] for name in ("weight", "bias") if name in self.places}

    def block_axis(self, cast: str) -> int:
        """The axis of a cast's blocks where the format names none: that over which a product sums."""
        return -2 if cast == "multiplier" else -1

    def canonical(self, cast: str, format: Cast) -> Cast:
        """The format with `block_axis` for its axis, where that means the same."""
        axis = self.block_axis(cast)
        if isinstance(format, Blocked) and (
            format.block_size == 1 or not (format.axis - axis) % self.rank(cast)
        ):
            return dataclasses.replace(format, axis=axis)
        return format

    def rank(self, cast: str) -> int:
        if cast in ACTIVATIONS:
            return 4 if self.kind in ("ActActMatMul", "Softmax") or self.path.endswith("attn_dropout") else 3
        return 1 if cast == "bias" or self.kind == "LayerNorm" else 2


def path_of(name: str) -> str:
    """The path of a module from its name in either grammar."""
    return re.sub(r"\.actmatmul(?=(_1)?$)", ".matmul", name.removeprefix("_gm."))


def modules(model: nnx.Module) -> dict[str, Module]:
    by_path = slots(model)
    grouped: dict[str, dict[str, str]] = {}
    for place in (*by_path, *sites(model)):
        path, _, leaf = place.rpartition(".")
        if (cast := _FLAX_NAMES.get(leaf, leaf)) in CASTS:
            grouped.setdefault(path, {})[cast] = place
    found = {}
    for path, places in sorted(grouped.items()):
        if "weight" in places:
            places["weight_storage"] = places["weight"]
            kind = _WEIGHT_KINDS[by_path[places["weight"]].kind]
        elif "multiplier" in places or "residual" in places:
            kind = "ActActMatMul" if "multiplier" in places else "ResAdd"
        else:
            kind = {"softmax": "Softmax", "act": "GELU"}.get(path.rpartition(".")[2], "Dropout")
        found[path] = Module(path, kind, places)
    return found


def recipe_for(casts: Casts, model: nnx.Module) -> Recipe:
    by_path = slots(model)
    weights: dict[str, Format | None] = dict.fromkeys(by_path)
    activations: dict[str, Format | None] = dict.fromkeys(sites(model))
    for path, module in modules(model).items():
        given = dict(casts.get(path, {}))
        if storage := given.pop("weight_storage", None):
            given["weight"] = Chained(storage, given.get("weight", Same()))
        for cast, format in given.items():
            (activations if cast in ACTIVATIONS else weights)[module.places[cast]] = format
    for path, slot in by_path.items():
        # The vendor casts a tied tensor once for each use, so the head does not inherit the table's format.
        if not slot.is_head and (head := slot.weight.tied_as) and weights[path] and not weights[head]:
            weights[head] = Same()
    return Recipe(rules_for(weights), rules_for(activations))


def casts_of(model: nnx.Module) -> Casts:
    formats = {path: site.format for path, site in sites(model).items()}
    for path, slot in slots(model).items():
        quantizer = slot.weight.quantizer if slot.is_alias else slot.quantizer
        formats[path] = quantizer.format if quantizer and not slot.is_float_head else None
    casts: Casts = {}
    for path, module in modules(model).items():
        own = {cast: formats[place] for cast, place in module.places.items() if cast != "weight_storage"}
        if isinstance(weight := own.get("weight"), Chained):
            own |= {"weight_storage": weight.storage, "weight": weight.compute}
        for cast, format in own.items():
            if format is None or isinstance(format, Same):
                continue
            if not isinstance(format, Cast) or isinstance(format, Chained):
                raise InputError(
                    f"{module.places[cast]}: d-Matrix has no format {format}; use a dmx preset or config"
                )
            casts.setdefault(path, {})[cast] = module.canonical(cast, format)
    return casts
