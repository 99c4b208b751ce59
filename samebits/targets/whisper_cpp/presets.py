"""The `whisper-cpp-*` recipes, which give all matrices and the token table one of ggml's types.

Convolutions are float16, and the rest is float32. Plain rounding to a type without a K gives the very file
that `whisper-quantize` makes.
"""

import functools

from flax import nnx

from samebits.errors import InputError
from samebits.layers.slots import slots
from samebits.models.whisper import Whisper
from samebits.quant.ggml import TYPES
from samebits.quant.recipe import Recipe, rules_for
from samebits.targets.whisper_cpp import tensors
from samebits.targets.whisper_cpp.container import STORED

NAME = "whisper-cpp"


def recipe(type: str, model: nnx.Module) -> Recipe:
    if not (isinstance(model, Whisper) and model.has_head):
        raise InputError(f"{NAME}-{type.lower()} is for a Whisper with its decoder")
    if type in TYPES and (width := model.config.d_model) % (block := TYPES[type].block_size(())):
        nearest = "q4_0" if TYPES[type].bits <= 4 else "q5_1"
        raise InputError(
            f"{type} has blocks of {block} weights, and this Whisper is {width} wide; all matrices of a "
            f"file have one type, so choose {NAME}-{nearest} or a wider model"
        )
    return Recipe(rules_for({path: tensors.format_in(type, slot) for path, slot in slots(model).items()}))


PRESETS = {f"{NAME}-{x.lower()}": functools.partial(recipe, x) for x in STORED}
