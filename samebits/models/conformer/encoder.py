"""The FastConformer encoder (Rekesh et al., 2023), with the names of transformers' `ParakeetEncoder`."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from samebits.layers.basic import LayerNorm, Linear
from samebits.layers.chains import Chain, after_norm, between
from samebits.layers.operations import exporting, softmax
from samebits.layers.products import wide_einsum
from samebits.layers.site import NamedSite, residual_sites
from samebits.layers.slots import slots
from samebits.layers.stack import Layer, run_layers, traced_once
from samebits.layers.weight import Normal, Weight
from samebits.models.conformer.config import ACTIVATIONS, ConformerConfig
from samebits.models.conformer.convolutions import EPSILON, BatchNorm, Conv, DepthwiseConv, Statistics

_KEPT_VALUES = 1 << 28
"""With more weights and activations than this, layers are computed again unless `recompute` is set."""
_QUERIES_AT_ONCE = 256
"""Attention over more frames than twice this works in blocks, so that its memory is linear in length."""

_LINEAR_GAIN, _RELU_GAIN = 3**-0.5, 2**0.5


def linear(inputs: int, outputs: int, *, bias: bool = True) -> Linear:
    return Linear(inputs, outputs, bias=bias, init=Normal(_LINEAR_GAIN / math.sqrt(inputs)))


def relative_positions(frames: int, width: int) -> Any:
    """Interleaved sines and cosines `[2 * frames - 1, width]` of the distances from `frames - 1` down."""
    rates = (10_000.0 ** -(np.arange(0, width, 2) / width)).astype(np.float32)
    xp = jnp if jax.export.is_symbolic_dim(frames) else np
    angles = (frames - 1 - xp.arange(2 * frames - 1)).astype(np.float32)[:, None] * rates
    return xp.stack([xp.sin(angles), xp.cos(angles)], axis=-1).reshape(-1, width)


def real_frames(lengths: Array, frames: int) -> Array:
    """The mask `[batch, frames]`."""
    return jnp.arange(frames) < lengths[:, None]


class Subsampling(Layer):
    """A strided convolution over time and mels, then separable ones, then a projection."""

    def __init__(self, config: ConformerConfig) -> None:
        channels, stride = config.subsampling_conv_channels, config.subsampling_conv_stride
        kernel = (config.subsampling_conv_kernel_size,) * 2
        # Upstream's list numbers the activations too. They are None here.
        layers = [Conv(1, channels, kernel, stride=stride, gain=_RELU_GAIN), None]
        for _ in range(config.subsampling_stages - 1):
            pointwise = Conv(channels, channels, (1, 1), gain=_RELU_GAIN)
            layers += [DepthwiseConv(channels, kernel, stride=stride), pointwise, None]
        self.layers = nnx.List(layers)
        self.linear = linear(channels * config.subsampled(config.num_mel_bins), config.hidden_size)
        self.config = config

    def forward(self, features: Array, lengths: Array) -> Array:
        def masked(x: Array, lengths: Array) -> Array:
            return jnp.where(real_frames(lengths, x.shape[1])[..., None, None], x, 0)

        x = masked(features[..., None], lengths)
        for layer in self.layers:
            if layer is None:
                x = masked(ACTIVATIONS[self.config.subsampler_hidden_act](x), lengths)
            else:
                x, lengths = layer(x), -(-lengths // layer.stride)
        return self.linear(x.swapaxes(2, 3).reshape(*x.shape[:2], -1))


class FeedForward(nnx.Module):
    def __init__(self, config: ConformerConfig) -> None:
        self.linear1 = linear(config.hidden_size, config.intermediate_size, bias=config.attention_bias)
        self.linear2 = linear(config.intermediate_size, config.hidden_size, bias=config.attention_bias)
        self.activation = config.hidden_act

    def __call__(self, x: Array) -> Array:
        return self.linear2(ACTIVATIONS[self.activation](self.linear1(x)))


class Attention(nnx.Module):
    """`score[i, j] = ((q[i] + u) . k[j] + (q[i] + v) . p[i - j]) / sqrt(size)`, as in Transformer-XL."""

    def __init__(self, config: ConformerConfig) -> None:
        width = config.hidden_size
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            linear(width, width, bias=config.attention_bias) for _ in range(4)
        )
        self.relative_k_proj = linear(width, width, bias=False)
        self.bias_u, self.bias_v = (Weight((config.num_attention_heads, config.head_dim)) for _ in range(2))
        self.query = NamedSite()

    def __call__(self, x: Array, positions: Array, mask: Array) -> Array:
        heads, size = self.bias_u.shape

        def by_head(y: Array) -> Array:
            return y.reshape(*y.shape[:-1], heads, size).swapaxes(-2, -3)

        q, k, v = (by_head(project(x)) for project in (self.q_proj, self.k_proj, self.v_proj))
        q_u, q_v = (self.query(q + bias()[:, None].astype(q.dtype)) for bias in (self.bias_u, self.bias_v))
        p = by_head(self.relative_k_proj(positions))
        attend = _attend if exporting() or x.shape[1] <= 2 * _QUERIES_AT_ONCE else _attend_in_blocks
        return self.o_proj(attend(q_u, q_v, mask, k, v, p, mask).swapaxes(1, 2).reshape(x.shape))


def _attend(q_u: Array, q_v: Array, real_rows: Array, k: Array, v: Array, p: Array, mask: Array) -> Array:
    """For some consecutive queries. `p` has their distances from the keys, from the largest down."""
    by_distance = wide_einsum("bhtd,hrd->bhtr", q_v, p)
    scores = (wide_einsum("bhtd,bhsd->bhts", q_u, k) + _by_key(by_distance)) * k.shape[-1] ** -0.5
    visible = real_rows[:, None, :, None] & mask[:, None, None, :]
    weights = softmax(jnp.where(visible, scores, jnp.finfo(jnp.float32).min))
    return jnp.einsum("bhts,bhsd->bhtd", weights.astype(v.dtype), v)


def _attend_in_blocks(
    q_u: Array, q_v: Array, real_rows: Array, k: Array, v: Array, p: Array, mask: Array
) -> Array:
    time, rows = k.shape[2], _QUERIES_AT_ONCE
    extra = -time % rows
    q_u, q_v = (jnp.pad(q, ((0, 0), (0, 0), (0, extra), (0, 0))) for q in (q_u, q_v))
    real_rows, p = jnp.pad(real_rows, ((0, 0), (0, extra))), jnp.pad(p, ((0, 0), (extra, 0), (0, 0)))

    @jax.checkpoint
    def block(start: Array) -> Array:
        u, w = (lax.dynamic_slice_in_dim(q, start, rows, axis=2) for q in (q_u, q_v))
        near = lax.dynamic_slice_in_dim(p, time + extra - rows - start, time + rows - 1, axis=1)
        return _attend(u, w, lax.dynamic_slice_in_dim(real_rows, start, rows, axis=1), k, v, near, mask)

    return lax.collapse(jnp.moveaxis(lax.map(block, jnp.arange(0, time, rows)), 0, 2), 2, 4)[:, :, :time]


def _by_key(scores: Array) -> Array:
    """`result[i, j] = scores[i, rows - 1 - i + j]`: rows read with a period of one less slide by one."""
    *outer, rows, distances = scores.shape
    keys = distances - rows + 1
    if exporting() or rows == 1:  # A single row is too short for that period without one more column.
        scores, distances = jnp.pad(scores, [(0, 0)] * (len(outer) + 1) + [(0, 1)]), distances + 1
    flat = lax.slice_in_dim(scores.reshape(*outer, -1), rows - 1, rows * distances - 1, axis=-1)
    return lax.slice_in_dim(flat.reshape(*outer, rows, distances - 1), 0, keys, axis=-1)


class ConvolutionModule(nnx.Module):
    def __init__(self, config: ConformerConfig) -> None:
        width, bias = config.hidden_size, config.convolution_bias
        self.pointwise_conv1 = Conv(width, 2 * width, (1,), bias=bias, gain=_LINEAR_GAIN)
        self.depthwise_conv = DepthwiseConv(width, (config.conv_kernel_size,), bias=bias)
        self.norm = BatchNorm(width)
        self.pointwise_conv2 = Conv(width, width, (1,), bias=bias, gain=_LINEAR_GAIN)
        self.activation = config.hidden_act

    def __call__(self, x: Array, mask: Array) -> tuple[Array, Statistics | None]:
        gated = jnp.where(mask[..., None], jax.nn.glu(self.pointwise_conv1(x)), 0)
        normalized, statistics = self.norm(self.depthwise_conv(gated), mask)
        return self.pointwise_conv2(ACTIVATIONS[self.activation](normalized)), statistics


class Block(Layer):
    def __init__(self, config: ConformerConfig) -> None:
        self.feed_forward1, self.feed_forward2 = FeedForward(config), FeedForward(config)
        self.self_attn = Attention(config)
        self.conv = ConvolutionModule(config)
        (
            self.norm_feed_forward1,
            self.norm_self_att,
            self.norm_conv,
            self.norm_feed_forward2,
            self.norm_out,
        ) = (LayerNorm(config.hidden_size, EPSILON) for _ in range(5))
        self.residual = residual_sites(4)

    def chains(self) -> list[Chain]:
        attention = self.self_attn
        return [
            after_norm(self.norm_feed_forward1, self.feed_forward1.linear1),
            after_norm(self.norm_self_att, attention.q_proj, attention.k_proj, attention.v_proj),
            between(attention.v_proj, attention.o_proj),
            after_norm(self.norm_conv, self.conv.pointwise_conv1),
            after_norm(self.norm_feed_forward2, self.feed_forward2.linear1),
        ]

    def forward(self, x: Array, positions: Array, mask: Array) -> tuple[Array, Statistics | None]:
        x = self.residual[0](x + self.feed_forward1(self.norm_feed_forward1(x)) / 2)
        x = self.residual[1](x + self.self_attn(self.norm_self_att(x), positions, mask))
        convolved, statistics = self.conv(self.norm_conv(x), mask)
        x = self.residual[2](x + convolved)
        x = self.residual[3](x + self.feed_forward2(self.norm_feed_forward2(x)) / 2)
        return self.norm_out(x), statistics


class Encoder(nnx.Module):
    def __init__(self, config: ConformerConfig) -> None:
        self.subsampling = Subsampling(config)
        self.layers = nnx.List([Block(config) for _ in range(config.num_hidden_layers)])
        self.config = config

    def __call__(self, features: Array, lengths: Array) -> Array:
        """`[batch, frames, mels] -> [batch, frames', width]`. Padding has no effect on the real frames."""
        config, run = self.config, self._runner(*features.shape[:2])
        # The subsampling's arrays are the largest of all, and an accelerator makes them again in no time.
        first = functools.partial(traced_once, recompute=True) if self.subsampling.scanned else run
        x = first(self.subsampling, features, lengths)
        frames = x.shape[1]
        if config.scale_input:
            x *= math.sqrt(config.hidden_size)
        positions = jnp.asarray(relative_positions(frames, config.hidden_size), x.dtype)
        mask = real_frames(config.subsampled(lengths), frames)
        x, seen = run_layers(self.layers, x, positions, mask, call=run)
        for layer, statistics in zip(self.layers, seen, strict=True):
            if statistics is not None:
                layer.conv.norm.update(statistics)
        return x

    def _runner(self, batch: int, length: int) -> Callable[..., Any]:
        """How to call a module. Compiled one by one, layers of the same structure are traced only once."""
        config, weights = self.config, [slot.weight for slot in slots(self).values()]
        # Calibration takes the inputs that layers sow out of the trace, which a nested one forbids.
        if exporting() or any(weight.inputs is not None for weight in weights):
            return operator.call
        if self.subsampling.recompute is not None:
            return functools.partial(traced_once, recompute=self.subsampling.recompute)
        frames = config.subsampled(length)
        per_frame = (
            30 * config.hidden_size + 6 * config.intermediate_size + 3 * config.num_attention_heads * frames
        )
        values = config.num_hidden_layers * batch * frames * per_frame + sum(
            math.prod(w.shape) for w in weights
        )
        return functools.partial(traced_once, recompute=values > _KEPT_VALUES)
