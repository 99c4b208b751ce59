"""llama.cpp's block formats, under its own names. Scales are float16.

Plain rounding of Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0 gives the bytes of `llama-quantize`. For the others it too
searches, in another way: there, only the decoding is the same.
"""

import abc
import dataclasses
import itertools
import math
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samebits.quant.exact import divide, round_fp16
from samebits.quant.format import Shape, State
from samebits.quant.search import SearchedInt, signed_extreme


@dataclasses.dataclass(frozen=True)
class GGML(SearchedInt):
    """What the formats share. The class's name is that of the type in a GGUF file."""

    bits: ClassVar[int]
    block_bytes: ClassVar[int]

    def __str__(self) -> str:
        return type(self).__name__

    @property
    def code_range(self) -> tuple[int, int]:
        return 0, 2**self.bits - 1

    def inputs_per_group(self, shape: Shape) -> int:
        return 32

    def zero(self, state: State) -> Array | float:
        return 0.0 if self.has_offset else 2.0 ** (self.bits - 1)

    def stored_scale(self, scale: Array) -> Array:
        return round_fp16(scale)

    def round(self, w: Array, state: State) -> Array:
        """Ties go up. As in llama.cpp, the scale that picks the codes is not yet rounded to float16."""
        return jnp.floor(_position(w, state) + (self.zero(state) + 0.5))

    def size_in_bits(self, shape: Shape) -> int:
        return 8 * self.block_bytes * math.prod(shape) // self.block_size(shape)


def _position(w: Array, state: State) -> Array:
    """`(w - offset) * (1 / scale)`, with each step rounded to float32."""
    scale = lax.optimization_barrier(state["scale"])
    inverse = lax.optimization_barrier(jnp.where(scale == 0, 0, divide(jnp.ones_like(scale), scale)))
    # The clip changes no code. It keeps the product from fusing with a sum that follows.
    return jnp.clip((w - state["offset"] if "offset" in state else w) * inverse, -1024, 1024)


class Q4_0(GGML):
    """`w = (q - 8) * scale` in blocks of 32, where the extreme gets the code 0. 4.5 bits a weight.

    >>> w = jnp.arange(32.0)[None]
    >>> Q4_0().fit(w)["scale"].tolist()
    [[-3.875]]
    """

    bits, block_bytes = 4, 18

    def fit_groups(self, groups: Array) -> State:
        return {"scale": -signed_extreme(groups) / self.zero({})}


class Q5_0(Q4_0):
    """As `Q4_0`, with 32 levels. 5.5 bits a weight."""

    bits, block_bytes = 5, 22


class Q4_1(GGML):
    """`w = q * scale + offset` in blocks of 32, from the least value to the largest. 5 bits a weight."""

    bits, block_bytes, has_offset = 4, 20, True

    def fit_groups(self, groups: Array) -> State:
        low = groups.min(-1)
        return {"scale": divide(groups.max(-1) - low, float(self.code_range[1])), "offset": low}


class Q5_1(Q4_1):
    """As `Q4_1`, with 32 levels. 6 bits a weight."""

    bits, block_bytes = 5, 24


class Q8_0(GGML):
    """`w = q * scale` in blocks of 32, with signed codes and ties away from zero. 8.5 bits a weight."""

    bits, block_bytes = 8, 34

    @property
    def code_range(self) -> tuple[int, int]:
        return -127, 127

    def zero(self, state: State) -> float:
        return 0.0

    def fit_groups(self, groups: Array) -> State:
        return {"scale": divide(jnp.abs(groups).max(-1), 127.0)}

    def round(self, w: Array, state: State) -> Array:
        return lax.round(_position(w, state), lax.RoundingMethod.AWAY_FROM_ZERO)

    def search(self, groups: Array, weights: Array) -> State:
        """A search would gain little, and a large table would make it slow."""
        return self.stored(self.fit_groups(groups))


_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_BOUNDS = (-138.5, *((a + b) / 2 for a, b in itertools.pairwise(_LEVELS)), 125.0)
"""The edges of the levels' cells. Beyond the outer two, a weight counts as clipped."""


class IQ4_NL(GGML):
    """`w = level[q] * scale` in blocks of 32, with 16 levels that are denser near zero. 4.5 bits a weight."""

    bits, block_bytes, exact_fit = 4, 18, False

    def fit_groups(self, groups: Array) -> State:
        return self.search(groups, jnp.ones(()))

    def round(self, w: Array, state: State) -> Array:
        position = _position(w, {"scale": self.stored_scale(state["scale"])})
        return sum(((position >= bound).astype(jnp.float32) for bound in _BOUNDS), jnp.float32(-1))

    def levels(self, codes: Array, state: State) -> Array:
        return _level_at(codes, tuple(np.arange(15) + 0.5))

    def nearest_levels(self, position: Array) -> Array:
        return _level_at(position, _BOUNDS[1:-1])


def _level_at(x: Array, bounds: tuple[float, ...]) -> Array:
    """Comparisons fuse with their neighbours, which a look-up in a table does not."""
    found = jnp.full(x.shape, _LEVELS[0], jnp.float32)
    for bound, level in zip(bounds, _LEVELS[1:], strict=True):
        found = jnp.where(x >= float(bound), level, found)
    return found


class KQuant(GGML):
    """Blocks of 256, in groups whose scales and offsets are small whole multiples of their block's.

    The state has `scale: [out, blocks]` and the integers `scales: [out, groups]`. With an offset it also has
    `minimum` and `minimums`, whose product is subtracted.
    """

    multiples: ClassVar[tuple[int, int]]
    """The range of the integers."""
    exact_fit = False

    @abc.abstractmethod
    def inputs_per_group(self, shape: Shape) -> int: ...

    def block_size(self, shape: Shape) -> int:
        return 256

    def fit_groups(self, groups: Array) -> State:
        return self.search(groups, jnp.ones(()))

    def allowed_offset(self, offset: Array) -> Array:
        return jnp.minimum(offset, 0)

    def search(self, groups: Array, weights: Array) -> State:
        """Each group is searched alone first. Then it tries the multiples around what it found."""
        free, count = self.search_groups(groups, weights), 256 // groups.shape[-1]
        wanted = {"scale": free["scale"]} | ({"minimum": -free["offset"]} if self.has_offset else {})
        largest = max(self.multiples, key=abs)
        units = {
            name: round_fp16(signed_extreme(x.reshape(len(x), -1, count)) / largest)
            for name, x in wanted.items()
        }

        def with_multiples(steps: Array) -> State:
            state = dict(units)
            for step, (name, x) in zip(steps, wanted.items(), strict=True):
                unit = jnp.repeat(units[name], count, axis=1)
                multiples = jnp.clip(jnp.round(jnp.where(unit == 0, 0, x / unit)) + step, *self.multiples)
                state[f"{name}s"] = multiples.astype(jnp.int8)
            return self.group_state(state) | {name: x for name, x in state.items() if name not in units}

        trials = np.array(list(itertools.product((0, -1, 1), repeat=len(wanted))), np.float32)
        best = self.best_of(trials, with_multiples, groups, weights)
        return units | {f"{name}s": best[f"{name}s"] for name in wanted}

    def nearby(self, state: State, stretch: Array, shift: Array) -> State:
        def multiples(x: Array) -> Array:
            return jnp.clip(jnp.round(x), *self.multiples).astype(jnp.int8)

        moved = state | {"scales": multiples(state["scales"] * stretch)}
        if not self.has_offset:
            return moved
        before, after = (self.group_state(x)["scale"] for x in (state, moved))
        unit = jnp.repeat(round_fp16(state["minimum"]), 256 // self.inputs_per_group(()), axis=1)
        lower = (after - before) * self.code_range[1] / 2 - shift * before
        return moved | {"minimums": multiples(state["minimums"] + jnp.where(unit == 0, 0, lower / unit))}

    def group_state(self, state: State) -> State:
        def product(name: str) -> Array:
            unit, multiples = round_fp16(state[name]), jnp.asarray(state[f"{name}s"])
            return jnp.repeat(unit, multiples.shape[1] // unit.shape[1], axis=1) * multiples

        return {"scale": product("scale")} | ({"offset": -product("minimum")} if self.has_offset else {})

    def stored_scale(self, scale: Array) -> Array:
        return scale

    def stored(self, state: State) -> State:
        return {name: x if name.endswith("s") else round_fp16(x) for name, x in state.items()}


class Q2_K(KQuant):
    """`w = q * scale - minimum` in groups of 16, with 4-bit multiples. 2.63 bits a weight."""

    bits, block_bytes, has_offset, multiples = 2, 84, True, (0, 15)

    def inputs_per_group(self, shape: Shape) -> int:
        return 16


class Q3_K(KQuant):
    """`w = (q - 4) * scale` in groups of 16, with signed 6-bit multiples. 3.44 bits a weight."""

    bits, block_bytes, multiples = 3, 110, (-32, 31)

    def inputs_per_group(self, shape: Shape) -> int:
        return 16


class IQ4_XS(KQuant, IQ4_NL):
    """`IQ4_NL`'s levels in groups of 32, with signed 6-bit multiples. 4.25 bits a weight."""

    bits, block_bytes, multiples = 4, 136, (-32, 31)

    def inputs_per_group(self, shape: Shape) -> int:
        return 32


class Q4_K(KQuant):
    """`w = q * scale - minimum` in groups of 32, with 6-bit multiples. 4.5 bits a weight."""

    bits, block_bytes, has_offset, multiples = 4, 144, True, (0, 63)

    def inputs_per_group(self, shape: Shape) -> int:
        return 32


class Q5_K(Q4_K):
    """As `Q4_K`, with 32 levels. 5.5 bits a weight."""

    bits, block_bytes = 5, 176


class Q6_K(KQuant):
    """`w = (q - 32) * scale` in groups of 16, with signed 8-bit multiples. 6.56 bits a weight."""

    bits, block_bytes, multiples = 6, 210, (-128, 127)

    def inputs_per_group(self, shape: Shape) -> int:
        return 16


TYPES: dict[str, GGML] = {
    str(kind()): kind()
    for kind in (Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, IQ4_XS, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K)
}
