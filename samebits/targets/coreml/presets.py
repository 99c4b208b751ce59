"""The `coreml-*` recipes. Whatever is not a matrix is float16 in all of them.

The palettes have 1% of outliers. The hybrid's have none, and below 6 bits a table for every 16 rows.
`coreml-int4` has blocks of 32, and `coreml-int8` a scale for each row; neither is for Parakeet. `coreml-w8a8`
has static activations.
"""

import functools

from flax import nnx

from samebits.errors import InputError
from samebits.layers.slots import Slot, slots
from samebits.models.base import Model
from samebits.models.conformer import Conformer
from samebits.quant import CoreMLInt, Float16, Format, Palette, Recipe, Rule
from samebits.quant.recipe import ALL_KINDS, rules_for
from samebits.targets import static
from samebits.targets.coreml.conformer import recipes as conformer

_WIDTHS = (8, 6, 4, 3, 2)
_ROWS_FOR_A_TABLE, _BLOCK = 16, 32
_INT8 = CoreMLInt(bits=8, block_size=None)


def _recipe(preset: str, model: nnx.Module) -> Recipe:
    """The hybrid gets its folds and no outliers, so that it also fits its reference program.

    A speech model's head is not in the program, so it stays float. It is also frozen, since the app keeps
    its own copy, unless the model began with random weights.
    """
    folds, head = (list(model.folds()), model.head_paths()) if isinstance(model, Model) else ([], [])
    by_path, bits = slots(model), None if preset == "coreml-fp16" else int(preset[-1])
    if "int" in preset and isinstance(model, Conformer):
        raise InputError(
            f"a Conformer's program holds palettes, not {preset}; use coreml-palette4 or another width"
        )
    if bits is None and folds:
        heads = [Rule(path, None) for path, slot in by_path.items() if slot.is_head]
        return Recipe([*heads, Rule("*", Float16(), kinds=ALL_KINDS)], folds=folds)

    def format_of(slot: Slot) -> Format:
        return (
            _format(preset, slot) if "int" in preset or folds else conformer.palette_format(model, slot, bits)
        )

    formats = {path: None if path in head or x.is_head else format_of(x) for path, x in by_path.items()}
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
