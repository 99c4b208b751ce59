"""The `coreml-*` recipes."""

import functools

from flax import nnx

from samebits.errors import InputError
from samebits.layers.slots import Slot, slots
from samebits.models.base import LanguageModel, Model
from samebits.models.conformer import Conformer
from samebits.quant import CoreMLInt, Float16, Format, Palette, Recipe, Rule
from samebits.quant.recipe import ALL_KINDS, rules_for
from samebits.targets import static
from samebits.targets.coreml.conformer import recipes as conformer

_WIDTHS = (8, 6, 4, 3, 2)
_ROWS_FOR_A_TABLE, _BLOCK = 16, 32
_INT8 = CoreMLInt(bits=8, block_size=None)


def _recipe(preset: str, model: nnx.Module) -> Recipe:
    """The hybrid gets its folds and no outliers, so that it also fits its reference program."""
    folds = list(model.folds()) if isinstance(model, LanguageModel) else []
    if "int" not in preset and not folds:
        return conformer.recipe(preset, model)
    if isinstance(model, Conformer):
        raise InputError(
            f"a Conformer's program holds palettes, not {preset}; use coreml-palette4 or another width"
        )
    by_path = slots(model)
    if preset == "coreml-fp16":
        heads = [Rule(path, None) for path, slot in by_path.items() if slot.is_head]
        return Recipe([*heads, Rule("*", Float16(), kinds=ALL_KINDS)], folds=folds)
    head = model.head_paths() if isinstance(model, Model) else []
    formats = {
        path: None if path in head or slot.is_head else _format(preset, slot)
        for path, slot in by_path.items()
    }
    frozen = model.head_modules() if isinstance(model, Model) and model.origin.sha256 else []
    return Recipe(rules_for(formats), frozen=frozen, folds=folds)


def _format(preset: str, slot: Slot) -> Format:
    bits = int(preset[-1])
    if slot.kind == "vector" or conformer.is_depthwise(slot):
        return Float16()
    if "palette" in preset:
        return Palette(
            bits, _ROWS_FOR_A_TABLE if bits < 6 and slot.shape[0] % _ROWS_FOR_A_TABLE == 0 else None
        )
    in_blocks = bits == 4 and slot.shape[1] % _BLOCK == 0 and slot.shape[1] > _BLOCK
    return CoreMLInt(bits=bits, block_size=_BLOCK if in_blocks else None)  # type: ignore[arg-type]


def choices(model: Model) -> dict[str, list[Format | None]]:
    """The formats that a plan may choose from: the presets' own, for the matrices that a program holds."""
    if isinstance(model, Conformer):
        return conformer.choices(model)
    presets, head = (
        [f"coreml-palette{bits}" for bits in _WIDTHS] + ["coreml-int4", "coreml-int8"],
        model.head_paths(),
    )
    matrices = {
        p: s for p, s in slots(model).items() if s.kind != "vector" and not s.is_head and p not in head
    }
    return {
        path: [*(_format(preset, slot) for preset in presets), Float16()] for path, slot in matrices.items()
    }


PRESETS = {
    name: functools.partial(_recipe, name)
    for name in ("coreml-fp16", *(f"coreml-palette{bits}" for bits in _WIDTHS), "coreml-int4", "coreml-int8")
} | {
    "coreml-w8a8": functools.partial(
        static.recipe, runtime="coreml", matrices=_INT8, others=_INT8, vectors=Float16()
    )
}
