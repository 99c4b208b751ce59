"""Finding a recipe: among the targets' presets, in a vendor's configuration file, or in a recipe file."""

import dataclasses
import difflib
import os
import re
from pathlib import Path

from flax import nnx

from samebits import files, targets
from samebits.errors import InputError
from samebits.layers import foreign
from samebits.layers.apply import float_heads
from samebits.quant.recipe import Recipe

RecipeLike = Recipe | files.PathLike

_GGUF = "gguf-"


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
        return _of_target(targets.target(name).presets[_full_name(recipe)](model), name)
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
        raise InputError(f"{recipe}: is neither a preset nor a file; {_nearest(str(recipe))}")
    if not path.is_dir():
        files.check_file(path)


def _nearest(name: str) -> str:
    """The end of a message: the nearest preset, of as many bits if possible, and all of its target's."""
    presets = {preset: target for target in targets.all_targets() for preset in target.presets}
    spellings = {preset.removeprefix(_GGUF): preset for preset in presets} | {x: x for x in presets}
    if (prefix := _prefix(name.lower())) and targets.target(prefix).presets:
        target = targets.target(prefix)
    elif close := difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0.4):
        target = presets[spellings[close[0]]]
    else:
        return f"choose from none, {', '.join(presets)}"
    own = [x for x, preset in spellings.items() if preset in target.presets]
    as_wide = [x for x in own if re.findall(r"\d", x)[:1] == re.findall(r"\d", name)[:1]]
    meant = spellings[difflib.get_close_matches(name.lower(), as_wide or own, n=1, cutoff=0)[0]]
    return f"did you mean {meant!r}? The {target.name} presets are {', '.join(target.presets)}"


def _full_name(recipe: files.PathLike) -> str:
    """A preset may be in any case, and GGUF's may lack the prefix, unless a file has that name."""
    if os.path.isfile(name := str(recipe)):  # noqa: PTH113  (pathlib raises for a name that is too long)
        return name
    return name.lower() if "-" in name else _GGUF + name.lower()


def preset_target(recipe: files.PathLike) -> str | None:
    """The name of the target whose preset this is. A file and `none` have none."""
    prefix = _prefix(name := _full_name(recipe))
    return prefix if prefix and name in targets.target(prefix).presets else None


def _prefix(name: str) -> str | None:
    return next((target for target in targets.NAMES if f"{name}-".startswith(f"{target}-")), None)


def is_preset(recipe: files.PathLike) -> bool:
    return recipe == "none" or preset_target(recipe) is not None
