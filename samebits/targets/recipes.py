"""Finding a recipe: among the targets' presets, in a vendor's configuration file, or in a recipe file."""

import logging
import os
from pathlib import Path

from flax import nnx

from samebits import files, targets
from samebits.errors import InputError, suggest
from samebits.layers import foreign
from samebits.layers.slots import Slot, slots
from samebits.quant.recipe import Recipe, Rule

_log = logging.getLogger(__name__)

RecipeLike = Recipe | files.PathLike


def resolve(recipe: RecipeLike, model: nnx.Module) -> Recipe:
    """The `Recipe` that a name or a file stands for, on this model."""
    found = _find(recipe, model)
    if not (isinstance(recipe, str) and is_preset(recipe)):
        _question_tied_heads(found, model)
    return found


def _question_tied_heads(recipe: Recipe, model: nnx.Module) -> None:
    """`none` on a tied head reads as "keep it float", and it means "use the table's codes"."""
    by_path = slots(model)

    def rule_for(slot: Slot) -> Rule | None:
        return next((rule for rule in recipe.rules if rule.takes(slot.path, slot.kind)), None)

    for table in (slot for slot in by_path.values() if slot.weight.tied_as and not slot.is_head):
        head = by_path[str(table.weight.tied_as)]
        own, shared = rule_for(head), rule_for(table)
        if own and own.format is None and shared and shared.format is not None:
            _log.warning(
                "%s is tied to %s, so the rule %r does not keep it in float: it uses the table's codes, %s. "
                "To keep it wide, give it a format of its own, such as Float16, or leave the table in float.",
                *(head.path, table.path, own.match, shared.format),
            )


def _find(recipe: RecipeLike, model: nnx.Module) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str | os.PathLike):
        raise InputError(f"the recipe is a {type(recipe).__name__}; give a preset's name, a file or a Recipe")
    if recipe == "none":
        return Recipe()
    foreign.add_slots(model)
    if is_preset(recipe):
        return targets.target(str(recipe).partition("-")[0]).presets[str(recipe)](model)
    path = Path(recipe)
    if not path.exists() and not path.suffix:
        known = ["none", *(name for target in targets.all_targets() for name in target.presets)]
        raise InputError(f"{recipe}: is neither a preset nor a file; {suggest(str(recipe), known)}")
    if not path.is_dir():
        files.check_file(path)
    vendors = (target.read_recipe(path, model) for target in targets.all_targets())
    return next((found for found in vendors if found is not None), None) or Recipe.read(path)


def is_preset(recipe: files.PathLike) -> bool:
    prefix = str(recipe).partition("-")[0]
    return recipe == "none" or (prefix in targets.NAMES and recipe in targets.target(prefix).presets)
