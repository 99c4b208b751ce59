"""Number formats, their straight-through gradients, and recipes."""

from samebits.quant.exact import divide, round_fp16, straight_through
from samebits.quant.format import Format
from samebits.quant.half import BFloat16, Float16
from samebits.quant.nncf import NNCFInt
from samebits.quant.recipe import Recipe, Rule

__all__ = [
    "BFloat16",
    "Float16",
    "Format",
    "NNCFInt",
    "Recipe",
    "Rule",
    "divide",
    "round_fp16",
    "straight_through",
]
