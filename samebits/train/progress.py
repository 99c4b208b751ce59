"""Progress on standard error: a live bar on a terminal, and an occasional line anywhere else."""

import datetime
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")

console = Console(stderr=True)

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 20


@contextmanager
def bar(label: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields `show(done, note)`. Nothing is shown unless the `samebits` logger is at level INFO."""
    if not (console.is_terminal and _log.isEnabledFor(logging.INFO)):
        yield _Lines(label, total, done)
        return
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[note]}"),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, speed_estimate_period=300) as live:
        task = live.add_task(label, total=total, completed=done, note="")
        yield lambda done, note: live.update(task, completed=done, note=note)


class _Lines:
    def __init__(self, label: str, total: int, done: int) -> None:
        self.label, self.total, self.done, self.time = label, total, done, time.monotonic()

    def __call__(self, done: int, note: str) -> None:
        seconds = time.monotonic() - self.time
        if seconds >= _SECONDS_BETWEEN_LINES or (note and done == self.total):
            left = datetime.timedelta(seconds=round(seconds * (self.total - done) / max(done - self.done, 1)))
            _log.info("%s %d/%d  %s left  %s", self.label, done, self.total, left, note)
            self.done, self.time = done, time.monotonic()


def track(items: Sequence[T], label: str) -> Iterator[T]:
    with bar(label, len(items)) as show:
        for done, item in enumerate(items, start=1):
            yield item
            show(done, "")
