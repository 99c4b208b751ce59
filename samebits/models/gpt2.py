"""GPT-2 (Radford et al., 2019), with a site on every operand and result of every operation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samebits import schema
from samebits.errors import InputError
from samebits.layers.attention import KVCache, attend_with_cache, positions_in
from samebits.layers.basic import Embedding, LayerNorm, Linear, matmul
from samebits.layers.chains import Chain, after_norm, between
from samebits.layers.mask import Mask
from samebits.layers.operations import gelu
from samebits.layers.site import Site
from samebits.layers.stack import Layer, run_layers
from samebits.layers.weight import Normal, Weight
from samebits.models.base import LanguageModel
from samebits.quant.static import StaticInt

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(gelu, approximate=False),
    "gelu_fast": gelu,
    "gelu_new": gelu,
    "gelu_pytorch_tanh": gelu,
    "relu": jax.nn.relu,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPT2Config:
    """The fields of transformers' `GPT2Config`. The defaults are those of the smallest GPT-2."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    """The width inside the MLP. The default is `4 * n_embd`."""
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu", "relu"] = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        schema.check_positive(
            self, "vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "n_inner", "layer_norm_epsilon"
        )
        if self.n_embd % self.n_head:
            raise InputError(f"n_embd is {self.n_embd}; choose a multiple of n_head, which is {self.n_head}")

    @property
    def head_dim(self) -> int:
        return self.n_embd // self.n_head

    @property
    def residual_init(self) -> Normal:
        """The start of the matrices that write to the residual stream."""
        return Normal(std=0.02 * (2 * self.n_layer) ** -0.5)


class Unary(nnx.Module):
    """`output(function(input(x)))`. Without a function it stands where upstream has dropout."""

    def __init__(self, function: Callable[[Array], Array] | None = None) -> None:
        self.function = function
        self.input, self.output = Site(), Site()

    def __call__(self, x: Array) -> Array:
        x = self.input(x)
        return self.output(x if self.function is None else self.function(x))


class Sum(nnx.Module):
    def __init__(self) -> None:
        self.input, self.residual, self.output = Site(), Site(), Site()

    def __call__(self, a: Array, b: Array) -> Array:
        return self.output(self.input(a) + self.residual(b))


class Product(nnx.Module):
    """A matrix product of two activations."""

    def __init__(self) -> None:
        self.input, self.multiplier, self.output = Site(), Site(), Site()

    def __call__(self, a: Array, b: Array) -> Array:
        return self.output(self.input(a) @ self.multiplier(b))


class Projection(Linear):
    """A `Linear` with one more site, `accum`, on the product before the bias is added."""

    def __init__(self, inputs: int, outputs: int, init: Normal = Normal()) -> None:  # noqa: B008
        super().__init__(inputs, outputs, init=init)
        self.accum = Site()

    def __call__(self, x: Array) -> Array:
        assert self.bias is not None
        self.weight.sow_input(x := self.input(x))
        y = self.weight.perturb_output(matmul(x, self.weight()))
        return self.output(self.accum(y) + self.bias().astype(x.dtype))


class Attention(nnx.Module):
    def __init__(self, config: GPT2Config, layer: int) -> None:
        self.c_attn = Projection(config.n_embd, 3 * config.n_embd)
        self.c_proj = Projection(config.n_embd, config.n_embd, config.residual_init)
        self.matmul, self.softmax, self.matmul_1 = Product(), Unary(jax.nn.softmax), Product()
        self.attn_dropout, self.resid_dropout = Unary(), Unary()
        self.heads = config.n_head
        self.scale = config.head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            self.scale /= layer + 1
        for site in self._inner_sites()[2:]:  # Exports have attention as one operation.
            site.can_be_exported = False

    def __call__(
        self, x: Array, segments: Array | None, cache: KVCache | None
    ) -> tuple[Array, KVCache | None]:
        batch, time, _ = x.shape
        q, k, v = jnp.unstack(self.c_attn(x).reshape(batch, time, 3, self.heads, -1), axis=2)
        run: Any = self._step_by_step if self._rounds() else self._at_once
        mixed, cache = run(q, k, v, Mask(causal=True, segments=segments), cache, scale=self.scale)
        return self.resid_dropout(self.c_proj(mixed.astype(x.dtype).reshape(x.shape))), cache

    def _inner_sites(self) -> list[Any]:
        """The queries' and the keys' come first."""
        rest = (self.softmax, self.attn_dropout, self.matmul_1)
        first = self.matmul.input, self.matmul.multiplier, self.matmul.output
        return [*first, *(site for step in rest for _, site in nnx.iter_children(step))]

    def _rounds(self) -> bool:
        """Whether a site needs upstream's own steps. One range for all queries or keys does not."""
        inner = self._inner_sites()
        is_plain = all(isinstance(site.format, StaticInt | None) for site in inner[:2])
        return not is_plain or any(site.format or site.quantizer is not None for site in inner[2:])

    def _at_once(self, q: Array, k: Array, *rest: Any, scale: float) -> Any:
        return attend_with_cache(self.matmul.input(q), self.matmul.multiplier(k), *rest, scale=scale)

    def _step_by_step(
        self, q: Array, k: Array, v: Array, mask: Mask, cache: KVCache | None, *, scale: float
    ) -> tuple[Array, KVCache | None]:
        """`attend_with_cache` through the sites, on operands `[batch, heads, rows, columns]`, as upstream."""
        visible: Any = mask.dense(q.shape[1])
        real = None if mask.segments is None else mask.segments != 0
        if cache is not None:
            cache, visible = cache.append(k, v, mask)
            k, v, real = cache.keys.astype(q.dtype), cache.values.astype(q.dtype), visible[:, -1]
        if real is not None:
            # Values may share a scale across positions, and padding must have no say in it.
            k, v = (jnp.where(real[:, :, None, None], x, 0) for x in (k, v))
        scores = self.matmul(q.swapaxes(1, 2), k.transpose(0, 2, 3, 1)).astype(jnp.float32) * scale
        weights = self.softmax(jnp.where(visible[:, None], scores, jnp.finfo(jnp.float32).min))
        mixed = self.matmul_1(self.attn_dropout(weights).astype(v.dtype), v.swapaxes(1, 2))
        return mixed.swapaxes(1, 2), cache


class MLP(nnx.Module):
    def __init__(self, config: GPT2Config) -> None:
        inner = config.n_inner or 4 * config.n_embd
        self.c_fc = Projection(config.n_embd, inner)
        self.c_proj = Projection(inner, config.n_embd, config.residual_init)
        self.act, self.dropout = Unary(_ACTIVATIONS[config.activation_function]), Unary()

    def __call__(self, x: Array) -> Array:
        return self.dropout(self.c_proj(self.act(self.c_fc(x))))


class Block(Layer):
    def __init__(self, config: GPT2Config, layer: int) -> None:
        self.ln_1, self.ln_2 = (LayerNorm(config.n_embd, config.layer_norm_epsilon) for _ in range(2))
        self.attn, self.mlp = Attention(config, layer), MLP(config)
        self.resadd, self.resadd_1 = Sum(), Sum()

    def forward(
        self, x: Array, segments: Array | None, cache: KVCache | None
    ) -> tuple[Array, KVCache | None]:
        attended, cache = self.attn(self.ln_1(x), segments, cache)
        # The operands are in upstream's order, which differs between the two sums.
        x = self.resadd(attended, x)
        return self.resadd_1(x, self.mlp(self.ln_2(x))), cache


class Transformer(nnx.Module):
    def __init__(self, config: GPT2Config) -> None:
        tied_as = "lm_head.weight" if config.tie_word_embeddings else None
        self.wte = Embedding(config.vocab_size, config.n_embd, tied_as=tied_as)
        self.wpe = Embedding(config.n_positions, config.n_embd, init=Normal(std=0.01))
        self.resadd, self.drop = Sum(), Unary()
        self.h = nnx.List([Block(config, layer) for layer in range(config.n_layer)])
        self.ln_f = LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def __call__(
        self, ids: Array, positions: Array, segments: Array | None, caches: tuple[KVCache | None, ...]
    ) -> tuple[Array, tuple[KVCache | None, ...]]:
        x = self.drop(self.resadd(self.wte(ids), self.wpe(positions)))
        x, updated = run_layers(self.h, x, segments, each=[caches])
        return self.ln_f(x), tuple(updated)


class Head(nnx.Module):
    """The sites of the output head, and its matrix unless `wte` owns that."""

    def __init__(self, config: GPT2Config) -> None:
        shape = (config.vocab_size, config.n_embd)
        self.weight: Weight | None = nnx.data(None if config.tie_word_embeddings else Weight(shape, "linear"))
        self.input, self.accum, self.output = Site(), Site(), Site()


class GPT2(LanguageModel):
    """GPT-2 with its head.

    Paths are transformers' own. Its `Conv1D` matrices `[in, out]` are `[out, in]` here.

    Every operation has the sites `input` and `output`, as d-Matrix's tools do. A linear layer also has
    `accum`, its product before the bias. Attention's products `attn.matmul` and `attn.matmul_1` have
    `multiplier`, and the sums `resadd` and `resadd_1` have `residual`.
    """

    family = "gpt2"
    config_type = GPT2Config
    config: GPT2Config

    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config)
        self.transformer, self.lm_head = Transformer(config), Head(config)

    @property
    def max_positions(self) -> int:
        return self.config.n_positions

    def chains(self) -> list[Chain]:
        found, values = [], np.arange(2 * self.config.n_embd, 3 * self.config.n_embd)
        for block in self.transformer.h:
            found += [after_norm(block.ln_1, block.attn.c_attn), after_norm(block.ln_2, block.mlp.c_fc)]
            found.append(between(block.attn.c_attn, block.attn.c_proj, values))
        norm, head = self.transformer.ln_f, self.lm_head
        tied = Chain(head.input, [], norm, table=self.transformer.wte)
        return [*found, tied if head.weight is None else between(norm, head)]

    def other_operands(self) -> list[Site]:
        products = (block.attn.matmul for block in self.transformer.h)
        return [site for product in products for site in (product.input, product.multiplier)]

    def hidden(self, ids: Array, segments: Array | None = None) -> Array:
        if segments is None:
            self._check_length(ids.shape[1])
            positions = jnp.arange(ids.shape[1])[None]
        else:
            positions = jnp.where(segments == 0, 0, positions_in(segments))
        return self.transformer(ids, positions, segments, (None,) * self.config.n_layer)[0]

    def head_matrix(self) -> Array:
        return self.transformer.wte.weight.as_head() if self.lm_head.weight is None else self.lm_head.weight()

    def project(self, hidden: Array, head: Array) -> Array:
        hidden = self.lm_head.input(hidden)
        matrix = self.transformer.wte.weight if self.lm_head.weight is None else self.lm_head.weight
        if matrix.head_quantizer is None:  # Calibrating a tied head's own format would move the table too.
            matrix.sow_input(hidden)
        return self.lm_head.output(self.lm_head.accum(matmul(hidden, head)))

    def new_cache(self, batch: int, capacity: int) -> tuple[KVCache, ...]:
        self._check_length(capacity)
        config = self.config
        return tuple(
            KVCache.empty(batch, capacity, config.n_head, config.head_dim) for _ in self.transformer.h
        )

    def extend(self, ids: Array, cache: tuple[KVCache, ...]) -> tuple[Array, tuple[KVCache | None, ...]]:
        hidden, updated = self.transformer(ids, cache[0].positions(ids.shape[1]), None, cache)
        return self.project(hidden, self.head_matrix()), updated

    def _check_length(self, tokens: int) -> None:
        if tokens > self.max_positions:
            raise InputError(
                f"{tokens} tokens are more than the model's {self.max_positions} positions; use fewer"
            )
