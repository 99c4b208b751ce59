"""The two ways in which samebits stops on purpose, and checks of a public function's arguments."""

import difflib
import importlib
import inspect
import numbers
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any


class InputError(ValueError):
    """A file, option or model cannot be used. The message gives the place and the remedy. Exit status 2."""


class RunError(RuntimeError):
    """Work on valid input failed. Exit status 1."""


@contextmanager
def at(place: object) -> Iterator[None]:
    """Puts `place` in front of the message of any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else the choices."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(str(name), choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {some(choices, limit=16)}"


def some(items: Sequence[object], limit: int = 5, separator: str = ", ") -> str:
    """The first few items, and a count of the rest."""
    rest = f"{separator}and {len(items) - limit} more" if len(items) > limit else ""
    return separator.join(map(str, items[:limit])) + rest


def check_type(name: str, value: object, kind: Any, wanted: str) -> None:
    """Refuses an argument that is not of `kind`. A NumPy integer counts as an `int`."""
    if not isinstance(int(value) if isinstance(value, numbers.Integral) else value, kind):
        raise InputError(f"{name} is a {type(value).__name__}; give {wanted}")


def check_count(name: str, value: int) -> None:
    check_type(name, value, int, "a whole number")
    if value < 1:
        raise InputError(f"{name} is {value}; it must be above zero")


def check_callable(name: str, function: Any, *arguments: str) -> None:
    """Refuses an argument that is neither None nor a function that can be called with those `arguments`."""
    try:
        if function is not None:
            inspect.signature(function).bind(*arguments)
    except TypeError:
        raise InputError(f"{name} has to be a function of ({', '.join(arguments)})") from None
    except ValueError:  # A built-in function may have no signature.
        return


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs {error.name}; install it with: pip install 'samebits[{extra}]'"
        ) from None
