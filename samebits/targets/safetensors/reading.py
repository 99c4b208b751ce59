"""From an upstream checkpoint's config and tensors to a model's."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from samebits import schema
from samebits.errors import InputError
from samebits.layers.slots import slots
from samebits.models.base import Model
from samebits.targets.layout import Layout


def config_from(cls: type, data: Mapping[str, Any], **overrides: Any) -> Any:
    """A config from the keys of an upstream `config.json` that it has fields for."""
    known = {field.name: data[field.name] for field in dataclasses.fields(cls) if field.name in data}
    return schema.build(cls, {**known, **overrides})


def section(data: dict[str, Any], key: str, default: Any) -> Any:
    """The part of a config under this key."""
    if not isinstance(data.get(key), dict | None):
        raise InputError(f"{key}: expected keys and values, found {data[key]!r}")
    return data.get(key) or default


def fill(model: Model, layout: Layout, tensors: Mapping[str, np.ndarray]) -> None:
    """Sets all of a model's parameters from a checkpoint's tensors."""
    by_path = {path: slot for path, slot in slots(model).items() if not slot.is_head}
    for path, values in layout.read(tensors, {path: slot.shape for path, slot in by_path.items()}):
        if np.issubdtype(values.dtype, np.integer):
            raise InputError(f"{path} holds integers; load the float checkpoint, not a compressed one")
        by_path[path].set_latent(values)
