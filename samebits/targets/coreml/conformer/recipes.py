"""The Core ML presets for a Conformer and, by the kinds of its weights, for any other model."""

from flax import nnx

from samebits.layers.slots import Slot, slots
from samebits.models.base import Model
from samebits.models.conformer import Conformer
from samebits.quant.format import Format
from samebits.quant.half import Float16
from samebits.quant.outliers import Outliers
from samebits.quant.palette import Palette
from samebits.quant.pruned import PrunedFloat16
from samebits.quant.recipe import Recipe, rules_for
from samebits.quant.sliced import Sliced

_BITS = {"coreml-fp16": None, **{f"coreml-palette{bits}": bits for bits in (8, 6, 4, 3, 2)}}
_BY_HEAD = ("q_proj.weight", "k_proj.weight", "v_proj.weight", "relative_k_proj.weight")


def recipe(preset: str, model: nnx.Module) -> Recipe:
    """The preset: matrices get a palette and 1% of outliers, and depthwise kernels and small tensors float16.

    A speech model's head is not in the program, so it stays float. It is also frozen, since the app keeps
    its own copy, unless the model began with random weights.
    """
    head, frozen = [], []
    if isinstance(model, Model):
        head, frozen = model.head_paths(), model.head_modules() if model.origin.sha256 else []
    formats = {
        path: None if path in head or slot.is_head else _format(model, slot, _BITS[preset])
        for path, slot in slots(model).items()
    }
    return Recipe(rules_for(formats), frozen=frozen)


def choices(model: nnx.Module) -> dict[str, list[Format | None]]:
    """The formats that a plan may choose from: the presets' own, at each width."""
    return {
        path: [_format(model, slot, bits) for bits in (2, 3, 4, 6, 8, None)]
        for path, slot in slots(model).items()
        if path.startswith("encoder.") and isinstance(_format(model, slot, 4), Outliers | Sliced)
    }


def is_depthwise(slot: Slot) -> bool:
    """True for a depthwise kernel. The subsampler's first has the same shape, and is not one."""
    return slot.kind == "conv" and slot.shape[1] == 1 and slot.path != "encoder.subsampling.layers.0.weight"


def _format(model: nnx.Module, slot: Slot, bits: int | None) -> Format:
    if isinstance(slot.format, PrunedFloat16):
        return slot.format
    if bits is None or is_depthwise(slot):
        return Float16()
    if isinstance(model, Conformer):
        if slot.path == "encoder.subsampling.linear.bias":
            return Palette(bits)
        if slot.path.endswith(_BY_HEAD) and model.config.num_attention_heads > 1:
            return Sliced(Outliers(Palette(bits)), model.config.num_attention_heads)
    return Outliers(Palette(bits)) if slot.kind != "vector" and slot.weight.trainable else Float16()
