"""Reading a weight from the constants that a program has for it, and writing one into them."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from samebits.errors import InputError, at
from samebits.layers.apply import check_finite
from samebits.layers.slots import Slot
from samebits.quant.format import Encoded, Shape, same_bits
from samebits.quant.half import Float16
from samebits.quant.palette import WIDTHS
from samebits.quant.pruned import PrunedFloat16
from samebits.targets.coreml.compressed import PALETTE, SPARSE
from samebits.targets.coreml.conformer.matching import Piece, shape_of
from samebits.targets.coreml.conformer.recipes import is_depthwise
from samebits.targets.coreml.palettized import Palettized, as_encoded, parts_of
from samebits.targets.coreml.program import Constant, Data, Function, Op, Use

_NEW_PROGRAM = "or export without --like"


@dataclasses.dataclass(frozen=True)
class _Place:
    """What a program has for one piece of a weight: a table with or without outliers, or float16 values."""

    shape: Shape
    """Of the piece in the model."""
    stored_shape: Shape
    table: Use | None = None
    sparse: Use | None = None
    plain: Use | None = None
    empty: Use | None = None
    """The dense branch of a kernel that lies wholly in the sparse one."""

    @functools.cached_property
    def spots(self) -> np.ndarray:
        """Where each of the piece's values lies. A depthwise kernel may be widened to a diagonal one."""
        size, channels = math.prod(self.shape), self.shape[0]
        if math.prod(self.stored_shape) == size:
            return np.arange(size)
        return np.arange(size) + np.arange(size) // (size // channels) * size


class Constants:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._written: dict[Op, object] = {}

    def read(self, slot: Slot, pieces: Sequence[Piece]) -> Encoded:
        with at(slot.path):
            places = self._places(slot, pieces)
            if all(place.table for place in places):
                parts = [self._read_palettized(place) for place in places]
                if not all(part.is_all_sparse for part in parts):
                    return as_encoded(parts)
            elif any(place.table for place in places):
                raise InputError("only some of its attention heads have tables; they have to be alike")
            values, present = (np.concatenate(x) for x in zip(*map(self._read_plain, places), strict=True))
        format = Float16() if present.all() else PrunedFloat16(tuple(np.flatnonzero(~present).tolist()))
        return Encoded(format, values.view(np.uint16).reshape(slot.shape), {})

    def write(self, slot: Slot, pieces: Sequence[Piece]) -> None:
        with at(slot.path):
            places = self._places(slot, pieces)
        # A palette has a nearest entry for any weight, even one that is far outside float16's range.
        with np.errstate(over="ignore"):
            check_finite(slot, np.abs(np.asarray(slot.weight.unquantized())).max().astype(np.float16))
        with at(slot.path):
            if all(place.table for place in places):
                whole = (
                    Palettized.of(slot.encoded())
                    if parts_of(slot.format)
                    else Palettized.all_sparse(_halves(slot))
                )
                for place, part in zip(places, whole.split(len(places)), strict=True):
                    self._write_palettized(place, part, slot)
                return
            pruned = np.isin(np.arange(math.prod(slot.shape)), getattr(slot.format, "zeros", ()))
            parts = (np.split(x, len(places)) for x in (_halves(slot).ravel(), pruned))
            for place, values, absent in zip(places, *parts, strict=True):
                self._write_plain(place, values, absent)

    def _places(self, slot: Slot, pieces: Sequence[Piece]) -> list[_Place]:
        shape = (slot.shape[0] // len(pieces), *slot.shape[1:])
        return [self._place(piece, shape, is_depthwise(slot)) for piece in pieces]

    def _place(self, piece: Piece, shape: Shape, depthwise: bool) -> _Place:
        stored = shape_of(self._function, piece[0])
        widened = depthwise and _squeezed(stored) == _squeezed((shape[0], *shape))
        if any(shape_of(self._function, use) != stored for use in piece) or not (
            widened or _squeezed(stored) == _squeezed(shape)
        ):
            raise InputError(f"has shape {list(stored)} in the program, where {list(shape)} is needed")
        uses = sorted(piece, key=lambda use: (self._kind(use), self._count(use)))
        kinds = [self._kind(use) for use in uses]
        if kinds in ([PALETTE], [PALETTE, SPARSE]) and not widened:
            return _Place(shape, stored, *uses)
        if kinds == ["const"]:
            return _Place(shape, stored, plain=uses[0])
        if kinds == [SPARSE] or (kinds == [SPARSE, SPARSE] and not self._count(uses[0])):
            return _Place(shape, stored, sparse=uses[-1], empty=uses[0] if len(uses) > 1 else None)
        raise InputError(
            f"is stored as {' + '.join(kinds)}, not as a table with outliers or as float16 values"
        )

    def _kind(self, use: Use) -> str:
        return "const" if (source := self._function.source(use)) is None else source.kind

    def _count(self, use: Use) -> int:
        return self._argument(use, "nonzero_data", "fp16").size if self._kind(use) == SPARSE else 0

    def _argument(self, use: Use, parameter: str | None, *dtypes: str) -> Constant:
        """The `const` itself, or an argument of the `constexpr` op."""
        op = use.op if parameter is None else self._function.source(use)
        assert op is not None
        constant = self._function.constant(op, parameter or use.parameter)
        if constant is None or constant.dtype not in dtypes:
            found = "not a plain constant" if constant is None else constant.dtype
            raise InputError(
                f"{op.name}: its {parameter or use.parameter} is {found}, not {' or '.join(dtypes)}"
            )
        return constant

    def _read_palettized(self, place: _Place) -> Palettized:
        assert place.table is not None
        indices = self._argument(place.table, "indices", *(f"uint{bits}" for bits in WIDTHS))
        lut, entries = (
            self._argument(place.table, "lut", "fp16"),
            1 << int(indices.dtype.removeprefix("uint")),
        )
        groups = lut.size // entries
        if (
            indices.shape != place.stored_shape
            or lut.shape != _table_shape(place, groups, entries)
            or not groups
            or place.shape[0] % groups
        ):
            raise InputError(
                f"its table has shape {list(lut.shape)}, for {indices.dtype} indices of shape "
                f"{list(indices.shape)}; only tables of scalars, for groups of output channels, are read"
            )
        sparse = () if place.sparse is None else self._read_sparse(place.sparse, place)
        return Palettized(
            indices.array().reshape(place.shape), _finite(lut.array()).reshape(groups, entries), *sparse
        )

    def _read_sparse(self, use: Use, place: _Place) -> tuple[np.ndarray, np.ndarray]:
        mask, values = self._argument(use, "mask", "uint1"), self._argument(use, "nonzero_data", "fp16")
        if mask.shape != place.stored_shape:
            raise InputError(f"its mask has shape {list(mask.shape)}, not {list(place.stored_shape)}")
        positions = np.flatnonzero(mask.array().view(bool))
        if positions.size != values.size:
            raise InputError(
                f"its mask has {positions.size:,} set bits, but there are {values.size:,} values; "
                "the weight file is damaged, or belongs to another program"
            )
        return positions, _finite(values.array()).ravel()

    def _read_plain(self, place: _Place) -> tuple[np.ndarray, np.ndarray]:
        """The flat values, and which of them the program holds."""
        if place.plain is not None:
            stored = _finite(self._argument(place.plain, None, "fp16").array()).ravel()
            values, present = stored[place.spots], np.ones(len(place.spots), bool)
            others = np.count_nonzero(stored) - np.count_nonzero(values)
        else:
            assert place.sparse is not None
            if place.empty is not None:
                self._read_sparse(place.empty, place)
            positions, found = self._read_sparse(place.sparse, place)
            values, present = np.zeros(len(place.spots), np.float16), np.isin(place.spots, positions)
            if not (others := len(positions) - np.count_nonzero(present)):
                values[present] = found
        if others:
            raise InputError(f"is depthwise, but {others:,} of its values join different channels")
        return values, present

    def _write_palettized(self, place: _Place, part: Palettized, slot: Slot) -> None:
        assert place.table is not None
        if place.sparse is None and part.values.size:
            raise InputError(
                f"--like has only a table for it, which cannot hold {slot.format}; "
                f"give it a Palette, {_NEW_PROGRAM}"
            )
        indices, lut = part.indices.reshape(place.stored_shape), _finite(part.tables)
        lut = lut.reshape(_table_shape(place, *lut.shape))
        self._set(place.table, (indices, lut), indices=(indices, f"uint{part.bits}"), lut=(lut, "fp16"))
        if place.sparse is not None:
            self._write_sparse(place.sparse, place, part.positions, _finite(part.values))

    def _write_plain(self, place: _Place, values: np.ndarray, pruned: np.ndarray) -> None:
        if place.plain is not None:
            stored = np.zeros(math.prod(place.stored_shape), np.float16)
            stored[place.spots] = values
            self._set(place.plain, stored, val=(stored.reshape(place.stored_shape), "fp16"))
            return
        if place.sparse is None or place.table is not None:
            raise InputError("only some of its attention heads have tables; they have to be alike")
        if place.empty is not None:
            self._write_sparse(place.empty, place, place.spots[:0], values[:0])
        # The program keeps its count of values if leaving out zeros, the pruned ones first, can give it.
        zeros = np.concatenate(
            [np.flatnonzero(pruned), np.flatnonzero(~pruned & (values.view(np.uint16) == 0))]
        )
        surplus = len(values) - self._count(place.sparse)
        absent = zeros[: surplus if 0 <= surplus <= len(zeros) else np.count_nonzero(pruned)]
        self._write_sparse(place.sparse, place, np.delete(place.spots, absent), np.delete(values, absent))

    def _write_sparse(self, use: Use, place: _Place, positions: np.ndarray, values: np.ndarray) -> None:
        def mask() -> np.ndarray:
            flat = np.zeros(math.prod(place.stored_shape), np.uint8)
            flat[positions] = 1
            return flat.reshape(place.stored_shape)

        self._set(
            use, (positions.astype(np.int64), values), mask=(mask, "uint1"), nonzero_data=(values, "fp16")
        )

    def _set(self, use: Use, content: object, **arguments: tuple[Data, str]) -> None:
        """Weights that coremltools merged go on sharing their op while their `content` is the same."""
        function, source = self._function, self._function.source(use)
        if source is None:
            self._argument(use, None, "fp16").set(*arguments["val"])
            return
        if source in self._written:
            if same_bits(self._written[source], content):
                return
            source = function.unshare(use.op, use.parameter)
        self._written[source] = content
        for parameter, (data, dtype) in arguments.items():
            if parameter in source.inputs and isinstance(source.inputs[parameter][0], str):
                function.unshare(source, parameter)
            constant = function.constant(source, parameter)
            if constant is None or (dtype == "fp16" and constant.dtype != dtype):
                raise InputError(f"{source.name} in --like is not a plain {dtype} constant")
            constant.set(data, dtype)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _table_shape(place: _Place, groups: int, entries: int) -> Shape:
    """Groups run along the output channels, which a bias has on a later axis."""
    stored = place.stored_shape
    channels = stored.index(place.shape[0]) if place.shape[0] in stored else 0
    return (*(groups if axis == channels else 1 for axis in range(len(stored))), entries, 1)


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise InputError("has values that are not finite in float16")
    return values


def _halves(slot: Slot) -> np.ndarray:
    """The slot's values as float16, which may not round them."""
    values = slot.value()
    if not same_bits((halves := values.astype(np.float16)).astype(np.float32), values):
        if slot.format is None:
            raise InputError(
                "is float32, and the program holds float16; give --recipe coreml-palette8 or coreml-fp16"
            )
        remedy = (
            f"give it Float16, {_NEW_PROGRAM}"
            if parts_of(slot.format)
            else "use Palette, Outliers, Sliced or Float16"
        )
        raise InputError(
            f"the program holds float16 values here, and those of {slot.format} would be rounded; {remedy}"
        )
    return halves
