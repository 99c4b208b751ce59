"""Frozen dataclasses to and from plain data, with errors that name the key."""

import dataclasses
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from samebits.errors import InputError, at, suggest

T = TypeVar("T")

_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


def build(cls: type[T], data: Any) -> T:
    """`cls(**data)`, with each value checked against its field's annotation.

    A field whose type has a `from_data` class method is built by it.
    """
    if not isinstance(data, Mapping):
        raise InputError(f"expected keys and values, found {data!r}")
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}  # type: ignore[arg-type]
    try:
        hints = typing.get_type_hints(cls)
    except NameError:  # A class defined inside a function may name types that are out of reach.
        hints = {}
    values = {}
    for key, value in data.items():
        name = str(key).replace("-", "_")
        if name not in fields:
            raise InputError(f"unknown key {key!r}; {suggest(name, fields)}")
        with at(key):
            values[name] = _convert(hints.get(name, Any), value)
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"the key {name!r} is missing")
    return cls(**values)


def _convert(hint: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        if value is None and type(None) in arguments:
            return None
        *others, last = (option for option in arguments if option is not type(None))
        for option in others:
            try:
                return _convert(option, value)
            except InputError:
                continue
        return _convert(last, value)
    if origin is Literal:
        if value not in arguments:
            raise InputError(f"{value!r} is not allowed; {suggest(str(value), map(str, arguments))}")
        return value
    if origin is tuple:
        return _convert_items(arguments, value)
    if origin in (dict, Mapping):
        if not isinstance(value, Mapping):
            raise InputError(f"expected keys and values, found {value!r}")
        return dict(value)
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
        raise InputError(f"expected {len(hints)} items, found {value!r}")
    converted = []
    for number, (hint, item) in enumerate(zip(hints, items, strict=True), start=1):
        with at(f"item {number}"):
            converted.append(_convert(hint, item))
    return tuple(converted)


def _convert_scalar(hint: type, value: Any) -> Any:
    if isinstance(value, bool) == (hint is bool):
        if isinstance(value, hint):
            return value
        if hint is int and isinstance(value, float) and value.is_integer():
            return int(value)
        if (hint, type(value)) in ((float, int), (Path, str)):
            return hint(value)
    raise InputError(f"expected {_NOUNS[hint]}, found {value!r}")


def plain(value: Any) -> Any:
    """What `build` reads: nested dicts, lists and scalars. An object's own `to_data` has precedence."""
    if hasattr(value, "to_data"):
        return value.to_data()
    if dataclasses.is_dataclass(value):
        return plain_fields(value)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def plain_fields(value: Any) -> dict[str, Any]:
    return {
        field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.init
    }


def check_positive(config: object, *names: str) -> None:
    """For `__post_init__`: each named field is above zero, or is None."""
    for name in names:
        value = getattr(config, name)
        if value is not None and not value > 0:
            raise InputError(f"{name} is {value}; it must be above zero")
