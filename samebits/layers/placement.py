"""Spreading weights over devices, with each quantization group whole on one of them."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from samebits.quant.format import Format, Shape

_mesh: contextvars.ContextVar[Mesh | None] = contextvars.ContextVar("mesh", default=None)

step_mesh = jax.make_user_context(None)
"""`with step_mesh(mesh):` tells the layers the mesh of the step that is being traced. A batch's examples lie
along its first axis."""
step_on_one_cpu = jax.make_user_context(False)
"""`with step_on_one_cpu(True):` tells layers and losses that a single CPU will run that step."""


def sharding_of(shape: Shape, mesh: Mesh | AbstractMesh, format: Format | None = None) -> NamedSharding:
    """How a weight is split: by rows over all devices, since quantization groups run along a row.

    If the rows do not divide, it is split by columns where that cuts no group, and otherwise not at all.
    """
    spec = PartitionSpec()
    if shape and shape[0] % mesh.size == 0:
        spec = PartitionSpec(mesh.axis_names)
    elif len(shape) == 2 and shape[1] % (mesh.size * ((format and format.inputs_per_group(shape)) or 1)) == 0:
        spec = PartitionSpec(None, mesh.axis_names)
    return NamedSharding(mesh, spec)


@contextlib.contextmanager
def sharded_weights(mesh: Mesh | None) -> Iterator[None]:
    """Shards the weights that are loaded or created in this block, so that no device holds a whole model."""
    token = _mesh.set(mesh)
    try:
        yield
    finally:
        _mesh.reset(token)


def place(values: np.ndarray | Array) -> Array:
    mesh = _mesh.get()
    return jnp.asarray(values) if mesh is None else jax.device_put(values, sharding_of(values.shape, mesh))


def to_host(x: np.ndarray | Array) -> np.ndarray:
    """The values in NumPy. `np.asarray` would keep an accelerator's copy for as long as `x` lives."""
    if not isinstance(x, Array):
        return np.asarray(x)
    whole = np.empty(x.shape, x.dtype)
    for shard in x.addressable_shards:
        whole[shard.index] = jax.device_put(shard.data, may_alias=False)
    return whole


def on_one_device(x: Array) -> Array:
    """A sharded array, gathered, and free to be used with arrays anywhere. Any other is returned as it is."""
    if isinstance(x, jax.core.Tracer) or not isinstance(x, Array) or len(x.sharding.device_set) == 1:
        return x
    return jnp.asarray(to_host(x))
