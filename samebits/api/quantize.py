"""`quantize`: a preset, a file or a `Recipe`, put on a model."""

from flax import nnx

from samebits.errors import check_type
from samebits.layers.apply import apply_recipe
from samebits.targets.recipes import RecipeLike, resolve


def quantize(model: nnx.Module, recipe: RecipeLike) -> None:
    """Puts quantizers on a model, in place, and removes those that the recipe does not have.

    From then on the model computes with rounded weights, and gradients pass straight through the rounding.
    A weight that has the same format already keeps its codes and scales; the others are rounded plainly.

    Args:
        model: A built-in family, or your own. In your own, the kernels of `nnx.Linear` and `nnx.Conv`
            and the tables of `nnx.Embed` can be quantized.
        recipe: A preset's name, `"none"`, a recipe file, a d-Matrix config or a `Recipe`.

    Raises:
        InputError: If the recipe is unknown, a rule matches nothing, or a format does not fit its weight.
    """
    check_type("model", model, nnx.Module, "an nnx.Module, such as samebits.load returns")
    apply_recipe(model, resolve(recipe, model), state="keep")
