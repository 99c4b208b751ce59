"""Putting a recipe on a model."""

import dataclasses
import math
import zlib
from collections.abc import Collection, Mapping
from typing import Literal, cast

import jax
import numpy as np
from flax import nnx

from samebits.errors import InputError, at, some, suggest
from samebits.layers import foreign
from samebits.layers.chains import Chain, along_inputs, matrix_of, products
from samebits.layers.placement import on_one_device, to_host
from samebits.layers.site import Site
from samebits.layers.slots import Slot, reseed, sites, slots
from samebits.layers.weight import Weight
from samebits.progress import track
from samebits.quant.format import Encoded, Format
from samebits.quant.half import Float16, Unrounded
from samebits.quant.recipe import Recipe, Rule, assign, rule_for, rules_for, select
from samebits.quant.stacked import Stacked
from samebits.quant.static import StaticInt

_RECIPE = "_samebits_recipe"


def recipe_of(model: nnx.Module) -> Recipe:
    """The recipe that the model carries. A float model has an empty one."""
    return getattr(model, _RECIPE, Recipe())


def is_quantized(model: nnx.Module) -> bool:
    recipe = recipe_of(model)
    return any(rule.format is not None for rule in recipe.rules + recipe.activations)


def apply_recipe(
    model: nnx.Module, recipe: Recipe, state: Literal["fit", "keep", "abstract"] = "fit"
) -> None:
    """Replaces the model's recipe, in place. If the recipe does not fit, the values stay as they were.

    `state="keep"` fits only weights whose format changes, so that imported codes and trained scales stay.
    `state="abstract"` fits nothing, for a caller that goes on to fill the state in.
    """
    for path, (kind, reason) in foreign.add_slots(model).items():
        if (rule := rule_for(recipe.rules, path, kind)) and rule.format:
            raise InputError(
                f"{path} {reason}, so it cannot be quantized; leave it out of the recipe's rules"
            )
    by_path, site_by_path = slots(model), sites(model)
    weight_rules = assign(recipe.rules, {path: slot.kind for path, slot in by_path.items()})
    site_rules = _site_rules(recipe, site_by_path)
    frozen = select(recipe.frozen, by_path)
    folds = model.folds() if hasattr(model, "folds") else {}
    for name in recipe.folds:
        if name not in folds:
            raise InputError(
                f"the model has no fold {name!r}" + (f"; {suggest(name, folds)}" if folds else "")
            )
    for path, rule in weight_rules.items():
        if rule.format is not None:
            with at(path):
                rule.format.check(by_path[path].shape)
                by_path[path].for_whole(rule.format)

    kept = {}
    if state == "keep" and recipe.folds == recipe_of(model).folds:
        same = (p for p, rule in weight_rules.items() if rule.format and rule.format == by_path[p].format)
        kept = {path: by_path[path].encoded() for path in same}
    for slot in by_path.values():
        slot.weight.reset()
    smoothed = {
        site_by_path[path] for path, rule in site_rules.items() if getattr(rule.format, "smooth", False)
    }
    for weight in _undo_smoothing(model, unless=smoothed if state == "keep" else ()):
        kept = {path: encoded for path, encoded in kept.items() if by_path[path].weight is not weight}
    for name in recipe.folds:
        for matrix, scale in folds[name]:
            matrix.absorb(scale)
    for path in frozen:
        by_path[path].weight.set_frozen(True)
    for path, slot in by_path.items():
        if _gains_from_adapter(slot, recipe.adapter_rank):
            slot.weight.adapt(recipe.adapter_rank, zlib.crc32(path.encode()))
    for path, rule in track(weight_rules.items(), "Quantizing"):
        if (format := rule.format) is None:
            continue
        slot = by_path[path]
        whole = slot.for_whole(format)
        if slot.weight.fold is not None and slot.weight.fold.invert is None:
            slot.set_unquantized(slot.weight.unquantized())
        if state == "abstract":
            start = whole.abstract_state(slot.weight.shape)
        else:
            start = kept[path].state if path in kept else whole.fit(on_one_device(slot.weight.unquantized()))
        slot.set_format(format, rule.state or format.default_state, start)
        if path in kept and rule.state != "refit":
            slot.pin(kept.pop(path))
    for path in float_heads(recipe, model) if recipe.tied_head == "float" else ():
        by_path[path].set_format(Unrounded(), "fixed", {})
    for path, site in site_by_path.items():
        _give_format(site, site_rules.get(path, Rule(path, None)), keep=state == "keep")
    foreign.use_sites(model)
    if any(rule.format and rule.format.stochastic for rule in recipe.rules + recipe.activations):
        reseed(model, jax.random.key(0))
    setattr(model, _RECIPE, recipe)


def _site_rules(recipe: Recipe, by_path: Mapping[str, Site]) -> dict[str, Rule]:
    rules = {}
    for path, rule in assign(recipe.activations, dict.fromkeys(by_path)).items():
        site, name = by_path[path], path.rstrip(".0123456789").rpartition(".")[2]
        if not isinstance(rule.format, StaticInt):
            if site.needs_naming and name not in rule.match:
                continue
        elif rule.state not in (None, "fixed", "learned"):
            raise InputError(f"{path}: a static range is `fixed` or `learned`, and cannot be `{rule.state}`")
        elif rule.format.smooth and site.channels is None:
            raise InputError(f"{path}: is not the input of a dense layer, so it cannot be smoothed")
        rules[path] = rule
    return rules


def _undo_smoothing(model: nnx.Module, unless: Collection[Site]) -> list[Weight]:
    """Moves the sites' factors back into their layers' weights, and returns those."""
    changed = []
    for layer in products(model):
        if layer.input not in unless and (factors := layer.input.factors) is not None:
            changed.append(weight := cast(Weight, matrix_of(layer)))
            Slot("", weight).set_unquantized(weight.unquantized() * along_inputs(factors, weight))
    for chain in _tied_chains(model):
        if chain.table.output not in unless and (factors := chain.table.output.factors) is not None:
            for weight in (table := chain.table.weight, *chain.sources()):
                by = factors if weight is table else 1 / factors
                Slot("", weight).set_unquantized(weight.unquantized() * by)
                changed.append(weight)
    return changed


def _tied_chains(model: nnx.Module) -> list[Chain]:
    chains = model.chains() if hasattr(model, "other_operands") else []  # type: ignore[attr-defined]
    return [chain for chain in chains if chain.table is not None]


def _give_format(site: Site, rule: Rule, *, keep: bool) -> None:
    """With `keep`, the same static format keeps its range, and any smoothed one keeps the factors."""
    old, state = site.format, site.state if keep and isinstance(site.format, StaticInt) else {}
    site.set_format(rule.format, rule.state)
    if state and rule.format == old:
        site.update(**state)
    elif "factors" in state and site.factors is not None:
        site.update(factors=state["factors"])


def float_heads(recipe: Recipe, model: nnx.Module) -> list[str]:
    """The tied heads to which a rule gives no format, while their tables get one that is not a float."""
    by_path = slots(model)

    def rule_at(path: str) -> Rule | None:
        return rule_for(recipe.rules, path, by_path[path].kind)

    tied = {path: slot.weight.tied_as for path, slot in by_path.items() if not slot.is_head}
    pairs = ((rule_at(table), rule_at(head), head) for table, head in tied.items() if head)
    return [
        head
        for shared, own, head in pairs
        if own and own.format is None and shared and not isinstance(shared.format, Float16 | None)
    ]


def rounded_again(model: nnx.Module, recipe: Recipe) -> list[str]:
    """The weights with narrow codes that the recipe would round to other narrow codes."""
    if not is_quantized(model):
        return []
    by_path, same_folds = slots(model), recipe.folds == recipe_of(model).folds
    rules = assign(recipe.rules, {path: slot.kind for path, slot in by_path.items()})
    formats = {path: (by_path[path].format, rule.format) for path, rule in rules.items()}
    return [
        path
        for path, (old, new) in formats.items()
        if not any(isinstance(x, Float16 | None) for x in (old, new)) and (old != new or not same_folds)
    ]


def set_target(model: nnx.Module, name: str) -> None:
    """Records in the model's recipe where it is exported to by default."""
    recipe = recipe_of(model)
    setattr(model, _RECIPE, dataclasses.replace(recipe, target=name, tied_head=recipe.tied_head or "shared"))


def tune_scales(model: nnx.Module, unless: Collection[Format | None]) -> None:
    """Makes the scales and tables that would learn by default `tuned`, so that they flip no code.

    Calibration chooses codes that make up for each other, and flips would undo that. Rules that name a
    state keep it, and so do those with a format in `unless`.
    """

    def tuned(rule: Rule) -> Rule:
        learns = rule.format and rule.format not in unless and rule.format.default_state == "learned"
        return dataclasses.replace(rule, state="tuned") if learns and rule.state is None else rule

    recipe, by_path = recipe_of(model), slots(model)
    rules = tuple(map(tuned, recipe.rules))
    for path, rule in assign(rules, {path: slot.kind for path, slot in by_path.items()}).items():
        if rule.state == "tuned" and (quantizer := by_path[path].quantizer) is not None:
            quantizer.mode = "tuned"
    setattr(model, _RECIPE, dataclasses.replace(recipe, rules=rules))


def _gains_from_adapter(slot: Slot, rank: int) -> bool:
    """Vectors, and matrices no larger than an adapter would be, train in full. So do stacks."""
    if not rank or slot.is_head or slot.kind == "vector" or slot.weight.frozen or slot.weight.stack:
        return False
    return rank * (slot.shape[0] + math.prod(slot.shape[1:])) < math.prod(slot.shape)


def adopt(
    model: nnx.Module,
    tensors: Mapping[str, Encoded],
    extras: Recipe | None = None,
    static: Mapping[str, Encoded] | None = None,
) -> None:
    """Fills a new model from a deployed file, keeping the file's codes and state.

    `tensors` has every weight, after its fold; a tied head is there only if it has a format of its own. The
    model's recipe is made of their formats and of the activations, frozen weights and folds in `extras`.
    `static` has the format and the state of each static site, under its `layer_paths`.
    """
    by_path, extras = slots(model), extras or Recipe()
    if unknown := [path for path in tensors if path not in by_path]:
        raise InputError(f"the model has no place for {some(unknown)}")
    if missing := [path for path, slot in by_path.items() if path not in tensors and not slot.is_head]:
        raise InputError(f"there are no values for {some(missing)}")
    formats = {path: tensors[path].format if path in tensors else None for path in by_path}
    rules = rules_for({path: x.format if isinstance(x, Stacked) else x for path, x in formats.items()})
    layers = _by_site(model, static or {})
    ranged = rules_for({path: layers[path][0].format if path in layers else None for path in sites(model)})
    activations = (*ranged, *(rule for rule in extras.activations if not isinstance(rule.format, StaticInt)))
    apply_recipe(model, Recipe(rules, activations, extras.frozen, extras.folds), state="abstract")
    for path, slot in by_path.items():
        if path in tensors:
            slot.adopt(tensors[path])
    for path, site in sites(model).items():
        if path in layers:
            site.update(**jax.tree.map(lambda *each: np.stack(each), *(x.state for x in layers[path])))


def _by_site(model: nnx.Module, static: Mapping[str, Encoded]) -> dict[str, list[Encoded]]:
    each = {path: site.layer_paths(path) for path, site in sites(model).items()}
    found = {path: [static[x] for x in paths] for path, paths in each.items() if static.keys() >= set(paths)}
    if unknown := sorted(static.keys() - {x for path in found for x in each[path]}):
        raise InputError(f"the model has no site for {some(unknown)}")
    return found


def check_finite(slot: Slot, values: np.ndarray) -> np.ndarray:
    """Returns the slot's decoded `values`, or raises an `InputError` if a file could not hold them."""
    # Integer codes would hide a NaN, so the weight behind them is looked at too.
    peak = float(np.abs(to_host(slot.weight.unquantized())).max())
    if not np.isfinite(peak):
        raise InputError(f"{slot.path}: the weight is not finite; use an earlier checkpoint")
    if not np.isfinite(values).all():
        raise InputError(
            f"{slot.path}: the weight reaches {peak:.6g}, outside the range of {slot.format}; "
            "use an earlier checkpoint or a wider format"
        )
    return values
