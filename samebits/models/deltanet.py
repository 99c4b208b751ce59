"""The hybrid language model of Qwen3.5 and Qwen3-Next: gated delta layers, and some gated attention."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samebits import schema
from samebits.errors import InputError
from samebits.layers.basic import Linear, RMSNorm, l2_norm
from samebits.layers.chains import Chain, after_norm
from samebits.layers.delta_rule import causal_convolution, delta_rule
from samebits.layers.operations import softplus
from samebits.layers.rotary import Rotary
from samebits.layers.weight import Fold, Normal, Weight
from samebits.models.decoder import Attention, Block, Decoder, SwiGLU, gated, matrix_init
from samebits.quant.format import Shape

LayerType = Literal["linear_attention", "full_attention"]

_MAX_LAYERS = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    """transformers' `Qwen3_5TextConfig`. The defaults are the reference shape, of 60M parameters."""

    vocab_size: int = 16_000
    hidden_size: int = 640
    intermediate_size: int = 2560
    num_hidden_layers: int = 8
    layer_types: tuple[LayerType, ...] = ()
    """One for each layer. If it is empty, it is filled in from `full_attention_interval`."""
    full_attention_interval: int = dataclasses.field(default=4, compare=False)
    num_attention_heads: int = 8
    num_key_value_heads: int = 2
    head_dim: int = 64
    attention_bias: bool = False
    partial_rotary_factor: float = 0.25
    rope_theta: float = 10_000.0
    linear_num_key_heads: int = 2
    linear_num_value_heads: int = 4
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 32_768
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        schema.check_positive(self, *(f.name for f in dataclasses.fields(self) if f.type in (int, float)))
        if self.num_hidden_layers > _MAX_LAYERS:
            raise InputError(f"num_hidden_layers is {self.num_hidden_layers}; the limit is {_MAX_LAYERS}")
        types = tuple(self.layer_types) or tuple(
            "linear_attention" if number % self.full_attention_interval else "full_attention"
            for number in range(1, self.num_hidden_layers + 1)
        )
        object.__setattr__(self, "layer_types", types)
        if len(types) != self.num_hidden_layers:
            raise InputError(
                f"layer_types has {len(types)} entries, but num_hidden_layers is {self.num_hidden_layers}"
            )
        for many, few in (
            ("num_attention_heads", "num_key_value_heads"),
            ("linear_num_value_heads", "linear_num_key_heads"),
        ):
            if getattr(self, many) % getattr(self, few):
                raise InputError(
                    f"{many} is {getattr(self, many)}; it must be a multiple of {few}, {getattr(self, few)}"
                )
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim:
            raise InputError(
                f"partial_rotary_factor is {self.partial_rotary_factor}, which rotates {self.rotary_dim} of "
                f"a head's {self.head_dim} features; it must give an even number, up to all of them"
            )

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)

    @property
    def rotary(self) -> Rotary:
        return Rotary(self.rotary_dim, self.rope_theta)

    @property
    def key_dim(self) -> int:
        """The width of a delta layer's queries, and of its keys, over all heads."""
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def value_dim(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim


def _negative_exp(a_log: Array) -> Array:
    return -jnp.exp(a_log)


def _log_of_negative(rate: Array) -> Array:
    """The `A_log` that gives back this very rate. The plain logarithm misses about one in a hundred."""
    guess = jnp.log(-rate)[..., None]
    step = jnp.maximum(jnp.spacing(jnp.abs(guess)) / 2, 2.0**-26)
    nearby = guess + step * np.array(sorted(range(-8, 9), key=abs), np.float32)
    # Where none does, as for a rate that was rounded to float16, argmax gives the guess.
    exact = jnp.argmax(_negative_exp(nearby) == rate[..., None], axis=-1, keepdims=True)
    return jnp.where(exact == 0, guess, jnp.take_along_axis(nearby, exact, axis=-1))[..., 0]


def rate_as_loaded(rate: np.ndarray) -> np.ndarray:
    """The decay rates that the model computes with, once a file's `rate` has been loaded.

    A file's rates after loading. Another library's exponential gives a few that no `A_log` gives here.
    """
    return np.asarray(_negative_exp(_log_of_negative(jnp.asarray(rate))))


def _init_a_log(generator: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.log(generator.uniform(1, 16, shape))


def _init_dt_bias(generator: np.random.Generator, shape: Shape) -> np.ndarray:
    """Steps from 0.001 to 0.1 after the softplus, so that heads start with short and long memories."""
    return np.log(np.expm1(10 ** generator.uniform(-3, -1, shape)))


def _norm(config: DeltaNetConfig, width: int) -> RMSNorm:
    return RMSNorm(width, config.rms_norm_eps, zero_centred=True)


class DeltaCache(NamedTuple):
    """The convolution's last inputs `[batch, kernel - 1, channels]`, and the delta rule's state."""

    conv: Array
    recurrent: Array
    real: Array | None = None
    """`[batch, time]`, false for the padding that an exported graph may be given before a prompt."""


class Filters(nnx.Module):
    """A short filter for each channel. Its rows are too short for groups, so recipes see it as a vector."""

    def __init__(self, channels: int, kernel: int) -> None:
        self.weight = Weight((channels, 1, kernel), init=Normal(std=(3 * kernel) ** -0.5))


class GatedDelta(nnx.Module):
    """A gated delta layer.

    Recipes see `A_log` as the rate `-exp(A_log)`, which is what deployed programs store.
    """

    def __init__(self, config: DeltaNetConfig) -> None:
        self.config = config
        width, heads, init = config.hidden_size, config.linear_num_value_heads, matrix_init(config)
        channels = 2 * config.key_dim + config.value_dim
        self.in_proj_qkv = Linear(width, channels, bias=False, init=init)
        self.in_proj_z = Linear(width, config.value_dim, bias=False, init=init)
        self.in_proj_b = Linear(width, heads, bias=False, init=init)
        self.in_proj_a = Linear(width, heads, bias=False, init=init)
        self.conv1d = Filters(channels, config.linear_conv_kernel_dim)
        self.dt_bias = Weight((heads,), init=_init_dt_bias)
        self.A_log = Weight((heads,), init=_init_a_log, fold=Fold(_negative_exp, _log_of_negative))
        self.norm = RMSNorm(config.linear_value_head_dim, config.rms_norm_eps)
        self.out_proj = Linear(config.value_dim, width, bias=False, init=matrix_init(config, residual=True))

    def chains(self, norm: RMSNorm) -> list[Chain]:
        return [after_norm(norm, self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)]

    def new_cache(self, batch: int, capacity: int) -> DeltaCache:
        config = self.config
        channels, _, kernel = self.conv1d.weight.shape
        state = (config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim)
        return DeltaCache(jnp.zeros((batch, kernel - 1, channels), "f4"), jnp.zeros((batch, *state), "f4"))

    def __call__(
        self, x: Array, segments: Array | None, cache: DeltaCache | None
    ) -> tuple[Array, DeltaCache]:
        config, (batch, time, _) = self.config, x.shape
        earlier, state, real = cache or (None, None, None)
        if real is not None:
            x = jnp.where(real[..., None], x, 0)
        mixed, earlier = causal_convolution(
            self.in_proj_qkv(x), self.conv1d.weight()[:, 0], earlier, segments
        )
        q, k, v = jnp.split(jax.nn.silu(mixed), [config.key_dim, 2 * config.key_dim], axis=-1)
        q, k = (l2_norm(y.reshape(batch, time, config.linear_num_key_heads, -1), eps=1e-6) for y in (q, k))
        v = v.reshape(batch, time, config.linear_num_value_heads, -1)
        beta = jax.nn.sigmoid(self.in_proj_b(x))
        g = self.A_log() * softplus(self.in_proj_a(x).astype(jnp.float32) + self.dt_bias())

        y, state = delta_rule(q * config.linear_key_head_dim**-0.5, k, v, g, beta, state, segments)
        y = gated(self.norm(y).reshape(batch, time, -1), self.in_proj_z(x))
        return self.out_proj(y), DeltaCache(earlier.astype(jnp.float32), state)


def _mixer(config: DeltaNetConfig, kind: LayerType) -> nnx.Module:
    if kind == "linear_attention":
        return GatedDelta(config)
    head_norm = functools.partial(_norm, config, config.head_dim)
    return Attention(config, head_norm, qkv_bias=config.attention_bias, output_gate=True)


class DeltaNet(Decoder):
    """The hybrid language model of Qwen3.5: gated delta layers, with gated attention in every fourth.

    Paths are those of transformers' `Qwen3_5ForCausalLM` without `model.`, as in
    `layers.0.linear_attn.in_proj_qkv.weight`. A checkpoint's vision tower and multi-token-prediction layers
    are carried along, and neither run nor trained. Experts and rotary scaling are refused.

    A format rounds the number that a deployed program stores. That is `1 + weight` for every norm but
    `linear_attn.norm`, and `-exp(A_log)` for the decay. Under the fold `gated_norm`, it is `out_proj` with
    that norm multiplied into its columns. `linear_attn.conv1d` counts as a vector, so a rule for matrices
    leaves it in float.
    """

    family = "deltanet"
    config_type = DeltaNetConfig
    config: DeltaNetConfig

    def __init__(self, config: DeltaNetConfig) -> None:
        norm = functools.partial(_norm, config, config.hidden_size)
        layers = [Block(norm, _mixer(config, kind), SwiGLU(config)) for kind in config.layer_types]
        super().__init__(config, layers, norm())

    def folds(self) -> dict[str, list[tuple[Weight, Weight]]]:
        mixers = [layer.linear_attn for layer in self.layers if layer.linear_attn is not None]
        return {"gated_norm": [(mixer.out_proj.weight, mixer.norm.weight) for mixer in mixers]}
