"""How calibration sees a model's matrices at work, while it traces the model.

It follows Flax's `sow` and `perturb`. A layer passes what a matrix multiplies to `Weight.sow_input`, and the
product to `Weight.perturb_output`. Those do nothing, unless the weight has the variables that are added here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from flax import nnx
from jax import Array

from samebits.layers import foreign, foreign_probes
from samebits.layers.slots import slots


class Probed(NamedTuple):
    """The result of a forward pass, with what each matrix was multiplied by.

    Only a matrix's first use counts, since the inputs of a later one may depend on the matrix itself.
    """

    result: Any
    inputs: dict[str, Array]
    """What each matrix multiplies, by path, in the order of use."""
    zeros: dict[str, Array]
    """Zeros that were added to each product. A gradient with respect to them is that of the product."""


def probe(model: nnx.Module, forward: Callable[[Any], Any]) -> Probed:
    """Calls `forward` on a copy of the model, and records each matrix's input."""
    copy = nnx.clone(model)
    copy.set_attributes(recompute=False, compiled_alone=False, scanned=False, raise_if_not_found=False)
    weights = {path: slot.weight for path, slot in slots(copy).items() if not slot.is_head}
    for weight in weights.values():
        weight.inputs, weight.perturbation = nnx.Intermediate(None), nnx.Intermediate(None)
    result = foreign_probes.run(copy, forward) if any(foreign.layers(copy)) else forward(copy)
    sown: dict[str, Any] = {path: weight.inputs for path, weight in weights.items()}
    used = sorted((path for path in sown if sown[path].get_value() is not None), key=lambda p: sown[p].order)
    added: dict[str, Any] = {path: weights[path].perturbation for path in used}
    return Probed(
        result,
        {path: sown[path].get_value() for path in used},
        {path: zeros.get_value() for path, zeros in added.items() if zeros.get_value() is not None},
    )
