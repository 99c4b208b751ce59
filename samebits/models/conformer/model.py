"""A FastConformer encoder with a CTC head, a transducer head, or none."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from tokenizers import Tokenizer

from samebits.data.entries import Directions
from samebits.data.mel import HOP, SAMPLE_RATE
from samebits.errors import InputError, at
from samebits.layers.chains import Chain
from samebits.layers.site import Site
from samebits.models.assets import Assets
from samebits.models.base import Draws, SpeechModel
from samebits.models.conformer import ctc, transducer
from samebits.models.conformer.config import HEAD_FIELDS, ConformerConfig
from samebits.models.conformer.convolutions import Conv
from samebits.models.conformer.encoder import Encoder, linear, real_frames
from samebits.models.conformer.features import FrontEnd
from samebits.models.conformer.transducer import Decoder, Joint, transducer_greedy, transducer_loss


class Conformer(SpeechModel):
    """NVIDIA's Parakeet family. Paths are those of transformers' `ParakeetForCTC` and `ParakeetForTDT`.

    There is no dropout, layer drop or dither, and decoding is greedy. A long recording is heard in pieces,
    which are cut at pauses. Of a `.nemo` archive with two heads, the transducer is read.
    """

    family = "conformer"
    config_type = ConformerConfig
    without_head: ClassVar = {"head": None}
    sums_alignments = True
    config: ConformerConfig

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__(config)
        self.encoder = Encoder(config)
        if config.head == "ctc":
            self.ctc_head = Conv(config.hidden_size, config.vocab_size, (1,), gain=0.5)
        elif config.head is not None:
            self.encoder_projector = linear(config.hidden_size, config.decoder_hidden_size)
            self.decoder, self.joint = Decoder(config), Joint(config)

    @property
    def has_head(self) -> bool:
        return self.config.head is not None

    @property
    def window(self) -> int | None:
        return self.config.window

    @property
    def padded_to(self) -> int | None:
        return self.config.padded_to

    def hear_padding(self, frames: int | None) -> None:
        if self.window is None:
            self.config = dataclasses.replace(self.config, padded_to=frames)

    @property
    def head_reads_tokens(self) -> bool:
        return self.config.head in ("tdt", "rnnt")

    def features(self, audio: np.ndarray) -> np.ndarray:
        with at("preprocessor_config.json"):
            front_end = FrontEnd.of(self.config.num_mel_bins, self.assets.json("preprocessor_config.json"))
        features = front_end(audio)
        if self.window is None:
            return features
        if len(features) > self.window:
            raise InputError(f"the recording has {len(features)} frames, and the window only {self.window}")
        return np.pad(features, ((0, self.window - len(features)), (0, 0)))

    def encode(self, features: Array, lengths: Array | None = None) -> Array:
        features, mels = jnp.asarray(features), self.config.num_mel_bins
        if features.ndim != 3 or features.shape[2] != mels or not features.size:
            raise InputError(f"features has shape {list(features.shape)}, not [batch, frames, {mels}]")
        if lengths is None or self.window is not None:
            lengths = jnp.full(features.shape[0], features.shape[1])
        if self.padded_to is None:
            return self.encoder(features, jnp.asarray(lengths))
        return self._encode_in_pieces(features, jnp.asarray(lengths), self.padded_to)

    def _encode_in_pieces(self, features: Array, lengths: Array, size: int) -> Array:
        batch, frames, mels = features.shape
        silenced = jnp.where(real_frames(lengths, frames)[..., None], features, 0)
        pieces = jnp.pad(silenced, ((0, 0), (0, -frames % size), (0, 0))).reshape(-1, size, mels)
        # A piece after the end of its clip would never be run, so it has no frames.
        is_run = jnp.arange(0, frames, size) < lengths[:, None]
        states = self.encoder(pieces, is_run.ravel() * size).reshape(batch, -1, self.config.hidden_size)
        return states[:, : self.encoded_lengths(frames)]  # type: ignore[arg-type]

    def encoded_lengths(self, lengths: Array) -> Array:
        if (size := self.padded_to) is not None:
            return lengths // size * self.config.subsampled(size) + self.config.subsampled(lengths % size)
        return self.config.subsampled(lengths if self.window is None else lengths.clip(self.window))

    def chains(self) -> list[Chain]:
        return [chain for layer in self.encoder.layers for chain in layer.chains()]

    def other_operands(self) -> list[Site]:
        attentions = (layer.self_attn for layer in self.encoder.layers)
        return [site for x in attentions for site in (x.query, x.k_proj.output, x.relative_k_proj.output)]

    def unknown_characters(self, text: str) -> list[str]:
        return super().unknown_characters(self._reading(text))

    def _reading(self, text: str) -> str:
        """A transcript that the tokenizer knows better in lower case is read in lower case."""
        return min(text, text.lower(), key=lambda form: len(SpeechModel.unknown_characters(self, form)))

    def tokenize(self, text: str, directions: Directions | None = None) -> list[int]:
        tokens = _as_sentencepiece(self.assets).encode(self._reading(text), add_special_tokens=False).ids
        if foreign := [
            token for token in tokens if token >= self.config.vocab_size or token == self.config.blank
        ]:
            raise InputError(
                f"the tokenizer gives the id {foreign[0]}, which a head with {self.config.vocab_size} "
                f"classes and the blank at {self.config.blank} cannot emit; use the model's tokenizer"
            )
        return tokens

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self.assets.tokenizer.decode(list(tokens)).strip()

    def min_frames(self, tokens: Sequence[int]) -> int:
        if self.config.head == "ctc":
            return len(tokens) + sum(a == b for a, b in itertools.pairwise(tokens))
        shortest = min(self.config.durations) if self.config.head == "tdt" else 0
        return len(tokens) * shortest + max(shortest, 1)

    def greedy(self, states: Array, lengths: Array, directions: Sequence[Directions] = ()) -> list[list[int]]:
        return [[token for token, _, _ in row] for row in self.token_times(states, lengths)]

    def token_times(self, states: Array, lengths: Array) -> list[list[tuple[int, float, float]]]:
        self._need_head()
        rows: list[list[Any]] = []
        if self.config.head == "ctc":
            for best, length in zip(
                np.asarray(_best_classes(self.ctc_head, states)), np.asarray(lengths), strict=True
            ):
                edges = np.flatnonzero(np.diff(best[:length], prepend=-1, append=-1)).tolist()
                runs = ((int(best[start]), start, end) for start, end in itertools.pairwise(edges))
                rows.append([run for run in runs if run[0] != self.config.blank])
        else:
            head = (self.encoder_projector, self.decoder, self.joint)
            found, counts = map(np.asarray, _search(head, states, lengths, self.config.max_symbols_per_step))
            rows = [row[:count].tolist() for row, count in zip(found, counts, strict=True)]
        step = self.config.subsampling_conv_stride**self.config.subsampling_stages * HOP / SAMPLE_RATE
        return [[(token, start * step, end * step) for token, start, end in row] for row in rows]

    def task_loss(self, states: Array, lengths: Array, tokens: Array, counts: Array) -> tuple[Array, Array]:
        """A row with too few frames for its tokens, as `min_frames` counts them, scores nothing."""
        self._need_head()
        if self.config.head == "ctc":
            losses = ctc.loss(self.ctc_head(states), lengths, tokens, counts, self.config.blank)
        else:
            heard = self.encoder_projector(states)
            losses = transducer_loss(self.decoder, self.joint, heard, lengths, tokens, counts)
        scored = (losses != jnp.inf) & (lengths > 0)
        return jnp.where(scored, losses, 0), jnp.where(scored, jnp.maximum(counts, 1), 0)

    def draw(self, states: Array, lengths: Array, key: Array) -> Draws:
        self._need_head()
        if self.config.head == "ctc":
            return ctc.draw(lax.stop_gradient(self.ctc_head(states)), lengths, self.config.blank, key)
        head = nnx.split((self.decoder, self.joint))
        decoder, joint = nnx.merge(head[0], lax.stop_gradient(head[1]))
        heard, most = lax.stop_gradient(self.encoder_projector(states)), self.config.max_symbols_per_step
        return transducer.draw(decoder, joint, heard, lengths, most, key)

    def drawn_losses(self, states: Array, lengths: Array, draws: Draws) -> Array:
        self._need_head()
        if self.config.head == "ctc":
            logits, blank = self.ctc_head(states), self.config.blank
            return jax.vmap(lambda x: ctc.loss(logits, lengths, x.tokens, x.counts, blank))(draws)
        heard = self.encoder_projector(states)
        return jax.vmap(lambda x: transducer.drawn_loss(self.decoder, self.joint, heard, lengths, x))(draws)

    def logits(self, states: Array, lengths: Array, tokens: Array, counts: Array) -> tuple[Array, Array]:
        """A transducer gives `[batch, frames, band, classes]`: the nodes nearest its lattice's diagonal.

        TDT's classes are its tokens and then its durations, each with half of the probability.
        """
        self._need_head()
        mask = real_frames(lengths, states.shape[1])
        if self.config.head == "ctc":
            return self.ctc_head(states), mask
        band = min(transducer.BAND, tokens.shape[1] + 1)
        diagonal = jnp.arange(states.shape[1]) * (counts[:, None] + 1) // jnp.maximum(lengths[:, None], 1)
        first = jnp.minimum(diagonal - band // 2, counts[:, None] + 1 - band).clip(0)
        nodes = first[..., None] + jnp.arange(band)
        predicted = self.decoder.prefixes(tokens)[jnp.arange(len(nodes))[:, None, None], nodes]
        parts = self.joint(self.encoder_projector(states)[:, :, None], predicted)
        return jnp.concatenate(parts, axis=-1), mask[..., None] & (nodes <= counts[:, None, None])

    def attach_head(self, donor: Self) -> None:
        donor._need_head()
        if donor.config.hidden_size != self.config.hidden_size:
            raise InputError(
                f"the head reads states of width {donor.config.hidden_size}, and this encoder's have width "
                f"{self.config.hidden_size}; take the head of the checkpoint that the encoder came from"
            )
        for name in (
            ("ctc_head",) if donor.config.head == "ctc" else ("encoder_projector", "decoder", "joint")
        ):
            setattr(self, name, getattr(donor, name))
        self.config = dataclasses.replace(
            self.config, **{name: getattr(donor.config, name) for name in HEAD_FIELDS}
        )
        self.origin = dataclasses.replace(self.origin, head_sha256=None)

    def drop_encoder(self) -> None:
        """Keeps only the front end and the head, for use around an encoder that runs elsewhere."""
        del self.encoder.subsampling
        self.encoder.layers = nnx.List()

    def mark_head_untrained(self) -> None:
        # A head that was trained and then written beside a program is still the only copy when read back.
        if self.origin.head_sha256 is None:
            super().mark_head_untrained()

    def set_options(self, *, language: str | None, task: str | None, train_batch_norm: bool) -> None:
        for name, value in (("language", language), ("task", task)):
            if value is not None:
                raise InputError(f"--{name} is for Whisper; leave it out for a Conformer")
        for layer in self.encoder.layers:
            layer.conv.norm.learns_statistics = train_batch_norm

    def _need_head(self) -> None:
        if not self.has_head:
            raise InputError("this encoder has no head; borrow a checkpoint's with --head-from")


@functools.lru_cache(maxsize=4)
def _as_sentencepiece(assets: Assets) -> Tokenizer:
    """The tokenizer, without the added tokens that are single characters of its vocabulary.

    Converted SentencePiece models have digits there. Text is split at an added token before its spaces are
    marked, so "In 1990," would become "In1990 ,", which is not what the model learned.
    """
    data = json.loads(assets.tokenizer.to_str())
    known = dict(data["model"].get("vocab", ()))
    data["added_tokens"] = [
        token for token in data["added_tokens"] if len(token["content"]) > 1 or token["content"] not in known
    ]
    return Tokenizer.from_str(json.dumps(data))


@nnx.jit
def _best_classes(head: Conv, states: Array) -> Array:
    return head(states).argmax(-1)


@nnx.jit(static_argnums=3)
def _search(head: tuple, states: Array, lengths: Array, most_per_frame: int) -> tuple[Array, Array]:
    projector, decoder, joint = head
    return transducer_greedy(decoder, joint, projector(states), lengths, most_per_frame)
