"""What the targets with static activations share: the presets' rules, and which sites an export can have."""

import collections
import dataclasses
from typing import Any

from flax import nnx

from samebits.errors import InputError
from samebits.layers.chains import matrix_of, products
from samebits.layers.site import Site
from samebits.layers.slots import sites, slots
from samebits.models.base import Model
from samebits.quant.format import Format
from samebits.quant.recipe import Recipe, rules_for
from samebits.quant.static import ChannelInt, Runtime, StaticInt

INT8 = ChannelInt(reduce_range=True)
INT8_FORMATS = INT8, ChannelInt()


def recipe(
    model: nnx.Module,
    *,
    runtime: Runtime,
    matrices: Format,
    others: Format = INT8,
    vectors: Format | None = None,
) -> Recipe:
    """Rounds the operands of every product to 8 bits. A speech model's head stays in float, and is frozen.

    `others` is for convolutions and for a tied table. Tables that are only looked up get `vectors`' format.
    """
    is_built_in = isinstance(model, Model)
    head = model.head_modules() if isinstance(model, Model) else []

    def is_left(path: str) -> bool:
        return path.partition(".")[0] in head

    formats: dict[str, Format | None] = {}
    for path, slot in slots(model).items():
        is_pointwise = slot.kind == "conv" and set(slot.shape[2:]) == {1}
        is_multiplied = slot.kind == "conv" or slot.weight.tied_as
        chosen = matrices if slot.kind == "linear" or is_pointwise else others if is_multiplied else vectors
        formats[path] = None if is_left(path) or slot.is_head else chosen
    rounded = _operands(model, StaticInt(runtime=runtime))
    activations = {path: None if is_left(path) else rounded.get(site) for path, site in sites(model).items()}
    frozen = head if is_built_in and model.origin.sha256 else []  # type: ignore[attr-defined]
    return Recipe(rules_for(formats), rules_for(activations), frozen)


def _operands(model: nnx.Module, format: StaticInt) -> dict[Site, StaticInt]:
    """A layer that is in none of the model's chains smooths its own input, unless it shares its kernel."""
    chains, others = (model.chains(), model.other_operands()) if isinstance(model, Model) else ([], [])
    for _, module in nnx.iter_modules(model):
        if isinstance(module, nnx.MultiHeadAttention):
            layers: Any = (module.query, module.key)
            others += [x.output for x in layers if isinstance(getattr(x, "output", None), Site)]
    found = dict.fromkeys([*(chain.site for chain in chains), *others], format)
    if format.runtime != "coreml":  # It has no 16 bits.
        wide = dataclasses.replace(format, bits=16, smooth=True)
        found |= {chain.table.output: wide for chain in chains if chain.table is not None}
    chained = {layer for chain in chains for layer in chain.layers}
    uses = collections.Counter(map(matrix_of, products(model)))
    for layer in products(model):
        if layer not in chained and layer.input not in found:
            smooth = (layer.input.channels or 0) > 1 and uses[matrix_of(layer)] == 1
            found[layer.input] = dataclasses.replace(format, smooth=smooth)
    return found


def check_sites(model: nnx.Module, runtime: Runtime) -> None:
    for path, site in sites(model).items():
        if site.format is not None:
            check_site(path, site, runtime)


def check_site(path: str, site: Site, runtime: Runtime) -> None:
    """Refuses a site's format, unless it is static, and for that runtime."""
    if not isinstance(site.format, StaticInt):
        raise InputError(
            f"{path}: the {runtime} target cannot store activations as {site.format}; use StaticInt, "
            "or leave that rule out"
        )
    if site.format.runtime != runtime:
        raise InputError(
            f"{path}: is rounded as {site.format.runtime} does it, and {runtime} gives other codes; "
            f"give its StaticInt runtime={runtime!r}, or use the preset {runtime}-w8a8"
        )
    if not site.can_be_exported:
        raise InputError(f"{path}: lies inside attention, which is exported as one operation; leave it out")
