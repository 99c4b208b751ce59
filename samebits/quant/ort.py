"""ONNX Runtime's block quantizers: for MatMulNBits, for GatherBlockQuantized, and for activations."""

import dataclasses
import math
import typing
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from samebits.errors import InputError
from samebits.quant.exact import divide, round_fp16
from samebits.quant.format import Format, Shape, State
from samebits.quant.integer import GroupInt
from samebits.quant.packing import packed_size

BlockSize = Literal[16, 32, 64, 128, 256]


def _check_choice(format: Format, name: str, choices: tuple[object, ...]) -> None:
    if (value := getattr(format, name)) not in choices:
        raise InputError(f"{name} is {value!r}; {type(format).__name__} takes {', '.join(map(str, choices))}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ORTInt(GroupInt):
    """The default quantizer of MatMulNBits. Codes are unsigned, and the value is `(q - z) * s`.

    Symmetric: `z = 2^(bits-1)`, and the extreme of larger magnitude gets the code 0, so `s` is signed.
    Asymmetric: `s = (hi - lo) / (2^bits - 1)` over a range that includes zero, and `z = round(-lo / s)`.
    Codes are `round(w * (1 / s) + z)`, each step in float32, with ties away from zero.

    `scale_dtype="float16"` is the quantizer's result for a float16 model: weights are rounded to float16
    first, and codes use the rounded scale, though `z` does not. A row's last block may be short.

    A block that is all below about 1e-36 may get other codes than the quantizer's, since XLA flushes
    subnormals.
    """

    bits: Literal[2, 4, 8] = 4
    block_size: BlockSize = 64
    symmetric: bool = False
    scale_dtype: Literal["float32", "float16"] = "float32"

    def __post_init__(self) -> None:
        _check_choice(self, "bits", (2, 4, 8))
        _check_choice(self, "block_size", typing.get_args(BlockSize))
        _check_choice(self, "scale_dtype", ("float32", "float16"))

    def __str__(self) -> str:
        scales = ", float16 scales" if self.scale_dtype == "float16" else ""
        return (
            f"{self.bits}-bit {'' if self.symmetric else 'a'}symmetric, blocks of {self.block_size}{scales}"
        )

    @property
    def code_range(self) -> tuple[int, int]:
        return 0, 2**self.bits - 1

    def inputs_per_group(self, shape: Shape) -> int:
        return self.block_size

    def check(self, shape: Shape) -> None:
        if len(shape) < 2 or math.prod(shape[2:]) > 1:  # A pointwise convolution is a matrix too.
            raise InputError(f"ONNX Runtime quantizes matrices, not shape {list(shape)}; leave it float")

    def zero(self, state: State) -> Array | float:
        return 2.0 ** (self.bits - 1) if self.symmetric else super().zero(state)

    def stored_scale(self, scale: Array) -> Array:
        return self._narrow(scale)

    def _narrow(self, x: Array) -> Array:
        """`x` in the model's float type."""
        return round_fp16(x) if self.scale_dtype == "float16" else x

    def fit_groups(self, groups: Array) -> State:
        groups = self._narrow(groups)
        low, high = groups.min(-1), groups.max(-1)
        if self.symmetric:
            extreme = jnp.where(jnp.abs(high) > jnp.abs(low), high, low)
            # The scale of a block of zeros has the opposite sign to its first one.
            return {"scale": self._narrow(-jnp.where(extreme == 0, groups[..., 0], extreme) / self.zero({}))}
        low, high = jnp.minimum(low, 0), jnp.maximum(high, 0)
        scale = divide(high - low, float(self.code_range[1]))
        zero_point = jnp.where(scale == 0, 0, jnp.clip(divide(-low, scale), *self.code_range))
        return {"scale": self._narrow(scale), "zero_point": _round_away(zero_point).astype(jnp.uint8)}

    def round(self, w: Array, state: State) -> Array:
        scale = lax.optimization_barrier(self._narrow(state["scale"]))
        reciprocal = lax.optimization_barrier(jnp.where(scale == 0, 0, divide(jnp.ones_like(scale), scale)))
        # The clip changes no code. It keeps the product and the sum from fusing, which a barrier does not.
        return _round_away(jnp.clip(self._narrow(w) * reciprocal, -1024, 1024) + self.zero(state))

    def size_in_bits(self, shape: Shape) -> int:
        blocks = math.ceil(shape[1] / self.block_size)
        per_block = self.block_size * self.bits + 8 * jnp.dtype(self.scale_dtype).itemsize
        return shape[0] * (blocks * per_block + (0 if self.symmetric else 8 * packed_size(blocks, self.bits)))


def _round_away(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ORTGatherInt(ORTInt):
    """The quantizer of GatherBlockQuantized, for embeddings. It has 4 bits; `ORTInt` gives a table 2 or 8.

    It differs from `ORTInt` in its rounding: true division, ties to even, and every step in the scale's type.
    A block of zeros gets `q = z = 8`. Symmetric codes are held plus 8, and the file has them signed.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_choice(self, "bits", (4,))

    def __str__(self) -> str:
        return f"{super().__str__()}, Gather rounding"

    def fit_groups(self, groups: Array) -> State:
        if self.symmetric:
            return super().fit_groups(groups)
        groups = self._narrow(groups)
        low, high = jnp.minimum(groups.min(-1), 0), jnp.maximum(groups.max(-1), 0)
        scale = self._narrow(divide(self._narrow(high - low), 15.0))
        zero_point = jnp.where(scale == 0, 8, jnp.round(self._narrow(divide(-low, scale))))
        return {"scale": scale, "zero_point": jnp.clip(zero_point, *self.code_range).astype(jnp.uint8)}

    def round(self, w: Array, state: State) -> Array:
        scale = self._narrow(state["scale"])
        steps = self._narrow(divide(self._narrow(w), scale))
        codes = jnp.round(steps) + 8 if self.symmetric else jnp.round(self._narrow(steps + self.zero(state)))
        return jnp.where(scale == 0, 8, codes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ORTActivations(Format):
    """The int8 inputs of MatMulNBits at `accuracy_level=4` on a CPU, for the input site of a linear layer.

    In each block of the last axis, with `m = max(abs(x))`, the code is `round(x * (127 / m))` with ties to
    even, and the value is `code * (m / 127)`. The block size has to be that of the layer's weight.
    """

    block_size: BlockSize = 64

    def __post_init__(self) -> None:
        _check_choice(self, "block_size", typing.get_args(BlockSize))

    def __str__(self) -> str:
        return f"int8, blocks of {self.block_size} (accuracy level 4)"

    def fit(self, w: Array) -> State:
        padded = jnp.pad(w, [(0, 0)] * (w.ndim - 1) + [(0, -w.shape[-1] % self.block_size)])
        return {"peak": jnp.abs(padded).reshape(*w.shape[:-1], -1, self.block_size).max(-1)}

    def encode(self, w: Array, state: State) -> Array:
        peak = state["peak"]
        factor = jnp.where(peak == 0, 0, divide(jnp.full_like(peak, 127), peak))
        return jnp.clip(jnp.round(w * self._spread(factor, w)), -127, 127).astype(jnp.int8)

    def decode(self, codes: Array, state: State) -> Array:
        return codes.astype(jnp.float32) * self._spread(divide(state["peak"], 127.0), codes)

    def learning_units(self, state: State) -> State:
        return {"peak": None}

    def _spread(self, per_block: Array, like: Array) -> Array:
        return jnp.repeat(per_block, self.block_size, axis=-1)[..., : like.shape[-1]]
