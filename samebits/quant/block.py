"""d-Matrix's formats in which a run of values shares one exponent or scale."""

import abc
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samebits import schema
from samebits.errors import InputError
from samebits.quant.cast import (
    Cast,
    Rounding,
    branch,
    check_range,
    check_rounding,
    flags,
    from_bits,
    round_fraction,
    to_bits,
)
from samebits.quant.exact import divide
from samebits.quant.format import Format, Shape, State
from samebits.quant.scalar import FixedPoint, SmallFloat

_NOT_FINITE = 255


@dataclasses.dataclass(frozen=True, kw_only=True)
class Blocked(Cast):
    """Blocks of `block_size` values run along `axis` from index 0, and a short last block stands alone.

    Codes have the tensor's shape. The state's `scale` has one entry for each block along `axis`.
    """

    block_size: int = 32
    axis: int = -1

    def __post_init__(self) -> None:
        schema.check_positive(self, "block_size")

    def __str__(self) -> str:
        return self.name(with_axis=self.axis != -1)

    def name(self, *, with_axis: bool) -> str:
        """The vendor's name, with the axis as in the grammar of 2024, or without it."""
        return self._name(f"{{{self.block_size},{self.axis}}}" if with_axis else f"{{{self.block_size}}}")

    @abc.abstractmethod
    def _name(self, block: str) -> str: ...

    @abc.abstractmethod
    def _widths(self) -> tuple[int, int]:
        """The bits of a value and of a scale."""

    @abc.abstractmethod
    def _scale(self, peak: Array) -> Array:
        """From the largest magnitude in each block."""

    @abc.abstractmethod
    def _codes(self, x: Array, state: State) -> Array:
        """Under a state that broadcasts to `x`."""

    @abc.abstractmethod
    def _values(self, codes: Array, state: State) -> Array: ...

    def check(self, shape: Shape) -> None:
        if not -len(shape) <= self.axis < len(shape):
            raise InputError(f"{self} has blocks along axis {self.axis}, which shape {list(shape)} lacks")

    @functools.partial(jax.jit, static_argnums=0)
    def fit(self, w: Array) -> State:
        self.check(w.shape)
        # Magnitudes order as their bit patterns do, and a NaN then wins on every device.
        peak = self._split(to_bits(w) & 0x7FFFFFFF).max(self.axis % w.ndim + 1)
        return {**super().fit(w), "scale": self._scale(from_bits(peak))}

    def encode(self, w: Array, state: State) -> Array:
        return self._join(self._codes(self._split(w), self._per_block(state)), w.shape)

    def decode(self, codes: Array, state: State) -> Array:
        return self._join(self._values(self._split(codes), self._per_block(state)), codes.shape)

    def size_in_bits(self, shape: Shape) -> int:
        value_bits, scale_bits = self._widths()
        count, length = math.prod(shape), shape[self.axis]
        return count * value_bits + count // length * -(-length // self.block_size) * scale_bits

    def inputs_per_group(self, shape: Shape) -> int | None:
        return min(self.block_size, shape[1]) if len(shape) == 2 and self.axis % 2 == 1 else None

    def round_column(self, column: Array, index: Array, state: State, shape: Shape) -> Array:
        if len(shape) != 2:
            return Format.round_column(self, column, index, state, shape)
        place = index // self.block_size if self.axis % 2 == 1 else index
        state = {**state, "scale": state["scale"][:, place, None]}
        return super().round_column(column[:, None], index, state, shape)[:, 0]

    def _split(self, x: Array) -> Array:
        axis = self.axis % x.ndim
        size = min(self.block_size, x.shape[axis])
        if short := -x.shape[axis] % size:
            x = jnp.pad(x, [(0, short if i == axis else 0) for i in range(x.ndim)])
        return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])

    def _join(self, blocks: Array, shape: Shape) -> Array:
        axis = self.axis % len(shape)
        return lax.slice_in_dim(
            blocks.reshape(*shape[:axis], -1, *shape[axis + 1 :]), 0, shape[axis], axis=axis
        )

    def _per_block(self, state: State) -> State:
        return {**state, "scale": jnp.expand_dims(state["scale"], self.axis % state["scale"].ndim + 1)}


def _power(field: Array) -> Array:
    """`2^(field - 127)`, for a float32 exponent field. 0 gives zero, and 255 infinity."""
    return from_bits(field.astype(jnp.uint32) << 23)


def _inverse_power(field: Array) -> Array:
    return _power(254 - jnp.minimum(field, 254))


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockFloat(Blocked):
    """`BFP[p|8]{B}(Sr)`: `q * 2^(e - p + 2)`, with `e = floor(log2(max|x|))` over the block.

    `bits` is `p`, which counts the sign. Rounding happens twice, both times with ties to even: `6 * 2^e` is
    added in float32, and the sum is rounded to the block's step. `q` is clamped to `+-(2^(p-1) - 1)`, so the
    exponent never grows. Without `symmetric`, values from `-(2^(p-1) - 0.5)` steps down get `-2^(p-1)`.
    Zero is always +0. A block that reaches 2^126, or is not finite, gives NaN.

    A block of one is a float with `p - 2` fraction bits. The state holds `e + 127` as uint8.

    In a block whose largest value is under about 2^-100, results that are float32 subnormals become zero.

    >>> BlockFloat(bits=4).cast(jnp.array([7.9, 2.5, -0.4])).tolist()
    [7.0, 2.0, 0.0]
    """

    bits: int = 8
    block_size: int = 128
    symmetric: bool = True
    rounding: Rounding = "nearest"

    def __post_init__(self) -> None:
        super().__post_init__()
        # With more bits the vendor's kernel shifts by a negative count.
        check_range("the number of bits", self.bits, 2, 24 if self.block_size == 1 else 22)
        check_rounding(self.rounding)
        if self.block_size == 1:
            self._float()

    @property
    def stochastic(self) -> bool:
        return self.rounding == "stochastic"

    def _name(self, block: str) -> str:
        return f"BFP[{self.bits}|8]{block}{flags(self.rounding, S=self.symmetric)}"

    def _widths(self) -> tuple[int, int]:
        return self.bits, 8

    def _scale(self, peak: Array) -> Array:
        field = to_bits(peak) >> 23
        return jnp.where(field < 253, field, _NOT_FINITE).astype(jnp.uint8)

    def _codes(self, x: Array, state: State) -> Array:
        if self.block_size == 1:
            return self._float().encode(x, state)
        field, top = state["scale"], 2 ** (self.bits - 1) - 1
        unit = jnp.clip(x * _inverse_power(field), -2, 2)
        # All sums lie in [4, 8], where a float32 pattern counts in equal steps.
        rounded = round_fraction(to_bits(unit + 6), self.bits, self.rounding, state)
        codes = jnp.clip((rounded.astype(jnp.int32) - 0x40C00000) >> (23 - self.bits), -top, top)
        if not self.symmetric:
            codes -= (codes == -top) & (unit <= 2.0 ** (1 - self.bits) - 2)
        codes = jnp.where((field == 0) | (field == _NOT_FINITE), 0, codes)
        return codes.astype(np.min_scalar_type(-top))

    def _values(self, codes: Array, state: State) -> Array:
        if self.block_size == 1:
            return codes
        return codes.astype(jnp.float32) * 2.0 ** (2 - self.bits) * _power(state["scale"])

    def _float(self) -> SmallFloat:
        rounding: Any = self.rounding  # `SmallFloat` refuses those that it lacks.
        return SmallFloat(
            exponent_bits=8, fraction_bits=self.bits - 2, bias=127, flush=False, rounding=rounding
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MXInt(BlockFloat):
    """`MXINTp{B}`, another name for `BFP[p|8]{B}(SN)`."""

    block_size: int = 32
    symmetric: bool = dataclasses.field(default=True, init=False)
    rounding: Rounding = dataclasses.field(default="nearest", init=False)

    def _name(self, block: str) -> str:
        return f"MXINT{self.bits}{block}"


@functools.cache
def _log2_carries() -> np.ndarray:
    """For each exponent field, the pattern of the least float32 whose float32 `log2` is the next integer."""
    above = np.arange(-126, 130, dtype=np.float32)
    halfway = (above.astype(np.float64) + np.nextafter(above, np.float32(-np.inf))) / 2
    fractions = np.ceil((np.exp2(halfway - above + 1) - 1) * 2**23)
    return (np.arange(256, dtype=np.uint32) << 23) + fractions.astype(np.uint32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MXFloat(Blocked):
    """`MXFPn[EeMm]{B}`: `FP(x / s) * s`, with `s = 2^(floor(log2(max|x|)) - 2^(e-1))` over the block.

    `FP` is a `SmallFloat` with the bias `2^(e-1) - 1` and subnormals, whose range is not that of the OCP's MX
    standard. The logarithm is rounded to float32 before the floor. A block of zeros gives -0, and one that
    reaches 2^127, or is not finite, gives no finite value.
    """

    exponent_bits: int = 4
    fraction_bits: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("the number of exponent bits", self.exponent_bits, 1, 7)
        self._element()

    def _name(self, block: str) -> str:
        return f"MXFP{self._element().bits}[E{self.exponent_bits}M{self.fraction_bits}]{block}"

    def _widths(self) -> tuple[int, int]:
        return self._element().bits, 8

    def _scale(self, peak: Array) -> Array:
        field = to_bits(peak) >> 23
        carried = field + (to_bits(peak) >= jnp.asarray(_log2_carries())[field])
        return jnp.where(carried < 254, carried, _NOT_FINITE).astype(jnp.uint8)

    def _codes(self, x: Array, state: State) -> Array:
        field = state["scale"]
        codes = self._element().encode(x * _inverse_power(field) * self._top(), state)
        return jnp.where(field == 0, -0.0, codes)

    def _values(self, codes: Array, state: State) -> Array:
        return codes * (1 / self._top()) * _power(state["scale"])

    def _top(self) -> float:
        return 2.0 ** (2 ** (self.exponent_bits - 1))

    def _element(self) -> SmallFloat:
        bias = 2 ** (self.exponent_bits - 1) - 1
        return SmallFloat(
            exponent_bits=self.exponent_bits, fraction_bits=self.fraction_bits, bias=bias, flush=False
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaledBlock(Blocked):
    """`SBFP<element><scale>{B}`: `element(x / s) * scale(s)`, with `s = max|x| / (2^(p-1) - 1)` per block.

    The division uses the unrounded `s`, which the state holds. So, unlike in other formats, encoding a
    decoded value `q * scale(s)` under the same state moves it, once `q * (scale(s) / s - 1)` passes a half.
    """

    element: FixedPoint = FixedPoint(bits=4)  # noqa: RUF009
    scale: SmallFloat = SmallFloat(exponent_bits=4, fraction_bits=4, bias=7, signed=False)  # noqa: RUF009
    block_size: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.element, FixedPoint) and isinstance(self.scale, SmallFloat)):
            raise InputError("the elements have to be XP, and the scale FP")
        if self.element.fraction_bits or not self.element.symmetric or self.element.bits < 2:
            raise InputError(
                f"the elements are {self.element}; make them symmetric integers of 2 bits or more"
            )

    @property
    def stochastic(self) -> bool:
        return self.element.stochastic or self.scale.stochastic

    def stored(self, state: State) -> State:
        return {**state, "scale": self._stored_scale(state)}

    def _name(self, block: str) -> str:
        return f"SBFP<{self.element}><{self.scale}>{block}"

    def _widths(self) -> tuple[int, int]:
        return self.element.bits, self.scale.bits

    def _scale(self, peak: Array) -> Array:
        return divide(peak, 2.0 ** (self.element.bits - 1) - 1)

    def _codes(self, x: Array, state: State) -> Array:
        scale = state["scale"]
        return jnp.where(scale == 0, jnp.copysign(0, x), self.element.encode(divide(x, scale), state))

    def _values(self, codes: Array, state: State) -> Array:
        return codes * self._stored_scale(state)

    def _stored_scale(self, state: State) -> Array:
        return self.scale.encode(state["scale"], branch(state, 1))
