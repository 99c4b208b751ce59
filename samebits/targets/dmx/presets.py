"""The numerics of d-Matrix's DistilGPT2 config of 2024, for a model of any size.

Matrices are block floats of 4 or 8 bits in blocks of 128, and the head and each product's inputs have 8.
Activations between modules are 16-bit floats. Any model can train under these, but only GPT-2 exports.
"""

from flax import nnx

from samebits.layers.slots import slots
from samebits.quant.block import BlockFloat
from samebits.quant.cast import Cast
from samebits.quant.format import Format
from samebits.quant.recipe import Recipe
from samebits.quant.scalar import SmallFloat
from samebits.targets.dmx.modules import Casts, modules, recipe_for

_OPERAND = BlockFloat(bits=8, block_size=128)
_BETWEEN = SmallFloat(exponent_bits=5, fraction_bits=10, bias=15)


def choices(model: nnx.Module) -> dict[str, list[Format | None]]:
    """The three widths of the vendor's block floats, for the matrices inside the layers."""
    formats: list[Format | None] = [BlockFloat(bits=bits, block_size=128) for bits in (4, 6, 8)]
    return {p: formats for p, slot in slots(model).items() if slot.kind == "linear" and p != "lm_head.weight"}


def block_float(model: nnx.Module, bits: int) -> Recipe:
    """Matrices in `bits` and the output head in 8; 8-bit inputs to products; a 16-bit float elsewhere."""
    boundary: dict[str, Cast] = {"input": _BETWEEN, "residual": _BETWEEN, "output": _BETWEEN}
    by_kind: dict[str, dict[str, Cast]] = {
        "Linear": {
            "input": _OPERAND,
            "weight": BlockFloat(bits=bits, block_size=128),
            "bias": BlockFloat(bits=24, block_size=1),
            "output": _BETWEEN,
        },
        "ActActMatMul": {
            "input": _OPERAND,
            "multiplier": BlockFloat(bits=8, block_size=128, axis=-2),
            "output": _BETWEEN,
        },
        **dict.fromkeys(("Embedding", "GELU", "LayerNorm", "ResAdd", "Softmax"), boundary),
    }
    heads = {"lm_head.weight", *(path for path, slot in slots(model).items() if slot.is_head)}
    casts: Casts = {}
    for path, module in modules(model).items():
        if path != "transformer.resadd":  # The config leaves the sum of the two embeddings to its consumers.
            casts[path] = {c: f for c, f in by_kind.get(module.kind, {}).items() if c in module.places}
        if module.places.get("weight") in heads:
            casts[path]["weight"] = _OPERAND
    return recipe_for(casts, model)
