"""The data-aware start: each matrix is rounded so that, on the quantized model's own inputs, its outputs come
as close as they can to the float model's."""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samebits.errors import InputError
from samebits.layers.foreign import watch_inputs
from samebits.layers.placement import on_one_device, place
from samebits.layers.quantizer import Buffer
from samebits.layers.settled import settled
from samebits.layers.slots import Slot, sites, slots
from samebits.models.base import SpeechModel
from samebits.quant.half import Float16
from samebits.train import rounding
from samebits.train.curvature import Curvature
from samebits.train.paused import Plan
from samebits.train.progress import track


def calibrate(model: nnx.Module, batches: Iterable[Any], *, only: Collection[str] | None = None) -> None:
    """Chooses the codes and scales of a quantized model's matrices from data, in place.

    A batch is what the model takes: token ids, features, or a tuple or dict of arguments. `only` limits the
    work to these weight paths. Tables that are only looked up keep plain rounding.
    """
    batches = list(batches)
    if not batches:
        raise InputError("calibration needs at least one batch")
    chosen = roundable(model, only)
    tied = {path: slot for path, slot in chosen.items() if slot.weight.tied_as}
    with jax.default_matmul_precision("highest"):
        original = _float_copy(model, chosen)
        # A tied table is the first layer as well as the last, so it has to be settled before the others.
        _round_all(tied, _Passes(original, tied, batches), None)
        rest = {path: slot for path, slot in chosen.items() if path not in tied}
        passes = _Passes(model, rest, batches)
        _round_all(rest, passes, _Passes(original, rest, batches, passes.stages))


def round_again(
    model: nnx.Module, original: nnx.Module, batches: Sequence[Any], curvatures: Mapping[str, Curvature]
) -> None:
    """Rounds `original`'s matrices into the calibrated model anew, with the least harm to a loss."""
    chosen, sources = roundable(model, curvatures), slots(original)
    for path, slot in chosen.items():
        slot.set_unquantized(sources[path].weight.unquantized())
    with jax.default_matmul_precision("highest"):
        passes = _Passes(model, chosen, batches)
        float_passes = _Passes(_float_copy(original, roundable(original)), chosen, batches, passes.stages)
        _round_all(chosen, passes, float_passes, curvatures)


def float_problems(
    model: nnx.Module, paths: Collection[str], batches: Sequence[Any]
) -> Iterator[tuple[str, rounding.Problem]]:
    """The rounding problem of each of those weights that multiplies something, on the model's own inputs."""
    passes = _Passes(model, paths, batches)
    for index, stage in enumerate(passes.stages):
        problem = _problem(stage[0], ((x, x, None) for x in passes.advance(index)))
        yield from ((path, problem) for path in stage)


def roundable(model: nnx.Module, only: Collection[str] | None = None) -> dict[str, Slot]:
    """The slots that data can help to round."""
    by_path = slots(model)
    return {p: slot for p, slot in by_path.items() if _can_gain(slot) and (only is None or p in only)}


def _can_gain(slot: Slot) -> bool:
    if slot.format is None or isinstance(slot.format, Float16) or slot.format.stochastic:
        return False
    return slot.weight.head_quantizer is None and len(slot.shape) > 1


def _float_copy(model: nnx.Module, chosen: Collection[str]) -> nnx.Module:
    copy = nnx.clone(model)
    for path, slot in slots(copy).items():
        if path in chosen:
            slot.weight.quantizer = nnx.data(None)
    for site in sites(copy).values():
        site.set_format(None)
    return copy


def _forward(model: Any, batch: Any) -> Any:
    run = model.encode if isinstance(model, SpeechModel) else model
    if not isinstance(batch, Mapping):
        return run(*batch) if isinstance(batch, tuple) else run(batch)
    if isinstance(model, SpeechModel) and "tokens" in batch:
        states = run(batch["features"], batch["lengths"])
        return model.logits(states, model.encoded_lengths(batch["lengths"]), batch["tokens"], batch["counts"])
    return run(**batch)


class _Passes:
    """One paused forward pass for each batch. A stage is the matrices that share an input."""

    def __init__(
        self,
        model: nnx.Module,
        paths: Collection[str],
        batches: Sequence[Any],
        stages: Sequence[list[str]] = (),
    ) -> None:
        self.weights: dict[str, Array] = {}
        self.stages = list(stages)
        self._runs: list[tuple[Plan, Any]] = []
        self._programs: dict[str, Any] = {}
        if not paths:
            return
        model = nnx.clone(model)
        model.eval()
        for path, slot in slots(model).items():
            if path in paths:
                # The passes take these from `weights`, where each is replaced once it is rounded.
                self.weights[path] = slot.weight.unquantized()
                slot.weight.make_constant(self.weights[path])
        self._graph, variables = nnx.split(settled(model))
        plans: dict[str, Plan] = {}
        for batch in batches:
            shapes = str(jax.tree.map(jax.typeof, batch))
            if shapes not in plans:
                self._order: list[str] = []
                plans[shapes] = Plan(self._inputs, self.weights, (variables, batch))
                self.stages = self.stages or self._stages(plans[shapes])
                plans[shapes].cut([stage[0] for stage in self.stages])
            self._runs.append((plans[shapes], plans[shapes].start((variables, batch))))

    def _inputs(self, weights: Mapping[str, Array], rest: Any) -> dict[str, list[Array]]:
        model = nnx.merge(self._graph, rest[0], copy=True)
        heard: dict[str, list[Array]] = {}
        for path, slot in slots(model).items():
            if path in weights:
                slot.weight.latent = Buffer(weights[path])
                slot.weight.listener = functools.partial(
                    lambda path, x: heard.setdefault(path, []).append(x), path
                )
        watch_inputs(model)
        _forward(model, rest[1])
        self._order = list(heard)
        # Only a matrix's first use counts: the inputs of a later one may depend on the matrix itself.
        return {path: inputs[:1] for path, inputs in heard.items()}

    def _stages(self, plan: Plan) -> list[list[str]]:
        sharing: dict[Any, list[str]] = {}
        for path in self._order:
            sharing.setdefault(plan.outputs[path][0], []).append(path)
        return list(sharing.values())

    def advance(self, stage: int) -> Iterable[Array]:
        return (plan.advance(live, stage, self.weights, self._programs)[0] for plan, live in self._runs)


def _round_all(
    chosen: Mapping[str, Slot],
    passes: _Passes,
    float_passes: _Passes | None,
    curvatures: Mapping[str, Curvature] | None = None,
) -> None:
    for index in track(range(len(passes.stages)), "Rounding for the loss" if curvatures else "Calibrating"):
        paths, inputs = passes.stages[index], passes.advance(index)
        pairs = (
            ((x, x) for x in inputs)
            if float_passes is None
            else zip(inputs, float_passes.advance(index), strict=True)
        )
        positions = zip(*(curvatures[path].positions for path in paths), strict=True) if curvatures else ()
        weights = map(sum, positions) if curvatures else itertools.repeat(None)
        problem = _problem(paths[0], ((*pair, w) for pair, w in zip(pairs, weights, strict=False)))
        for path in paths:
            _round(chosen[path], problem, curvatures[path].outputs if curvatures else None)
            passes.weights[path] = place(chosen[path].value())


def _problem(path: str, parts: Iterable[tuple[Array, Array, Any]]) -> rounding.Problem:
    sums = np.asarray(sum(itertools.starmap(_moments, parts)))
    if not np.isfinite(sums).all():
        raise InputError(f"{path}: its inputs are not finite on the calibration data")
    return rounding.Problem(*sums)


@jax.jit
def _moments(inputs: Array, float_inputs: Array, weights: Array | None) -> Array:
    x, wanted = (a.reshape(-1, a.shape[-1]).astype(jnp.float32) for a in (inputs, float_inputs))
    weighted = x if weights is None else x * weights[:, None]
    return jnp.stack([x.T @ weighted, (wanted - x).T @ weighted])


def _round(slot: Slot, problem: rounding.Problem, outputs: np.ndarray | None) -> None:
    quantizer = slot.quantizer
    assert quantizer is not None
    state, latent, rounded = problem.solve(
        quantizer.format, on_one_device(slot.weight.unquantized()), outputs
    )
    quantizer.restart(state)
    # From the middle of its cell, a code changes only when many steps agree, and not through their noise.
    slot.set_unquantized(rounded if quantizer.mode == "tuned" else latent)
    # A format that fits its state at each call may fit another one to these latent values.
    if (wrong := (slot.value() != rounded).reshape(len(latent), -1).any(axis=1)).any():
        latent[wrong] = rounded[wrong]
        slot.set_unquantized(latent)
