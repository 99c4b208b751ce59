"""The transducer heads: RNN-T, and TDT (Xu et al., 2023), which also predicts how many frames to skip."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from samebits.layers.basic import Embedding, matmul
from samebits.layers.operations import log_softmax
from samebits.layers.weight import ZEROS, Normal, Weight
from samebits.models.base import Draws
from samebits.models.conformer.config import ACTIVATIONS, ConformerConfig
from samebits.models.conformer.encoder import linear, real_frames

_IMPOSSIBLE = -1e30
"""A log-probability that stands for minus infinity and keeps gradients finite."""

BAND = 16
"""How many nodes of each frame are computed, where a whole lattice is not needed."""
_DRAWS, _FRAMES_AT_ONCE = 8, 16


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
    """Each row's negative log-likelihood, or infinity if it has no alignment. `heard` is projected.

    As in NeMo, it sums over the paths whose last arc is a blank that ends exactly at the last frame.
    """
    total = jax.vmap(functools.partial(_log_likelihood, *_skips(joint)))
    found = total(*_arcs(decoder, joint, heard, tokens), lengths, counts)
    return jnp.where(found > _IMPOSSIBLE / 2, -found, jnp.inf)


def _log_likelihood(
    blank_skips: Sequence[int],
    label_skips: Sequence[int],
    blanks: Array,
    labels: Array,
    length: Array,
    count: Array,
) -> Array:
    reached = _forward(blanks, labels, blank_skips, label_skips, jnp.arange(len(blanks))[:, None] < length)
    skips = jnp.array(blank_skips)
    frames = (length - skips).clip(0)
    endings = reached[frames + count, count] + blanks[frames, count, jnp.arange(len(skips))]
    return jax.nn.logsumexp(jnp.where((skips > 0) & (skips <= length), endings, _IMPOSSIBLE))


def draw(
    decoder: Decoder, joint: Joint, heard: Array, lengths: Array, most_per_frame: int, key: Array
) -> Draws:
    """Draws transcripts from the transducer, by running its search with random choices.

    A transcript is cut after two tokens for every three frames.
    """

    def one(key: Array) -> Draws:
        timed, counts = transducer_greedy(decoder, joint, heard, lengths, most_per_frame, key)
        timed, counts = timed[:, : _most_tokens(heard.shape[1])], jnp.minimum(counts, _most_tokens(lengths))
        is_token = real_frames(counts, timed.shape[1])
        return Draws(timed[..., 0] * is_token, counts, jnp.where(is_token, timed[..., 1], heard.shape[1]))

    return jax.vmap(one)(jax.random.split(key, _DRAWS))


def _most_tokens(frames: Any) -> Any:
    return 2 * frames // 3 + 1


def drawn_loss(decoder: Decoder, joint: Joint, heard: Array, lengths: Array, drawn: Draws) -> Array:
    """The negative log-probability that `draw` gives each row's transcript, for one of its draws.

    A path ends as the search does: with any arc that leaves the frames, or where it is cut. Only the paths
    within a band around the drawn one are summed, since a whole lattice would cost more than the encoder.
    """
    blank_skips, label_skips = _skips(joint)
    blank_skips = [max(skip, 1) for skip in blank_skips]
    emitted = (drawn.starts[:, None] < jnp.arange(heard.shape[1])[:, None]).sum(-1)

    def total(blanks: Array, labels: Array, length: Array, count: Array) -> Array:
        frames, nodes = jnp.arange(len(blanks))[:, None], jnp.arange(blanks.shape[1])
        is_open = (frames < length) & (nodes < _most_tokens(length))
        reached = _forward(blanks, labels, blank_skips, label_skips, is_open)[:, count]
        has_ended = (jnp.arange(len(reached)) - count >= length) | (count == _most_tokens(length))
        return -jax.nn.logsumexp(jnp.where(has_ended, reached, _IMPOSSIBLE))

    arcs = _arcs(decoder, joint, heard, drawn.tokens, emitted - BAND // 3)
    return jax.vmap(total)(*arcs, lengths, drawn.counts)


def _skips(joint: Joint) -> tuple[Sequence[int], Sequence[int]]:
    """The frames that each blank arc skips, and each label arc."""
    return (joint.durations, joint.durations) if joint.durations else ((1,), (0,))


def _arcs(
    decoder: Decoder, joint: Joint, heard: Array, tokens: Array, first: Array | None = None
) -> tuple[Array, Array]:
    """The log-probabilities `[batch, frames, nodes, skips]` of the blank arcs and of the label arcs.

    With `first: [batch, frames]`, each frame has arcs only at the `BAND` nodes from that one on.
    """
    predicted, following = decoder.prefixes(tokens), jnp.pad(tokens, ((0, 0), (0, 1)))
    rows, count = jnp.arange(len(tokens))[:, None], following.shape[1]

    # The logits of a whole lattice take gigabytes, and the loss reads a handful of them at each node.
    @jax.checkpoint
    def of_frame(frame: tuple[Array, Array | None]) -> tuple[Array, Array]:
        sound, start = frame
        nodes: Any = slice(None)
        if start is not None and count > BAND:
            nodes = rows, start.clip(0, count - BAND)[:, None] + jnp.arange(BAND)
        classes, durations = joint(sound[:, None], predicted[nodes])
        blank = classes[..., decoder.blank, None]
        label = jnp.take_along_axis(classes, following[nodes][..., None], -1)
        arcs = (blank + durations, label + durations) if joint.durations else (blank, label)
        closed = jnp.full((*following.shape, arcs[0].shape[-1]), _IMPOSSIBLE, jnp.float32)
        return closed.at[nodes].set(arcs[0]), closed.at[nodes].set(arcs[1])

    by_frame = heard.swapaxes(0, 1), None if first is None else first.T
    blanks, labels = lax.map(of_frame, by_frame, batch_size=_FRAMES_AT_ONCE)
    return blanks.swapaxes(0, 1), labels.swapaxes(0, 1)


def _forward(
    blanks: Array, labels: Array, blank_skips: Sequence[int], label_skips: Sequence[int], is_open: Array
) -> Array:
    """The log-probability of reaching each place of a lattice from its start, as `[frame + node, node]`.

    `blanks` and `labels`, `[frames, nodes, skips]`, weigh the arcs that leave each place that `is_open`. No
    arc stays on a diagonal `frame + node`, so the diagonals are computed in turn.
    """
    frames, nodes, _ = blanks.shape
    node, reach = jnp.arange(nodes), max(*blank_skips, *label_skips) + 1
    frame = jnp.arange(frames + nodes + reach)[:, None] - node
    place = frame.clip(0, frames - 1), node
    inside = (frame == place[0]) & jnp.broadcast_to(is_open, (frames, nodes))[place]
    blanks, labels = (jnp.where(inside[..., None], x[place], _IMPOSSIBLE) for x in (blanks, labels))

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
    return lax.scan(step, start, (blanks, labels))[1]


class _Search(NamedTuple):
    steps: Array
    frame: Array
    emitted_here: Array
    emitted: Array
    tokens: Array
    predicted: Array
    memory: Array


def transducer_greedy(
    decoder: Decoder,
    joint: Joint,
    heard: Array,
    lengths: Array,
    most_per_frame: int,
    key: Array | None = None,
) -> tuple[Array, Array]:
    """The best tokens, each with the frames at which it starts and ends, as `[batch, n, 3]`; and counts.

    With a `key`, each choice is drawn at random instead.
    """
    batch, frames, _ = heard.shape
    rows, zeros = jnp.arange(batch), jnp.zeros(batch, jnp.int32)

    def step(now: _Search) -> _Search:
        classes, durations = joint(heard[rows, now.frame.clip(max=frames - 1)], now.predicted[:, 0])
        if key is not None:
            size = classes.shape[-1]
            noise = jax.random.gumbel(jax.random.fold_in(key, now.steps), (size + durations.shape[-1],))
            classes, durations = classes + noise[:size], durations + noise[size:]
        token, active = classes.argmax(-1), now.frame < lengths
        emits = active & (token != decoder.blank)
        skip = jnp.array(joint.durations)[durations.argmax(-1)] if joint.durations else zeros
        skip = jnp.maximum(skip, ~emits | (now.emitted_here + 1 >= most_per_frame))
        predicted, memory = decoder(token[:, None], now.memory)
        timed = jnp.stack([token, now.frame, now.frame + jnp.maximum(skip, 1)], axis=1)
        return _Search(
            steps=now.steps + 1,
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
    start = _Search(jnp.int32(0), zeros, zeros, zeros, room, *decoder(jnp.full((batch, 1), decoder.blank)))
    end = lax.while_loop(unfinished, step, start)
    return end.tokens, end.emitted
