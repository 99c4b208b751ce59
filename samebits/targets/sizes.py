"""Declaring a model from sizes that a file or a user gave, within limits and before anything is allocated."""

import dataclasses
import math
from typing import Any, TypeVar

import jax

from samebits.errors import InputError
from samebits.layers.slots import slots
from samebits.machine import current_device
from samebits.models.base import Model

M = TypeVar("M", bound=Model)

MAX_LAYERS = 1024
MAX_SIZE = 1 << 24


def check_config(config: Any) -> None:
    """Every whole number of a family's config is a size, a count of layers or a token's id."""
    for field in dataclasses.fields(config):
        limit = MAX_LAYERS if field.name.endswith(("_layer", "_layers")) else MAX_SIZE
        if type(value := getattr(config, field.name)) is int and (
            value > limit or (value < 0 and limit == MAX_LAYERS)
        ):
            raise InputError(f"{field.name} is {value:,}; it must be from 0 to {limit:,}")


def declare(family: type[M], config: Any) -> M:
    """`family(config)`, which has shapes and no values, if its weights fit the memory of the devices."""
    check_config(config)
    model = family(config)
    shapes = {path: slot.shape for path, slot in slots(model).items() if not slot.is_head}
    needed, memory = (
        4 * sum(map(math.prod, shapes.values())),
        current_device().memory * jax.local_device_count(),
    )
    if needed > memory:
        largest = max(shapes, key=lambda path: math.prod(shapes[path]))
        raise InputError(
            f"the weights need {needed / 1e9:,.1f} GB as float32, and the memory is {memory / 1e9:,.1f} GB; "
            f"the largest is {largest}, {list(shapes[largest])}. Check the sizes, or use a larger machine"
        )
    return model
