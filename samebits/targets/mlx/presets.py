"""The `mlx-*` recipes, which quantize what `mlx_lm.convert -q` does.

Integers are in groups of 64. Scales and all other weights are float16 if the checkpoint is, and otherwise
bfloat16. `mlx-mxfp4` and `mlx-nvfp4` have four-bit floats, whose scales do not learn.
"""

import dataclasses
import functools

from flax import nnx

from samebits.layers.slots import Slot, slots
from samebits.models.base import Model
from samebits.quant.format import Format
from samebits.quant.fp4 import FP4, MXFP4, NVFP4
from samebits.quant.mlx import FLOATS, FloatType, MLXInt
from samebits.quant.recipe import Recipe, rules_for

_WIDTHS = (2, 3, 4, 5, 6, 8)


def float_type(model: nnx.Module) -> FloatType:
    """The type of the scales and norms, and so of mlx-lm's activations.

    It is float16 only if the checkpoint is, since bfloat16 cannot overflow.
    """
    config = model.assets.json("config.json") if isinstance(model, Model) else {}
    named = (
        part.get(key)
        for part in (config, config.get("text_config") or {})
        for key in ("dtype", "torch_dtype")
    )
    return "float16" if "float16" in named else "bfloat16"


def _format(slot: Slot, matrices: MLXInt | FP4, dtype: FloatType) -> Format | None:
    if slot.is_head or slot.path.endswith(".A_log"):
        return None
    if slot.kind == "vector" or len(slot.shape) != 2 or slot.shape[1] % matrices.group_size:
        return FLOATS[dtype]
    return dataclasses.replace(matrices, dtype=dtype) if isinstance(matrices, MLXInt) else matrices


def _recipe(matrices: MLXInt | FP4, model: nnx.Module) -> Recipe:
    dtype = float_type(model)
    return Recipe(rules_for({path: _format(slot, matrices, dtype) for path, slot in slots(model).items()}))


def choices(model: nnx.Module) -> dict[str, list[Format | None]]:
    dtype = float_type(model)
    formats = [
        MLXInt(bits=bits, group_size=size, dtype=dtype)  # type: ignore[arg-type]
        for bits in _WIDTHS
        for size in (32, 64, 128)
    ]
    matrices = (path for path, slot in slots(model).items() if slot.kind != "vector" and not slot.is_head)
    return {path: [*formats, FLOATS[dtype]] for path in matrices}


PRESETS = {
    **{f"mlx-int{bits}": functools.partial(_recipe, MLXInt(bits=bits)) for bits in _WIDTHS},  # type: ignore[arg-type]
    "mlx-mxfp4": functools.partial(_recipe, MXFP4()),
    "mlx-nvfp4": functools.partial(_recipe, NVFP4()),
}
