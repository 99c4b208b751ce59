"""Number formats, their straight-through gradients, and recipes."""

from samebits.quant.block import BlockFloat, MXFloat, MXInt, ScaledBlock
from samebits.quant.coreml import CoreMLInt
from samebits.quant.exact import divide, round_fp16, straight_through
from samebits.quant.format import Format
from samebits.quant.fp4 import MXFP4, NVFP4
from samebits.quant.ggml import IQ4_NL, IQ4_XS, Q2_K, Q3_K, Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0
from samebits.quant.half import BFloat16, Float16
from samebits.quant.mlx import MLXInt
from samebits.quant.nncf import NNCFInt
from samebits.quant.ort import ORTActivations, ORTGatherInt, ORTInt
from samebits.quant.outliers import Outliers
from samebits.quant.palette import Palette
from samebits.quant.recipe import Recipe, Rule
from samebits.quant.scalar import FixedPoint, SmallFloat
from samebits.quant.shorthand import parse_format
from samebits.quant.sliced import Sliced
from samebits.quant.static import ChannelInt, StaticInt
from samebits.quant.tiled import Tiled

__all__ = [
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
    "NVFP4",
    "Q2_K",
    "Q3_K",
    "Q4_0",
    "Q4_1",
    "Q4_K",
    "Q5_0",
    "Q5_1",
    "Q5_K",
    "Q6_K",
    "Q8_0",
    "BFloat16",
    "BlockFloat",
    "ChannelInt",
    "CoreMLInt",
    "FixedPoint",
    "Float16",
    "Format",
    "MLXInt",
    "MXFloat",
    "MXInt",
    "NNCFInt",
    "ORTActivations",
    "ORTGatherInt",
    "ORTInt",
    "Outliers",
    "Palette",
    "Recipe",
    "Rule",
    "ScaledBlock",
    "Sliced",
    "SmallFloat",
    "StaticInt",
    "Tiled",
    "divide",
    "parse_format",
    "round_fp16",
    "straight_through",
]
