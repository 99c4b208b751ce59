"""Reading d-Matrix's names of formats, such as `BFP[8|8]{128}(SN)`. A format's `str` writes them."""

import re
from collections.abc import Callable
from typing import Any

from samebits.errors import InputError, at
from samebits.quant.block import BlockFloat, MXFloat, MXInt, ScaledBlock
from samebits.quant.cast import ROUNDINGS, Cast, Same
from samebits.quant.scalar import FixedPoint, SmallFloat

_LETTERS = {rounding[0].upper(): rounding for rounding in ROUNDINGS}


def _number(name: str) -> str:
    return rf"(?P<{name}>[-+]?[0-9]{{1,9}})"


def _mx_float(*, bits: int, **fields: Any) -> MXFloat:
    if bits != 1 + fields["exponent_bits"] + fields["fraction_bits"]:
        raise InputError(f"{bits} is not the sum of the sign, exponent and fraction bits")
    return MXFloat(**fields)


_BITS, _EXPONENT, _FRACTION = map(_number, ("bits", "exponent_bits", "fraction_bits"))
_BLOCK = rf"\{{{_number('block_size')}(?:, ?{_number('axis')})?\}}"
_ROUNDING = "(?P<rounding>[NSUD])"

# For each kind: what builds it, a pattern whose groups are the arguments, and an example.
_GRAMMAR: dict[str, tuple[Callable[..., Cast], str, str]] = {
    "SAME": (Same, "", "SAME"),
    "XP": (
        FixedPoint,
        rf"\[{_BITS},{_FRACTION}\]\((?P<clamp>[C_])(?P<symmetric>[S_]){_ROUNDING}\)",
        "XP[8,0](CSN)",
    ),
    "FP": (
        SmallFloat,
        rf"\[(?P<signed>[01])\|{_EXPONENT}\|{_FRACTION},{_number('bias')}\]\((?P<flush>[F_]){_ROUNDING}\)",
        "FP[1|5|10,15](FN)",
    ),
    "BFP": (BlockFloat, rf"\[{_BITS}\|8\]{_BLOCK}\((?P<symmetric>[S_]){_ROUNDING}\)", "BFP[8|8]{128}(SN)"),
    "SBFP": (
        ScaledBlock,
        rf"<(?P<element>[^<>]*)><(?P<scale>[^<>]*)>{_BLOCK}",
        "SBFP<XP[4,0](CSN)><FP[0|4|4,7](FN)>{16}",
    ),
    "MXFP": (_mx_float, rf"{_BITS}\[E{_EXPONENT}M{_FRACTION}\]{_BLOCK}", "MXFP8[E4M3]{32}"),
    "MXINT": (MXInt, rf"{_BITS}{_BLOCK}", "MXINT8{32}"),
}


def parse_format(name: str, axis: int = -1) -> Cast:
    """Makes a format from d-Matrix's shorthand for it.

    In a name, `_` turns a flag off. The rounding is `N` (nearest), `S` (stochastic), `U` (up) or `D` (down),
    and `SAME` is the identity. Stochastic formats draw from the key of the last `samebits.reseed`.

    >>> parse_format("BFP[4|8]{128}(SN)").bits
    4

    Args:
        name: The shorthand, as in a d-Matrix config.
        axis: The axis along which blocks run, unless the name has one, as `{128,-2}` does.

    Returns:
        The format.

    Raises:
        InputError: If the name is malformed or of no known kind.
    """
    with at(f"the format {name[:80]!r}"):
        kind = next((kind for kind in _GRAMMAR if name.startswith(kind)), None)
        if kind is None:
            raise InputError(f"is of no known kind; start it with one of {', '.join(_GRAMMAR)}")
        build, pattern, example = _GRAMMAR[kind]
        if not (match := re.fullmatch(kind + pattern, name)):
            raise InputError(f"is malformed; write it like {example}")
        return build(**{key: _field(key, text, axis) for key, text in match.groupdict().items()})


def _field(key: str, text: str | None, axis: int) -> Any:
    if text is None:
        return axis
    if key in ("element", "scale"):
        return parse_format(text)
    if key in ("clamp", "symmetric", "flush", "signed"):
        return text not in "_0"
    return _LETTERS[text] if key == "rounding" else int(text)
