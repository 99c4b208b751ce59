"""Whisper (Radford et al., 2022), with transformers' names."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax

from samebits import schema
from samebits.data import mel
from samebits.data.entries import Directions
from samebits.data.languages import language_code
from samebits.data.speech import train_transcript_tokenizer
from samebits.data.subtitles import Segment
from samebits.errors import InputError, at
from samebits.layers.attention import Cache, attend, attend_with_cache
from samebits.layers.basic import Conv1d, Embedding, LayerNorm, Linear, matmul
from samebits.layers.chains import Chain, after_norm, between
from samebits.layers.mask import Mask
from samebits.layers.operations import operation
from samebits.layers.site import Site, residual_sites
from samebits.layers.slots import slots
from samebits.layers.stack import Layer, run_layers
from samebits.layers.weight import Weight
from samebits.models import whisper_search
from samebits.models.base import SpeechModel
from samebits.models.whisper_prompt import TIME_STEP, Decoded, Prompt, PromptTokens, prompt_tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class WhisperConfig:
    """The defaults are whisper-tiny's. With `decoder_layers=0` the model is a bare encoder."""

    num_mel_bins: int = 80
    d_model: int = 384
    max_source_positions: int = 1500
    encoder_layers: int = 4
    encoder_attention_heads: int = 6
    encoder_ffn_dim: int = 1536
    decoder_layers: int = 4
    decoder_attention_heads: int = 6
    decoder_ffn_dim: int = 1536
    max_target_positions: int = 448
    vocab_size: int = 51865
    language: str | None = None
    task: str | None = None

    def __post_init__(self) -> None:
        sizes = (f.name for f in dataclasses.fields(self) if f.type is int and f.name != "decoder_layers")
        schema.check_positive(self, *sizes)
        for heads in (self.encoder_attention_heads, self.decoder_attention_heads)[
            : 1 + bool(self.decoder_layers)
        ]:
            if self.d_model % heads:
                raise InputError(f"d_model is {self.d_model}, which {heads} heads do not divide")


_ENGLISH = Directions("en", "transcribe")
_PLAINLY = 0.8
"""The probability, among all tokens, from which a language counts as heard."""

DECODER_FIELDS = (
    "decoder_layers",
    "decoder_attention_heads",
    "decoder_ffn_dim",
    "max_target_positions",
    "vocab_size",
)


tanh_gelu = jax.make_user_context(False)
"""Inside `with tanh_gelu(True):`, GELU is its approximation by tanh, as in some runtimes."""


@jax.checkpoint  # Computing it again is cheaper than keeping its parts.
def _gelu(x: Array) -> Array:
    return jax.nn.gelu(x) if tanh_gelu.value else _erf_gelu(x, approximate=False)


@operation("gelu")
def _erf_gelu(x: Array, *, approximate: Literal[False]) -> Array:
    """`jax.nn.gelu` computes the same from `erfc`, which rounds differently from PyTorch."""
    return 0.5 * x * (1 + lax.erf(x * 2**-0.5))


def _sinusoids(_: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    angles = np.arange(shape[0])[:, None] * np.geomspace(1, 1e-4, shape[1] // 2)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)


class Attention(nnx.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.q_proj, self.k_proj = Linear(width, width), Linear(width, width, bias=False)
        self.v_proj, self.out_proj = Linear(width, width), Linear(width, width)
        self.heads = heads

    def keys_and_values(self, x: Array) -> tuple[Array, Array]:
        return self._split(self.k_proj(x)), self._split(self.v_proj(x))

    def __call__(self, x: Array, keys: Array, values: Array) -> Array:
        return self.out_proj(attend(self._split(self.q_proj(x)), keys, values, Mask()).reshape(x.shape))

    def causal(self, x: Array, cache: Cache | None) -> tuple[Array, Cache | None]:
        keys, values = self.keys_and_values(x)
        mixed, cache = attend_with_cache(self._split(self.q_proj(x)), keys, values, Mask(causal=True), cache)
        return self.out_proj(mixed.reshape(x.shape)), cache

    def _split(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], self.heads, -1)


class EncoderLayer(Layer):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        self.self_attn_layer_norm, self.self_attn = LayerNorm(width), Attention(width, heads)
        self.final_layer_norm = LayerNorm(width)
        self.fc1, self.fc2 = Linear(width, hidden), Linear(hidden, width)
        self.residual = residual_sites(2)

    def forward(self, x: Array) -> tuple[Array, None]:
        h = self.self_attn_layer_norm(x)
        x = self.residual[0](x + self.self_attn(h, *self.self_attn.keys_and_values(h)))
        return self.residual[1](x + self.fc2(_gelu(self.fc1(self.final_layer_norm(x))))), None

    def chains(self) -> list[Chain]:
        attention = self.self_attn
        return [
            after_norm(self.self_attn_layer_norm, attention.q_proj, attention.k_proj, attention.v_proj),
            between(attention.v_proj, attention.out_proj),
            after_norm(self.final_layer_norm, self.fc1),
        ]


class DecoderLayer(Layer):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        self.self_attn_layer_norm, self.self_attn = LayerNorm(width), Attention(width, heads)
        self.encoder_attn_layer_norm, self.encoder_attn = LayerNorm(width), Attention(width, heads)
        self.final_layer_norm = LayerNorm(width)
        self.fc1, self.fc2 = Linear(width, hidden), Linear(hidden, width)
        self.residual = residual_sites(3)

    def forward(
        self, x: Array, memory: tuple[Array, Array], cache: Cache | None
    ) -> tuple[Array, Cache | None]:
        attended, cache = self.self_attn.causal(self.self_attn_layer_norm(x), cache)
        x = self.residual[0](x + attended)
        x = self.residual[1](x + self.encoder_attn(self.encoder_attn_layer_norm(x), *memory))
        return self.residual[2](x + self.fc2(_gelu(self.fc1(self.final_layer_norm(x))))), cache


class Positions(nnx.Module):
    """The encoder's fixed table. It is added whole, so rules for embeddings pass it by."""

    def __init__(self, length: int, width: int) -> None:
        self.weight = Weight((length, width), init=_sinusoids, trainable=False)


class Encoder(nnx.Module):
    def __init__(self, config: WhisperConfig) -> None:
        width = config.d_model
        self.conv1 = Conv1d(config.num_mel_bins, width, 3, padding=1)
        self.conv2 = Conv1d(width, width, 3, stride=2, padding=1)
        self.embed_positions = Positions(config.max_source_positions, width)
        sizes = width, config.encoder_attention_heads, config.encoder_ffn_dim
        self.layers = nnx.List([EncoderLayer(*sizes) for _ in range(config.encoder_layers)])
        self.layer_norm = LayerNorm(width)

    def __call__(self, features: Array) -> Array:
        x = _gelu(self.conv2(_gelu(self.conv1(features))))
        x = x + self.embed_positions.weight().astype(x.dtype)
        return self.layer_norm(run_layers(self.layers, x)[0])


class Decoder(nnx.Module):
    def __init__(self, config: WhisperConfig) -> None:
        width = config.d_model
        self.embed_tokens = Embedding(config.vocab_size, width, tied_as="proj_out.weight")
        self.embed_positions = Embedding(config.max_target_positions, width)
        sizes = width, config.decoder_attention_heads, config.decoder_ffn_dim
        self.layers = nnx.List([DecoderLayer(*sizes) for _ in range(config.decoder_layers)])
        self.layer_norm = LayerNorm(width)

    def remember(self, states: Array) -> list[tuple[Array, Array]]:
        """Each layer's keys and values for the encoder's states."""
        return [layer.encoder_attn.keys_and_values(states) for layer in self.layers]

    def __call__(
        self,
        ids: Array,
        memory: Sequence[Any],
        caches: Sequence[Any] | None = None,
        mask: Array | None = None,
    ) -> tuple[Array, list[Any]]:
        """Logits `[batch, time, vocab]`, and the longer caches. Outside a `mask`, the logits are zero."""
        positions = jnp.arange(ids.shape[1]) if caches is None else caches[0].positions(ids.shape[1])
        x = self.embed_tokens(ids) + self.embed_positions(positions)
        x, longer = run_layers(self.layers, x, each=[memory, caches or [None] * len(memory)])
        x = self.layer_norm(x)
        if mask is not None:  # So that padding does not count in the head's calibration.
            x = jnp.where(mask[..., None], x, 0)
        self.embed_tokens.weight.sow_input(x)
        return matmul(x, self.embed_tokens.weight.as_head()), longer


class Whisper(SpeechModel):
    """OpenAI's Whisper, of any size. Paths are transformers' without `model.`.

    Decoding is greedy. With timestamps, each window begins where the last whole segment ended, and a window
    without speech is passed over. There is no previous text, and no second try at a higher temperature.
    """

    family = "whisper"
    config_type = WhisperConfig
    table_damping = 0.2
    without_head: ClassVar = {"decoder_layers": 0}

    def __init__(self, config: WhisperConfig) -> None:
        super().__init__(config)
        self.encoder = Encoder(config)
        self.decoder: Decoder | None = nnx.data(Decoder(config) if config.decoder_layers else None)

    def encode(self, features: Array, lengths: Array | None = None) -> Array:
        """`[batch, 3000, mels] -> [batch, 1500, width]`. Whisper hears its padding: `lengths` is unused."""
        if features.shape[1:] != (self.window, self.config.num_mel_bins):
            wanted = f"[batch, {self.window}, {self.config.num_mel_bins}]"
            raise InputError(f"Whisper takes features of shape {wanted}, not {list(features.shape)}")
        return self.encoder(jnp.asarray(features))

    def decode(self, states: Array, ids: Array, mask: Array | None = None) -> Array:
        """Next-token logits `[batch, time, vocab]` for `ids: [batch, time]`, given the encoder's states."""
        decoder = self._decoder()
        return decoder(ids, decoder.remember(states), mask=mask)[0]

    def __call__(self, features: Array, ids: Array) -> Array:
        return self.decode(self.encode(features), ids)

    @property
    def has_head(self) -> bool:
        return self.decoder is not None

    @property
    def window(self) -> int:
        return 2 * self.config.max_source_positions

    @property
    def max_tokens(self) -> int:
        return self.config.max_target_positions

    @property
    def special(self) -> PromptTokens:
        return prompt_tokens(self.assets, self.config.vocab_size)

    @property
    def writes_times(self) -> bool:
        if not self.has_head or self.special.no_timestamps is None:
            return False
        return self.special.no_timestamps + 1 + self.config.max_source_positions < self.config.vocab_size

    def prompt(self, row: Directions | None = None, timed: bool = False) -> Prompt:
        own = Directions(self.config.language, self.config.task)
        return self.special.prompt(row.or_else(own) if row and self.special.languages else own, timed)

    def prefixes(self, count: int, directions: Sequence[Directions], timed: bool) -> np.ndarray:
        """`[count, tokens]`: how each row's transcript begins."""
        rows = [*directions, *[None] * count][:count]
        return np.array([self.prompt(row, timed).prefix for row in rows], np.int32)

    def check_directions(self, directions: Directions) -> None:
        if not self.has_head or not any(directions):
            return
        if self.special.english_only and directions.or_else(_ENGLISH) != _ENGLISH:
            said = " and ".join(f"{key} {x!r}" for key, x in directions._asdict().items() if x)
            raise InputError(f"has the {said}, and this checkpoint only transcribes English")
        with at("its `language` or `task`, which --language and --task override"):
            self.prompt(directions)

    def adopt_directions(self, directions: Directions) -> None:
        if self.has_head and self.special.languages:
            self.set_options(**directions._asdict(), train_batch_norm=False)

    @property
    def lacks_language(self) -> bool:
        return self.has_head and bool(self.special.languages) and self.options()["language"] is None

    def detect_language(self, states: Array, logits: Callable[[np.ndarray], Any] | None = None) -> str | None:
        start = np.full((len(states), 1), self.special.start, np.int32)
        if logits is None or (found := logits(start)) is None:
            found = whisper_search.first_logits(*nnx.split(self._decoder()), states, start)
        shares = np.asarray(jax.nn.softmax(found[:, 0])).mean(0)
        code, id = max(self.special.languages.items(), key=lambda item: shares[item[1]])
        return code if shares[id] > _PLAINLY else None

    def features(self, audio: np.ndarray) -> np.ndarray:
        if len(audio) > self.window * mel.HOP:
            raise InputError(
                f"{len(audio) / self.sample_rate:.1f} s of audio do not fit {self.window / 100} s; split it"
            )
        return mel.whisper_features(audio, self.config.num_mel_bins, self.window)

    def encoded_lengths(self, lengths: Array) -> Array:
        return jnp.full_like(lengths, self.config.max_source_positions)

    def tokenize(self, text: str, directions: Directions | None = None) -> list[int]:
        prompt = self.prompt(directions)
        return [*prompt.prefix, *self._words(text), prompt.end]

    def tokenize_timed(
        self, segments: Sequence[Segment], directions: Directions, cut_off: float | None = None
    ) -> list[int]:
        """As `tokenize`, with timestamps. `cut_off` is the start of a segment that the window cuts off."""
        prompt, last = self.prompt(directions, timed=True), self.config.max_source_positions
        assert prompt.first_time is not None
        if not segments and cut_off is None and prompt.no_speech is not None:
            return [prompt.prefix[0], prompt.no_speech, prompt.end]
        tokens, end = list(prompt.prefix), 0
        for segment in segments:
            start = min(max(round(segment.start / TIME_STEP), end), last)
            end = min(max(round(segment.end / TIME_STEP), start + 1), last)
            tokens += [prompt.first_time + start, *self._words(segment.text), prompt.first_time + end]
        if cut_off is not None or not segments:
            tokens.append(prompt.first_time + min(max(round((cut_off or 0) / TIME_STEP), end), last))
        return [*tokens, prompt.end]

    def with_previous(self, tokens: Sequence[int], previous: Sequence[int], limit: int) -> list[int]:
        """A row of at most `limit` tokens, behind as much of the end of the `previous` row as fits."""
        prompt, room = self.prompt(), min(limit - len(tokens), self.max_tokens // 2) - 1
        first_time = self.special.no_timestamps + 1
        said = [token for token in previous if token < prompt.end or token >= first_time]
        if self.special.previous is None or room < 1 or not said:
            return list(tokens)
        return [self.special.previous, *said[-room:], *tokens]

    def _words(self, text: str) -> list[int]:
        # The model begins its own transcripts with a space.
        words = self.assets.tokenizer.encode(f" {text}", add_special_tokens=False).ids if text else []
        if (largest := max(words, default=0)) >= self.config.vocab_size:
            raise InputError(
                f"the tokenizer gives the id {largest} for {self.assets.tokenizer.id_to_token(largest)!r}, "
                f"and the model has only {self.config.vocab_size} tokens; use the model's own tokenizer"
            )
        return words

    def new_tokenizer(self, texts: Sequence[str]) -> bytes:
        return train_transcript_tokenizer(
            texts, self.config.vocab_size, ("<|endoftext|>", "<|startoftranscript|>")
        )

    def detokenize(self, tokens: Sequence[int]) -> str:
        is_timed = self.writes_times and self.special.no_timestamps not in tokens
        return self.spelled(tokens[len(self.prompt(timed=is_timed).prefix) :]).strip()

    def spelled(self, tokens: Sequence[int]) -> str:
        """The text of the tokens that follow a prefix, with its first space and without times."""
        end, last = (
            self.prompt().end,
            self.special.no_timestamps if self.writes_times else self.config.vocab_size,
        )
        return self.assets.tokenizer.decode([token for token in tokens if token != end and token < last])

    def scored(self, tokens: Array, counts: Array, *, language: bool = False) -> Array:
        """Which of `tokens[:, 1:]` are predicted: those after the prefix, and on request the `language`."""
        special, places = self.special, jnp.arange(1, tokens.shape[1])
        if not self.writes_times:
            return (places >= len(self.prompt().prefix)) & (places < counts[:, None])
        start = jnp.argmax(tokens == special.start, axis=1)[:, None]
        given = (places < start + len(self.prompt(timed=True).prefix)) | (
            tokens[:, 1:] == special.no_timestamps
        )
        if language:
            given &= places != start + 1
        if special.no_speech is not None:
            given &= (tokens[:, 1:] != special.no_speech) & (tokens[:, :-1] != special.no_speech)
        return ~given & (places < counts[:, None])

    def logits(self, states: Array, lengths: Array, tokens: Array, counts: Array) -> tuple[Array, Array]:
        """Position `t` predicts `tokens[:, t + 1]`."""
        return self.decode(states, tokens[:, :-1]), self.scored(tokens, counts)

    def predict(self, batch: Any) -> Any:
        """Rounding should also keep the language that is heard, and the sign for no speech."""
        if not (isinstance(batch, Mapping) and "tokens" in batch):
            return super().predict(batch)
        mask = self.scored(batch["tokens"], batch["counts"], language=True)
        return self.decode(self.encode(batch["features"]), batch["tokens"][:, :-1], mask), mask

    def chains(self) -> list[Chain]:
        return [chain for layer in self.encoder.layers for chain in layer.chains()]

    def other_operands(self) -> list[Site]:
        attentions = (layer.self_attn for layer in self.encoder.layers)
        return [layer.output for attention in attentions for layer in (attention.q_proj, attention.k_proj)]

    def ease_rounding(self, paths: Collection[str], batches: Sequence[Any]) -> None:
        """Moves what the tokens' rows have in common, most of their energy, into the positions' rows.

        Each sum of the two stays, and all logits of a position move alike.
        """
        said = [x for x in batches if isinstance(x, Mapping) and "tokens" in x]
        if (path := "decoder.embed_tokens.weight") not in paths or not said:
            return
        table, positions = slots(self)[path], slots(self)["decoder.embed_positions.weight"]
        ids = np.concatenate([row[:n] for x in said for row, n in zip(x["tokens"], x["counts"], strict=True)])
        (ids, counts), rows = np.unique(ids, return_counts=True), np.asarray(table.weight.unquantized())
        common = np.average(rows[ids], axis=0, weights=np.sqrt(counts)).astype(np.float32)
        # The tokens that the data lacks, such as other languages', have to gain too.
        if positions.format is None and np.square(rows - common).mean() < np.square(rows).mean():
            table.set_unquantized(rows - common)
            positions.set_unquantized(positions.value() + common)

    def task_loss(self, states: Array, lengths: Array, tokens: Array, counts: Array) -> tuple[Array, Array]:
        logits, mask = self.logits(states, lengths, tokens, counts)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), tokens[:, 1:])
        return jnp.where(mask, losses, 0).sum(1), mask.sum(1)

    def greedy(self, states: Array, lengths: Array, directions: Sequence[Directions] = ()) -> list[list[int]]:
        return [row.tokens for row in self.search(states, directions, timed=False)]

    def search(self, states: Array, directions: Sequence[Directions], *, timed: bool) -> list[Decoded]:
        """Greedy decoding of each row, with or without timestamps."""
        prompt, prefixes = self.prompt(timed=timed), self.prefixes(len(states), directions, timed)
        decoder = nnx.split(self._decoder())
        return prompt.results(
            *whisper_search.greedy(*decoder, states, prefixes, prompt=prompt, limit=self.max_tokens)
        )

    def attach_head(self, donor: Self) -> None:
        if donor.config.d_model != self.config.d_model:
            raise InputError(
                f"the decoder is {donor.config.d_model} wide, and the encoder {self.config.d_model}"
            )
        self.decoder = donor.decoder
        self.config = dataclasses.replace(
            self.config, **{n: getattr(donor.config, n) for n in DECODER_FIELDS}
        )

    def options(self) -> dict[str, Any]:
        return Directions(self.config.language, self.config.task).or_else(self.special.stated)._asdict()

    def set_options(self, *, language: str | None, task: str | None, train_batch_norm: bool) -> None:
        if train_batch_norm:
            raise InputError("Whisper has no batch norm; leave out --train-batch-norm")
        language, task = language or self.config.language, task or self.config.task
        language = language and language_code(language)
        if self.has_head and (language or task):
            self.special.prompt(Directions(language, task))
            self.assets = self.special.assets_that_state(Directions(language, task))
        self.config = dataclasses.replace(self.config, language=language, task=task)

    def _decoder(self) -> Decoder:
        if self.decoder is None:
            raise InputError("this Whisper is a bare encoder; borrow a decoder with --head-from CHECKPOINT")
        return self.decoder
