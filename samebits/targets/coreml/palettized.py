"""A weight as a program holds it, to and from the formats that training uses."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from samebits.errors import InputError
from samebits.quant.format import Encoded, Format
from samebits.quant.outliers import Outliers
from samebits.quant.palette import Palette
from samebits.quant.sliced import Sliced


def parts_of(format: Format | None) -> tuple[Palette, bool] | None:
    """The palette in a format, and whether outliers go with it; None if a program has no such encoding."""
    if isinstance(format, Sliced):
        return parts_of(format.format)
    if isinstance(format, Outliers):
        dense = parts_of(format.dense)
        return None if dense is None or dense[1] else (dense[0], True)
    return (format, False) if isinstance(format, Palette) else None


@dataclasses.dataclass(frozen=True, eq=False)
class Palettized:
    """`tables[group, indices]`, plus float16 `values` at the ascending flat `positions`."""

    indices: np.ndarray
    """uint8, with output channels first."""
    tables: np.ndarray
    """float16 `[groups, entries]`."""
    positions: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    values: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.float16))

    @property
    def bits(self) -> int:
        return self.tables.shape[1].bit_length() - 1

    @classmethod
    def of(cls, encoded: Encoded) -> "Palettized":
        """For a format that `parts_of` knows."""
        format, codes, state = encoded.format, encoded.codes, encoded.state
        if isinstance(format, Sliced):
            parts = (jax.tree.map(lambda x, i=i: x[i], (codes, state)) for i in range(format.parts))
            return cls._joined([cls.of(Encoded(format.format, *part)) for part in parts])
        if isinstance(format, Outliers):
            dense = cls.of(Encoded(format.dense, codes["dense"], state["dense"]))
            used = state["positions"] < dense.indices.size
            return cls(
                dense.indices, dense.tables, state["positions"][used], codes["sparse"][used].view(np.float16)
            )
        with np.errstate(over="ignore"):
            return cls(codes, state["table"].astype(np.float16))

    @classmethod
    def all_sparse(cls, values: np.ndarray) -> "Palettized":
        """Float16 values where a program has a table: every one is an outlier, over a table of zeros."""
        zeros = np.zeros(values.shape, np.uint8), np.zeros((1, 2), np.float16)
        return cls(*zeros, np.arange(values.size), values.ravel())

    @property
    def is_all_sparse(self) -> bool:
        return self.values.size == self.indices.size and self.bits == 1 and not self.tables.any()

    @classmethod
    def _joined(cls, parts: Sequence["Palettized"]) -> "Palettized":
        return cls(
            np.concatenate([part.indices for part in parts]),
            np.concatenate([part.tables for part in parts]),
            np.concatenate([part.positions + i * part.indices.size for i, part in enumerate(parts)]),
            np.concatenate([part.values for part in parts]),
        )

    def split(self, count: int) -> list["Palettized"]:
        """Equal runs of output channels. A table that spans several is repeated."""
        tables = np.repeat(self.tables, math.lcm(len(self.tables), count) // len(self.tables), axis=0)
        size = self.indices.size // count
        cuts = np.searchsorted(self.positions, size * np.arange(1, count))
        columns = (
            np.split(self.indices, count),
            np.split(tables, count),
            np.split(self.positions % size, cuts),
            np.split(self.values, cuts),
        )
        return [Palettized(*fields) for fields in zip(*columns, strict=True)]


def as_encoded(pieces: Sequence[Palettized]) -> Encoded:
    """The pieces of one weight in a trainable format, with the same indices, tables and outliers."""
    first = pieces[0]
    if any(piece.tables.shape != first.tables.shape for piece in pieces):
        raise InputError("its attention heads have tables of different shapes; they have to be alike")
    groups, shape = len(first.tables), first.indices.shape
    format: Format = Palette(first.bits, None if groups == 1 else shape[0] // groups)
    if most := max(piece.values.size for piece in pieces):
        format = Outliers(format)
        if not format.count(shape) * 7 // 8 <= most <= format.capacity(shape):
            format = Outliers(format.dense, float(f"{most / first.indices.size:.2g}"))
    parts = [_codes_and_state(format, piece) for piece in pieces]
    if len(pieces) == 1:
        return Encoded(format, *parts[0])
    return Encoded(Sliced(format, len(pieces)), *jax.tree.map(lambda *x: np.stack(x), *parts))


def _codes_and_state(format: Format, piece: Palettized) -> tuple[object, object]:
    state = {"table": piece.tables.astype(np.float32)}
    if not isinstance(format, Outliers):
        return piece.indices, state
    positions = format.padded(piece.positions, piece.indices.shape)
    unused = (0, len(positions) - len(piece.positions))
    groups = piece.positions // (piece.indices.size // len(piece.tables))
    beneath = state["table"][groups, piece.indices.ravel()[piece.positions]]
    codes = {"dense": piece.indices, "sparse": np.pad(piece.values.view(np.uint16), unused)}
    return codes, {"dense": state, "positions": positions, "beneath": np.pad(beneath, unused)}
