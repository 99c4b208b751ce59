"""Two functions by which calibration sees a model's matrices at work. Both leave the model as it is.

They follow Flax's `sow` and `perturb`. A layer passes what a matrix multiplies to `Weight.sow_input`, and the
product to `Weight.perturb_output`. Those do nothing, unless the weight has the variables that are added here.
"""

from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx
from jax import Array

from samebits.layers import foreign
from samebits.layers.slots import slots


def matrix_inputs(model: nnx.Module, forward: Callable[[Any], Any]) -> dict[str, Array]:
    """What each matrix multiplies in `forward(model)`, by path, in the order of use.

    Only a matrix's first use counts, since the inputs of a later one may depend on the matrix itself.
    """
    copy = nnx.clone(model)
    weights = {path: slot.weight for path, slot in slots(copy).items() if not slot.is_head}
    for weight in weights.values():
        weight.inputs = nnx.Intermediate(None)
    foreign.sow_inputs(copy)
    forward(copy)
    sown = {path: w.inputs for path, w in weights.items() if w.inputs is not None}
    used = [path for path in sown if sown[path].get_value() is not None]
    return {path: sown[path].get_value() for path in sorted(used, key=lambda path: sown[path].order)}


def perturbed(model: nnx.Module, zeros: Mapping[str, Array]) -> Any:
    """A copy of the model that adds `zeros[path]` to that matrix's outputs.

    The gradient with respect to the zeros is therefore the gradient with respect to those outputs.
    """
    copy = nnx.clone(model)
    by_path = slots(copy)
    for path, value in zeros.items():
        by_path[path].weight.perturbation = nnx.Perturbation(value)
    return copy
