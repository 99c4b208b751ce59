"""The palette presets' formats, for a Conformer and, by the kinds of its weights, for any other model."""

from flax import nnx

from samebits.layers.slots import Slot, slots
from samebits.models.conformer import Conformer
from samebits.quant.format import Format
from samebits.quant.half import Float16
from samebits.quant.outliers import Outliers
from samebits.quant.palette import Palette
from samebits.quant.pruned import PrunedFloat16
from samebits.quant.sliced import Sliced

_BY_HEAD = ("q_proj.weight", "k_proj.weight", "v_proj.weight", "relative_k_proj.weight")


def choices(model: nnx.Module) -> dict[str, list[Format | None]]:
    """The formats that a plan may choose from: the presets' own, at each width."""
    return {
        path: [palette_format(model, slot, bits) for bits in (2, 3, 4, 6, 8, None)]
        for path, slot in slots(model).items()
        if path.startswith("encoder.") and isinstance(palette_format(model, slot, 4), Outliers | Sliced)
    }


def is_depthwise(slot: Slot) -> bool:
    """True for a depthwise kernel. The subsampler's first has the same shape, and is not one."""
    return slot.kind == "conv" and slot.shape[1] == 1 and slot.path != "encoder.subsampling.layers.0.weight"


def palette_format(model: nnx.Module, slot: Slot, bits: int | None) -> Format:
    """Matrices get a palette and 1% of outliers, and depthwise kernels and small tensors float16."""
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
