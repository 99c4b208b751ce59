"""Calibration: each matrix in turn is rounded so that, on the quantized model's own inputs, its outputs come
as close as they can to the float model's."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samebits.calibration import activations
from samebits.calibration.engine import sequence
from samebits.calibration.engine.results import Results
from samebits.calibration.engine.saved import fingerprint
from samebits.calibration.methods import gptq, learned_codes
from samebits.calibration.statistics.noise import Forward, predict
from samebits.errors import InputError, some
from samebits.files import PathLike
from samebits.layers.slots import Slot, slots, static_sites
from samebits.layers.stacks import restack, unstacked
from samebits.machine import current_device
from samebits.models.base import Model
from samebits.progress import part
from samebits.quant.half import Float16
from samebits.quant.recipe import select

_log = logging.getLogger(__name__)

_CURVATURE_SHARE, _TABLES_SHARE = 0.7, 0.2
"""For the estimate of the time: what those phases take, beside the rounding of the matrices."""
_FINE = 0.015
"""Below this relative error, which is about that of six bits, bfloat16's own would begin to count."""


def calibrate(
    model: nnx.Module,
    batches: Iterable[Any],
    *,
    only: Collection[str] | None = None,
    guided: bool = False,
    learn_codes: bool = True,
    progress: PathLike | None = None,
    forward: Forward = predict,
    ranges_only: bool = False,
) -> None:
    """Calibrates the model in place, on batches that `forward` takes. See `samebits.calibrate`.

    With `ranges_only`, the static sites are calibrated, and the weights keep plain rounding.
    """
    batches = list(batches)
    if not batches:
        raise InputError("calibration needs at least one batch")
    if static := static_sites(model):
        named = _named(model, only)
        if chosen_sites := {path: site for path, site in static.items() if path in named}:
            activations.calibrate(model, chosen_sites, named, batches, forward)
    if not ranges_only and (chosen := roundable(copy := unstacked(model), only)):
        narrow = {
            p: slot.shape for p, slot in chosen.items() if learn_codes and learned_codes.suits(slot.format)
        }
        rounds = learned_codes.rounds_for(narrow, on_accelerator=current_device().is_accelerator)
        _round(copy, chosen, batches, guided, rounds, progress, forward)
        restack(model, copy)


def _round(
    model: nnx.Module,
    chosen: Mapping[str, Slot],
    batches: Sequence[Any],
    guided: bool,
    rounds: Mapping[str, int],
    progress: PathLike | None,
    forward: Forward,
) -> None:
    error, by_path = _usual_error(chosen), slots(model)
    if isinstance(model, Model):
        model.ease_rounding(chosen, batches)
    folder = None
    if progress is not None:
        folder = Path(progress).expanduser() / fingerprint(
            model, batches, (list(chosen), guided, *rounds.items())
        )

    def in_float(path: str) -> Array:
        return chosen[path].weight.unquantized() if path in chosen else current_value(by_path[path])

    with sequence.opened(model, batches, forward, in_float, rough=error > _FINE, progress=folder) as engine:
        results = Results(engine.saved, chosen)

        def quantized(path: str) -> Array:
            return results.value(path) if path in results else current_value(by_path[path])

        # A tied table is the first layer as well as the last, so it has to be rounded before the others.
        tied = [path for path, slot in chosen.items() if slot.weight.tied_as]
        tables, matrices = engine.stages(tied), engine.stages(chosen.keys() - tied)
        shares = np.array([_CURVATURE_SHARE * guided, _TABLES_SHARE * bool(tables), 1])
        measuring, *rounding = shares / shares.sum()
        with part(measuring):
            if guided:
                engine.measure_curvature([path for stage in matrices for path in stage])
        phases = (tables, None), (matrices, quantized)
        for share, (stages, weights) in zip(rounding, phases, strict=True):
            done = sum(all(path in results for path in stage) for stage in stages)
            if 0 < done < len(stages):
                _log.info("Resuming calibration at stage %d of %d.", done, len(stages))
            with part(share):
                for path, problem in engine.problems(stages, "Calibrating", weights, done):
                    if path in tied and isinstance(model, Model):
                        damping = problem.inputs.damping + model.table_damping
                        problem = problem._replace(inputs=problem.inputs._replace(damping=damping))
                    if path not in results:
                        solution = gptq.solve(format := results.format(path), problem)
                        if path in rounds:
                            solution = learned_codes.improve(format, problem, solution, rounds[path])
                        results.add(path, solution)
        paths = [path for stage in tables + matrices for path in stage]
        if short := [
            path for path in paths if sum(engine.positions(path)) < math.prod(chosen[path].shape[1:])
        ]:
            _log.warning(
                "These matrices have more inputs than the data has positions, so their statistics are only "
                "approximate, and more calibration data would help: %s.",
                some(short, limit=2),
            )
        results.adopt(paths)


def roundable(model: nnx.Module, only: Collection[str] | None = None) -> dict[str, Slot]:
    """Returns the slots whose rounding calibration can improve, by path."""
    named = _named(model, only)
    return {path: slot for path, slot in slots(model).items() if path in named and _can_gain(slot)}


def _named(model: nnx.Module, only: Collection[str] | None) -> set[str]:
    """The paths of the weights and the static sites that those patterns name, or else of all."""
    paths = {*slots(model), *static_sites(model)}
    named = set(paths if only is None else [only] if isinstance(only, str) else only)
    return named | select(sorted(named - paths), paths)


def _can_gain(slot: Slot) -> bool:
    if slot.format is None or isinstance(slot.format, Float16) or slot.format.stochastic:
        return False
    return slot.weight.head_quantizer is None and len(slot.shape) > 1


def _usual_error(chosen: Mapping[str, Slot]) -> float:
    """That of plain rounding in the largest matrix. Tables often have a wider format, and come last."""
    largest = max(chosen.values(), key=lambda slot: (slot.kind != "embedding", math.prod(slot.shape)))
    return math.sqrt(rounding_error(largest))


def current_value(slot: Slot) -> Array:
    w = slot.weight.unquantized()
    return w if slot.quantizer is None else slot.quantizer.decoded(w)


def rounding_error(slot: Slot) -> float:
    """`|Q(W) - W|^2 / |W|^2`, or 0 for a weight of zeros."""
    return float(_relative_squared_error(slot.weight.unquantized(), current_value(slot)))


@jax.jit
def _relative_squared_error(w: Array, rounded: Array) -> Array:
    return jnp.nan_to_num(jnp.square(rounded - w).sum() / jnp.square(w).sum(), posinf=0)
