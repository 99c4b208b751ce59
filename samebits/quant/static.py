"""Integers with fixed ranges, as NPUs and integer kernels take them: for activations, and for weights."""

import dataclasses
import math
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from samebits.errors import InputError
from samebits.quant.exact import divide, round_fp16, straight_through
from samebits.quant.format import Format, Shape, State, StateMode
from samebits.quant.integer import GroupInt

Runtime = Literal["onnx", "openvino", "coreml"]

_WIDTHS = {"onnx": (4, 8, 16), "openvino": (8, 16), "coreml": (8,)}
_SMALLEST_SCALE = 2.0**-24
_PACE = 8.0
"""A site's range learns this many times as fast as a weight's scale, since it has further to go."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class StaticInt(Format):
    """An activation's integers, with one scale `s` and one zero point `z` for the whole tensor.

    The value is `(q - z) * s`. Codes are unsigned; `symmetric` ones are signed, with `z = 0`. Calibration
    sets `s` and `z`, and steps learn them. Until then, each call takes them from its own extremes.

    `runtime` says whose arithmetic gives the code. All round ties to even, and clip.

    - `onnx`, as `QuantizeLinear`: `round(x / s) + z`.
    - `openvino`, as `FakeQuantize` on a CPU: `round(x * r - low * r)` steps above the range's `low` end, with
      `r = 1 / s`. The scale has 8 significant bits, so that the plugin finds `s` and `z` exactly from the
      range's ends. A `fine_scale`, which an imported 8-bit site has, keeps 16. The codes are then still the
      plugin's, and their values may differ in the last place.
    - `coreml`, as `quantize`: `round(x / s) + z`, with `x`, `s`, the quotient and the value in float16.

    With `smooth`, which is for the input of a layer, each channel is first multiplied by a factor of its own.
    Calibration divides the layer's weights by those factors, and so moves outliers into them (SmoothQuant).
    """

    default_state: ClassVar[StateMode] = "learned"

    bits: Literal[4, 8, 16] = 8
    symmetric: bool = False
    runtime: Runtime = "onnx"
    smooth: bool = False
    fine_scale: bool = False

    def __post_init__(self) -> None:
        if self.runtime not in _WIDTHS:
            raise InputError(f"runtime is {self.runtime!r}; choose from {', '.join(_WIDTHS)}")
        if self.bits not in (widths := _WIDTHS[self.runtime]):
            raise InputError(
                f"bits is {self.bits}; {self.runtime} rounds activations to {' or '.join(map(str, widths))}"
            )

    def __str__(self) -> str:
        return f"static {'' if self.symmetric else 'u'}int{self.bits} for {self.runtime}" + (
            ", smoothed" * self.smooth
        )

    @property
    def code_range(self) -> tuple[int, int]:
        half = 2 ** (self.bits - 1)
        return (-half, half - 1) if self.symmetric else (0, 2 * half - 1)

    @property
    def code_dtype(self) -> jnp.dtype:
        return jnp.dtype(f"{'' if self.symmetric else 'u'}int{max(self.bits, 8)}")

    def covering(self, low: Array, high: Array) -> State:
        """The scale and the zero point of the narrowest range that has `low`, `high` and 0 in it."""
        low, high, top = jnp.minimum(low, 0), jnp.maximum(high, 0), float(self.code_range[1])
        span = jnp.maximum(-low, high) if self.symmetric else high - low
        scale = self._stored_scale(divide(span, top))
        zero_point = jnp.zeros_like(scale) if self.symmetric else jnp.round(divide(-low, scale))
        return {"scale": scale, "zero_point": jnp.abs(jnp.minimum(zero_point, top))}

    def fit(self, w: Array) -> State:
        factors = {"factors": jnp.ones(w.shape[-1:], jnp.float32)} if self.smooth else {}
        return self.covering(w.min().astype(jnp.float32), w.max().astype(jnp.float32)) | factors

    def unset(self, stack: Shape, channels: int) -> State:
        """The state before calibration, which a scale of 0 marks. `stack` counts layers that lie in one."""
        factors = {"factors": jnp.ones((*stack, channels), jnp.float32)} if self.smooth else {}
        return {"scale": jnp.zeros(stack, "f4"), "zero_point": jnp.zeros(stack, "f4"), **factors}

    def _stored_scale(self, scale: Array) -> Array:
        scale = jnp.maximum(scale, _SMALLEST_SCALE)
        if self.runtime == "openvino":
            return lax.optimization_barrier(
                lax.reduce_precision(scale, 8, 23 - self.bits if self.fine_scale else 7)
            )
        return round_fp16(scale) if self.runtime == "coreml" else scale

    def stored(self, state: State) -> State:
        zero_point = jnp.clip(jnp.round(state["zero_point"]), *self.code_range)
        scale = jnp.where(state["scale"] == 0, 0, self._stored_scale(state["scale"]))
        factors = {"factors": self._narrow(state["factors"])} if self.smooth else {}
        return {"scale": scale, "zero_point": zero_point.astype(jnp.int32).astype(jnp.float32), **factors}

    def _narrow(self, x: Array) -> Array:
        return round_fp16(x) if self.runtime == "coreml" else x

    def smoothed(self, x: Array, state: State) -> Array:
        """What is rounded."""
        return x * self._narrow(state["factors"]) if self.smooth else x

    def _round(self, x: Array, scale: Array, zero_point: Array) -> Array:
        """Unclipped codes, as floats."""
        if self.runtime != "openvino":
            return jnp.round(self._narrow(divide(self._narrow(x), scale))) + zero_point
        reciprocal = divide(jnp.ones_like(scale), scale)
        depth = lax.optimization_barrier((zero_point - self.code_range[0]) * scale)
        # The clips change no code. They keep a product and a sum from fusing into one rounding.
        steps, shift = (jnp.clip(y * reciprocal, -(2.0**18), 2.0**18) for y in (x, depth))
        return jnp.round(steps + shift) + self.code_range[0]

    def encode(self, w: Array, state: State) -> Array:
        stored = self.stored(state)
        rounded = self._round(self.smoothed(w, state), stored["scale"], stored["zero_point"])
        return jnp.clip(rounded, *self.code_range).astype(self.code_dtype)

    def decode(self, codes: Array, state: State) -> Array:
        stored = self.stored(state)
        return self._narrow((codes.astype(jnp.float32) - stored["zero_point"]) * stored["scale"])

    def apply(self, w: Array, state: State) -> Array:
        """The gradient is LSQ's (Esser et al., 2020). The zero point learns from the values that clip."""
        x, learned = self.smoothed(w, state), {name: state[name] for name in ("scale", "zero_point")}
        held = lax.cond(
            state["scale"] == 0,
            lambda: self.covering(lax.stop_gradient(x).min(), lax.stop_gradient(x).max()),
            lambda: {name: y for name, y in self.stored(lax.stop_gradient(state)).items() if name in learned},
        )
        return jax.checkpoint(self._apply)(x, held["scale"], held["zero_point"], learned)

    def _apply(self, x: Array, scale: Array, zero_point: Array, learned: State) -> Array:
        rounded = self._round(held := lax.stop_gradient(x), scale, zero_point)
        codes = jnp.clip(rounded, *self.code_range)
        # Rounding can leave -0.0, which an integer code cannot be.
        free, steps = rounded == codes, jnp.where(codes == zero_point, 0, codes - zero_point)
        slope = steps - jnp.where(free, held / scale, 0)
        surrogate = jnp.where(free, x, -scale * learned["zero_point"]) + slope * learned["scale"]
        return straight_through(self._narrow(steps * scale), surrogate)

    def learning_units(self, state: State) -> State:
        half = jnp.full_like(state["zero_point"], 2.0 ** (self.bits - 1))
        factors = {"factors": state["factors"]} if self.smooth else {}
        return {
            "scale": _PACE * state["scale"],
            "zero_point": None if self.symmetric else _PACE * half,
            **factors,
        }

    def size_in_bits(self, shape: Shape) -> int:
        return math.prod(shape) * self.bits + 32 + self.bits


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChannelInt(GroupInt):
    """Weights for integer kernels, in ONNX and OpenVINO: signed codes, and a float32 scale for each row.

    As in ONNX Runtime's `quantize_static` with `per_channel`, the scale is a row's largest magnitude over
    half the codes' span, and the code is `round(w / s)` with ties to even.

    On x86 processors without VNNI, the kernels' 16-bit sums of such 8-bit codes can saturate. There are two
    remedies. With `reduce_range`, codes stay within 64 of zero. With `unsigned`, ONNX stores them with 128
    added, and its runtime takes a slower kernel.
    """

    bits: Literal[4, 8] = 8
    reduce_range: bool = False
    unsigned: bool = False

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise InputError(f"bits is {self.bits}; ChannelInt takes 4 or 8")
        if (self.reduce_range or self.unsigned) and self.bits == 4:
            raise InputError("4-bit products cannot saturate; leave out reduce_range and unsigned")

    def __str__(self) -> str:
        return (
            f"int{self.bits}, per channel"
            + ", reduced range" * self.reduce_range
            + ", unsigned" * self.unsigned
        )

    @property
    def stored_zero(self) -> int:
        """What a file adds to each code."""
        return 128 * self.unsigned

    @property
    def code_range(self) -> tuple[int, int]:
        return (-64, 64) if self.reduce_range else (-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1)

    def inputs_per_group(self, shape: Shape) -> int:
        return math.prod(shape[1:])

    def check(self, shape: Shape) -> None:
        if len(shape) < 2:
            raise InputError(
                f"ChannelInt is for matrices and kernels, not shape {list(shape)}; leave it float"
            )

    def fit_groups(self, groups: Array) -> State:
        half_span = 7.5 if self.bits == 4 else float(self.code_range[1])
        scale = divide(jnp.abs(groups).max(-1), half_span)
        return {"scale": jnp.where(scale < jnp.finfo(jnp.float32).tiny, 1, scale)}

    def round(self, w: Array, state: State) -> Array:
        return jnp.round(divide(w, jnp.where(state["scale"] == 0, 1, state["scale"])))

    def stored_scale(self, scale: Array) -> Array:
        return scale

    def size_in_bits(self, shape: Shape) -> int:
        return math.prod(shape) * self.bits + 32 * shape[0]
