"""The `onnx-*` recipes, and the formats that a plan may choose from.

`onnx-int2`, `onnx-int4` and `onnx-int8` give every matrix asymmetric blocks of 64, with float32 scales. A
tied embedding shares the head's codes, and other embeddings stay in float. `onnx-int4-fp16` has its scales
and all other weights in float16. `onnx-int4-level4` also rounds each product's input to int8, as ONNX Runtime
does at `accuracy_level=4`. `onnx-w8a8` and `onnx-w4a8` have static activations.
"""

import functools
import re

from flax import nnx

from samebits.layers.slots import sites, slots
from samebits.quant.format import Format
from samebits.quant.half import Float16
from samebits.quant.ort import ORTActivations, ORTInt
from samebits.quant.recipe import Recipe, Rule, rules_for
from samebits.quant.static import ChannelInt
from samebits.targets import static
from samebits.targets.onnx.names import ADAPTER_PATH


def input_site(weight_path: str) -> str:
    """The path of the site on the inputs of a matrix. The layers of a stack share theirs."""
    return re.sub(r"(^|\.)(weight|kernel(\.\d+)?)$", r"\1input", weight_path)


def is_float16(model: nnx.Module) -> bool:
    """Whether its recipe is that of a float16 graph, with norms and biases in float16 too."""
    return all(isinstance(slot.format, Float16) for slot in slots(model).values() if slot.kind == "vector")


def _recipe(model: nnx.Module, format: ORTInt, *, level4: bool = False) -> Recipe:
    """Every matrix product gets the format. So does a tied table, whose one set of codes serves the head."""
    by_path, rules = slots(model), []
    for path, slot in by_path.items():
        if slot.weight.tied_as:
            rules.append(Rule(path, None if slot.is_head else format))
    rules.append(Rule("*", format, kinds=("linear",)))
    if any(".pointwise_conv1." in path for path in by_path):
        rules += [Rule(f"*.pointwise_conv{number}", format, kinds=("conv",)) for number in (1, 2)]
    if format.scale_dtype == "float16":
        rules.append(Rule("*", Float16(), kinds=("conv", "embedding", "vector")))
    by_site: dict[str, Format | None] = dict.fromkeys(sites(model))
    for path, slot in by_path.items():
        if level4 and slot.kind == "linear" and input_site(path) in by_site:
            by_site[input_site(path)] = ORTActivations(block_size=format.block_size)
    return Recipe(rules, rules_for(by_site))


def choices(model: nnx.Module) -> dict[str, list[Format | None]]:
    """Scales are float16, which costs no measurable accuracy. The graph widens them as it loads."""
    widths = {2: (32, 64), 4: (16, 32, 64, 128, 256), 8: (64, 256)}
    formats: list[Format | None] = [
        ORTInt(bits=bits, block_size=size, scale_dtype="float16")  # type: ignore[arg-type]
        for bits, sizes in widths.items()
        for size in sizes
    ]
    matrices = (path for path, slot in slots(model).items() if slot.kind != "vector" and not slot.is_head)
    return {path: [*formats, Float16()] for path in matrices if path != ADAPTER_PATH}


def _static(model: nnx.Module, matrices: Format | None) -> Recipe:
    """A language model's outliers need all 8 bits, and decoding mostly waits for memory."""
    int8 = ChannelInt(unsigned=True) if getattr(model, "modality", None) == "language" else static.INT8
    return static.recipe(model, runtime="onnx", matrices=matrices or int8, others=int8)


PRESETS = {
    "onnx-int2": functools.partial(_recipe, format=ORTInt(bits=2)),
    "onnx-int4": functools.partial(_recipe, format=ORTInt(bits=4)),
    "onnx-int8": functools.partial(_recipe, format=ORTInt(bits=8)),
    "onnx-int4-fp16": functools.partial(_recipe, format=ORTInt(bits=4, scale_dtype="float16")),
    "onnx-int4-level4": functools.partial(_recipe, format=ORTInt(bits=4), level4=True),
    "onnx-w8a8": functools.partial(_static, matrices=None),
    "onnx-w4a8": functools.partial(_static, matrices=ChannelInt(bits=4)),
}
