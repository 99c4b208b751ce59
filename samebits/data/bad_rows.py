"""Collecting the bad rows of a data set, to report them together."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from samebits.errors import InputError, some

_log = logging.getLogger(__name__)


class BadRows:
    """The messages about the rows that cannot be used."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def row(self, place: object | None = None) -> Iterator[None]:
        """Catches an `InputError` in the block, and notes it as a bad row at `place`."""
        try:
            yield
        except InputError as error:
            self.messages.append(str(error) if place is None else f"{place}: {error}")

    def report(self, *, skip: bool) -> int:
        """Raises an `InputError` that lists them or, with `skip`, logs them and returns their number."""
        if not self.messages:
            return 0
        count = f"{len(self.messages)} bad row{'s' * (len(self.messages) > 1)}"
        listing = "\n  " + some(self.messages, limit=50, separator="\n  ")
        if not skip:
            raise InputError(f"the data has {count}; mend or remove them, or pass --skip-bad-rows:{listing}")
        _log.warning("Skipping %s:%s", count, listing)
        return len(self.messages)
