"""The two ways in which samebits stops on purpose."""

import difflib
import importlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType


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
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {some(choices, limit=16)}"


def some(items: Sequence[object], limit: int = 5, separator: str = ", ") -> str:
    """The first few items, and a count of the rest."""
    rest = f"{separator}and {len(items) - limit} more" if len(items) > limit else ""
    return separator.join(map(str, items[:limit])) + rest


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs {error.name}; install it with: pip install 'samebits[{extra}]'"
        ) from None
