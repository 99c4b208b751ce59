"""Finding a recipe: among the targets' presets, in a vendor's configuration file, or in a recipe file."""

import os
from pathlib import Path

from flax import nnx

from samebits import files, targets
from samebits.errors import InputError, suggest
from samebits.layers import foreign
from samebits.quant.recipe import Recipe

RecipeLike = Recipe | files.PathLike


def resolve(recipe: RecipeLike, model: nnx.Module) -> Recipe:
    """The `Recipe` that a name or a file stands for, on this model."""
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
