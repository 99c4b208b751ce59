"""The sizes of a FastConformer and of its head."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, TypeVar

import jax
from jax import Array

from samebits import schema
from samebits.errors import InputError
from samebits.layers.operations import gelu

Activation = Literal["silu", "swish", "relu", "gelu", "tanh", "sigmoid"]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(gelu, approximate=False),
    "tanh": jax.nn.tanh,
    "sigmoid": jax.nn.sigmoid,
}

HEAD_FIELDS = (
    "head",
    "vocab_size",
    "blank_token_id",
    "decoder_hidden_size",
    "num_decoder_layers",
    "joint_act",
    "durations",
    "max_symbols_per_step",
)

Length = TypeVar("Length", int, Array)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConformerConfig:
    """The encoder's fields are those of transformers' `ParakeetEncoderConfig`.

    The defaults are the bare 609M-parameter encoder of Parakeet TDT 0.6B.
    """

    hidden_size: int = 1024
    num_hidden_layers: int = 24
    num_attention_heads: int = 8
    intermediate_size: int = 4096
    hidden_act: Activation = "silu"
    attention_bias: bool = False
    """Biases in the attention and the feed-forward modules."""
    convolution_bias: bool = False
    conv_kernel_size: int = 9
    num_mel_bins: int = 128
    subsampling_factor: int = 8
    subsampling_conv_channels: int = 256
    subsampling_conv_kernel_size: int = 3
    subsampling_conv_stride: int = 2
    subsampler_hidden_act: Activation = "relu"
    scale_input: bool = False
    window: int | None = None
    """If set, every clip is padded with zeros to this many frames, which the model hears, as in a deployed
    program that has no mask."""
    padded_to: int | None = None
    """If set, features of any length are encoded in pieces of this many frames, and the model hears the zeros
    that fill the last piece. Only the states of real frames count. That is how an app runs such a program."""

    head: Literal["ctc", "tdt", "rnnt"] | None = None
    vocab_size: int = 1025
    """It counts the blank."""
    blank_token_id: int | None = None
    """The default is the last id."""
    decoder_hidden_size: int = 640
    num_decoder_layers: int = 2
    joint_act: Activation = "relu"
    durations: tuple[int, ...] = (0, 1, 2, 3, 4)
    """The numbers of frames that a TDT head can skip."""
    max_symbols_per_step: int = 10

    def __post_init__(self) -> None:
        sizes = [field.name for field in dataclasses.fields(self) if field.type is int]
        schema.check_positive(self, *sizes, "window", "padded_to")
        if self.window and self.padded_to:
            raise InputError("window and padded_to are both set; keep one")
        if self.hidden_size % self.num_attention_heads or self.hidden_size % 2:
            raise InputError(
                f"hidden_size is {self.hidden_size}; it must be even, and a multiple of the "
                f"{self.num_attention_heads} attention heads"
            )
        for name in ("conv_kernel_size", "subsampling_conv_kernel_size"):
            if getattr(self, name) % 2 == 0:
                raise InputError(f"{name} is {getattr(self, name)}; it must be odd")
        if self.subsampling_factor < 2 or self.subsampling_factor.bit_count() != 1:
            raise InputError(f"subsampling_factor is {self.subsampling_factor}; it must be 2, 4, 8 or so on")
        if not 0 <= self.blank < self.vocab_size:
            raise InputError(f"the blank id is {self.blank}; it must be below vocab_size, {self.vocab_size}")
        if min(self.durations, default=0) < 0 or not any(self.durations):
            raise InputError(f"durations is {list(self.durations)}; none may be negative, nor all zero")

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def blank(self) -> int:
        return self.vocab_size - 1 if self.blank_token_id is None else self.blank_token_id

    @property
    def subsampling_stages(self) -> int:
        return self.subsampling_factor.bit_length() - 1

    def subsampled(self, length: Length, stages: int | None = None) -> Length:
        """What is left of `length` frames or mels after the subsampler, or after its first `stages`."""
        return -(-length // self.subsampling_conv_stride ** (stages or self.subsampling_stages))
