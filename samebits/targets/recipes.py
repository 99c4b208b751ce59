"""Finding a recipe: among the targets' presets, in a vendor's configuration file, or in a recipe file."""

import dataclasses
import os
from pathlib import Path

from flax import nnx

from samebits import files, targets
from samebits.errors import InputError, suggest
from samebits.layers import foreign
from samebits.layers.apply import float_heads
from samebits.quant.recipe import Recipe

RecipeLike = Recipe | files.PathLike


def resolve(recipe: RecipeLike, model: nnx.Module) -> Recipe:
    """The `Recipe` that a name or a file stands for, on this model."""
    found = _find(recipe, model)
    if found.target is not None:
        targets.target(found.target)
    # It is spelled out, since a stored model whose recipe does not say shares its table's codes.
    if found.tied_head is None and float_heads(found, model):
        return dataclasses.replace(found, tied_head="float")
    return found


def _of_target(recipe: Recipe, name: str) -> Recipe:
    return dataclasses.replace(recipe, tied_head="shared", target=name)


def _find(recipe: RecipeLike, model: nnx.Module) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str | os.PathLike):
        raise InputError(f"the recipe is a {type(recipe).__name__}; give a preset's name, a file or a Recipe")
    if recipe == "none":
        return Recipe()
    foreign.add_slots(model)
    if name := preset_target(recipe):
        return _of_target(targets.target(name).presets[str(recipe)](model), name)
    check_name(path := Path(recipe))
    for target in targets.all_targets():
        if (found := target.read_recipe(path, model)) is not None:
            return _of_target(found, target.name)
    return Recipe.read(path)


def check_name(recipe: files.PathLike) -> None:
    """Refuses what is neither a preset nor a file. It needs no model."""
    if is_preset(recipe):
        return
    if not (path := Path(recipe)).exists() and not path.suffix:
        known = ["none", *(name for target in targets.all_targets() for name in target.presets)]
        raise InputError(f"{recipe}: is neither a preset nor a file; {suggest(str(recipe), known)}")
    if not path.is_dir():
        files.check_file(path)


def preset_target(recipe: files.PathLike) -> str | None:
    """The name of the target whose preset this is. A file and `none` have none."""
    return str(recipe).partition("-")[0] if recipe != "none" and is_preset(recipe) else None


def is_preset(recipe: files.PathLike) -> bool:
    prefix = str(recipe).partition("-")[0]
    return recipe == "none" or (prefix in targets.NAMES and recipe in targets.target(prefix).presets)
