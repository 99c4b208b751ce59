"""The settings that a run chooses for itself where the user has given none. docs/training.md has why."""

import dataclasses
import logging
from collections.abc import Set
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from samebits.calibration.passes import current_value
from samebits.layers.apply import is_quantized
from samebits.layers.placement import on_one_device
from samebits.layers.slots import sites, slots
from samebits.models.base import Model
from samebits.quant.half import Float16
from samebits.quant.recipe import Recipe
from samebits.train.config import TrainConfig

_log = logging.getLogger(__name__)

_USUAL_ERROR = 0.08
"""The relative rounding error that the default rates suit, which is about that of four bits."""
_WORTH_STEPS = 4
"""How many times that error, squared, steps need in order to gain. It lies between four bits and three."""
_RATES = ("learning_rate", "state_learning_rate")


def starts_in_float(config: TrainConfig, model: Model, recipe: Recipe) -> bool:
    """Whether pretrained float weights are to learn from labels, through formats that calibration helps."""
    is_pretrained_float = model.origin.sha256 is not None and not is_quantized(model)
    narrows = any(rule.format not in (None, Float16()) for rule in recipe.rules)
    return config.distill == 0 and config.learning_rate > 0 and is_pretrained_float and narrows


def after_calibration(config: TrainConfig, unset: Set[str], model: nnx.Module) -> TrainConfig:
    """Chooses the `unset` rates and steps by how much the model, plainly rounded as it is, has lost."""
    if not unset:
        return config
    factor = max(_squared_error(model) / _USUAL_ERROR**2, 1)
    # With float steps first, the weights' rate is the one for learning the task.
    names = [name for name in _RATES[bool(config.quantize_from) :] if name in unset]
    # Two digits are the same on any machine.
    chosen: dict[str, Any] = {name: float(f"{factor * getattr(config, name):.2g}") for name in names}
    if factor < _WORTH_STEPS and not any(site.format for site in sites(model).values()):
        if config.quantize_from and "quantize_from" in unset:
            chosen["quantize_from"] = config.steps
        elif not config.quantize_from and config.teacher is None and unset >= {"steps", *_RATES}:
            chosen["steps"] = 0
    if chosen and config.steps:
        _log.info("For these formats, %s.", ", ".join(f"{name} is {x:g}" for name, x in chosen.items()))
    return dataclasses.replace(config, **chosen)


def _squared_error(model: nnx.Module) -> float:
    """The mean over the quantized matrices of each one's relative squared error, weighted by its size."""
    total = count = 0.0
    for slot in slots(model).values():
        if slot.format is not None and slot.kind != "vector" and not slot.is_head:
            w = on_one_device(slot.weight.unquantized())
            total += w.size * float(_relative_error(w, current_value(slot)))
            count += w.size
    return total / max(count, 1)


@jax.jit
def _relative_error(w: Array, rounded: Array) -> Array:
    return jnp.nan_to_num(jnp.square(rounded - w).sum() / jnp.square(w).sum(), posinf=0)
