"""Deployment formats: reading them, writing them, and running them in the vendor's runtime."""

import importlib
from collections.abc import Iterator

from samebits.errors import InputError, suggest
from samebits.targets.base import Target

NAMES = ("openvino", "coreml", "onnx", "dmx", "safetensors")
"""In the order in which they are asked to recognize a folder: a d-Matrix folder has safetensors too."""


def target(name: str) -> Target:
    """A target's package imports its vendor's packages only when it needs them."""
    if name not in NAMES:
        raise InputError(f"unknown target {name!r}; {suggest(name, NAMES)}")
    return importlib.import_module(f"samebits.targets.{name}").TARGET


def all_targets() -> Iterator[Target]:
    return map(target, NAMES)
