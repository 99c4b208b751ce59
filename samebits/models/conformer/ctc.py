"""The likelihood of a transcript under CTC (Graves et al., 2006), and transcripts drawn from its frames."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from samebits.models.base import Draws
from samebits.models.conformer.encoder import real_frames

DRAWS = 64


def loss(logits: Array, lengths: Array, tokens: Array, counts: Array, blank: int) -> Array:
    """Each row's negative log-likelihood, or infinity if it has too few frames for its tokens."""
    tokens = jnp.pad(tokens, ((0, 0), (0, int(not tokens.shape[1]))))  # optax needs one column.
    frames, labels = real_frames(lengths, logits.shape[1]), real_frames(counts, tokens.shape[1])
    losses = optax.ctc_loss(logits.astype(jnp.float32), 1.0 - frames, tokens, 1.0 - labels, blank_id=blank)
    repeats = ((tokens[:, 1:] == tokens[:, :-1]) & labels[:, 1:]).sum(-1)
    return jnp.where(counts + repeats <= lengths, losses, jnp.inf)


def draw(logits: Array, lengths: Array, blank: int, key: Array) -> Draws:
    """Draws a class for each frame of `logits: [batch, frames, classes]`, and drops repeats and blanks.

    Each frame's draws are stratified, so a class of probability 1/4 is in a quarter of them. A row's draws
    depend on neither its padding nor the other rows.
    """
    frames, (first, second) = logits.shape[1], jax.random.split(key)
    strata = jnp.argsort(jax.random.uniform(first, (frames, DRAWS)), axis=1)
    shares = ((strata + jax.random.uniform(second, (frames, DRAWS))) / DRAWS).T
    sums = jnp.cumsum(jax.nn.softmax(logits.astype(jnp.float32)), axis=-1)
    classes = (sums[..., :-1] < shares[:, None, :, None] * sums[..., -1:]).sum(-1)
    before = jnp.pad(classes[..., :-1], ((0, 0), (0, 0), (1, 0)), constant_values=blank)
    is_token = (classes != blank) & (classes != before) & real_frames(lengths, frames)
    starts = jnp.argsort(~is_token, axis=-1, stable=True)
    return Draws(jnp.take_along_axis(classes * is_token, starts, -1), is_token.sum(-1), starts)
