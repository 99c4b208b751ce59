"""NNCF's data-free weight compression, as OpenVINO runs it."""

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

_SMALLEST_SCALE = 2.0**-23


@dataclasses.dataclass(frozen=True, kw_only=True)
class NNCFInt(GroupInt):
    """NNCF 3's `int4_sym`, `int4_asym`, `int8_sym` and `int8_asym`.

    Symmetric: the extreme of larger magnitude gets the code `-2^(bits-1)`, so the scale `s` is signed.
    Asymmetric: `s = (hi - lo) / (2^bits - 1)` over a range that includes zero, and `z = -round(lo / s)`.
    Codes are `round(w / s + z)`, by true division by the float32 scale, with ties to even. The file holds
    the scale as float16, and the value is `(q - z) * float16(s)`, not rounded again.

    `group_size=None` gives one group for each output channel.

    NNCF 2.17 gives other asymmetric codes to a group of one sign.
    """

    bits: Literal[4, 8] = 4
    symmetric: bool = True
    group_size: int | None = None

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise InputError(f"bits is {self.bits}; NNCF's integers have 4 or 8")
        if self.group_size == -1:  # NNCF's own spelling
            object.__setattr__(self, "group_size", None)
        schema.check_positive(self, "group_size")

    def __str__(self) -> str:
        groups = f"groups of {self.group_size}" if self.group_size else "per channel"
        return f"int{self.bits}_{'sym' if self.symmetric else 'asym'}, {groups}"

    @property
    def code_range(self) -> tuple[int, int]:
        half = 2 ** (self.bits - 1)
        return (-half, half - 1) if self.symmetric else (0, 2 * half - 1)

    def inputs_per_group(self, shape: Shape) -> int:
        return self.group_size or math.prod(shape[1:])

    def check(self, shape: Shape) -> None:
        if len(shape) < 2:
            raise InputError(f"NNCF compresses matrices and kernels, not shape {list(shape)}; leave it float")
        if self.group_size and len(shape) > 2:
            raise InputError("NNCF compresses convolutions per channel; give them a rule without group_size")
        if self.group_size and shape[1] % self.group_size:
            raise InputError(
                f"{shape[1]} inputs do not divide into groups of {self.group_size}; "
                f"choose a group size that divides {shape[1]}"
            )

    def fit_groups(self, groups: Array) -> State:
        low, high = groups.min(-1), groups.max(-1)
        if self.symmetric:
            scale = jnp.where(jnp.abs(low) >= high, jnp.abs(low), -high) / 2 ** (self.bits - 1)
        else:
            low, high = jnp.minimum(low, 0), jnp.maximum(high, 0)
            scale = divide(high - low, 2.0**self.bits - 1)
        scale = jnp.where(jnp.abs(scale) < _SMALLEST_SCALE, _SMALLEST_SCALE, scale)
        if self.symmetric:
            return {"scale": scale}
        zero_point = jnp.clip(-jnp.round(divide(low, scale)), *self.code_range)
        return {"scale": scale, "zero_point": zero_point.astype(jnp.uint8)}

    def round(self, w: Array, state: State) -> Array:
        scale = jnp.where(state["scale"] == 0, _SMALLEST_SCALE, state["scale"])
        return jnp.round(divide(w, scale) + self.zero(state))

    def stored_scale(self, scale: Array) -> Array:
        return round_fp16(scale)

    def size_in_bits(self, shape: Shape) -> int:
        groups = math.prod(shape) // self.inputs_per_group(shape)
        return math.prod(shape) * self.bits + groups * (16 if self.symmetric else 16 + self.bits)
