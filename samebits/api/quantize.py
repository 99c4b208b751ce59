"""`quantize`: a preset, a file or a `Recipe`, put on a model."""

import logging

from flax import nnx

from samebits.errors import InputError, check_type, some
from samebits.layers import foreign
from samebits.layers.apply import apply_recipe, rounded_again
from samebits.storage import manifest
from samebits.storage.loading import read_from
from samebits.targets.recipes import RecipeLike, resolve

_log = logging.getLogger(__name__)


def quantize(model: nnx.Module, recipe: RecipeLike) -> None:
    """Puts quantizers on a model, in place, and removes those that the recipe does not have.

    From then on the model computes with rounded weights, and gradients pass straight through the rounding.
    A weight that has the same format already keeps its codes and scales; the others are rounded plainly.

    Args:
        model: A built-in family, or your own. In your own, the kernels and tables of Flax's layers can be
            quantized, and so can those layers' inputs and outputs.
        recipe: A preset's name, `"none"`, a recipe file, a d-Matrix config or a `Recipe`.

    Raises:
        InputError: If the recipe is unknown, a rule matches nothing, or a format does not fit its weight.
    """
    check_type("model", model, nnx.Module, "an nnx.Module, such as samebits.load returns")
    foreign.release(model)
    found = resolve(recipe, model)
    if again := rounded_again(model, found):
        _log.warning(
            "%s had other codes, which are now rounded a second time; the float model gives closer ones.",
            some(again, limit=2),
        )
    apply_recipe(model, found, state="keep")


def quantize_for_export(model: nnx.Module, recipe: RecipeLike) -> None:
    """As `quantize`, for a model that ships as it is then. It refuses to round a run's codes again."""
    check_not_rounded_twice(model, recipe)
    quantize(model, recipe)


def check_not_rounded_twice(model: nnx.Module, recipe: RecipeLike) -> None:
    place = read_from(model)
    is_ours = place is not None and (manifest.read(place, "model") or manifest.read(place, "export"))
    if is_ours and (again := rounded_again(model, resolve(recipe, model))):
        raise InputError(
            f"--recipe {recipe} would round the codes of {some(again, limit=2)} a second time, and undo "
            "their calibration and training. Leave it out, or train the float model with it"
        )
