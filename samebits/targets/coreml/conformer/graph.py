"""A new program for the Neural Engine, op for op like the shipped Parakeet encoder.

Every product is a convolution over four axes, each attention head has its own, and a weight with outliers is
two convolutions whose results are added. The weights here are blanks, to be filled as those of `--like` are.
"""

import math
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from samebits.errors import InputError
from samebits.layers.slots import slots
from samebits.models.conformer import Conformer, ConformerConfig
from samebits.models.conformer.convolutions import EPSILON
from samebits.models.conformer.encoder import relative_positions
from samebits.quant.format import Shape
from samebits.targets.coreml import building
from samebits.targets.coreml.conformer.matching import ACTIVATIONS, HEADROOM
from samebits.targets.coreml.conformer.recipes import is_depthwise
from samebits.targets.coreml.container import Container
from samebits.targets.coreml.palettized import parts_of
from samebits.targets.coreml.program import Var
from samebits.targets.coreml.protobuf import coremltools
from samebits.targets.safetensors.nemo import nemo_name

_BLANK_OUTLIERS = 10
"""The fewest values that coremltools puts in the weight file."""
_HIDDEN_SCORE = -30_000.0
"""Finite, so that a length of zero gives no NaN, and still finite once a row's largest score is taken off."""


def canonical(activation: str) -> str:
    return "silu" if activation == "swish" else activation


def check_window(config: ConformerConfig, window: int) -> None:
    if window < 1 or config.subsampled(window) < 2:
        raise InputError(
            f"--window is {window}; it must be more than {config.subsampling_factor} feature frames"
        )


def built(model: Conformer, window: int, *, masked: bool) -> AbstractContextManager[Container]:
    """Builds the program. A `masked` one has the inputs and outputs of FluidAudio's Parakeet encoders."""
    config = model.config
    for name in ("hidden_act", "subsampler_hidden_act"):
        if canonical(getattr(config, name)) not in ACTIVATIONS:
            raise InputError(f"{name} is {getattr(config, name)}; a program has {' or '.join(ACTIVATIONS)}")
    check_window(config, window)
    if masked:
        inputs = [Var("mel", "fp32", (1, config.num_mel_bins, window)), Var("mel_length", "int32", (1,))]
        return building.built(
            {"main": (inputs, lambda mb, **given: _Graph(mb, model).masked_encoder(**given))}
        )
    inputs = [
        Var("input_x", "fp16", (1, window, config.num_mel_bins)),
        Var("pos_emb", "fp16", (1, 2 * config.subsampled(window) - 1, config.hidden_size)),
    ]
    return building.built({"main": (inputs, lambda mb, **given: _Graph(mb, model).encoder(**given))})


class _Graph:
    def __init__(self, mb: Any, model: Conformer) -> None:
        self.mb, self.config, self.slots = mb, model.config, slots(model)
        self.bit = coremltools().converters.mil.mil.types.np_uint1_dtype
        self.empty_kernels: dict[Shape, Any] = {}
        self.shrink = HEADROOM if model.config.scale_input else 1
        self.length: Any = None
        self.masks: dict[tuple[int, Shape], Any] = {}

    def masked_encoder(self, mel: Any, mel_length: Any) -> tuple[Any, Any]:
        mb, config, self.length = self.mb, self.config, mel_length
        features = mb.transpose(x=mb.cast(x=mel, dtype="fp16"), perm=[0, 2, 1])
        positions = relative_positions(config.subsampled(mel.shape[2]), config.hidden_size)[None]
        states = self.encoder(features, mb.cast(x=mb.const(val=positions, name="positions"), dtype="fp16"))
        factor = np.int32(config.subsampling_conv_stride**config.subsampling_stages)
        return (
            mb.cast(x=mb.transpose(x=states, perm=[0, 2, 1]), dtype="fp32", name="encoder"),
            mb.floor_div(x=mb.add(x=mel_length, y=factor - 1), y=factor, name="encoder_length"),
        )

    def masked(self, x: Any, axis: int, stages: int | None = None, fill: float = 0) -> Any:
        """`x` with `fill` in its padding. Its frames have been through `stages` of the subsampler."""
        if self.length is None:
            return x
        stages = self.config.subsampling_stages if stages is None else stages
        shape = tuple(size if index == axis else 1 for index, size in enumerate(x.shape))
        if (stages, shape) not in self.masks:
            starts = np.arange(shape[axis], dtype=np.int32) * self.config.subsampling_conv_stride**stages
            self.masks[stages, shape] = self.mb.less(x=starts.reshape(shape), y=self.length)
        return self.mb.select(cond=self.masks[stages, shape], a=x, b=np.float16(fill))

    def encoder(self, input_x: Any, pos_emb: Any) -> Any:
        x, positions = self.subsampling("encoder.subsampling", input_x), None
        count = self.config.num_hidden_layers
        for index in range(count):
            layer = f"encoder.layers.{index}"
            x = self.feed_forward(layer, 1, x)
            inputs = self.to_columns(self.layer_norm(f"{layer}.norm_self_att", x))
            positions = self.to_columns(pos_emb) if positions is None else positions
            x = self.residual(x, self.attention(f"{layer}.self_attn", inputs, positions))
            inputs = self.to_columns(self.layer_norm(f"{layer}.norm_conv", x))
            x = self.residual(x, self.convolution(f"{layer}.conv", inputs))
            x = self.feed_forward(layer, 2, x)
            x = self.layer_norm(f"{layer}.norm_out", x, **({"name": "output"} if index == count - 1 else {}))
            self.shrink = 1
        return x

    def residual(self, x: Any, branch: Any) -> Any:
        return self.mb.add(
            x=x, y=branch if self.shrink == 1 else self.mb.mul(x=branch, y=np.float16(1 / self.shrink))
        )

    def subsampling(self, module: str, x: Any) -> Any:
        mb, config = self.mb, self.config
        strided: dict[str, Any] = {
            "strides": [config.subsampling_conv_stride] * 2,
            "pad": [config.subsampling_conv_kernel_size // 2] * 4,
            "pad_type": "custom",
        }
        x = self.conv(f"{module}.layers.0", self.masked(mb.expand_dims(x=x, axes=[1]), 2, 0), **strided)
        x = self.activation(config.subsampler_hidden_act, x)
        for stage in range(1, config.subsampling_stages):
            x = self.conv(f"{module}.layers.{3 * stage - 1}", self.masked(x, 2, stage), **strided)
            x = self.activation(config.subsampler_hidden_act, self.conv(f"{module}.layers.{3 * stage}", x))
        _, channels, frames, mels = x.shape
        x = mb.reshape(x=mb.transpose(x=x, perm=[0, 2, 1, 3]), shape=[1, frames, 1, channels * mels])
        x = mb.squeeze(x=self.flip(self.conv(f"{module}.linear", self.flip(x))), axes=[2])
        return (
            mb.mul(x=x, y=np.float16(math.sqrt(config.hidden_size) / HEADROOM)) if config.scale_input else x
        )

    def feed_forward(self, layer: str, number: int, x: Any) -> Any:
        mb, module, (_, frames, width) = self.mb, f"{layer}.feed_forward{number}", x.shape
        y = mb.reshape(
            x=self.layer_norm(f"{layer}.norm_feed_forward{number}", x), shape=[1, frames, 1, width]
        )
        y = self.activation(self.config.hidden_act, self.conv(f"{module}.linear1", self.flip(y)))
        y = mb.reshape(x=self.flip(self.conv(f"{module}.linear2", y)), shape=[1, frames, width])
        return self.residual(x, mb.mul(x=y, y=np.float16(0.5)))

    def attention(self, module: str, x: Any, positions: Any) -> Any:
        heads = [self.head(module, head, x, positions) for head in range(self.config.num_attention_heads)]
        joined = self.mb.concat(values=heads, axis=-1)
        return self.from_columns(self.conv(f"{module}.o_proj", self.to_columns(joined)))

    def head(self, module: str, head: int, x: Any, positions: Any) -> Any:
        mb, size, frames = self.mb, self.config.head_dim, x.shape[2]
        scale = np.float16(size**-0.5)

        def project(name: str, source: Any) -> Any:
            y = mb.transpose(x=self.conv(f"{module}.{name}_proj", source, head), perm=[0, 2, 3, 1])
            return mb.reshape(x=y, shape=[1, -1, size])

        q, k, v, p = project("q", x), project("k", x), project("v", x), project("relative_k", positions)
        q_u, q_v = (
            mb.expand_dims(x=mb.add(x=q, y=self.tensor(f"{module}.{name}", (size,), head)), axes=[1])
            for name in ("bias_u", "bias_v")
        )
        k, v, p = (mb.expand_dims(x=y, axes=[1]) for y in (k, v, p))
        content = mb.mul(x=mb.matmul(x=q_u, y=k, transpose_y=True), y=scale)
        # Rows that are one longer, read again at the old length, slide by one each.
        y = mb.pad(
            x=mb.matmul(x=q_v, y=p, transpose_y=True), pad=[0] * 6 + [1, 0], constant_val=np.float16(0)
        )
        y = mb.reshape(x=y, shape=[1, 1, 2 * frames, frames])
        y = mb.slice_by_index(x=y, begin=[0, 0, 1, 0], end=list(y.shape), end_mask=[True] * 4)
        y = mb.reshape(x=y, shape=[1, 1, frames, 2 * frames - 1])
        y = mb.slice_by_index(x=y, begin=[0] * 4, end=[1, 1, frames, frames], end_mask=[True] * 3 + [False])
        scores = self.masked(mb.add(x=content, y=mb.mul(x=y, y=scale)), 3, fill=_HIDDEN_SCORE)
        weights = mb.softmax(x=scores, axis=-1)
        return mb.squeeze(x=mb.matmul(x=weights, y=v), axes=[1])

    def convolution(self, module: str, x: Any) -> Any:
        mb, config = self.mb, self.config
        values, gates = mb.split(x=self.conv(f"{module}.pointwise_conv1", x), num_splits=2, axis=1)
        reach = [0] * 4 + [config.conv_kernel_size // 2] * 2 + [0] * 2
        gated = self.masked(mb.mul(x=values, y=mb.sigmoid(x=gates)), 2)
        x = mb.pad(x=gated, pad=reach, constant_val=np.float16(0))
        x = self.conv(f"{module}.depthwise_conv", x)
        names = {"mean": "running_mean", "variance": "running_var", "gamma": "weight", "beta": "bias"}
        tensors = {
            key: self.tensor(f"{module}.norm.{name}", (config.hidden_size,)) for key, name in names.items()
        }
        x = self.activation(config.hidden_act, mb.batch_norm(x=x, epsilon=np.float16(EPSILON), **tensors))
        return self.from_columns(self.conv(f"{module}.pointwise_conv2", x))

    def layer_norm(self, module: str, x: Any, **name: str) -> Any:
        gamma, beta = (self.tensor(f"{module}.{tensor}", x.shape[-1:]) for tensor in ("weight", "bias"))
        epsilon = np.float16(EPSILON / self.shrink**2)
        return self.mb.layer_norm(x=x, axes=[-1], gamma=gamma, beta=beta, epsilon=epsilon, **name)

    def activation(self, name: str, x: Any) -> Any:
        return getattr(self.mb, canonical(name))(x=x)

    def flip(self, x: Any) -> Any:
        """Between `[1, frames, 1, width]` and `[1, width, 1, frames]`."""
        return self.mb.transpose(x=x, perm=[0, 3, 2, 1])

    def to_columns(self, x: Any) -> Any:
        """`[1, frames, width] -> [1, width, frames, 1]`."""
        return self.mb.expand_dims(x=self.mb.transpose(x=x, perm=[0, 2, 1]), axes=[-1])

    def from_columns(self, x: Any) -> Any:
        return self.mb.transpose(x=self.mb.squeeze(x=x, axes=[-1]), perm=[0, 2, 1])

    def conv(self, module: str, x: Any, head: int | None = None, **geometry: Any) -> Any:
        mb, slot = self.mb, self.slots[f"{module}.weight"]
        outputs = slot.shape[0] if head is None else self.config.head_dim
        shape, name = (outputs, x.shape[1], *slot.shape[2:], 1, 1)[:4], _name(module, head)
        parts = parts_of(slot.format)
        if is_depthwise(slot):
            if shape not in self.empty_kernels:
                self.empty_kernels[shape] = self.sparse(f"{name}_dense", shape, 0)
            y = mb.conv(x=x, weight=self.empty_kernels[shape], **geometry)
            sparse = self.sparse(f"{name}_sparse", shape, math.prod(slot.shape), shared=True)
            y = mb.add(x=y, y=mb.conv(x=x, weight=sparse, **geometry))
        elif parts is not None and parts[1]:
            y = mb.conv(x=x, weight=self.table(f"{name}_dense_conv_weight", shape), **geometry)
            sparse = self.sparse(f"{name}_sparse", shape, min(_BLANK_OUTLIERS, math.prod(shape)))
            y = mb.add(x=y, y=mb.conv(x=x, weight=sparse, **geometry))
        else:
            y = mb.conv(x=x, weight=self.tensor(slot.path, shape, head), **geometry)
        if f"{module}.bias" not in self.slots:
            return y
        return mb.add(x=y, y=self.tensor(f"{module}.bias", (1, outputs, 1, 1), head))

    def tensor(self, path: str, shape: Shape, head: int | None = None) -> Any:
        parts = parts_of(self.slots[path].format)
        if parts is not None and parts[1]:
            raise InputError(
                f"{path}: only a convolution has a branch for outliers; give it Palette or Float16"
            )
        # The norm ops take only plain constants, and a palette's values are float16 too.
        if parts is not None and len(shape) == 4:
            return self.table(_name(path, head), shape)
        return self.mb.const(val=np.zeros(shape, np.float16), name=f"{_name(path, head)}_to_fp16")

    def table(self, name: str, shape: Shape) -> Any:
        indices, lut = np.zeros(shape, np.uint8), np.zeros((1, 1, 1, 1, 256, 1), np.float16)
        return self.mb.constexpr_lut_to_dense(indices=indices, lut=lut, name=f"{name}_to_fp16_palettized")

    def sparse(self, name: str, shape: Shape, count: int, *, shared: bool = False) -> Any:
        mask = np.zeros(shape, self.bit)
        mask.reshape(-1)[:count] = 1
        op = self.mb.constexpr_sparse_to_dense(
            nonzero_data=np.zeros(count, np.float16), mask=mask, name=f"{name}_conv_weight_to_fp16_sparsified"
        )
        if shared:
            op.op.mask.op.weight_id = f"diagonal{shape}"
        return op


def _name(path: str, head: int | None) -> str:
    name = nemo_name(path).removeprefix("encoder.").replace(".", "_")
    return name if head is None else f"{name}_{head}"
