"""The accelerators' attention kernels, which keep no scores: cuDNN's on a GPU, and splash attention on a TPU.

Arrays are `[batch, time, heads, size]`, and the queries are already scaled. Neither kernel can be split by
XLA, so on a mesh each device calls it on its own rows and heads.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from samebits.layers.mask import Mask
from samebits.layers.placement import step_mesh
from samebits.layers.stack import COSTLY

_log = logging.getLogger(__name__)

Kernel = Callable[[Array, Array, Array, Mask], Array]

_TRIAL_TIME = 512
_LONGEST_PACKED_ROW = 16_384
"""For cuDNN, whose mask for such a row takes 0.5 GB."""
_LANES, _LARGEST_BLOCK = 128, 512
"""Splash attention works in blocks of positions, which have to be multiples of a TPU's lanes."""


def cudnn(q: Array, k: Array, v: Array, mask: Mask) -> Array:
    """cuDNN's attention. Only the borders between packed documents need a mask in memory."""
    same = Mask(segments=mask.segments).dense(q.shape[1])
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        mask=None if same is None else same[:, None],
        scale=1,
        is_causal=mask.causal,
        local_window_size=None if mask.window is None else (mask.window - 1, 0),
        implementation="cudnn",
    )


def splash(q: Array, k: Array, v: Array, mask: Mask, *, interpret: bool = False) -> Array:
    """JAX's splash attention. `interpret` runs it without a TPU.

    Rows are padded to whole blocks, and the padding counts as a document of its own.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as tpu

    (batch, time, heads, _), keys = q.shape, k.shape[1]
    shape = _in_lanes(time), _in_lanes(keys)
    reach = None if mask.window is None else mask.window - 1
    pattern = tpu.LocalMask(shape, (reach, 0), 0) if mask.causal else tpu.FullMask(shape)
    rows, columns = (math.gcd(size, _LARGEST_BLOCK) for size in shape)
    blocks = tpu.BlockSizes(
        rows, columns, block_q_dkv=rows, block_kv_dkv=columns, block_q_dq=rows, block_kv_dq=columns
    )
    with jax.ensure_compile_time_eval():
        kernel = tpu.make_splash_mha_single_device(
            tpu.MultiHeadMask([pattern] * heads),
            block_sizes=blocks,
            residual_checkpoint_name=COSTLY,
            interpret=interpret,
        )

    def padded(x: Array, value: int = 0) -> Array:
        widths = [(0, 0), (0, _in_lanes(x.shape[1]) - x.shape[1]), *[(0, 0)] * (x.ndim - 2)]
        return jnp.pad(x, widths, constant_values=value)

    def numbers(length: int) -> Array:
        return padded(jnp.zeros((batch, length), jnp.int32) if mask.segments is None else mask.segments, -1)

    needs_numbers = mask.segments is not None or shape != (time, keys)
    documents = tpu.SegmentIds(numbers(time), numbers(keys)) if needs_numbers else None
    found: Any = jax.vmap(kernel)(*(padded(x).swapaxes(1, 2) for x in (q, k, v)), documents)
    return found.swapaxes(1, 2)[:, :time]


def _in_lanes(size: int) -> int:
    return size + -size % _LANES


KERNELS: dict[str, Kernel] = {"cuda": cudnn, "tpu": splash}


def usable(q: Array, k: Array, mask: Mask) -> dict[str, Kernel]:
    """Returns the kernels that have passed a trial for such arrays on this machine, by platform."""
    is_placed = step_mesh.value is not None or jax.device_count() == 1
    if q.dtype != jnp.bfloat16 or not is_placed:
        return {}
    is_packed = mask.segments is not None
    times = [min(x.shape[1], _TRIAL_TIME + x.shape[1] % _LANES) for x in (q, k)]
    pattern = Mask(causal=mask.causal, window=mask.window and min(mask.window, times[0] // 2 + 1))
    return {
        platform: functools.partial(_on_each_device, kernel)
        for platform, kernel in KERNELS.items()
        if not (kernel is cudnn and is_packed and q.shape[1] > _LONGEST_PACKED_ROW)
        and _passes_trial(platform, *times, q.shape[2] // k.shape[2], q.shape[3], pattern, is_packed)
    }


def _on_each_device(kernel: Kernel, q: Array, k: Array, v: Array, mask: Mask) -> Array:
    """Rows go over the mesh's first axis, and heads over its second. What does not divide is repeated."""
    if (mesh := step_mesh.value) is None:
        return kernel(q, k, v, mask)
    rows, heads = (
        name if size % parts == 0 else None
        for name, parts, size in zip(mesh.axis_names, mesh.axis_sizes, q.shape[::2], strict=True)
    )
    if heads is not None:
        copies = math.lcm(k.shape[2], mesh.axis_sizes[1]) // k.shape[2]
        k, v = (jnp.repeat(x, copies, axis=2) for x in (k, v))
    each = jax.P(rows, None, heads)
    return jax.shard_map(
        kernel, mesh=mesh, in_specs=(each, each, each, jax.P(rows)), out_specs=each, check_vma=False
    )(q, k, v, mask)


@functools.cache
def _passes_trial(
    platform: str, time: int, keys: int, sharing: int, size: int, mask: Mask, is_packed: bool
) -> bool:
    """What a kernel supports depends on the device, its libraries and the shapes, so it is tried on a short
    sequence, against plain attention."""
    try:
        device = jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return False
    generator = np.random.default_rng(0)
    shapes = (2, time, 2 * sharing, size), (2, keys, 2, size), (2, keys, 2, size)
    inputs = [generator.normal(0, 0.5, shape).astype(jnp.bfloat16) for shape in shapes]
    if is_packed:
        segments: Any = (np.arange(time) * np.array([[1], [3]]) // time).astype(np.int32)
        mask = dataclasses.replace(mask, segments=segments)

    def gradients(kernel: Kernel) -> np.ndarray:
        found = jax.jit(jax.grad(lambda q, k, v: jnp.square(kernel(q, k, v, mask)).sum(), (0, 1, 2)))(*inputs)
        return np.concatenate([np.ravel(x) for x in found], dtype=np.float32)

    try:
        with jax.core.eval_context(), jax.default_device(device):
            found, expected = gradients(KERNELS[platform]), gradients(_plain)
    except Exception as error:  # JAX and XLA raise many kinds.
        _log.debug("The %s kernel for attention is not used: %s", platform, error)
        return False
    return bool(np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected))


def _plain(q: Array, k: Array, v: Array, mask: Mask) -> Array:
    visible = mask.dense(q.shape[1])
    return jax.nn.dot_product_attention(q, k, v, mask=None if visible is None else visible[:, None], scale=1)
