"""The constants of an encoder that are not weights, worked out from the graph when its .bin is absent."""

from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike

from samebits.errors import InputError
from samebits.targets.openvino.bindings import head_size
from samebits.targets.openvino.ir import Blob, Ir, Layer

_SWAPS = {3: (0, 2, 1), 4: (0, 2, 1, 3)}


def structural_blobs(ir: Ir, weights: Collection[Layer]) -> dict[Layer, Blob]:
    others = [constant for constant in ir.constants if constant not in weights]
    uses = {constant: _use(constant) for constant in others}
    prescaled = any(user.type == "Multiply" for user, _ in uses.values())
    blobs = {}
    for constant, (user, port) in uses.items():
        value = _value(user, port, head_size(ir) ** -0.5, prescaled)
        if value is None or np.size(value) != constant.size:
            raise InputError(
                f"the value of {constant.name} does not follow from the graph; put {ir.bin.name} beside it"
            )
        blobs[constant] = Blob.of(np.asarray(value), constant.element_type)
    return blobs


def _use(constant: Layer) -> tuple[Layer, int]:
    user, port = constant.consumers[0] if constant.consumers else (constant, -1)
    return user.consumers[0] if user.type in ("Convert", "ConvertLike") and user.consumers else (user, port)


def _scales_queries(product: Layer) -> bool:
    """optimum-intel scales them right after their projection, and our graphs right before attention."""
    return "q_proj/" in product.inputs[0].name or any(
        (user.type, port) == ("ScaledDotProductAttention", 0) for user, port in product.consumers
    )


def _value(user: Layer, port: int, scale: float, prescaled: bool) -> ArrayLike | None:
    match user.type, port:
        case "Reshape", 1 if min(user.shape[1:], default=1) > 0:
            dynamic = 0 if user.data.get("special_zero") == "true" else -1
            return [dynamic if size < 0 else size for size in user.shape]
        case "Transpose", 1 if len(user.shape) in _SWAPS:
            order, source = _SWAPS[len(user.shape)], user.inputs[0].shape
            return order if tuple(source[axis] for axis in order) == user.shape else None
        case "MVN", 1:
            return [-1]
        case "Multiply", 1 if _scales_queries(user):
            return scale
        case "ScaledDotProductAttention", 3:  # No mask.
            return 0.0
        case "ScaledDotProductAttention", 4:
            return 1.0 if prescaled else scale
    return None
