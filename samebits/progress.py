"""Progress on standard error: live bars on a terminal, and a plain line every ten seconds anywhere else.

Nothing is shown unless the `samebits` logger is at level INFO, as it is on the command line.
"""

import dataclasses
import datetime
import io
import logging
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")

console = Console(stderr=True, soft_wrap=True)

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 10.0


@dataclasses.dataclass(eq=False)
class _Activity:
    label: str
    total: int | None
    done: int
    note: str = ""

    def __post_init__(self) -> None:
        self._first, self._started = self.done, time.monotonic()

    def status(self) -> str:
        seconds = time.monotonic() - self._started
        count = "" if self.total is None else f"{self.done}/{self.total}  "
        if self.total is None or self.done == self._first:
            return f"{count}{_clock(seconds)} so far"
        left = seconds * (self.total - self.done) / (self.done - self._first)
        return f"{count}{_clock(left)} left  {self.note}".rstrip()


_running: list[_Activity] = []
"""From the outermost to the innermost."""


@contextmanager
def bar(label: str, total: int | None = None, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Shows that the work inside is going on, and yields `show(done, note)`.

    Without a `total`, it shows the time so far. Bars may be nested; plain lines name the innermost.
    """
    activity = _Activity(label, total, done)

    def show(done: int, note: str) -> None:
        activity.done, activity.note = done, note
        if note and done == total and not console.is_terminal:
            _log.info("%s %s", label, activity.status())

    with ExitStack() as stack:
        if not _running and _log.isEnabledFor(logging.INFO):
            stack.enter_context(_bars() if console.is_terminal else _lines())
        _running.append(activity)
        stack.callback(_running.remove, activity)
        yield show


def track(items: Collection[T], label: str) -> Iterator[T]:
    """The items, under a bar that counts them."""
    with bar(label, len(items)) as show:
        for done, item in enumerate(items, start=1):
            yield item
            show(done, "")


@contextmanager
def without_other_output() -> Iterator[None]:
    """Drops what libraries write to standard error, such as bars of their own, but not our progress."""
    console.file = console.file
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        console.file = None  # type: ignore[assignment]  # It follows `sys.stderr` again.


class _Bars(progress.Progress):
    def get_renderables(self) -> Iterator[progress.Table]:
        table = progress.Table.grid(padding=(0, 1))
        for activity in list(_running):
            line = progress.ProgressBar(total=activity.total, completed=activity.done, width=30)
            table.add_row(progress.Text(activity.label), line, progress.Text(activity.status()))
        yield table


def _bars() -> _Bars:
    # Results are printed above the bars if they go to a terminal too, and are left alone if they are piped.
    return _Bars(console=console, transient=True, redirect_stdout=sys.stdout.isatty())


@contextmanager
def _lines() -> Iterator[None]:
    """A thread writes them, so that they go on during one long call, such as a compilation."""
    finished = threading.Event()

    def write() -> None:
        while not finished.wait(_SECONDS_BETWEEN_LINES):
            for activity in _running[-1:]:
                _log.info("%s %s", activity.label, activity.status())

    threading.Thread(target=write, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _clock(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=round(seconds))
