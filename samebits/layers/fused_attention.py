"""cuDNN's fused attention, which holds no scores and no mask. Arrays are `[batch, time, heads, size]`."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_log = logging.getLogger(__name__)

_TRIAL_TIME = 512


def attend(q: Array, k: Array, v: Array, segments: Array | None, documents: int | None) -> Array:
    """With a number of `documents`, it is causal, and a row has at most that many, besides final padding."""
    if documents is None or documents == 1:
        return jax.nn.dot_product_attention(
            q, k, v, scale=1, is_causal=bool(documents), implementation="cudnn"
        )
    # JAX has no public way to packed rows, and takes the keys' offsets by the queries' number of heads.
    from jax._src.cudnn import fused_attention_stablehlo as fused

    assert segments is not None
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    lengths, offsets = spans(segments, documents)
    return fused.dot_product_attention(
        q, k, v, None, None, lengths, lengths, offsets, offsets, mask_type=fused.MaskType.PADDING_CAUSAL
    )


def spans(segments: Array, documents: int) -> tuple[Array, Array]:
    """Each document's length `[batch, documents]` and start `[batch, documents + 1]`; -1 where there is none.

    Padding that has no place of its own joins the last document, which cannot see it.
    """
    starts = jnp.pad(segments[:, 1:] != segments[:, :-1], ((0, 0), (1, 0)))
    numbers = jnp.minimum(starts.cumsum(1), documents - 1)
    lengths = (numbers[:, None] == jnp.arange(documents + 1)[:, None]).sum(-1, dtype=jnp.int32)
    offsets = lengths.cumsum(1) - lengths
    return jnp.where(lengths > 0, lengths, -1)[:, :-1], jnp.where(lengths > 0, offsets, -1)


def is_usable(q: Array, k: Array, documents: int | None) -> bool:
    """Whether this machine has a cuDNN that is right for such arrays, on a shorter sequence."""
    times = (min(x.shape[1], _TRIAL_TIME + x.shape[1] % 64) for x in (q, k))
    return q.dtype == jnp.bfloat16 and _passes_trial(*times, q.shape[2] // k.shape[2], q.shape[3], documents)


@functools.cache
def _passes_trial(time: int, keys: int, sharing: int, size: int, documents: int | None) -> bool:
    """What it supports depends on the card, its version and the shapes, so each is tried against XLA's."""
    generator = np.random.default_rng(0)
    shapes = (2, time, 2 * sharing, size), (2, keys, 2, size), (2, keys, 2, size)
    inputs = [generator.normal(0, 0.5, shape).astype(jnp.bfloat16) for shape in shapes]
    segments = np.arange(time) * np.array([[1], [documents or 1]]) // time
    mask = (
        None
        if documents is None
        else ((segments[:, :, None] == segments[:, None]) & np.tri(time, dtype=bool))[:, None]
    )

    def gradients(function: functools.partial[Array]) -> np.ndarray:
        found = jax.jit(jax.grad(lambda x: jnp.square(function(*x)).sum()))(inputs)
        return np.concatenate([np.ravel(x) for x in found], dtype=np.float32)

    try:
        with jax.core.eval_context(), jax.default_device(jax.local_devices(backend="cuda")[0]):
            found = gradients(functools.partial(attend, segments=jnp.asarray(segments), documents=documents))
            expected = gradients(functools.partial(jax.nn.dot_product_attention, mask=mask, scale=1))
    except Exception as error:  # JAX and XLA raise many kinds.
        _log.debug("cuDNN's attention is not used: %s", error)
        return False
    return bool(np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected))
