"""Losses and distances from a teacher, in float32. Logits are `[..., classes]`."""

import jax
import jax.numpy as jnp
from jax import Array

from samebits.models.base import SpeechModel


def cross_entropy(logits: Array, targets: Array) -> Array:
    logits = logits.astype(jnp.float32)
    # The gradient of a lookup would be a scatter, which takes a pass of its own over the logits.
    chosen = jnp.where(jnp.arange(logits.shape[-1]) == targets[..., None], logits, 0).sum(-1)
    return jax.nn.logsumexp(logits, -1) - chosen


def kl_divergence(teacher_logits: Array, logits: Array) -> Array:
    """KL(teacher || student), in nats."""
    wanted = jax.nn.log_softmax(jax.lax.stop_gradient(teacher_logits).astype(jnp.float32))
    return (jnp.exp(wanted) * (wanted - jax.nn.log_softmax(logits.astype(jnp.float32)))).sum(-1)


def transcript_kl(
    teacher: SpeechModel, model: SpeechModel, teacher_states: Array, states: Array, lengths: Array
) -> tuple[Array, Array]:
    """For models that sum over alignments: each row's KL between their transcripts, and its number of tokens.

    Both are means over transcripts that are drawn from the teacher, so a small KL can come out below zero.
    """
    draws = teacher.draw(teacher_states, lengths, jax.random.key(0))
    wanted = jax.lax.stop_gradient(teacher.drawn_losses(teacher_states, lengths, draws))
    kl = (model.drawn_losses(states, lengths, draws) - wanted).mean(0)
    return jnp.where(lengths > 0, kl, 0), jnp.where(lengths > 0, jnp.maximum(draws.counts, 1).mean(0), 0)


def relative_squared_error(teacher_states: Array, states: Array, mask: Array) -> Array:
    """`sum((states - teacher)^2) / sum(teacher^2)` over the positions in `mask: [batch, time]`."""
    wanted = jax.lax.stop_gradient(teacher_states).astype(jnp.float32)
    error, size = (jnp.where(mask, jnp.square(x).sum(-1), 0).sum() for x in (states - wanted, wanted))
    return error / jnp.maximum(size, 1e-30)
