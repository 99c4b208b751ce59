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
        if _whole is not None:  # One estimate is enough.
            return f"{count}{self.note}".rstrip()
        left = seconds * (self.total - self.done) / (self.done - self._first)
        return f"{count}{_clock(left)} left  {self.note}".rstrip()


@dataclasses.dataclass
class _Whole:
    """Work of several parts. The present one begins at `start` and takes `size`, as shares of all."""

    start: float = 0.0
    size: float = 1.0
    first: tuple[float, float] | None = None
    """The time and the share of the first report. What came before it was mostly compiling."""
    end: float | None = None
    """The time at which it will be done, at the pace so far."""

    def status(self) -> str:
        if self.end is None:
            return ""
        return f"  about {_clock(max(self.end - time.monotonic(), 0))} left in all"


_whole: _Whole | None = None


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


@contextmanager
def whole() -> Iterator[None]:
    """Inside, bars give one estimate for all the work, from its `part`s and their calls of `advance`."""
    global _whole
    before, _whole = _whole, _Whole()
    try:
        yield
    finally:
        _whole = before


@contextmanager
def part(share: float) -> Iterator[None]:
    """The work inside is the next `share` of the part around it."""
    if (work := _whole) is None:
        yield
        return
    start, size = work.start, work.size
    work.size = size * share
    yield
    work.start, work.size = start + size * share, size


def advance(share: float) -> None:
    """Says that this share of the present part is done."""
    if (work := _whole) is None:
        return
    now, done = time.monotonic(), work.start + share * work.size
    began, first = work.first = work.first or (now, done)
    if done > first:
        work.end = now + (now - began) * (1 - done) / (done - first)


def _line(activity: _Activity) -> str:
    """The innermost activity's status also has the estimate for the whole."""
    return activity.status() + (_whole.status() if _whole and _running[-1:] == [activity] else "")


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
            table.add_row(progress.Text(activity.label), line, progress.Text(_line(activity)))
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
                _log.info("%s %s", activity.label, _line(activity))

    threading.Thread(target=write, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _clock(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=round(seconds))
