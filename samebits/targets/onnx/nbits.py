"""The layouts of MatMulNBits and GatherBlockQuantized: `Encoded` to arrays and back."""

import math
from collections.abc import Mapping
from typing import Literal

import numpy as np
from onnx import TensorProto, helper

from samebits.errors import InputError
from samebits.quant.format import Encoded, Shape
from samebits.quant.ort import ORTInt
from samebits.quant.packing import pack, packed_size, unpack

Part = Literal["codes", "scales", "zero_points"]
"""In the order of both operators' inputs."""

_INT4, _UINT4 = (helper.tensor_dtype_to_np_dtype(t) for t in (TensorProto.INT4, TensorProto.UINT4))


def to_arrays(encoded: Encoded, *, four_bit_types: bool = False) -> dict[Part, np.ndarray]:
    """Packed in uint8, with codes `[rows, blocks, bytes]`; or, for a table, in ONNX's own 4-bit types."""
    format, state = encoded.format, encoded.state
    assert isinstance(format, ORTInt)
    arrays: dict[Part, np.ndarray] = {"scales": state["scale"].astype(format.scale_dtype)}
    if four_bit_types:
        if format.symmetric:
            return {"codes": (encoded.codes.astype(np.int8) - 8).astype(_INT4), **arrays}
        zero_points = state["zero_point"].astype(_UINT4)
        return {"codes": encoded.codes.astype(_UINT4), **arrays, "zero_points": zero_points}
    arrays = {"codes": _pack_codes(encoded.codes, format), **arrays}
    if not format.symmetric:
        spare = -state["zero_point"].shape[1] % (8 // format.bits)
        padded = np.pad(state["zero_point"], ((0, 0), (0, spare)), constant_values=2 ** (format.bits - 1))
        arrays["zero_points"] = pack(padded, format.bits).reshape(len(padded), -1)
    return arrays


def _pack_codes(codes: np.ndarray, format: ORTInt) -> np.ndarray:
    rows, width = codes.shape
    per_byte = 8 // format.bits
    padded = np.pad(codes, ((0, 0), (0, -width % format.block_size)))
    if width % (format.block_size * per_byte) > per_byte:
        # In a byte that it only partly fills, ONNX Runtime's quantizer leaves the slots of the byte before,
        # unless that byte ended a run of blocks whose zero points share a byte.
        end = width + -width % per_byte
        padded[:, width:end] = padded[:, width - per_byte : end - per_byte]
    return pack(padded, format.bits).reshape(rows, -1, format.block_size // per_byte)


def from_arrays(arrays: Mapping[Part, np.ndarray], format: ORTInt, shape: Shape) -> Encoded:
    rows, width = shape
    blocks = math.ceil(width / format.block_size)
    if arrays["scales"].size != rows * blocks:
        raise InputError(f"has {arrays['scales'].size} scales for {rows * blocks} blocks; it is damaged")
    state = {"scale": arrays["scales"].astype(np.float32).reshape(rows, blocks)}
    if "zero_points" in arrays:
        state["zero_point"] = _unpack_rows(arrays["zero_points"], format.bits, rows, blocks)
    return Encoded(format, _unpack_rows(arrays["codes"], format.bits, rows, width), state)


def _unpack_rows(stored: np.ndarray, bits: int, rows: int, count: int) -> np.ndarray:
    """The first `count` unsigned values of each row."""
    packed = stored.dtype == np.uint8
    if stored.size % rows or stored.size // rows < (packed_size(count, bits) if packed else count):
        raise InputError(f"a tensor of shape {list(stored.shape)} cannot hold its {rows} x {count} values")
    if packed:
        values = unpack(stored, bits, stored.size * 8 // bits)
    else:
        values = (stored.astype(np.int8) + (8 if stored.dtype == _INT4 else 0)).astype(np.uint8)
    return np.ascontiguousarray(values.reshape(rows, -1)[:, :count])
