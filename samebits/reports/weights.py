"""How far each weight is from the float model's."""

import numpy as np
from flax import nnx

from samebits.layers.apply import apply_recipe, recipe_of
from samebits.layers.slots import slots
from samebits.quant.recipe import MATRICES, Recipe


def compared_paths(model: nnx.Module) -> list[str]:
    """The quantized matrices or, if there are none, all the matrices."""
    matrices = [slot for slot in slots(model).values() if slot.kind in MATRICES and not slot.is_alias]
    return [slot.path for slot in matrices if slot.format is not None] or [slot.path for slot in matrices]


def weight_errors(model: nnx.Module, original: nnx.Module, paths: list[str]) -> dict[str, float]:
    """`|W - W_float| / |W_float|` in the Frobenius norm, with the model's folds applied to both sides."""
    folded = nnx.clone(original)
    apply_recipe(folded, Recipe(folds=recipe_of(model).folds))
    ours, theirs, errors = slots(model), slots(folded), {}
    for path in paths:
        if path in ours and path in theirs and ours[path].shape == theirs[path].shape:
            wanted = theirs[path].value()
            if size := np.square(wanted).sum(dtype=float):
                errors[path] = float(np.sqrt(np.square(ours[path].value() - wanted).sum(dtype=float) / size))
    return errors
