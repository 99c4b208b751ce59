"""What a run needs on each device, computed from shapes before anything is compiled."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend import core

from samebits.calibration.engine.room import Limits
from samebits.errors import InputError
from samebits.layers.probes import probe
from samebits.layers.slots import slots
from samebits.layers.stack import Layer
from samebits.machine import Device, current_device, resident_memory
from samebits.models.base import Model
from samebits.tasks.base import Objective
from samebits.train.step import Step, elements

_log = logging.getLogger(__name__)

_SMALL = 100e6
"""A model with fewer bytes than this compiles too quickly to be worth another trace."""
_COMPILER, _KEPT_ON_A_CPU = 0.5e9, 0.5
"""Measured on a CPU: the bytes that compiling keeps, and the share of the activations that XLA stores."""
_COPIES_OF_LARGEST = 3
"""An accelerator's working space, in copies of the largest array that is not kept, such as some logits."""
_COPIES_OF_SCORES, _COPIES_IN_ROUNDING = 12, 6
"""Fitted to calibration's peak on a CPU: copies of a layer's attention scores, and of the largest matrix."""
_HEAD_SIZE, _LONGEST_BLOCK = 64, 2048


@dataclasses.dataclass(frozen=True)
class Needs:
    """The bytes that a training step needs on one device, by their use."""

    weights: int
    optimizer: int
    gradients: int
    """With the decoded weights, which live as long."""
    teacher: int
    activations: int
    """All that the backward pass reads. On an accelerator, it includes XLA's working space."""

    @property
    def total(self) -> int:
        return sum(dataclasses.astuple(self))

    def __str__(self) -> str:
        parts = (f"{name} {size / 1e9:.1f}" for name, size in dataclasses.asdict(self).items() if size)
        return f"{self.total / 1e9:.1f} GB ({', '.join(parts)})"


def needs(step: Step, batch: Any) -> Needs:
    """Computes a step's `Needs` from shapes, by tracing it on the batch."""
    state, count = step.state, jax.ShapeDtypeStruct((), jnp.int32)
    values = jax.eval_shape(step.values, state, count)
    shapes = {x.shape for x in (*values.values(), *state.buffers.values())}

    def kept(*arguments: Any) -> Any:
        loss, trained = step.loss_function(*arguments)
        return jax.tree.leaves(jax.vjp(loss, trained, has_aux=True)[1])

    trace, residuals = jax.make_jaxpr(kept, return_shape=True)(state, values, step.teacher, batch, count)
    working = 0
    if step.stacked:
        shapes |= {x.shape for x in state.params.values()}
        shapes |= {x.shape for x in _arrays_in(trace.jaxpr) if x.shape[1:] in shapes}
        lasting = shapes | {x.shape for x in residuals}
        passing = (x for x in _arrays_in(trace.jaxpr) if x.shape not in lasting)
        working = _COPIES_OF_LARGEST * max((x.size * x.dtype.itemsize for x in passing), default=0)
    residuals = [x for x in residuals if x.shape not in shapes]
    devices, sharing = (1, 1) if step.mesh is None else (step.mesh.size, step.mesh.axis_sizes[0])
    decoded, activations = _bytes(values) // devices, (_bytes(residuals) + working) // sharing
    # With adapters, a CPU uses up each matrix's own gradient at once.
    gradients = _bytes(state.params)
    if step.stacked:
        # The passes hold the decoded weights' gradients, and the parameters' get the activations' room.
        sums = 4 * sum(x.size for x in values.values()) // devices * (step.options.accumulate > 1)
        gradients = max(decoded + sums, gradients - activations)
    return Needs(
        _bytes((state.params, state.buffers)),
        _bytes((state.optimizer, state.average)),
        decoded + gradients,
        _bytes(step.teacher),
        activations,
    )


def _arrays_in(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """The shape and dtype of each array that a trace computes, at any depth."""
    for equation in jaxpr.eqns:
        yield from (x.aval for x in equation.outvars if isinstance(x.aval, jax.core.ShapedArray))
        for inner in core.jaxprs_in_params(equation.params):
            yield from _arrays_in(inner)


def is_worth_estimating(model: nnx.Module) -> bool:
    return _weight_bytes(model) >= _SMALL


def fit_step(step: Step, batches: Sequence[Any], *, saves: bool = False) -> dict[str, float]:
    """What a step adds to the loaded models, for a batch of each shape. It refuses what cannot fit.

    If `remat` is unset, it is turned on from the smallest batch that would need too much without it.
    `saves` says that checkpoints are written while steps go on, from a copy in the host's memory.
    """
    room = step.options.device.memory
    every: list[Needs] = []
    for batch in sorted(batches, key=elements):
        found = needs(step, batch)
        if step.options.remat is None and found.total > 0.8 * room:
            step.recompute = step.recompute or not every
            step.recompute_above = min(step.recompute_above, elements(batch) - 1)
            found = needs(step, batch)
            _log.info("To fit the memory, layers are computed again in the backward pass.")
        every.append(found)
    found = max(every, key=lambda found: found.total)
    if found.total - found.activations > room:
        raise InputError(
            f"training needs {found} on each device, which has {room / 1e9:.1f} GB; use more devices, "
            "or --adapter-rank 16, or --freeze a part of the model, or --dtype bfloat16"
        )
    parts: dict[str, float] = {"the optimizer": found.optimizer, "gradients": found.gradients}
    if step.options.device.is_accelerator:
        return parts | {"activations": found.activations}
    copy = {"a checkpoint": found.weights + found.optimizer} if saves else {}
    return parts | {"activations": _KEPT_ON_A_CPU * found.activations, **copy}


def of_calibration(model: nnx.Module, batch: Any, count: int, *, guided: bool) -> dict[str, float]:
    """What calibrating on `count` such batches adds to the loaded models."""
    weights, devices = _weight_bytes(model), jax.local_device_count()
    if not isinstance(model, Model):
        return {"rounded weights": weights / devices}
    inputs = nnx.eval_shape(lambda m: probe(m, lambda copy: copy.predict(batch)).inputs, model).values()
    widest = max(inputs, key=lambda x: x.size)
    sizes = sorted(x.size * x.dtype.itemsize for x in inputs if x.shape[:-1] == widest.shape[:-1])
    usual, positions = sizes[len(sizes) // 2], min(widest.shape[-2], _LONGEST_BLOCK)
    blocks = 2 * sum(isinstance(module, Layer) for _, module in nnx.iter_modules(model))
    held = min(count * max(2 * (usual + sizes[-1]), usual * blocks * guided), Limits.here(weights).devices)
    scores = _COPIES_OF_SCORES * usual * positions // _HEAD_SIZE * guided
    return {"calibration": max(held, weights) / devices, "rounding": max(scores, _rounding_bytes(model))}


def check_calibration(model: nnx.Module) -> None:
    """Refuses a model that does not fit twice, in float and rounded, or once beside a matrix's rounding."""
    weights = _weight_bytes(model) / jax.local_device_count()
    needed = weights + max(weights, _rounding_bytes(model))
    if needed > (room := current_device().memory):
        raise InputError(
            f"quantizing this model needs {needed / 1e9:.1f} GB on each device, which has {room / 1e9:.1f}; "
            "use more devices or a larger machine, or round it plainly with `samebits export --recipe`"
        )


def _rounding_bytes(model: nnx.Module) -> int:
    return _COPIES_IN_ROUNDING * 4 * max(math.prod(slot.shape) for slot in slots(model).values())


def announce(stages: Sequence[dict[str, float]]) -> None:
    """Prints the peak, which is what is held now and what the hungriest stage adds."""
    device, parts = current_device(), max(stages, key=lambda parts: sum(parts.values()))
    if device.is_accelerator:
        parts = {"the models": (jax.local_devices()[0].memory_stats() or {}).get("bytes_in_use", 0), **parts}
    else:
        held = {"the models and libraries": resident_memory(), "the compiler": _COMPILER}
        parts = {name: size / jax.local_device_count() for name, size in held.items()} | parts
    total = sum(parts.values())
    listed = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size >= 0.05e9)
    _log.info("Memory: about %.1f GB of each device's %.1f (%s).", total / 1e9, device.memory / 1e9, listed)
    if total > device.memory:
        _log.warning(
            "That may not fit. Lower --batch-size and raise --accumulate, lower --calibration-batches, "
            "or give --dtype bfloat16 or --remat."
        )


def _weight_bytes(model: nnx.Module) -> int:
    return 4 * sum(math.prod(slot.shape) for slot in slots(model).values() if not slot.is_head)


def logits_at_once(device: Device, devices_in_a_batch: int) -> int:
    """How many logits the language loss computes at a time. On a CPU they fit the cache."""
    return device.elements_at_once * devices_in_a_batch if device.is_accelerator else Objective.logits_at_once


def _bytes(tree: Any) -> int:
    return sum(
        math.prod(x.shape if x.sharding is None else x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        for x in jax.tree.leaves(tree)
    )
