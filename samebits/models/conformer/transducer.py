"""The transducer heads: RNN-T, and TDT (Xu et al., 2023), which also predicts how many frames to skip."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from samebits.layers.basic import Embedding, matmul
from samebits.layers.operations import log_softmax
from samebits.layers.weight import ZEROS, Normal, Weight
from samebits.models.conformer.config import ACTIVATIONS, ConformerConfig
from samebits.models.conformer.encoder import linear

_IMPOSSIBLE = -1e30
"""A log-probability that stands for minus infinity and keeps gradients finite."""

_FRAMES_AT_ONCE = 16


class LSTM(nnx.Module):
    """`torch.nn.LSTM`, with its names and its order of gates. Its memory is `[layers, 2, batch, width]`."""

    def __init__(self, width: int, layers: int) -> None:
        init = Normal(1 / math.sqrt(3 * width))
        for name in (f"{side}_l{layer}" for layer in range(layers) for side in ("ih", "hh")):
            setattr(self, f"weight_{name}", Weight((4 * width, width), "linear", init))
            setattr(self, f"bias_{name}", Weight((4 * width,), init=ZEROS))
        self.width, self.depth = width, layers

    def __call__(self, x: Array, memory: Array | None = None) -> tuple[Array, Array]:
        """The outputs for `x: [batch, steps, width]`, and the memory after them."""
        memory = jnp.zeros((self.depth, 2, len(x), self.width), x.dtype) if memory is None else memory
        after = []
        for layer in range(self.depth):
            w_ih, w_hh, b_ih, b_hh = (
                getattr(self, f"{name}_l{layer}") for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            )
            w_ih.sow_input(x)
            last, x = _recur(matmul(x, w_ih()) + (b_ih() + b_hh()).astype(x.dtype), w_hh(), memory[layer])
            after.append(last)
        return x, jnp.stack(after)


def _recur(inputs: Array, matrix: Array, memory: Array) -> tuple[Array, Array]:
    def step(memory: Array, drive: Array) -> tuple[Array, Array]:
        admit, keep, content, show = jnp.split(drive + matmul(memory[0], matrix), 4, axis=-1)
        cell = jax.nn.sigmoid(keep) * memory[1] + jax.nn.sigmoid(admit) * jnp.tanh(content)
        hidden = jax.nn.sigmoid(show) * jnp.tanh(cell)
        return jnp.stack([hidden, cell]), hidden

    memory, outputs = lax.scan(step, memory, inputs.swapaxes(0, 1))
    return memory, outputs.swapaxes(0, 1)


class Decoder(nnx.Module):
    """The prediction network, which reads the tokens so far. The blank is its start token."""

    def __init__(self, config: ConformerConfig) -> None:
        width = config.decoder_hidden_size
        self.embedding = Embedding(config.vocab_size, width, init=Normal(1.0))
        self.lstm = LSTM(width, config.num_decoder_layers)
        self.decoder_projector = linear(width, width)
        self.blank = config.blank

    def __call__(self, tokens: Array, memory: Array | None = None) -> tuple[Array, Array]:
        x, memory = self.lstm(self.embedding(tokens), memory)
        return self.decoder_projector(x), memory

    def prefixes(self, tokens: Array) -> Array:
        """`[batch, n + 1, width]`: the prediction after 0 to n of `tokens: [batch, n]`."""
        return self(jnp.pad(tokens, ((0, 0), (1, 0)), constant_values=self.blank))[0]


class Joint(nnx.Module):
    def __init__(self, config: ConformerConfig) -> None:
        self.durations = config.durations if config.head == "tdt" else ()
        self.head = linear(config.decoder_hidden_size, config.vocab_size + len(self.durations))
        self.activation, self.vocab_size = config.joint_act, config.vocab_size

    def __call__(self, heard: Array, predicted: Array) -> tuple[Array, Array]:
        """Log-probabilities of the tokens and of the durations, of which RNN-T has none."""
        logits = self.head(ACTIVATIONS[self.activation](heard + predicted)).astype(jnp.float32)
        tokens, durations = jnp.split(logits, [self.vocab_size], axis=-1)
        return log_softmax(tokens), log_softmax(durations) if self.durations else durations


def transducer_loss(
    decoder: Decoder, joint: Joint, heard: Array, lengths: Array, tokens: Array, counts: Array
) -> Array:
    """Each row's negative log-likelihood, or infinity if it has no alignment. `heard` is projected."""
    predicted, following = decoder.prefixes(tokens), jnp.pad(tokens, ((0, 0), (0, 1)))

    # The logits of a whole lattice take gigabytes, and the loss reads a handful of them at each node.
    @jax.checkpoint
    def arcs(frame: Array) -> tuple[Array, Array]:
        classes, durations = joint(frame[:, None], predicted)
        blank, label = (
            classes[..., decoder.blank, None],
            jnp.take_along_axis(classes, following[..., None], -1),
        )
        return (blank + durations, label + durations) if joint.durations else (blank, label)

    blanks, labels = lax.map(arcs, heard.swapaxes(0, 1), batch_size=_FRAMES_AT_ONCE)

    def total(blanks: Array, labels: Array, length: Array, count: Array) -> Array:
        skips = (joint.durations, joint.durations) if joint.durations else ((1,), (0,))
        return _log_likelihood(blanks, labels, *skips, length, count)

    found = jax.vmap(total, in_axes=(1, 1, 0, 0))(blanks, labels, lengths, counts)
    return jnp.where(found > _IMPOSSIBLE / 2, -found, jnp.inf)


def _log_likelihood(
    blanks: Array,
    labels: Array,
    blank_skips: Sequence[int],
    label_skips: Sequence[int],
    length: Array,
    count: Array,
) -> Array:
    """Sums over the paths from node (0, 0) whose last arc is a blank into (length, count).

    `blanks` and `labels`, `[frames, nodes, skips]`, weigh the arcs that leave each node. No arc stays on a
    diagonal `frame + node`, so the diagonals are computed in turn.
    """
    frames, nodes, _ = blanks.shape
    node = jnp.arange(nodes)
    frame = jnp.arange(frames + nodes - 1)[:, None] - node
    inside = (frame >= 0) & (frame < length)
    blanks, labels = (
        jnp.where(inside[..., None], x[frame.clip(0, frames - 1), node], _IMPOSSIBLE)
        for x in (blanks, labels)
    )
    reach = max(*blank_skips, *label_skips) + 1

    def step(ahead: Array, arcs: tuple[Array, Array]) -> tuple[Array, Array]:
        """`ahead: [reach, nodes]` has what has arrived so far on this diagonal and on the next ones."""
        here, rows = ahead[0], [*ahead[1:], jnp.full(nodes, _IMPOSSIBLE)]
        for index, skip in enumerate(blank_skips):
            if skip:
                rows[skip - 1] = jnp.logaddexp(rows[skip - 1], here + arcs[0][:, index])
        for index, skip in enumerate(label_skips):
            moved = jnp.pad((here + arcs[1][:, index])[:-1], (1, 0), constant_values=_IMPOSSIBLE)
            rows[skip] = jnp.logaddexp(rows[skip], moved)
        return jnp.stack(rows), here

    start = jnp.full((reach, nodes), _IMPOSSIBLE, jnp.float32).at[0, 0].set(0)
    _, reached = lax.scan(step, start, (blanks, labels))
    skips = jnp.array(blank_skips)
    diagonal = (length - skips).clip(0) + count
    endings = reached[diagonal, count] + blanks[diagonal, count, jnp.arange(len(skips))]
    return jax.nn.logsumexp(jnp.where((skips > 0) & (skips <= length), endings, _IMPOSSIBLE))


class _Search(NamedTuple):
    frame: Array
    emitted_here: Array
    emitted: Array
    tokens: Array
    predicted: Array
    memory: Array


def transducer_greedy(
    decoder: Decoder, joint: Joint, heard: Array, lengths: Array, most_per_frame: int
) -> tuple[Array, Array]:
    """The best tokens, each with the frames at which it starts and ends, as `[batch, n, 3]`; and counts."""
    batch, frames, _ = heard.shape
    rows, zeros = jnp.arange(batch), jnp.zeros(batch, jnp.int32)

    def step(now: _Search) -> _Search:
        classes, durations = joint(heard[rows, now.frame.clip(max=frames - 1)], now.predicted[:, 0])
        token, active = classes.argmax(-1), now.frame < lengths
        emits = active & (token != decoder.blank)
        skip = jnp.array(joint.durations)[durations.argmax(-1)] if joint.durations else zeros
        skip = jnp.maximum(skip, ~emits | (now.emitted_here + 1 >= most_per_frame))
        predicted, memory = decoder(token[:, None], now.memory)
        timed = jnp.stack([token, now.frame, now.frame + jnp.maximum(skip, 1)], axis=1)
        return _Search(
            frame=now.frame + skip,
            emitted_here=jnp.where(skip > 0, 0, now.emitted_here + 1),
            emitted=now.emitted + emits,
            tokens=now.tokens.at[rows, now.emitted].set(timed, mode="drop"),
            predicted=jnp.where(emits[:, None, None], predicted, now.predicted),
            memory=jnp.where(emits[:, None], memory, now.memory),
        )

    def unfinished(now: _Search) -> Array:
        return (now.frame < lengths).any()

    room = jnp.zeros((batch, frames * most_per_frame, 3), jnp.int32)
    start = _Search(zeros, zeros, zeros, room, *decoder(jnp.full((batch, 1), decoder.blank)))
    end = lax.while_loop(unfinished, step, start)
    return end.tokens, end.emitted
