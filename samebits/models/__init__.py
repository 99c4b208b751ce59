"""The model families. They name no format and no target."""

import importlib

from samebits.errors import InputError, suggest
from samebits.models.base import Model

_CLASSES = {
    "aria": "Aria",
    "conformer": "Conformer",
    "deltanet": "DeltaNet",
    "gpt2": "GPT2",
    "llama": "Llama",
    "whisper": "Whisper",
}
FAMILIES = tuple(_CLASSES)


def family(name: str) -> type[Model]:
    """The model class of a family."""
    if name not in _CLASSES:
        raise InputError(f"unknown model family {name!r}; {suggest(name, _CLASSES)}")
    return getattr(importlib.import_module(f"samebits.models.{name}"), _CLASSES[name])
