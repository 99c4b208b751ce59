"""Calibration: each matrix in turn is rounded so that, on the quantized model's own inputs, its outputs come
as close as they can to the float model's."""

import contextlib
import functools
import logging
import math
import os
import tempfile
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg  # noqa: F401  (loads its BLAS, so that it can be limited)
from flax import nnx
from jax import Array
from threadpoolctl import threadpool_limits

from samebits.calibration import rounding, statistics
from samebits.calibration.curvature import Curvature
from samebits.calibration.passes import (
    Forward,
    Pass,
    Stages,
    Tracer,
    Weights,
    current_value,
    predict,
    rounding_error,
)
from samebits.calibration.program import Executables, Live, named_values, restore_values
from samebits.calibration.saved import Saved, fingerprint
from samebits.errors import InputError, some
from samebits.files import PathLike
from samebits.layers.placement import on_one_device
from samebits.layers.slots import Slot, sites, slots
from samebits.machine import release_freed_memory
from samebits.models.base import Model
from samebits.progress import advance, bar, part
from samebits.quant.format import State
from samebits.quant.half import Float16
from samebits.quant.recipe import select

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 60.0
_CURVATURE_SHARE, _TABLES_SHARE = 0.7, 0.3
"""For the estimate of the time: what those phases take, beside the rounding of the matrices."""
_COARSE = 0.25
"""A relative error between those of the best 2-bit and 3-bit tables for normal weights, 0.34 and 0.19."""

Stage = tuple[int, list[str]]
"""A stage's number, and those of its matrices that are to be rounded."""


def calibrate(
    model: nnx.Module,
    batches: Iterable[Any],
    *,
    only: Collection[str] | None = None,
    guided: bool = False,
    progress: PathLike | None = None,
    forward: Forward = predict,
) -> None:
    """Calibrates the model in place, on batches that `forward` takes. See `samebits.calibrate`."""
    batches = list(batches)
    if not batches:
        raise InputError("calibration needs at least one batch")
    if guided and not isinstance(model, Model):
        raise InputError(f"guided rounding is for the built-in families, not {type(model).__name__}")
    chosen = roundable(model, only)
    if not chosen:
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_matmul_precision("highest"))
        # On a CPU, JAX factorizes through SciPy's BLAS, whose idle threads spin on the cores that XLA needs.
        stack.enter_context(threadpool_limits(max((os.cpu_count() or 1) // 2, 1), "blas"))
        stack.enter_context(bar("Preparing calibration"))
        saved = None
        if progress is not None:
            saved = Saved(Path(progress).expanduser() / fingerprint(model, batches, (list(chosen), guided)))
        curvature = None
        if guided:
            curvature = Curvature(saved or Saved(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        _Calibration(model, chosen, batches, saved, curvature, forward).run()


def float_metrics(
    model: nnx.Module, paths: Collection[str], batches: Sequence[Any]
) -> Iterator[tuple[str, rounding.Metric]]:
    """The input metric of each of those weights that multiplies something, on the model's own inputs."""
    stages = Stages(Tracer(model, batches, {}))
    run = Pass(stages, _weights_of(model))
    for index, stage in _until_last(stages, paths):
        inputs = run.advance(index)
        if stage:
            metric = _input_metric(stage[0], statistics.of_inputs(inputs, [], None, []))
            yield from ((path, metric) for path in stage)


def roundable(model: nnx.Module, only: Collection[str] | None = None) -> dict[str, Slot]:
    """The slots that data can help to round."""
    by_path = slots(model)
    named = set(by_path if only is None else [only] if isinstance(only, str) else only)
    named |= select(sorted(named - by_path.keys()), by_path)
    return {path: slot for path, slot in by_path.items() if path in named and _can_gain(slot)}


def _can_gain(slot: Slot) -> bool:
    if slot.format is None or isinstance(slot.format, Float16) or slot.format.stochastic:
        return False
    return slot.weight.head_quantizer is None and len(slot.shape) > 1


class _Prepared(NamedTuple):
    """What a stage needs that does not depend on the rounding of those before it."""

    float_inputs: list[Array]
    float_live: list[Live]
    outputs: dict[str, rounding.Metric | None]


class _Calibration:
    def __init__(
        self,
        model: nnx.Module,
        chosen: Mapping[str, Slot],
        batches: Sequence[Any],
        saved: Saved | None,
        curvature: Curvature | None,
        forward: Forward,
    ) -> None:
        self._chosen, self._saved, self._curvature = chosen, saved, curvature
        self._follows_float = not (isinstance(model, Model) and model.shifts_frames and _is_coarse(chosen))
        original, executables = nnx.clone(model), Executables()
        rounds_activations = any(site.format for site in sites(original).values())
        for site in sites(original).values():
            site.set_format(None)
        self._tracer = Tracer(original, batches, executables, forward)
        self._float_stages = Stages(self._tracer)
        self._stages = (
            Stages(Tracer(model, batches, executables, forward)) if rounds_activations else self._float_stages
        )
        self._float_weights, self._weights = _weights_of(original, unquantized=chosen), _weights_of(model)
        self._undersampled: list[str] = []

    def run(self) -> None:
        # A tied table is the first layer as well as the last, so it has to be rounded before the others.
        tied = [path for path, slot in self._chosen.items() if slot.weight.tied_as]
        rest = [path for path in self._chosen if path not in tied]
        shares = np.array([_CURVATURE_SHARE * (self._curvature is not None), _TABLES_SHARE * bool(tied), 1])
        measuring, tables, matrices = shares / shares.sum()
        with part(measuring):
            if self._curvature is not None and rest and not (self._saved and self._saved.read("matrices")):
                self._curvature.measure(self._tracer, self._float_weights, set(rest))
        with part(tables):
            self._round_all("tables", tied, None)
        with part(matrices):
            own = Pass(self._stages, self._weights) if self._follows_float else None
            self._round_all("matrices", rest, own)
        if self._undersampled:
            _log.warning(
                "These matrices have more inputs than the data has positions, so their statistics are only "
                "approximate, and more calibration data would help: %s.",
                some(self._undersampled, limit=2),
            )

    def _round_all(self, phase: str, paths: Collection[str], quantized: Pass | None) -> None:
        """Without a `quantized` pass, the matrices are rounded for the float model's inputs."""
        stages, floating = _until_last(self._stages, paths), Pass(self._float_stages, self._float_weights)
        own = [] if quantized is None else quantized.live
        first, saved_at = self._resume(phase, stages, own + floating.live), time.monotonic()
        with (
            bar("Calibrating", len(stages), first) as show,
            contextlib.closing(
                _one_ahead(functools.partial(self._prepare, floating), stages[first:])
            ) as ahead,
        ):
            unsaved = None
            try:
                for (index, stage), prepared in zip(stages[first:], ahead, strict=True):
                    self._round_stage(stage, quantized.advance(index) if quantized else None, prepared)
                    last = index + 1 == len(stages)
                    unsaved = stages[: index + 1], [] if last else [*map(dict, own), *prepared.float_live]
                    if last or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                        self._save(phase, *unsaved)
                        saved_at, unsaved = time.monotonic(), None
                    release_freed_memory()
                    advance((index + 1) / len(stages))
                    show(index + 1, "")
            except KeyboardInterrupt:
                if unsaved is not None:
                    self._save(phase, *unsaved)
                raise

    def _prepare(self, floating: Pass, stage: Stage) -> _Prepared:
        with jax.default_matmul_precision("highest"):
            inputs = floating.advance(stage[0])
            outputs = {path: self._curvature.outputs(path) if self._curvature else None for path in stage[1]}
        return _Prepared(inputs, list(map(dict, floating.live)), outputs)

    def _round_stage(self, paths: Sequence[str], inputs: list[Array] | None, prepared: _Prepared) -> None:
        if not paths:
            return
        matrices = [self._float_weights(path) for path in paths]
        positions = self._curvature and self._curvature.positions(paths)
        if inputs is None:
            sums = statistics.of_inputs(prepared.float_inputs, [], positions, [])
        else:
            sums = statistics.of_inputs(inputs, prepared.float_inputs, positions, matrices)
        metric = _input_metric(paths[0], sums)
        if sum(x.size for x in prepared.float_inputs) < sums.gram.size:
            self._undersampled += paths
        drifts: Sequence[Array | None] = sums.drifts or [None for _ in paths]
        for path, w, drift in zip(paths, matrices, drifts, strict=True):
            slot = self._chosen[path]
            assert slot.format is not None
            solution = rounding.solve(slot.format, w, metric, drift, prepared.outputs[path])
            latent = _adopt(slot, solution)
            if self._saved is not None:
                leaves = {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(solution.state))}
                self._saved.write(f"rounded-{path}", {"latent": latent, **leaves})

    def _save(self, phase: str, done: Sequence[Stage], lives: Sequence[Live]) -> None:
        if self._saved is None:
            return
        self._saved.write(phase, {"stages": len(done), **named_values(lives)})
        if self._curvature is not None:
            for path in (path for _, stage in done for path in stage):
                self._curvature.forget(path)

    def _resume(self, phase: str, stages: Sequence[Stage], lives: Sequence[Live]) -> int:
        """Puts the model and `lives` where `_save` left them, and returns the number of finished stages."""
        if self._saved is None or not (values := self._saved.read(phase)):
            return 0
        done = int(values.pop("stages"))
        _log.info("Resuming calibration at stage %d of %d.", done, len(stages))
        for path in (path for _, stage in stages[:done] for path in stage):
            slot, stored = self._chosen[path], self._saved.read(f"rounded-{path}")
            if not stored:
                raise InputError(f"{self._saved.folder}: has lost {path}; delete it to calibrate anew")
            assert slot.quantizer is not None
            leaves = [stored[str(index)] for index in range(len(stored) - 1)]
            _restart(slot, slot.quantizer.structure.unflatten(leaves), stored["latent"])
        restore_values(lives, values)
        return done


def _is_coarse(chosen: Mapping[str, Slot]) -> bool:
    """Whether plain rounding loses as much of the largest matrix as two bits do."""
    return rounding_error(max(chosen.values(), key=lambda slot: math.prod(slot.shape))) > _COARSE**2


def _one_ahead(
    function: Callable[[Stage], _Prepared], stages: Sequence[Stage]
) -> Generator[_Prepared, None, None]:
    """Each result, while a thread makes the next. Rounding is serial, and would leave other cores idle."""
    with ThreadPoolExecutor(1) as pool:
        pending = [pool.submit(function, stage) for stage in stages[:1]]
        for index in range(len(stages)):
            result = pending.pop().result()
            pending += [pool.submit(function, stage) for stage in stages[index + 1 : index + 2]]
            yield result


def _weights_of(model: nnx.Module, unquantized: Collection[str] = ()) -> Weights:
    by_path = slots(model)
    return lambda path: (
        on_one_device(by_path[path].weight.unquantized())
        if path in unquantized
        else current_value(by_path[path])
    )


def _until_last(stages: Stages, paths: Collection[str]) -> list[Stage]:
    """The stages up to the last one that has any of `paths`."""
    wanted = set(paths)
    shares = [[path for path in stage if path in wanted] for stage in stages.paths]
    while shares and not shares[-1]:
        shares.pop()
    return list(enumerate(shares))


def _input_metric(path: str, sums: statistics.InputStatistics) -> rounding.Metric:
    if not np.isfinite(np.diagonal(sums.gram)).all():
        raise InputError(f"{path}: its inputs are not finite on the calibration data")
    return rounding.input_metric(sums.gram, sums.positions)


def _adopt(slot: Slot, solution: rounding.Solution) -> Array:
    """Gives the slot the solution's state, and latent values that round to it, which it returns."""
    assert slot.quantizer is not None
    if slot.quantizer.mode == "tuned":
        # From the middle of its cell, a code changes only when many steps agree, and not through their noise.
        _restart(slot, solution.state, solution.rounded)
        return solution.rounded
    _restart(slot, solution.state, latent := rounding.latent_values(solution))
    # A format that fits its state at each call may fit another one to these latent values.
    _restart(slot, solution.state, latent := _mended(latent, current_value(slot), solution.rounded))
    return latent


@jax.jit
def _mended(latent: Array, value: Array, rounded: Array) -> Array:
    return jnp.where((value != rounded).any(range(1, value.ndim), keepdims=True), rounded, latent)


def _restart(slot: Slot, state: State, latent: Any) -> None:
    assert slot.quantizer is not None
    slot.quantizer.restart(state)
    slot.set_unquantized(latent)
