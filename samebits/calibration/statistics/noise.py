"""A random sum of a model's outputs, whose gradient samples the model's Fisher information.

Near the float model, the Fisher information is the Hessian of the KL from it. A backward pass samples it if
it starts from noise whose covariance is the Fisher information of the logits.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from samebits.models.base import LanguageModel, Model, SpeechModel, call
from samebits.tasks import custom

Forward = Callable[[Any, Any], Any]
"""`forward(model, batch)` runs the model."""

_LOGITS_AT_ONCE = 1 << 24


def predict(model: Any, batch: Any) -> Any:
    """The usual `Forward`: a family's `predict`, or a call of a user's own model."""
    return model.predict(batch) if isinstance(model, Model) else custom.outputs(model, batch)


def forward_for(model: nnx.Module, user_loss: Forward | None) -> Forward:
    """Chooses how to run the model: through the user's loss, if a user's own model comes with one."""
    return predict if user_loss is None or isinstance(model, Model) else user_loss


def random_projection(model: Any, batch: Any, forward: Forward, key: Array) -> Array:
    """Returns a random weighted sum of the outputs.

    Where the outputs are not logits, the distance from the float model is their squared error.
    """
    if isinstance(model, LanguageModel):
        return _of_next_tokens(model, batch, key)
    if _has_transcripts(model, batch):
        return _of_transcripts(model, batch, key)
    outputs = forward(model, batch)
    if isinstance(model, Model) and isinstance(outputs, tuple):
        return _of_logits(*outputs, key=key)
    if isinstance(model, Model) and isinstance(batch, Mapping) and "lengths" in batch:
        real = jnp.arange(outputs.shape[1]) < model.encoded_lengths(batch["lengths"])[:, None]  # type: ignore[attr-defined]
        outputs = jnp.where(real[..., None], outputs, 0)
    floats = [x for x in jax.tree.leaves(outputs) if jnp.issubdtype(jnp.result_type(x), jnp.floating)]
    keys = jax.random.split(key, len(floats))
    terms = (
        x * jax.random.rademacher(k, jnp.shape(x), jnp.float32) for x, k in zip(floats, keys, strict=True)
    )
    return sum((term.sum() for term in terms), jnp.zeros(()))


def _of_logits(logits: Array, mask: Array, *, key: Array) -> Array:
    return jnp.where(mask[..., None], logits * logit_noise(lax.stop_gradient(logits), key), 0).sum()


def _has_transcripts(model: Any, batch: Any) -> bool:
    is_aligned = isinstance(model, SpeechModel) and model.sums_alignments
    return is_aligned and isinstance(batch, Mapping) and "tokens" in batch


def _of_transcripts(model: SpeechModel, batch: Any, key: Array) -> Array:
    """The losses of transcripts drawn from the model, with random signs. Timing hardly changes those.

    The head's own matrices are probed outside the sums over alignments, and so through each frame's logits.
    """
    states, lengths = (
        model.encode(batch["features"], batch["lengths"]),
        model.encoded_lengths(batch["lengths"]),
    )
    keys = jax.random.split(key, 3)
    logits, mask = model.logits(lax.stop_gradient(states), lengths, batch["tokens"], batch["counts"])
    losses = model.drawn_losses(states, lengths, model.draw(states, lengths, keys[0]))
    signed = jnp.where(lengths > 0, losses * jax.random.rademacher(keys[1], losses.shape, jnp.float32), 0)
    return signed.sum() / len(losses) ** 0.5 + _of_logits(logits, mask, key=keys[2])


def _of_next_tokens(model: LanguageModel, batch: Any, key: Array) -> Array:
    """It holds the logits of only a few positions at a time."""
    hidden, head = call(model.hidden, batch), model.head_matrix()
    model.project(hidden, head)  # It is never computed, and only shows what the head multiplies.

    def pulled_back(rows: tuple[Array, Array]) -> Array:
        logits, pull = jax.vjp(lambda hidden: model.project(hidden, lax.stop_gradient(head)), rows[0])
        return pull(logit_noise(logits, rows[1]))[0]

    rows = lax.stop_gradient(hidden).reshape(-1, hidden.shape[-1])
    count = -(-len(rows) // max(_LOGITS_AT_ONCE // len(head), hidden.shape[-1] // 4, 1))
    chunks = jnp.pad(rows, ((0, -len(rows) % count), (0, 0))).reshape(count, -1, rows.shape[1])
    noise = lax.map(pulled_back, (chunks, jax.random.split(key, count))).reshape(-1, rows.shape[1])
    return (hidden * lax.stop_gradient(noise[: len(rows)]).reshape(hidden.shape)).sum()


def logit_noise(logits: Array, key: Array) -> Array:
    """Noise of covariance `diag(p) - p p^T`. Unlike a sampled label's gradient, it reaches every class."""
    p, classes = jax.nn.softmax(logits.astype(jnp.float32)), logits.shape[-1]
    # One random word gives 32 signs.
    words = jax.random.bits(key, (*p.shape[:-1], 1, -(-classes // 32)), jnp.uint32)
    bits = (lax.optimization_barrier(words) >> jnp.arange(32, dtype=jnp.uint32)[:, None]) & 1
    noise = jnp.where(bits.reshape(*p.shape[:-1], -1)[..., :classes] == 1, 1, -1) * jnp.sqrt(p)
    return noise - p * noise.sum(-1, keepdims=True)


def distance_units(model: Model, batch: Any) -> Array:
    """What a batch's summed distance from the float model is divided by: its tokens, or its states' size."""
    if isinstance(model, SpeechModel) and _has_transcripts(model, batch):
        states = model.encode(batch["features"], batch["lengths"])
        draws = model.draw(states, model.encoded_lengths(batch["lengths"]), jax.random.key(0))
        return jnp.maximum(draws.counts, 1).mean(0).sum()
    outputs: Any = model.predict(batch)
    if isinstance(model, LanguageModel):
        return jnp.array(outputs[..., 0].size)
    return outputs[1].sum() if isinstance(outputs, tuple) else jnp.square(outputs).sum() / 2
