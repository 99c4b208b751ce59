"""EleutherAI's Aria: a decoder of MIDI tokens, with LayerNorm, rotary positions and a gated feed-forward."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samebits import schema
from samebits.data import midi
from samebits.errors import InputError
from samebits.layers.attention import Cache, KVCache
from samebits.layers.basic import Embedding, LayerNorm, Linear, matmul
from samebits.layers.chains import Chain, after_norm, between
from samebits.layers.mask import Mask
from samebits.layers.rotary import Rotary
from samebits.layers.site import NamedSite, Site, residual_sites
from samebits.layers.stack import Layer, run_layers
from samebits.layers.weight import Weight
from samebits.models.base import LanguageModel
from samebits.models.decoder import rotary_attention


@dataclasses.dataclass(frozen=True, kw_only=True)
class AriaConfig:
    """Aria's sizes. The defaults are `aria-medium`'s, with 658,538,496 parameters."""

    vocab_size: int = 17_727
    hidden_size: int = 1536
    intermediate_size: int = 6144
    num_hidden_layers: int = 16
    num_attention_heads: int = 24
    max_seq_len: int = 8192
    rope_theta: float = 500_000.0
    layer_norm_eps: float = 1e-5
    embedding_size: int | None = None
    """The width of the vectors that the conditioned variant takes, or None for the plain model."""
    eos_token_id: int = 1
    pad_token_id: int = 2

    def __post_init__(self) -> None:
        schema.check_positive(self, *(f.name for f in dataclasses.fields(self) if "token_id" not in f.name))
        if self.hidden_size % (2 * self.num_attention_heads):
            raise InputError(
                f"hidden_size {self.hidden_size} does not divide into {self.num_attention_heads} heads of an "
                "even size; change it or num_attention_heads"
            )

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def rotary(self) -> Rotary:
        return Rotary(self.head_dim, self.rope_theta)


class Block(Layer):
    def __init__(self, config: AriaConfig) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.config = config
        self.norm1 = LayerNorm(width, config.layer_norm_eps)
        self.mixed_qkv = Linear(width, 3 * width, bias=False)
        self.att_proj_linear = Linear(width, width, bias=False)
        self.norm2 = LayerNorm(width, config.layer_norm_eps)
        self.ff_gate_proj = Linear(width, inner, bias=False)
        self.ff_up_proj = Linear(width, inner, bias=False)
        self.ff_down_proj = Linear(inner, width, bias=False)
        self.query, self.key, self.residual = NamedSite(), NamedSite(), residual_sites(2)

    def chains(self) -> list[Chain]:
        width = self.config.hidden_size
        return [
            after_norm(self.norm1, self.mixed_qkv),
            between(self.mixed_qkv, self.att_proj_linear, np.arange(2 * width, 3 * width)),
            after_norm(self.norm2, self.ff_gate_proj, self.ff_up_proj),
            between(self.ff_up_proj, self.ff_down_proj),
        ]

    def forward(self, x: Array, segments: Array | None, cache: Cache | None) -> tuple[Array, Cache | None]:
        """x: `[batch, time, width]`."""
        size = self.config.head_dim
        q, k, v = jnp.split(self.mixed_qkv(self.norm1(x)).reshape(*x.shape[:2], -1, size), 3, axis=2)
        mask = Mask(causal=True, segments=segments)
        mixed, cache = rotary_attention(q, k, v, (self.query, self.key), self.config.rotary, mask, cache)
        x = self.residual[0](x + self.att_proj_linear(mixed.reshape(x.shape)))
        h = self.norm2(x)
        fed = self.ff_down_proj(jax.nn.silu(self.ff_gate_proj(h)) * self.ff_up_proj(h))
        return self.residual[1](x + fed), cache


class Aria(LanguageModel):
    """EleutherAI's model of piano performances, a decoder of MIDI tokens.

    To load another file of a checkpoint's folder, such as `model-gen.safetensors`, give its path. The
    conditioned variant runs unconditioned, and its `embedding_adapter` is kept, frozen. The embedding variant
    predicts no tokens, and is refused.
    """

    family = "aria"
    config_type = AriaConfig

    def __init__(self, config: AriaConfig) -> None:
        super().__init__(config)
        self.tok_embeddings = Embedding(config.vocab_size, config.hidden_size)
        self.encode_layers = nnx.List([Block(config) for _ in range(config.num_hidden_layers)])
        self.out_layer_norm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.embedding_size is not None:
            self.embedding_adapter = _Adapter(config.hidden_size, config.embedding_size)

    @property
    def max_positions(self) -> int:
        return self.config.max_seq_len

    @property
    def plays_music(self) -> bool:
        return "tokenizer.json" not in self.assets and self.vocab_size >= midi.VOCAB_SIZE

    def chains(self) -> list[Chain]:
        inner = (chain for layer in self.encode_layers for chain in layer.chains())
        return [*inner, after_norm(self.out_layer_norm, self.lm_head)]

    def other_operands(self) -> list[Site]:
        return [site for layer in self.encode_layers for site in (layer.query, layer.key)]

    def hidden(self, ids: Array, segments: Array | None = None) -> Array:
        x, _ = run_layers(self.encode_layers, self.tok_embeddings(ids), segments, None)
        return self.out_layer_norm(x)

    def head_matrix(self) -> Array:
        return self.lm_head.weight()

    def project(self, hidden: Array, head: Array) -> Array:
        hidden = self.lm_head.input(hidden)
        self.lm_head.weight.sow_input(hidden)
        return self.lm_head.output(matmul(hidden, head))

    def new_cache(self, batch: int, capacity: int) -> list[KVCache]:
        heads, size = self.config.num_attention_heads, self.config.head_dim
        return [KVCache.empty(batch, capacity, heads, size) for _ in self.encode_layers]

    def extend(self, ids: Array, cache: list[KVCache]) -> tuple[Array, list[KVCache | None]]:
        x, extended = run_layers(self.encode_layers, self.tok_embeddings(ids), None, each=[cache])
        return self.project(self.out_layer_norm(x), self.head_matrix()), extended


class _Adapter(nnx.Module):
    def __init__(self, width: int, inputs: int) -> None:
        self.weight = Weight((width, inputs), trainable=False)
