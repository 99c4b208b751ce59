"""What a training step needs on each device, computed from shapes before it is compiled."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from samebits.errors import InputError
from samebits.machine import Device
from samebits.tasks.base import Objective
from samebits.train.step import Step

_log = logging.getLogger(__name__)

_SMALL = 100e6
"""A model with fewer bytes than this compiles too quickly to be worth another trace."""


@dataclasses.dataclass(frozen=True)
class Needs:
    """Bytes on one device."""

    weights: int
    optimizer: int
    gradients: int
    """With the decoded weights, which live as long."""
    teacher: int
    activations: int
    """All that the backward pass reads. XLA fuses some of it away, and adds working space."""

    @property
    def total(self) -> int:
        return sum(dataclasses.astuple(self))

    def __str__(self) -> str:
        parts = (f"{name} {size / 1e9:.1f}" for name, size in dataclasses.asdict(self).items() if size)
        return f"{self.total / 1e9:.1f} GB ({', '.join(parts)})"


def needs(step: Step, batch: Any) -> Needs:
    state, count = step.state, jax.ShapeDtypeStruct((), jnp.int32)
    values = jax.eval_shape(step.values, state, count)
    shapes = {x.shape for x in (*values.values(), *state.buffers.values())}

    def kept(*arguments: Any) -> Any:
        loss, trained = step.loss_function(*arguments)
        return jax.tree.leaves(jax.vjp(loss, trained, has_aux=True)[1])

    residuals = [
        x for x in jax.eval_shape(kept, state, values, step.teacher, batch, count) if x.shape not in shapes
    ]
    devices, sharing = (1, 1) if step.mesh is None else (step.mesh.size, step.mesh.axis_sizes[0])
    # With adapters, a matrix's own gradient is used up as soon as it is made.
    gradients = _bytes(state.params) + _bytes(values) // devices
    return Needs(
        _bytes((state.params, state.buffers)),
        _bytes((state.optimizer, state.average)),
        gradients,
        _bytes(step.teacher),
        _bytes(residuals) // sharing,
    )


def check(step: Step, make_batch: Callable[[], Any]) -> None:
    """Prints the needs. If `remat` is unset and they are too large, it is turned on."""
    if _bytes((step.state.params, step.state.buffers)) * (step.mesh.size if step.mesh else 1) < _SMALL:
        return
    batch = make_batch()
    found, room = needs(step, batch), step.options.device.memory
    if step.options.remat is None and found.total > 0.8 * room:
        step.recompute = True
        found = needs(step, batch)
    note = ", computing each layer again in the backward pass" if step.recompute else ""
    _log.info("Each device needs about %s of its %.1f GB%s.", found, room / 1e9, note)
    if found.total - found.activations > room:
        raise InputError(
            f"training needs {found} on each device, which has {room / 1e9:.1f} GB; use more devices, "
            "or --adapter-rank 16, or --freeze a part of the model, or --dtype bfloat16"
        )
    if found.total > room:
        _log.warning(
            "That may not fit. Lower --batch-size and raise --accumulate, shorten the sequences, "
            "or give --dtype bfloat16%s.",
            "" if step.recompute else " or --remat",
        )


def logits_at_once(device: Device, devices_in_a_batch: int) -> int:
    """A CPU's fit its cache. An accelerator's take about a tenth of its memory, with what comes of them."""
    return (
        int(device.memory / 160) * devices_in_a_batch if device.is_accelerator else Objective.logits_at_once
    )


def _bytes(tree: Any) -> int:
    return sum(
        math.prod(x.shape if x.sharding is None else x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        for x in jax.tree.leaves(tree)
    )
