"""A weight as the arguments of Core ML's `constexpr` ops, and back."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from samebits.errors import InputError
from samebits.quant.coreml import CoreMLInt
from samebits.quant.format import Encoded, Shape
from samebits.targets.coreml.palettized import Palettized, as_encoded, parts_of

LINEAR, PALETTE, SPARSE = (
    "constexpr_blockwise_shift_scale",
    "constexpr_lut_to_dense",
    "constexpr_sparse_to_dense",
)


class Array(NamedTuple):
    dtype: str
    """As a program spells it."""
    values: np.ndarray


Terms = dict[str, dict[str, Array]]
"""The ops whose results add up to a weight, each with its arguments."""


def terms_of(encoded: Encoded, shape: Shape) -> Terms:
    """Returns the `constexpr` ops that decode a weight, and their arguments. A float weight needs none.

    `shape` has the weight's output channels first.
    """
    format, ones = encoded.format, [1] * len(shape)
    if isinstance(format, CoreMLInt):
        scale = encoded.state["scale"].astype(np.float16)
        data = Array(f"int{format.bits}", encoded.codes.reshape(shape))
        return {LINEAR: {"data": data, "scale": Array("fp16", scale.reshape(*scale.shape, *ones[2:]))}}
    if parts_of(format) is None:
        return {}
    weight = Palettized.of(encoded)
    lut = Array("fp16", weight.tables.reshape(len(weight.tables), *ones[1:], -1, 1))
    terms = {PALETTE: {"indices": Array(f"uint{weight.bits}", weight.indices.reshape(shape)), "lut": lut}}
    if weight.values.size:
        (mask := np.zeros(math.prod(shape), np.uint8))[weight.positions] = 1
        terms[SPARSE] = {
            "nonzero_data": Array("fp16", weight.values),
            "mask": Array("uint1", mask.reshape(shape)),
        }
    return terms


def encoded_of(arrays: Mapping[str, Array], shape: Shape) -> Encoded:
    """Undoes `terms_of`, from the arguments of all of a weight's ops together."""
    if "data" in arrays:
        scale = arrays["scale"].values.astype(np.float32).reshape(shape[0], -1)
        blocks, bits = scale.shape[1], int(arrays["data"].dtype.removeprefix("int"))
        format = CoreMLInt(bits=bits, block_size=shape[1] // blocks if blocks > 1 else None)  # type: ignore[arg-type]
        return Encoded(format, np.array(arrays["data"].values).reshape(shape), {"scale": scale})
    tables = arrays["lut"].values.reshape(-1, arrays["lut"].values.shape[-2])
    weight = Palettized(np.array(arrays["indices"].values).reshape(shape), _distinct(tables))
    if "mask" in arrays:
        positions = np.flatnonzero(arrays["mask"].values)
        weight = dataclasses.replace(
            weight, positions=positions, values=np.array(arrays["nonzero_data"].values)
        )
    return as_encoded([weight])


def _distinct(tables: np.ndarray) -> np.ndarray:
    """Undoes the repeating of tables by `stacked`."""
    bits = tables.view(np.uint16)
    starts = np.flatnonzero((bits[1:] != bits[:-1]).any(1)) + 1
    return tables[:: math.gcd(len(tables), *starts)]


def stacked(matrices: Sequence[Terms], name: str) -> Terms:
    """One matrix with the rows of all, in order."""
    kinds = {
        tuple((op, key, x.dtype, x.values.shape[1:]) for op in terms for key, x in terms[op].items())
        for terms in matrices
    }
    if len(kinds) > 1 or SPARSE in matrices[0]:
        raise InputError(f"the program holds {name} in one tensor, so they need one format, without outliers")
    if not matrices[0]:
        return {}
    (op,) = matrices[0]
    parts = [dict(terms[op]) for terms in matrices]
    if op == PALETTE:
        spans = [len(part["indices"].values) // len(part["lut"].values) for part in parts]
        for part, span in zip(parts, spans, strict=True):
            part["lut"] = Array("fp16", np.repeat(part["lut"].values, span // math.gcd(*spans), axis=0))
    return {
        op: {
            key: Array(x.dtype, np.concatenate([part[key].values for part in parts]))
            for key, x in parts[0].items()
        }
    }


def rows_of(arrays: Mapping[str, Array], start: int, stop: int) -> dict[str, Array]:
    """Undoes `stacked`, for one of the matrices."""
    rows = max(len(x.values) for x in arrays.values())
    spans = {key: rows // len(x.values) for key, x in arrays.items()}
    step = math.gcd(start, stop, *(span for span in spans.values() if span > 1))
    return {
        key: Array(
            x.dtype,
            x.values[start:stop]
            if spans[key] == 1
            else np.repeat(x.values, spans[key] // step, 0)[start // step : stop // step],
        )
        for key, x in arrays.items()
    }
