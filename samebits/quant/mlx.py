"""MLX's affine groups."""

import dataclasses
import math
import typing
from typing import ClassVar, Literal

import jax.numpy as jnp
from jax import Array, lax

from samebits.errors import InputError
from samebits.quant.exact import divide, straight_through
from samebits.quant.format import Shape, State
from samebits.quant.half import BFloat16, Float16
from samebits.quant.search import SearchedInt

FloatType = Literal["bfloat16", "float16", "float32"]
FLOATS: dict[str, Float16 | None] = {"bfloat16": BFloat16(), "float16": Float16(), "float32": None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MLXInt(SearchedInt):
    """`w = q * scale + offset`, with the codes, scales and offsets of `mx.quantize` on a CPU.

    The end of a group's range with the larger magnitude is the offset, and the scale is adjusted so that 0.0
    is a level. Codes are picked before the two are rounded to `dtype`, with ties to even.

    >>> MLXInt(bits=2, group_size=32).fit(jnp.arange(32.0)[None])["offset"].tolist()
    [[31.0]]
    """

    bits: Literal[2, 3, 4, 5, 6, 8] = 4
    group_size: Literal[32, 64, 128] = 64
    dtype: FloatType = "bfloat16"

    has_offset: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) not in (choices := typing.get_args(field.type)):
                raise InputError(f"{field.name} is {value!r}; MLX takes {', '.join(map(str, choices))}")

    def __str__(self) -> str:
        return f"{self.bits}-bit affine, groups of {self.group_size}, {self.dtype} scales"

    @property
    def code_range(self) -> tuple[int, int]:
        return 0, 2**self.bits - 1

    def inputs_per_group(self, shape: Shape) -> int:
        return self.group_size

    def stored_scale(self, scale: Array) -> Array:
        if (narrow := FLOATS[self.dtype]) is None:
            return scale
        bits = lax.optimization_barrier(narrow.encode(lax.stop_gradient(jnp.asarray(scale)), {}))
        return straight_through(narrow.decode(bits, {}), scale)

    def fit_groups(self, groups: Array) -> State:
        low, high = groups.min(-1), groups.max(-1)
        upward = jnp.abs(low) > jnp.abs(high)
        step = jnp.maximum(divide(high - low, float(self.code_range[1])), 1e-7)
        scale, edge = jnp.where(upward, step, -step), jnp.where(upward, low, high)
        steps = jnp.round(divide(edge, scale))
        return {
            "scale": jnp.where(steps == 0, scale, divide(edge, steps)),
            "offset": jnp.where(steps == 0, 0, edge),
        }

    def round(self, w: Array, state: State) -> Array:
        return jnp.where(state["scale"] == 0, 0, jnp.round(divide(w - state["offset"], state["scale"])))

    def size_in_bits(self, shape: Shape) -> int:
        size = math.prod(shape)
        return self.bits * size + 2 * 8 * jnp.dtype(self.dtype).itemsize * size // self.group_size
