"""The settings that a run chooses for itself where the user has given none. docs/training.md has why."""

import dataclasses
import logging
import math
from collections.abc import Set
from typing import Any

from flax import nnx

from samebits.calibration.passes import rounding_error
from samebits.calibration.sequential import roundable
from samebits.layers.slots import sites, slots
from samebits.train.config import TrainConfig

_log = logging.getLogger(__name__)

_USUAL_ERROR = 0.08
"""The relative rounding error that the default rates suit, which is about that of four bits."""
_COARSE_ERROR = 0.16
"""From this error on, which lies between those of four bits and three, steps gain on calibration."""
_RATES = ("learning_rate", "state_learning_rate")


def for_distillation(config: TrainConfig, unset: Set[str], model: nnx.Module) -> TrainConfig:
    """The `unset` rates and steps, for a model that is still plainly rounded and about to be calibrated."""
    if not (names := [name for name in _RATES if name in unset]):
        return config
    error = _squared_error(model)
    factor = max(error / _USUAL_ERROR**2, 1)
    # Two digits are the same on any machine.
    rates: dict[str, Any] = {name: float(f"{factor * getattr(config, name):.2g}") for name in names}
    if unset >= {"steps", *_RATES} and config.teacher is None and _calibration_is_enough(model, error):
        _log.info("At these widths, steps add little to calibration, so there are none without --steps.")
        return dataclasses.replace(config, steps=0, **rates)
    if config.steps:
        _log.info("For these formats, %s.", " and ".join(f"{name} is {x:g}" for name, x in rates.items()))
    return dataclasses.replace(config, **rates)


def for_fine_tuning(config: TrainConfig, unset: Set[str], model: nnx.Module) -> TrainConfig:
    """An `unset` `quantize_from`, for pretrained float weights that are to learn from labels."""
    if "quantize_from" not in unset or not config.steps or not config.learning_rate:
        return config
    if not roundable(model) or not _calibration_is_enough(model, _squared_error(model)):
        return config
    _log.info("At these widths, the steps are in float and rounding follows; --quantize-from 0 rounds first.")
    return dataclasses.replace(config, quantize_from=config.steps)


def _calibration_is_enough(model: nnx.Module, squared_error: float) -> bool:
    return squared_error < _COARSE_ERROR**2 and not any(site.format for site in sites(model).values())


def _squared_error(model: nnx.Module) -> float:
    """The mean over the quantized matrices of each one's relative squared error, weighted by its size."""
    total = count = 0.0
    for slot in slots(model).values():
        if slot.format is not None and slot.kind != "vector" and not slot.is_head:
            total += math.prod(slot.shape) * rounding_error(slot)
            count += math.prod(slot.shape)
    return total / max(count, 1)
