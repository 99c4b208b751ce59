"""The devices and processes of a run."""

import logging
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from samebits.errors import InputError
from samebits.layers.placement import to_host
from samebits.layers.variables import from_storable, to_storable

_log = logging.getLogger(__name__)

AXES = ("batch", "spare")
AXIS_TYPES = (AxisType.Auto, AxisType.Auto)
"""XLA chooses the activations' shardings. JAX's default differs from version to version."""
AnyMesh = Mesh | AbstractMesh

_COORDINATOR, _COUNT, _NUMBER = "JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID"


def is_to_join(*, asked: bool) -> bool:
    """Whether a run has other processes: if that was `asked` for, or the environment names a coordinator."""
    return asked or bool(os.environ.get(_COORDINATOR))


def join(*, asked: bool) -> None:
    """Joins the other processes of a run, if it has any."""
    if jax.distributed.is_initialized() or not is_to_join(asked=asked):
        return
    try:
        count, number = (int(os.environ[name]) if name in os.environ else None for name in (_COUNT, _NUMBER))
        jax.distributed.initialize(num_processes=count, process_id=number)
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"cannot join the other hosts ({error}); set {_COORDINATOR}, {_COUNT} and {_NUMBER}, "
            "and start training before anything else uses JAX"
        ) from None


def mesh_shape(batch_size: int, devices: int) -> tuple[int, int]:
    """Returns how many devices share a batch, and how many such groups there are.

    Weights are spread over both axes of the mesh.
    """
    sharing = math.gcd(batch_size, devices)
    return sharing, devices // sharing


def mesh_of(devices: Sequence[Any], batch_size: int = 1) -> Mesh | None:
    if len(devices) == 1:
        return None
    return Mesh(np.array(devices).reshape(mesh_shape(batch_size, len(devices))), AXES, AXIS_TYPES)


def mesh_of_this_host() -> Mesh | None:
    return mesh_of(jax.local_devices())


def describe(batch_size: int) -> None:
    count = jax.device_count()
    if count > 1:
        _log.info("The weights and the optimizer are spread over %d devices.", count)
    if batch_size % count:
        _log.warning(
            "A batch of %d does not divide among %d devices, so some repeat the others' work; "
            "make --batch-size a multiple of %d.",
            batch_size,
            count,
            count,
        )


def by_example(mesh: AnyMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(AXES[0]))


def replicated(mesh: AnyMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def put(value: Any, sharding: Any, *, agree: bool = False) -> jax.Array:
    """Shards a value that every process holds whole. Each gives its own devices their parts.

    With `agree`, all of them take the first process's value.
    """
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(value, sharding)
    whole = to_host(to_storable(value))
    whole = multihost_utils.broadcast_one_to_all(whole) if agree else whole
    return from_storable(
        jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index]), value
    )


def fetch(value: jax.Array) -> Any:
    """Gathers an array that is spread over processes. All of them have to call it."""
    return from_storable(multihost_utils.process_allgather(to_storable(value), tiled=True), value)


def is_main_process() -> bool:
    """Whether this is the process that writes the run."""
    return jax.process_index() == 0


def barrier(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def any_process(flag: bool) -> bool:
    """True if `flag` is true in any process. All of them have to call it."""
    return bool(multihost_utils.process_allgather(np.array(flag)).any()) if jax.process_count() > 1 else flag
