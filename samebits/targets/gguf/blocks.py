"""A tensor's codes and scales as the bytes of ggml's blocks, and back."""

import abc
import dataclasses

import numpy as np

from samebits.quant.format import Encoded
from samebits.quant.ggml import GGML, Q8_0

Parts = dict[str, np.ndarray]
"""The codes and the state by name, each as `[blocks, items]`."""


class _Field(abc.ABC):
    """Some consecutive bytes of each block."""

    @abc.abstractmethod
    def size(self, weights: int) -> int:
        """Its bytes in a block of so many weights."""

    @abc.abstractmethod
    def pack(self, parts: Parts) -> np.ndarray: ...

    @abc.abstractmethod
    def unpack(self, data: np.ndarray, parts: Parts) -> None:
        """Adds what it holds to `parts`."""


@dataclasses.dataclass(frozen=True)
class _Numbers(_Field):
    name: str
    dtype: str = "<f2"
    count: int = 1

    def size(self, weights: int) -> int:
        return self.count * np.dtype(self.dtype).itemsize

    def pack(self, parts: Parts) -> np.ndarray:
        return parts[self.name].astype(self.dtype).view(np.uint8)

    def unpack(self, data: np.ndarray, parts: Parts) -> None:
        values = data.view(self.dtype)
        parts[self.name] = values.astype(np.float32) if values.dtype.kind == "f" else values


@dataclasses.dataclass(frozen=True)
class _Bits(_Field):
    """`bits` of each code, from bit `first` up. Codes `distance` apart share a byte, low bits first."""

    bits: int
    distance: int
    first: int = 0

    def size(self, weights: int) -> int:
        return weights * self.bits // 8

    @property
    def _shifts(self) -> np.ndarray:
        return np.arange(0, 8, self.bits, dtype=np.uint8)[:, None]

    def pack(self, parts: Parts) -> np.ndarray:
        own = (parts["codes"].view(np.uint8) >> self.first) & ((1 << self.bits) - 1)
        shared = own.reshape(len(own), -1, 8 // self.bits, self.distance) << self._shifts
        return np.bitwise_or.reduce(shared, axis=2).reshape(len(own), -1)

    def unpack(self, data: np.ndarray, parts: Parts) -> None:
        own = (data.reshape(len(data), -1, 1, self.distance) >> self._shifts) & ((1 << self.bits) - 1)
        parts["codes"] = own.reshape(len(data), -1) << self.first | parts.get("codes", 0)


class _SixBitMultiples(_Field):
    """Eight `scales` and eight `minimums` in 12 bytes.

    The first four of each have a byte each. The top two bits of those bytes are the top bits of the last
    four, whose low halves share the last four bytes.
    """

    def size(self, weights: int) -> int:
        return 12

    def pack(self, parts: Parts) -> np.ndarray:
        both = np.stack([parts["scales"], parts["minimums"]], axis=1).astype(np.uint8)
        early, late = both[..., :4], both[..., 4:]
        halves = (late[:, 0] & 15) | (late[:, 1] << 4)
        return np.hstack([(early | (late >> 4 << 6)).reshape(-1, 8), halves])

    def unpack(self, data: np.ndarray, parts: Parts) -> None:
        for index, name in enumerate(("scales", "minimums")):
            own, halves = data[:, 4 * index : 4 * index + 4], data[:, 8:] >> 4 * index & 15
            parts[name] = np.hstack([own & 63, halves | (own >> 6 << 4)]).astype(np.int8)


class _FourBitMultiples(_Field):
    """Sixteen bytes, each with one of the `scales` below one of the `minimums`."""

    def size(self, weights: int) -> int:
        return 16

    def pack(self, parts: Parts) -> np.ndarray:
        return parts["scales"].astype(np.uint8) | parts["minimums"].astype(np.uint8) << 4

    def unpack(self, data: np.ndarray, parts: Parts) -> None:
        parts["scales"], parts["minimums"] = (data & 15).astype(np.int8), (data >> 4).astype(np.int8)


@dataclasses.dataclass(frozen=True)
class _SignedMultiples(_Field):
    """`count` of the `scales`, each with 32 added, and cut into two runs of bits as codes are."""

    count: int
    first: _Bits
    second: _Bits

    def size(self, weights: int) -> int:
        return self.count * 6 // 8

    def pack(self, parts: Parts) -> np.ndarray:
        unsigned = {"codes": (parts["scales"] + 32).astype(np.uint8)}
        return np.hstack([self.first.pack(unsigned), self.second.pack(unsigned)])

    def unpack(self, data: np.ndarray, parts: Parts) -> None:
        unsigned, cut = Parts(), self.first.size(self.count)
        self.first.unpack(data[:, :cut], unsigned)
        self.second.unpack(data[:, cut:], unsigned)
        parts["scales"] = unsigned["codes"].astype(np.int8) - 32


_SCALE, _OFFSET, _NIBBLES, _FIFTH = _Numbers("scale"), _Numbers("offset"), _Bits(4, 16), _Bits(1, 1, first=4)
_K_SCALES = (_SCALE, _Numbers("minimum"), _SixBitMultiples())
_FIELDS: dict[str, tuple[_Field, ...]] = {
    "Q4_0": (_SCALE, _NIBBLES),
    "Q4_1": (_SCALE, _OFFSET, _NIBBLES),
    "Q5_0": (_SCALE, _FIFTH, _NIBBLES),
    "Q5_1": (_SCALE, _OFFSET, _FIFTH, _NIBBLES),
    "Q8_0": (_SCALE, _Bits(8, 32)),
    "IQ4_NL": (_SCALE, _NIBBLES),
    "IQ4_XS": (_SCALE, _SignedMultiples(8, _Bits(2, 1, first=4), _Bits(4, 1)), _NIBBLES),
    "Q2_K": (_FourBitMultiples(), _Bits(2, 32), _SCALE, _Numbers("minimum")),
    "Q3_K": (
        _Bits(1, 32, first=2),
        _Bits(2, 32),
        _SignedMultiples(16, _Bits(4, 8), _Bits(2, 4, first=4)),
        _SCALE,
    ),
    "Q4_K": (*_K_SCALES, _Bits(4, 32)),
    "Q5_K": (*_K_SCALES, _Bits(1, 32, first=4), _Bits(4, 32)),
    "Q6_K": (_Bits(4, 64), _Bits(2, 32, first=4), _Numbers("scales", "i1", 16), _SCALE),
}


def pack(format: GGML, encoded: Encoded) -> np.ndarray:
    """Packs a tensor into ggml's blocks, as uint8 `[rows, bytes]`."""
    shape = encoded.codes.shape
    count = encoded.codes.size // format.block_size(shape)
    parts = {name: x.reshape(count, -1) for name, x in {"codes": encoded.codes, **encoded.state}.items()}
    return np.hstack([field.pack(parts) for field in _FIELDS[str(format)]]).reshape(shape[0], -1)


def unpack(format: GGML, data: np.ndarray) -> Encoded:
    blocks, parts, start = data.reshape(-1, format.block_bytes), Parts(), 0
    for field in _FIELDS[str(format)]:
        end = start + field.size(format.block_size(data.shape))
        field.unpack(np.ascontiguousarray(blocks[:, start:end]), parts)
        start = end
    state = {name: x.reshape(len(data), -1) for name, x in parts.items()}
    codes = state.pop("codes")
    return Encoded(format, codes.view(np.int8) if isinstance(format, Q8_0) else codes, state)
