"""What the Llama family and the hybrid are made of: pre-norm blocks of a mixer and a gated feed-forward."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samebits.layers.attention import Cache, KVCache, attend_with_cache, positions_in
from samebits.layers.basic import Embedding, Linear, RMSNorm
from samebits.layers.chains import Chain, after_norm, between
from samebits.layers.mask import Mask
from samebits.layers.operations import exporting
from samebits.layers.rotary import Rotary, rotate
from samebits.layers.site import NamedSite, Site, residual_sites
from samebits.layers.stack import Layer, run_layers
from samebits.layers.weight import Normal, Weight
from samebits.models.base import LanguageModel

DecoderConfig = Any
"""A family's config. It has transformers' names for the sizes, and a `rotary`."""


def matrix_init(config: DecoderConfig, *, residual: bool = False) -> Normal:
    """Matrices that add to the residual stream start smaller, so that its size does not grow with depth."""
    variance = 0.4 / config.hidden_size
    return Normal(std=(variance / (2 * config.num_hidden_layers) if residual else variance) ** 0.5)


@jax.checkpoint  # Computing the sigmoid again is cheaper than keeping it.
def gated(x: Array, gate: Array) -> Array:
    return x * jax.nn.silu(gate)


def rotary_attention(
    q: Array, k: Array, v: Array, sites: tuple[Site, Site], rotary: Rotary, mask: Mask, cache: Cache | None
) -> tuple[Array, Cache | None]:
    """Attention over `[batch, time, heads, size]`. Queries and keys are rotated before their sites."""
    time, size = q.shape[1], q.shape[-1]
    positions: Any
    if cache is not None:
        positions = cache.positions(time)
    elif mask.segments is not None:
        positions = positions_in(mask.segments)
    else:
        positions = (jnp if exporting() else np).arange(time)[None]
    q, k = (site(rotate(y, positions, rotary=rotary)) for site, y in zip(sites, (q, k), strict=True))
    scale = None if rotary.scaling is None else rotary.scaling.gain**2 * size**-0.5
    return attend_with_cache(q, k, v, mask, cache, scale=scale)


class Attention(nnx.Module):
    """Grouped-query attention. `head_norm` makes the norms of each head's query and key, if it has them.

    With `output_gate`, `q_proj` has, for each head, the rows of its query and then those of its gate. With a
    sliding `window`, a token sees only that many tokens.
    """

    def __init__(
        self,
        config: DecoderConfig,
        head_norm: Callable[[], RMSNorm] | None,
        *,
        qkv_bias: bool,
        output_gate: bool = False,
        window: int | None = None,
    ) -> None:
        self.config, self.output_gate, self.window = config, output_gate, window
        width, size, init = config.hidden_size, config.head_dim, matrix_init(config)
        queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
        self.q_proj = Linear(width, (1 + output_gate) * queries, bias=qkv_bias, init=init)
        self.k_proj = Linear(width, keys, bias=qkv_bias, init=init)
        self.v_proj = Linear(width, keys, bias=qkv_bias, init=init)
        self.o_proj = Linear(
            queries, width, bias=config.attention_bias, init=matrix_init(config, residual=True)
        )
        self.q_norm, self.k_norm = (nnx.data(head_norm() if head_norm else None) for _ in range(2))
        self.query, self.key = NamedSite(), NamedSite()

    def chains(self, norm: RMSNorm) -> list[Chain]:
        config = self.config
        rows = np.arange(self.v_proj.weight.shape[0]).reshape(config.num_key_value_heads, -1)
        shared = np.repeat(rows, config.num_attention_heads // len(rows), axis=0).ravel()
        return [
            after_norm(norm, self.q_proj, self.k_proj, self.v_proj),
            between(self.v_proj, self.o_proj, shared),
        ]

    def new_cache(self, batch: int, capacity: int) -> KVCache:
        return KVCache.empty(batch, capacity, self.config.num_key_value_heads, self.config.head_dim)

    def __call__(self, x: Array, segments: Array | None, cache: Cache | None) -> tuple[Array, Cache | None]:
        (batch, time, _), size = x.shape, self.config.head_dim
        q = self.q_proj(x).reshape(batch, time, self.config.num_attention_heads, -1)
        q, gate = jnp.split(q, 2, axis=-1) if self.output_gate else (q, None)
        k, v = (layer(x).reshape(batch, time, -1, size) for layer in (self.k_proj, self.v_proj))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        mask = Mask(causal=True, window=self.window, segments=segments)
        y, cache = rotary_attention(q, k, v, (self.query, self.key), self.config.rotary, mask, cache)
        y = y.astype(x.dtype) if gate is None else y.astype(x.dtype) * jax.nn.sigmoid(gate)
        return self.o_proj(y.reshape(batch, time, -1)), cache


class SwiGLU(nnx.Module):
    def __init__(self, config: DecoderConfig, *, bias: bool = False) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = Linear(width, inner, bias=bias, init=matrix_init(config))
        self.up_proj = Linear(width, inner, bias=bias, init=matrix_init(config))
        self.down_proj = Linear(inner, width, bias=bias, init=matrix_init(config, residual=True))

    def __call__(self, x: Array) -> Array:
        return self.down_proj(gated(self.up_proj(x), self.gate_proj(x)))


class Block(Layer):
    """A pre-norm block of a mixer and an MLP. Of `self_attn` and `linear_attn`, one is None."""

    def __init__(self, norm: Callable[[], RMSNorm], mixer: nnx.Module, mlp: SwiGLU) -> None:
        self.input_layernorm = norm()
        self.linear_attn: Any = nnx.data(None if isinstance(mixer, Attention) else mixer)
        self.self_attn = nnx.data(mixer if isinstance(mixer, Attention) else None)
        self.post_attention_layernorm = norm()
        self.mlp = mlp
        self.residual = residual_sites(2)

    @property
    def mixer(self) -> Any:
        return self.self_attn if self.linear_attn is None else self.linear_attn

    def forward(self, x: Array, segments: Array | None, cache: Any) -> tuple[Array, Any]:
        mixed, after = self.mixer(self.input_layernorm(x), segments, cache)
        x = self.residual[0](x + mixed)
        return self.residual[1](x + self.mlp(self.post_attention_layernorm(x))), after

    def chains(self) -> list[Chain]:
        mlp = self.mlp
        return [
            *self.mixer.chains(self.input_layernorm),
            after_norm(self.post_attention_layernorm, mlp.gate_proj, mlp.up_proj),
            between(mlp.up_proj, mlp.down_proj),
        ]


class Head(nnx.Module):
    """An untied output matrix. Losses apply it to a few tokens at a time, so it has no activation sites."""

    def __init__(self, config: DecoderConfig) -> None:
        self.weight = Weight((config.vocab_size, config.hidden_size), "linear", matrix_init(config))


class Decoder(LanguageModel):
    """A table, blocks, a norm and a head. Weights have transformers' names, without the leading `model.`."""

    def __init__(self, config: DecoderConfig, layers: Sequence[Block], norm: RMSNorm) -> None:
        super().__init__(config)
        vocab, width, tied = config.vocab_size, config.hidden_size, config.tie_word_embeddings
        self.embed_tokens = Embedding(
            vocab, width, init=matrix_init(config), tied_as="lm_head.weight" if tied else None
        )
        self.layers = nnx.List(layers)
        self.norm = norm
        self.lm_head = nnx.data(None if tied else Head(config))

    @property
    def max_positions(self) -> int:
        return self.config.max_position_embeddings

    def chains(self) -> list[Chain]:
        tied = Chain(self.norm.output, [], self.norm, table=self.embed_tokens)
        head = tied if self.lm_head is None else after_norm(self.norm, self.lm_head)
        return [*(chain for layer in self.layers for chain in layer.chains()), head]

    def other_operands(self) -> list[Site]:
        attentions = (layer.self_attn for layer in self.layers if layer.self_attn is not None)
        return [site for attention in attentions for site in (attention.query, attention.key)]

    def hidden(self, ids: Array, segments: Array | None = None) -> Array:
        return self._run(ids, segments, [None] * len(self.layers))[0]

    def head_matrix(self) -> Array:
        return self.embed_tokens.weight.as_head() if self.lm_head is None else self.lm_head.weight()

    def project(self, hidden: Array, head: Array) -> Array:
        matrix = (self.embed_tokens if self.lm_head is None else self.lm_head).weight
        if matrix.head_quantizer is None:  # Otherwise, calibrating for the head would move the table too.
            matrix.sow_input(hidden)
        return super().project(hidden, head)

    def new_cache(self, batch: int, capacity: int) -> list[Any]:
        return [layer.mixer.new_cache(batch, capacity) for layer in self.layers]

    def extend(self, ids: Array, cache: list[Any]) -> tuple[Array, list[Any]]:
        hidden, cache = self._run(ids, None, cache)
        return self.project(hidden, self.head_matrix()), cache

    def _run(self, ids: Array, segments: Array | None, cache: Sequence[Any]) -> tuple[Array, list[Any]]:
        x, after = run_layers(self.layers, self.embed_tokens(ids), segments, each=[cache])
        return self.norm(x), after
