"""The `gguf-*` recipes, which give each tensor the type that `llama-quantize` gives it.

`--recipe` also takes that tool's own spelling, such as `Q4_K_M`. Below 8 bits, the head is Q6_K. A row that
is not whole blocks of 256 gets a type with blocks of 32. Plain rounding to `Q4_0`, `Q4_1`, `Q5_0`, `Q5_1` and
`Q8_0` gives that tool's very bytes. The other types search for their scales in their own way.
"""

import functools
import re

from flax import nnx

from samebits.layers.slots import Slot, slots
from samebits.quant.format import Format
from samebits.quant.ggml import TYPES
from samebits.quant.recipe import Recipe, rules_for
from samebits.targets.decoders import HEAD
from samebits.targets.gguf import tensors

_FALLBACKS = {
    "Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0",
}  # fmt: skip
"""For rows that are not whole blocks of 256. Those that are not whole blocks of 32 stay float16."""


def _type(mix: str, slot: Slot, config: object) -> str:
    """`Q4_K` means `Q4_K_M`, and so on. The `IQ4` mixes are those under an importance matrix."""
    if mix in ("F16", "BF16", "Q8_0"):
        return mix
    if slot.path == HEAD or slot.weight.tied_as:
        return "Q6_K"
    makes_values = slot.path.endswith(("v_proj.weight", "in_proj_qkv.weight"))
    sharing = getattr(config, "num_attention_heads", 1) // getattr(config, "num_key_value_heads", 1)
    if mix.startswith("IQ4") and makes_values and sharing >= 4:
        return "Q5_K"
    if layer := re.match(r"layers\.(\d+)\.", slot.path):
        number, count = int(layer[1]), getattr(config, "num_hidden_layers", 1)
        is_down = slot.path.endswith("down_proj.weight")
        is_output = slot.path.endswith("o_proj.weight")
        if mix == "Q2_K" and (makes_values or is_down or is_output):
            return "Q4_K" if makes_values and sharing >= 4 else "Q3_K"
        if mix in ("Q3_K", "Q3_K_M") and (makes_values or is_down or is_output):
            return "Q5_K" if (makes_values and number < 2) or (is_down and number < count // 16) else "Q4_K"
        if mix == "Q4_K_S" and ((makes_values and number < 4) or (is_down and number < count // 8)):
            return "Q5_K"
        wider = not count // 8 <= number < 7 * count // 8 or (number - count // 8) % 3 == 2
        if mix in ("Q4_K", "Q4_K_M", "Q5_K", "Q5_K_M") and wider and (makes_values or is_down):
            return "Q6_K"
    return mix.removesuffix("_M").removesuffix("_S")


def _format(mix: str, slot: Slot, config: object) -> Format | None:
    if slot.kind == "vector" or slot.is_head or len(slot.shape) != 2:
        return None
    name = _type(mix, slot, config)
    while name in TYPES and slot.shape[1] % TYPES[name].block_size(slot.shape):
        name = _FALLBACKS.get(name, "F16")
    return tensors.fitted(config, slot.path, tensors.FORMATS[name])


def _recipe(mix: str, model: nnx.Module) -> Recipe:
    config = getattr(model, "config", None)
    return Recipe(rules_for({path: _format(mix, slot, config) for path, slot in slots(model).items()}))


def choices(model: nnx.Module, config: object) -> dict[str, list[Format | None]]:
    """The formats that a plan may choose from. `Q4_0` is left out, since `IQ4_NL` is closer at its size."""
    names = [*(name for name in TYPES if name != "Q4_0"), "F16"]
    return {
        path: [tensors.fitted(config, path, tensors.FORMATS[name]) for name in names]
        for path, slot in slots(model).items()
        if slot.kind != "vector" and not slot.is_head
    }


PRESETS = {
    f"gguf-{mix.lower()}": functools.partial(_recipe, mix)
    for mix in (
        *("Q4_0", "Q4_1", "IQ4_NL", "Q4_K", "Q4_K_S", "Q4_K_M", "Q5_0", "Q5_1", "Q5_K", "Q5_K_S", "Q5_K_M"),
        *("Q2_K", "Q3_K", "Q3_K_S", "Q3_K_M", "IQ4_XS", "Q6_K", "Q8_0", "F16", "BF16"),
    )
}
