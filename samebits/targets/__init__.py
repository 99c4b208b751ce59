"""Deployment formats: reading them, writing them, and running them in the vendor's runtime."""

import importlib
from collections.abc import Iterator

from flax import nnx

from samebits.errors import InputError, suggest
from samebits.layers.apply import recipe_of
from samebits.quant.static import StaticInt
from samebits.targets.base import Target

NAMES = ("openvino", "coreml", "onnx", "onnx-genai", "gguf", "whisper-cpp", "mlx", "dmx", "safetensors")
"""In the order in which they are asked to recognize a folder: MLX and d-Matrix have safetensors too."""


def target(name: str) -> Target:
    """Returns the target of that name. Its vendor's packages are imported only when they are needed."""
    if name not in NAMES:
        raise InputError(f"unknown target {name!r}; {suggest(name, NAMES)}")
    return importlib.import_module(f"samebits.targets.{name.replace('-', '_')}").TARGET


def all_targets() -> Iterator[Target]:
    return map(target, NAMES)


def target_for(model: nnx.Module) -> Target | None:
    """The target that the model's recipe came from, or else the one that stores its formats."""
    if (recipe := recipe_of(model)).target is not None:
        return target(recipe.target)
    formats = [rule.format for rule in recipe.rules + recipe.activations]
    if static := [format for format in formats if isinstance(format, StaticInt)]:
        return target(static[0].runtime)
    storing = [found for found in all_targets() if any(isinstance(x, found.formats) for x in formats)]
    suited = [found for found in storing if getattr(model, "family", None) in found.families]
    return next(iter(suited or storing), None)
