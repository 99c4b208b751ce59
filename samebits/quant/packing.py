"""Sub-byte integers as one stream, low bit first: the packing of OpenVINO, Core ML and ONNX."""

import numpy as np


def packed_size(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def pack(values: np.ndarray, bits: int) -> np.ndarray:
    """The low `bits` of each value, row-major, as uint8 `[bytes]`. Spare bits at the end are zero."""
    flat = values.ravel().astype(np.uint8)
    if bits == 8:
        return flat
    if bits == 1:
        return np.packbits(flat & 1, bitorder="little")
    # Eight values fill `bits` whole bytes, which one 64-bit word holds.
    eights = np.pad(flat & ((1 << bits) - 1), (0, -flat.size % 8)).reshape(-1, 8)
    words = np.zeros(len(eights), "<u8")
    for slot in range(8):
        words |= eights[:, slot].astype("<u8") << np.uint64(slot * bits)
    return words.view(np.uint8).reshape(-1, 8)[:, :bits].ravel()[: packed_size(flat.size, bits)]


def unpack(data: np.ndarray, bits: int, count: int, *, signed: bool = False) -> np.ndarray:
    """The first `count` values in uint8 `data`, as uint8, or as int8 from two's complement."""
    data = data.ravel()[: packed_size(count, bits)]
    if bits == 8:
        values = data
    elif bits == 1:
        values = np.unpackbits(data, count=count, bitorder="little")
    else:
        rows = np.pad(data, (0, -data.size % bits)).reshape(-1, bits)
        words = np.pad(rows, ((0, 0), (0, 8 - bits))).view("<u8")[:, 0]
        slots = [(words >> np.uint64(slot * bits)).astype(np.uint8) for slot in range(8)]
        values = np.stack(slots, axis=1).ravel()[:count] & ((1 << bits) - 1)
    return (values << (8 - bits)).view(np.int8) >> (8 - bits) if signed else values
