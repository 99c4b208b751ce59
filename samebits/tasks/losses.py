"""Per-position losses on logits `[..., classes]`, in float32."""

import jax
import jax.numpy as jnp
from jax import Array


def cross_entropy(logits: Array, targets: Array) -> Array:
    logits = logits.astype(jnp.float32)
    # The gradient of a lookup would be a scatter, which takes a pass of its own over the logits.
    chosen = jnp.where(jnp.arange(logits.shape[-1]) == targets[..., None], logits, 0).sum(-1)
    return jax.nn.logsumexp(logits, -1) - chosen


def kl_divergence(teacher_logits: Array, logits: Array) -> Array:
    """KL(teacher || student), in nats."""
    wanted = jax.nn.log_softmax(jax.lax.stop_gradient(teacher_logits).astype(jnp.float32))
    return (jnp.exp(wanted) * (wanted - jax.nn.log_softmax(logits.astype(jnp.float32)))).sum(-1)


def relative_squared_error(teacher_states: Array, states: Array, mask: Array) -> Array:
    """`sum((states - teacher)^2) / sum(teacher^2)` over the positions in `mask: [batch, time]`."""
    wanted = jax.lax.stop_gradient(teacher_states).astype(jnp.float32)
    error, size = (jnp.where(mask, jnp.square(x).sum(-1), 0).sum() for x in (states - wanted, wanted))
    return error / jnp.maximum(size, 1e-30)
