"""Runs the float model and the quantized one side by side, from one matrix to the next."""

import contextlib
import math
import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.linalg  # noqa: F401  (loads its BLAS, so that it can be limited)
from flax import nnx
from jax import Array
from threadpoolctl import threadpool_limits

from samebits.calibration.engine.curvature import Curvature
from samebits.calibration.engine.program import Executables
from samebits.calibration.engine.room import Limits, Room
from samebits.calibration.engine.saved import Saved
from samebits.calibration.engine.streams import Stream, Weights, device_of, trace
from samebits.calibration.methods import Problem
from samebits.calibration.statistics import sums
from samebits.calibration.statistics.hessians import INPUT_DAMPING, Hessian
from samebits.calibration.statistics.noise import Forward
from samebits.errors import InputError
from samebits.layers.products import rough_products
from samebits.layers.slots import sites, slots
from samebits.machine import multiplies_bfloat16, release_freed_memory
from samebits.models.base import SpeechModel
from samebits.progress import advance, bar


class Engine:
    """Yields each matrix's `Problem` in turn, without changing the model. Make one with `opened`."""

    def __init__(
        self,
        model: nnx.Module,
        batches: Sequence[Any],
        forward: Forward,
        weights: Weights,
        saved: Saved,
        room: Room,
    ) -> None:
        # Nearly all the gradient of a transcript's likelihood lies at the few tokens that are in doubt.
        is_sparse = isinstance(model, SpeechModel) and model.sums_alignments
        self.saved, self.curvature = saved, Curvature(saved, 0.5 if is_sparse else 1)
        self._batches, self._weights, self._room = batches, weights, room
        self._at_end: Stream | None = None
        original, executables = nnx.clone(model), Executables()
        rounds_activations = any(site.format for site in sites(original).values())
        for site in sites(original).values():
            site.stop_rounding()
        self._in_float = trace(original, batches, forward, executables)
        self._quantized = (
            trace(model, batches, forward, executables) if rounds_activations else self._in_float
        )

    def stages(self, paths: Collection[str]) -> list[list[str]]:
        """Those of the matrices that multiply something, in order. The ones of a stage share their input."""
        stages = ([path for path in stage if path in paths] for stage in self._quantized[0].stages)
        return list(filter(None, stages))

    def products(self, paths: Collection[str]) -> set[str]:
        """Those of the matrices whose outputs can be given a curvature."""
        return self._in_float[0].zeros.keys() & paths

    def positions(self, path: str) -> list[int]:
        """How many vectors a matrix multiplies in each batch."""
        return [math.prod(program.inputs[path].aval.shape[:-1]) for program in self._in_float]

    def measure_curvature(self, products: Collection[str], tables: Collection[str] = ()) -> None:
        """After this, `problems` weighs the positions and the outputs of those `products`."""
        self._at_end = self.curvature.measure(self._float_stream(), self._room, products, tables)

    def _float_stream(self) -> Stream:
        return Stream(self._in_float, self._batches, self._weights, self._room)

    def problems(
        self, stages: Sequence[Sequence[str]], label: str, quantized: Weights | None = None, done: int = 0
    ) -> Iterator[tuple[str, Problem]]:
        """Those of the stages after the first `done`. Each is to be solved before the next is asked for.

        `quantized` gives the weights that are rounded by then. Without it, the inputs are the float model's.
        """
        wanted, self._at_end = self._at_end, None
        if wanted is None or not stages[done:] or wanted.is_past(stages[done][0]):
            wanted = self._float_stream()
        own = None if quantized is None else Stream(self._quantized, self._batches, quantized, self._room)
        with bar(label, len(stages), done) as show:
            for number, stage in list(enumerate(stages, start=1))[done:]:
                yield from self._of_stage(stage, wanted, own)
                release_freed_memory()
                advance(number / len(stages))
                show(number, "")

    def _of_stage(
        self, paths: Sequence[str], wanted: Stream, own: Stream | None
    ) -> Iterator[tuple[str, Problem]]:
        counts, first = self.positions(paths[0]), paths[0]
        weights = self.curvature.positions(paths)
        weights = np.ones(sum(counts), np.float32) if weights is None else weights
        summed, runs = (
            sums.Sum(sums.of_inputs),
            [stream.inputs(first) for stream in filter(None, (own, wanted))],
        )
        for batch, (part, *found) in enumerate(
            zip(np.split(weights, np.cumsum(counts)[:-1]), *runs, strict=True)
        ):
            # Only a matrix that is alone in its stage gets to see its residual stream.
            inputs = [(x, residual if len(paths) == 1 else None) for x, residual in found]
            summed.add(device_of(batch), part[:, None], inputs[0], inputs[1] if own else None)
        mass, ((panels, (of_inputs, of_residual)),) = weights.sum(), summed.total(device := device_of(0))
        hessian = Hessian(sums.symmetric(panels) / mass, sums.effective_count(weights), INPUT_DAMPING)
        if not np.isfinite(hessian.diagonal).all():
            raise InputError(f"{first}: its inputs are not finite on the calibration data")
        for path in paths:
            w = jax.device_put(self._weights(path), device)
            drift = None if of_inputs is None else drift_of(w, of_inputs, of_residual, mass)
            yield path, Problem(w, hessian, drift, self.curvature.outputs(path))


@jax.jit
def drift_of(w: Array, of_inputs: Array, of_residual: Array | None, mass: Array) -> Array:
    """`Problem.drift`, from the sums of `(x' - x) x^T` and `(r' - r) x^T` and that of their weights."""
    return (w.reshape(len(w), -1) @ of_inputs + (0 if of_residual is None else of_residual)) / mass


@contextlib.contextmanager
def opened(
    model: nnx.Module,
    batches: Sequence[Any],
    forward: Forward,
    weights: Weights,
    *,
    rough: bool,
    progress: Path | None,
) -> Iterator[Engine]:
    """Yields an `Engine` for the model, whose float weights come from `weights`.

    `rough` allows products in bfloat16, which suits formats whose own error is much larger.

    The engine keeps its finished work in `progress`, or else in a temporary folder.
    """
    rough = rough and multiplies_bfloat16() and not any(site.format for site in sites(model).values())
    weight_bytes = 4 * sum(math.prod(slot.shape) for slot in slots(model).values() if not slot.is_head)
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_matmul_precision("highest"))
        stack.enter_context(rough_products(rough))
        # On a CPU, JAX factorizes through SciPy's BLAS, whose idle threads spin on the cores that XLA needs.
        stack.enter_context(threadpool_limits(max((os.cpu_count() or 1) // 2, 1), "blas"))
        stack.enter_context(bar("Preparing calibration"))
        saved = Saved(progress or Path(stack.enter_context(tempfile.TemporaryDirectory())))
        room = Room(Limits.here(weight_bytes), stack.enter_context(saved.scratch()))
        yield Engine(model, batches, forward, weights, saved, room)
