"""coremltools' linear quantizer, as it treats the float16 weights of an ML Program."""

import dataclasses
import math
from typing import Literal

import jax.numpy as jnp
from jax import Array

from samebits import schema
from samebits.errors import InputError
from samebits.quant.exact import divide, round_fp16
from samebits.quant.format import Shape, State
from samebits.quant.integer import GroupInt


@dataclasses.dataclass(frozen=True, kw_only=True)
class CoreMLInt(GroupInt):
    """`linear_quantize_weights` in its default mode, `linear_symmetric`.

    With `M = 2^(bits-1) - 1`, the scale is `s = max(abs(w)) / M`, the code is `q = round(w / s)` from `-M` to
    `M` with ties to even, and the value is `q * s`. The weight and each result are rounded to float16.

    A block is `block_size` input channels of one output channel. None gives one scale to each output channel.
    """

    bits: Literal[4, 8] = 4
    block_size: int | None = 32

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise InputError(f"bits is {self.bits}; Core ML's integers have 4 or 8")
        schema.check_positive(self, "block_size")

    def __str__(self) -> str:
        return (
            f"Core ML int{self.bits}, {f'blocks of {self.block_size}' if self.block_size else 'per channel'}"
        )

    @property
    def code_range(self) -> tuple[int, int]:
        return 1 - 2 ** (self.bits - 1), 2 ** (self.bits - 1) - 1

    def inputs_per_group(self, shape: Shape) -> int:
        return (self.block_size or shape[1]) * math.prod(shape[2:])

    def check(self, shape: Shape) -> None:
        if len(shape) < 2:
            raise InputError(f"Core ML quantizes matrices and kernels, not shape {list(shape)}; use Float16")
        if self.block_size and shape[1] % self.block_size:
            raise InputError(
                f"{shape[1]} inputs do not divide into blocks of {self.block_size}; "
                f"choose a block size that divides {shape[1]}"
            )

    def fit_groups(self, groups: Array) -> State:
        return {"scale": round_fp16(divide(round_fp16(jnp.abs(groups).max(-1)), float(self.code_range[1])))}

    def round(self, w: Array, state: State) -> Array:
        w, scale = round_fp16(w), round_fp16(state["scale"])
        steps = round_fp16(divide(w, jnp.where(scale == 0, 1, scale)))
        # Where the scale has vanished, the quantizer's quotients are infinite.
        return jnp.round(jnp.where(scale == 0, jnp.sign(w) * 2**self.bits, steps))

    def stored_scale(self, scale: Array) -> Array:
        return round_fp16(scale)

    def _values(self, codes: Array, state: State) -> Array:
        return round_fp16(super()._values(codes, state))

    def size_in_bits(self, shape: Shape) -> int:
        return math.prod(shape) * self.bits + 16 * math.prod(shape) // self.inputs_per_group(shape)
