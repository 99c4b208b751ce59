"""`quantize`: a preset, a file or a `Recipe`, put on a model."""

from pathlib import Path

from flax import nnx

from samebits import files, targets
from samebits.errors import InputError, suggest
from samebits.layers import foreign
from samebits.layers.apply import apply_recipe
from samebits.quant.recipe import Recipe

RecipeLike = Recipe | files.PathLike


def quantize(model: nnx.Module, recipe: RecipeLike) -> None:
    """Puts a recipe on the model, in place of any that it has.

    `recipe` is a preset's name, `none`, a recipe file, a d-Matrix config or a `Recipe`. A weight that has the
    same format already keeps its codes and state; the others are fitted. In a model of the user's own, the
    kernels of `nnx.Linear` and `nnx.Conv` and the tables of `nnx.Embed` get slots.
    """
    apply_recipe(model, resolve(recipe, model), state="keep")


def resolve(recipe: RecipeLike, model: nnx.Module) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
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
