"""Frozen dataclasses to and from plain data, with errors that name the key."""

import dataclasses
import re
import types
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

from samebits.errors import InputError, at, suggest

T = TypeVar("T")

MAX_DEPTH = 64
THOUSANDS = r"\s*[1-9][0-9]{0,2}\.000\s*"
"""A whole number in some countries, and a thousand times that in others."""

_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?([0-9]{1,30}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_LINE = re.compile(r"\(line \d+\)$")


def build(cls: type[T], data: Any) -> T:
    """`cls(**data)`, with each value checked against its field's annotation.

    A field whose type has a `from_data` class method is built by it.
    """
    if not isinstance(data, Mapping):
        raise InputError(f"expected keys and values, found {data!r:.80}")
    _check_depth(data)
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}  # type: ignore[arg-type]
    try:
        hints = typing.get_type_hints(cls)
    except NameError:  # A class defined inside a function may name types that are out of reach.
        hints = {}
    values = {}
    for key, value in data.items():
        name = str(key).replace("-", "_")
        with _on_line_of(key):
            if name not in fields:
                raise InputError(f"unknown key {key!r}; {suggest(name.lower(), fields)}")
            if name in values:
                raise InputError(f"{name!r} is given twice; keep one")
            with at(key):
                values[name] = _convert(hints.get(name, Any), value)
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"the key {name!r} is missing")
    return cls(**values)


def _check_depth(data: Any) -> None:
    level = [data]
    for _ in range(MAX_DEPTH + 1):
        groups = (v.values() if isinstance(v, Mapping) else v for v in level if isinstance(v, Mapping | list))
        if not (level := [item for group in groups for item in group]):
            return
    raise InputError(f"the values are nested more than {MAX_DEPTH} deep")


@contextmanager
def _on_line_of(key: object) -> Iterator[None]:
    """Ends a message with the line of the innermost key that knows it."""
    try:
        yield
    except InputError as error:
        if not hasattr(key, "line") or _LINE.search(str(error)):
            raise
        raise InputError(f"{error} (line {key.line})") from None


def _convert(hint: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        if value is None and type(None) in arguments:
            return None
        if type(value) in arguments:
            return _convert(type(value), value)
        *others, last = (option for option in arguments if option is not type(None))
        for option in others:
            try:
                return _convert(option, value)
            except InputError:
                continue
        return _convert(last, value)
    if origin is Literal:
        for option in arguments:
            if option in (value, _read_number(value)) and isinstance(option, bool) == isinstance(value, bool):
                return option
        nearest = suggest(f"{value!s:.80}".lower(), map(str, arguments))
        raise InputError(f"{value!r:.80} is not allowed; {nearest}")
    if origin is tuple:
        return _convert_items(arguments, value)
    if origin in (dict, Mapping):
        if not isinstance(value, Mapping):
            raise InputError(f"expected keys and values, found {value!r:.80}")
        return {_plain_key(key): item for key, item in value.items()}
    if hint in _NOUNS:
        return _convert_scalar(hint, value)
    if isinstance(hint, type) and hint is not Any and not isinstance(value, hint):
        if hasattr(hint, "from_data"):
            return hint.from_data(value)
        if dataclasses.is_dataclass(hint):
            return build(hint, value)
    return tuple(value) if isinstance(value, list) and hint is not list and origin is not list else value


def _convert_items(hints: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    if hints[-1] is Ellipsis:
        hints = hints[:1] * len(items)
    if len(hints) != len(items):
        raise InputError(f"expected {len(hints)} items, found {value!r:.80}")
    converted = []
    for number, (hint, item) in enumerate(zip(hints, items, strict=True), start=1):
        with at(f"item {number}"):
            converted.append(_convert(hint, item))
    return tuple(converted)


def _read_number(value: Any) -> Any:
    """The number that a text spells, as templates and environment variables give it, or else `value`."""
    if isinstance(value, str) and _NUMBER.fullmatch(text := value.strip()):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return value


def _convert_scalar(hint: type, given: Any) -> Any:
    if hint is int and isinstance(given, str) and re.fullmatch(THOUSANDS, given):
        raise InputError(
            f"{given} could be {float(given):.0f} or {given.replace('.', '')}; write it without the dot"
        )
    value = _read_number(given) if hint in (int, float) else given
    if hint is bool and isinstance(value, str):
        value = _TRUTH.get(value.lower())
    if hint in (int, float) and isinstance(value, int) and value.bit_length() > 64:
        raise InputError("the number is too large")
    if hint in (str, Path) and isinstance(value, str) and "\0" in value:
        raise InputError(f"{value!r:.80} has a NUL character; remove it")
    if isinstance(value, bool) == (hint is bool):
        if isinstance(value, hint):
            return value
        if hint is int and isinstance(value, float) and value.is_integer():
            return _convert_scalar(int, int(value))
        if (hint, type(value)) in ((float, int), (Path, str)):
            return hint(value)
    remedy = "; put it in quotes" if hint in (str, Path) and isinstance(value, int | float) else ""
    raise InputError(f"expected {_NOUNS[hint]}, found {given!r:.80}{remedy}")


def _plain_key(key: Any) -> Any:
    return str(key) if isinstance(key, str) else key


def plain(value: Any) -> Any:
    """What `build` reads: nested dicts, lists and scalars. An object's own `to_data` has precedence."""
    if hasattr(value, "to_data"):
        return value.to_data()
    if dataclasses.is_dataclass(value):
        return plain_fields(value)
    if isinstance(value, Mapping):
        return {_plain_key(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def plain_fields(value: Any) -> dict[str, Any]:
    return {
        field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.init
    }


def select(kind: type[T], settings: object, **more: Any) -> T:
    """The dataclass `kind`, with its fields taken from `more`, or else from `settings` by name.

    A setting that is None leaves a field its own default.
    """
    fields = [field for field in dataclasses.fields(kind) if field.name not in more]  # type: ignore[arg-type]
    values = ((field, getattr(settings, field.name)) for field in fields)
    return kind(**{f.name: x for f, x in values if x is not None or f.default is dataclasses.MISSING}, **more)


def check_positive(config: object, *names: str) -> None:
    """For `__post_init__`: each named field is above zero, or is None."""
    for name in names:
        value = getattr(config, name)
        if value is not None and not value > 0:
            raise InputError(f"{name} is {value}; it must be above zero")
