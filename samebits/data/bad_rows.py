"""Collecting the bad rows of a data set, and what is odd about its columns, to report them together."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from samebits.errors import InputError, some

_log = logging.getLogger(__name__)

_SAMPLE = 100
_NOT_TEXT = {
    "numbers": re.compile(r"[-+]?\d+([.,]\d+)?"),
    "file names": re.compile(r"\S+\.(txt|lab|srt|vtt|json|csv|md|wav|flac|mp3|ogg|m4a)", re.IGNORECASE),
    "ids": re.compile(r"[A-Za-z]*[-_]?\d[\w-]*", re.ASCII),
    "JSON": re.compile(r"""\[?\s*\{\s*["'].*""", re.DOTALL),
}


class BadRows:
    """The messages about the rows that cannot be used."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self._unused: dict[str, None] = {}
        self._texts: list[str] = []

    def note_unused(self, columns: Iterable[str]) -> None:
        self._unused |= dict.fromkeys(columns)

    def note_text(self, text: str) -> None:
        """Keeps the first few texts, to see whether their column holds text at all."""
        if text and len(self._texts) < _SAMPLE:
            self._texts.append(text[:300].strip())

    def _question_columns(self) -> None:
        if self._unused:
            _log.warning("These columns of the data are not used: %s.", some(list(self._unused), limit=20))
        kinds = (kind for kind, pattern in _NOT_TEXT.items() if all(map(pattern.fullmatch, self._texts)))
        if self._texts and (kind := next(kinds, None)):
            if kind == "file names":  # Numbers, ids and JSON may be just what the model has to write.
                raise InputError(
                    f"the column that is read as the text holds file names, such as {self._texts[0][:60]!r}; "
                    "put the text itself there, or rename the column"
                )
            _log.warning(
                "The column that is read as the text holds %s, such as %r: is it the right one?",
                kind,
                self._texts[0][:60],
            )

    @contextmanager
    def row(self, place: object | None = None) -> Iterator[None]:
        """Catches an `InputError` in the block, and notes it as a bad row at `place`."""
        try:
            yield
        except InputError as error:
            self.messages.append(str(error) if place is None else f"{place}: {error}")

    def report(self, *, skip: bool) -> int:
        """Raises an `InputError` that lists them or, with `skip`, logs them and returns their number."""
        self._question_columns()
        if not self.messages:
            return 0
        count = f"{len(self.messages)} bad row{'s' * (len(self.messages) > 1)}"
        listing = "\n  " + some(self.messages, limit=50, separator="\n  ")
        if not skip:
            raise InputError(f"the data has {count}; mend or remove them, or pass --skip-bad-rows:{listing}")
        _log.warning("Skipping %s:%s", count, listing)
        return len(self.messages)
