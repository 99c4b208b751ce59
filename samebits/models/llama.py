"""Llama, Qwen2 and Qwen3: one decoder, which differs in its biases and in norms on queries and keys."""

import dataclasses
import functools
from typing import Literal

from samebits import schema
from samebits.errors import InputError
from samebits.layers.basic import RMSNorm
from samebits.layers.rotary import RopeScaling, Rotary
from samebits.models.decoder import Attention, Block, Decoder, SwiGLU


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """The fields of transformers' three configs. The defaults are SmolLM2-135M's."""

    model_type: Literal["llama", "qwen2", "qwen3"] = "llama"
    """`qwen2` has biases on queries, keys and values. `qwen3` has a norm on each head's query and key.
    A Mistral is a `llama`."""
    vocab_size: int = 49_152
    hidden_size: int = 576
    intermediate_size: int = 1536
    num_hidden_layers: int = 30
    num_attention_heads: int = 9
    num_key_value_heads: int = 3
    head_dim: int = 64
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = 100_000.0
    rope_scaling: RopeScaling | None = None
    rms_norm_eps: float = 1e-5
    max_position_embeddings: int = 8192
    tie_word_embeddings: bool = True
    sliding_window: int | None = None
    """How many tokens each one sees, its own included. None means all the earlier ones."""
    full_layers: int = 0
    """In a Qwen with a sliding window, how many of the first layers do without it."""

    def __post_init__(self) -> None:
        sizes = {f.name for f in dataclasses.fields(self) if f.type in (int, float)} - {"full_layers"}
        schema.check_positive(self, *sorted(sizes), "sliding_window")
        is_unlike_mistral = self.full_layers or self.attention_bias or self.mlp_bias
        if self.sliding_window and self.model_type == "llama" and is_unlike_mistral:
            raise InputError("a llama with a sliding_window is a Mistral, which has no biases or full_layers")
        if self.num_attention_heads % self.num_key_value_heads:
            raise InputError(
                f"num_attention_heads is {self.num_attention_heads}; it must be a multiple of "
                f"num_key_value_heads, {self.num_key_value_heads}"
            )
        if self.head_dim % 2:
            raise InputError(f"head_dim is {self.head_dim}; rotary positions need an even number")
        if (self.mlp_bias and self.model_type != "llama") or (
            self.attention_bias and self.model_type == "qwen2"
        ):
            raise InputError(f"a {self.model_type} model cannot have these biases; leave them out")

    @property
    def rotary(self) -> Rotary:
        return Rotary(self.head_dim, self.rope_theta, self.rope_scaling)

    def window_of(self, layer: int) -> int | None:
        return None if layer < self.full_layers else self.sliding_window

    def within_window(self) -> "LlamaConfig":
        """The same model for texts that fit in the sliding window, where it is a plain one."""
        longest = min(self.max_position_embeddings, self.sliding_window or self.max_position_embeddings)
        return dataclasses.replace(self, max_position_embeddings=longest, sliding_window=None, full_layers=0)


class Llama(Decoder):
    """transformers' `llama`, `mistral`, `qwen2` and `qwen3` models, among them SmolLM2.

    Paths are transformers' without `model.`, as in `layers.0.self_attn.q_proj.weight`. Sliding windows and
    the rotary scalings `linear`, `llama3` and `yarn` are honoured. Other scalings, experts, and activations
    other than SiLU are refused before any weights download.
    """

    family = "llama"
    config_type = LlamaConfig
    config: LlamaConfig

    def __init__(self, config: LlamaConfig) -> None:
        norm, head_norm = (
            functools.partial(RMSNorm, width, config.rms_norm_eps)
            for width in (config.hidden_size, config.head_dim)
        )
        qkv_bias, has_norms = (
            config.attention_bias or config.model_type == "qwen2",
            config.model_type == "qwen3",
        )
        layers = [
            Block(
                norm,
                Attention(
                    config,
                    head_norm if has_norms else None,
                    qkv_bias=qkv_bias,
                    window=config.window_of(number),
                ),
                SwiGLU(config, bias=config.mlp_bias),
            )
            for number in range(config.num_hidden_layers)
        ]
        super().__init__(config, layers, norm())
