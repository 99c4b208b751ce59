"""`inspect`: each weight's shape, format and size."""

from flax import nnx

from samebits.layers import foreign
from samebits.layers.apply import apply_recipe
from samebits.layers.summary import Summary, summarize
from samebits.storage.sources import ModelLike, as_module
from samebits.targets.recipes import RecipeLike, resolve


def inspect(model: ModelLike, *, recipe: RecipeLike | None = None) -> Summary:
    """Lists a model's weights with their formats and sizes, and its quantized activations.

    Args:
        model: A module, a hub id, a checkpoint, a run or an export. It is not changed.
        recipe: Show the model as it would be under this preset, recipe file or `Recipe`.

    Returns:
        A `Summary`, which `print` shows as a table. It has `weights`, `activations`, `parameters` and
        `bytes`.

    Raises:
        InputError: If the model cannot be loaded, or the recipe does not fit it.
    """
    foreign.add_slots(model := nnx.clone(as_module(model)))
    if recipe is not None:
        foreign.release(model)
        apply_recipe(model, resolve(recipe, model), state="abstract")
    return summarize(model)
