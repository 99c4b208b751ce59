"""Whisper (Radford et al., 2022), with transformers' names."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, Self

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
from samebits.errors import InputError, at
from samebits.layers.attention import Cache, Causal, KVCache, attend, attend_with_cache
from samebits.layers.basic import Conv1d, Embedding, LayerNorm, Linear, matmul
from samebits.layers.dequantized import dequantized
from samebits.layers.operations import operation
from samebits.layers.stack import Layer, run_layers
from samebits.layers.weight import Weight
from samebits.models.base import SpeechModel
from samebits.models.whisper_prompt import Prompt, PromptTokens, prompt_tokens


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


@jax.checkpoint  # Computing it again is cheaper than keeping its parts.
def _gelu(x: Array) -> Array:
    return _erf_gelu(x, approximate=False)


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
        return self.out_proj(attend(self._split(self.q_proj(x)), keys, values).reshape(x.shape))

    def causal(self, x: Array, cache: Cache | None) -> tuple[Array, Cache | None]:
        keys, values = self.keys_and_values(x)
        mixed, cache = attend_with_cache(self._split(self.q_proj(x)), keys, values, Causal(), cache)
        return self.out_proj(mixed.reshape(x.shape)), cache

    def _split(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], self.heads, -1)


class EncoderLayer(Layer):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        self.self_attn_layer_norm, self.self_attn = LayerNorm(width), Attention(width, heads)
        self.final_layer_norm = LayerNorm(width)
        self.fc1, self.fc2 = Linear(width, hidden), Linear(hidden, width)

    def forward(self, x: Array) -> tuple[Array, None]:
        h = self.self_attn_layer_norm(x)
        x = x + self.self_attn(h, *self.self_attn.keys_and_values(h))
        return x + self.fc2(_gelu(self.fc1(self.final_layer_norm(x)))), None


class DecoderLayer(Layer):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        self.self_attn_layer_norm, self.self_attn = LayerNorm(width), Attention(width, heads)
        self.encoder_attn_layer_norm, self.encoder_attn = LayerNorm(width), Attention(width, heads)
        self.final_layer_norm = LayerNorm(width)
        self.fc1, self.fc2 = Linear(width, hidden), Linear(hidden, width)

    def forward(
        self, x: Array, memory: tuple[Array, Array], cache: Cache | None
    ) -> tuple[Array, Cache | None]:
        attended, cache = self.self_attn.causal(self.self_attn_layer_norm(x), cache)
        x = x + attended
        x = x + self.encoder_attn(self.encoder_attn_layer_norm(x), *memory)
        return x + self.fc2(_gelu(self.fc1(self.final_layer_norm(x)))), cache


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
        self, ids: Array, memory: Sequence[Any], caches: Sequence[Any] | None = None
    ) -> tuple[Array, list[Any]]:
        """Logits `[batch, time, vocab]`, and the longer caches."""
        positions = jnp.arange(ids.shape[1]) if caches is None else caches[0].positions(ids.shape[1])
        x = self.embed_tokens(ids) + self.embed_positions(positions)
        x, longer = run_layers(self.layers, x, each=[memory, caches or [None] * len(memory)])
        return matmul(self.layer_norm(x), self.embed_tokens.weight.as_head()), longer


class Whisper(SpeechModel):
    family = "whisper"
    config_type = WhisperConfig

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

    def decode(self, states: Array, ids: Array) -> Array:
        """Next-token logits `[batch, time, vocab]` for `ids: [batch, time]`, given the encoder's states."""
        decoder = self._decoder()
        return decoder(ids, decoder.remember(states))[0]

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
    def prompt(self) -> Prompt:
        return self._prompt(None)

    @property
    def _tokens(self) -> PromptTokens:
        return prompt_tokens(self.assets, self.config.vocab_size)

    def _prompt(self, row: Directions | None) -> Prompt:
        own = Directions(self.config.language, self.config.task)
        return self._tokens.prompt(row.or_else(own) if row and self._tokens.languages else own)

    def prefixes(self, count: int, directions: Sequence[Directions]) -> np.ndarray:
        """`[count, tokens]`: how each row's transcript begins."""
        rows = [*directions, *[None] * count][:count]
        return np.array([self._prompt(row).prefix for row in rows], np.int32)

    def check_directions(self, directions: Directions) -> None:
        if not self.has_head or not any(directions):
            return
        if self._tokens.english_only and directions.or_else(_ENGLISH) != _ENGLISH:
            said = " and ".join(f"{key} {x!r}" for key, x in directions._asdict().items() if x)
            raise InputError(f"has the {said}, and this checkpoint only transcribes English")
        with at("its `language` or `task`, which --language and --task override"):
            self._prompt(directions)

    def adopt_directions(self, directions: Directions) -> None:
        if self.has_head and self._tokens.languages:
            self.set_options(**directions._asdict(), train_batch_norm=False)

    @property
    def lacks_language(self) -> bool:
        return self.has_head and bool(self._tokens.languages) and self.options()["language"] is None

    def detect_language(self, states: Array) -> str | None:
        first = _first_token(
            *nnx.split(self._decoder()), states, np.full((len(states), 1), self.prompt.prefix[0], np.int32)
        )
        shares = np.asarray(first).mean(0)
        code, id = max(self._tokens.languages.items(), key=lambda item: shares[item[1]])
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
        # The model begins its own transcripts with a space.
        words = self.assets.tokenizer.encode(f" {text}", add_special_tokens=False).ids if text else []
        if (largest := max(words, default=0)) >= self.config.vocab_size:
            raise InputError(
                f"the tokenizer gives the id {largest} for {self.assets.tokenizer.id_to_token(largest)!r}, "
                f"and the model has only {self.config.vocab_size} tokens; use the model's own tokenizer"
            )
        return [*self._prompt(directions).prefix, *words, self.prompt.end]

    def new_tokenizer(self, texts: Sequence[str]) -> bytes:
        return train_transcript_tokenizer(
            texts, self.config.vocab_size, ("<|endoftext|>", "<|startoftranscript|>")
        )

    def detokenize(self, tokens: Sequence[int]) -> str:
        words = [token for token in tokens[len(self.prompt.prefix) :] if token != self.prompt.end]
        return self.assets.tokenizer.decode(words).strip()

    def logits(self, states: Array, lengths: Array, tokens: Array, counts: Array) -> tuple[Array, Array]:
        """Position `t` predicts `tokens[:, t + 1]`. The prefix is given, so it is not in the mask."""
        predicted = jnp.arange(1, tokens.shape[1])
        mask = (predicted >= len(self.prompt.prefix)) & (predicted < counts[:, None])
        return self.decode(states, tokens[:, :-1]), mask

    def task_loss(self, states: Array, lengths: Array, tokens: Array, counts: Array) -> tuple[Array, Array]:
        logits, mask = self.logits(states, lengths, tokens, counts)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), tokens[:, 1:])
        return jnp.where(mask, losses, 0).sum(1), mask.sum(1)

    def greedy(self, states: Array, lengths: Array, directions: Sequence[Directions] = ()) -> list[list[int]]:
        prefixes = self.prefixes(len(states), directions)
        rows = _greedy(
            *nnx.split(self._decoder()), states, prefixes, prompt=self.prompt, limit=self.max_tokens
        )
        return [self.prompt.cut(row) for row in np.asarray(rows).tolist()]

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
        return Directions(self.config.language, self.config.task).or_else(self._tokens.stated)._asdict()

    def set_options(self, *, language: str | None, task: str | None, train_batch_norm: bool) -> None:
        if train_batch_norm:
            raise InputError("Whisper has no batch norm; leave out --train-batch-norm")
        language, task = language or self.config.language, task or self.config.task
        language = language and language_code(language)
        if self.has_head and (language or task):
            self._tokens.prompt(Directions(language, task))
            self.assets = self._tokens.assets_that_state(Directions(language, task))
        self.config = dataclasses.replace(self.config, language=language, task=task)

    def _decoder(self) -> Decoder:
        if self.decoder is None:
            raise InputError("this Whisper is a bare encoder; borrow a decoder with --head-from CHECKPOINT")
        return self.decoder


@functools.partial(jax.jit, static_argnames="graph")
def _first_token(graph: Any, variables: Any, states: Array, start: Array) -> Array:
    """The probabilities `[batch, vocab]` of what follows the start, which is the language."""
    decoder: Decoder = nnx.merge(graph, variables, copy=True)
    return jax.nn.softmax(decoder(start, decoder.remember(states))[0][:, 0])


@functools.partial(jax.jit, static_argnames=("graph", "prompt", "limit"))
def _greedy(
    graph: Any, variables: Any, states: Array, prefixes: Array, *, prompt: Prompt, limit: int
) -> Array:
    """`[batch, limit]`: the prefix, the best token at each step, and then end tokens."""
    decoder: Decoder = dequantized(nnx.merge(graph, variables, copy=True))
    batch, first, vocab = len(states), len(prompt.prefix), decoder.embed_tokens.weight.shape[0]
    memory = decoder.remember(states)
    caches = [KVCache.empty(batch, limit, *keys.shape[2:]) for keys, _ in memory]
    tokens = jnp.full((batch, limit), prompt.end, jnp.int32).at[:, :first].set(prefixes)
    if first > 1:
        caches = decoder(tokens[:, : first - 1], memory, caches)[1]

    def step(carry: tuple[Array, Array, Array, Any]) -> tuple[Array, Array, Array, Any]:
        index, tokens, ended, caches = carry
        logits, caches = decoder(lax.dynamic_slice_in_dim(tokens, index - 1, 1, axis=1), memory, caches)
        banned = jnp.where(
            index == first, prompt.banned(vocab, first=True), prompt.banned(vocab, first=False)
        )
        best = jnp.where(ended, prompt.end, jnp.where(banned, -jnp.inf, logits[:, 0]).argmax(-1))
        return index + 1, tokens.at[:, index].set(best), best == prompt.end, caches

    start = jnp.int32(first), tokens, jnp.zeros(batch, bool), caches
    return lax.while_loop(lambda carry: (carry[0] < limit) & ~carry[2].all(), step, start)[1]
