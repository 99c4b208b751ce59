"""Stopping a run when the user presses Ctrl-C or a scheduler sends SIGTERM, without losing its progress.

Inside `stopping_on_signals`, either signal raises `Stopped` wherever the main thread is. Code that would
lose something by that runs under `deferred`, and asks `requested` when it can save.
"""

import dataclasses
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Stopped(KeyboardInterrupt):
    """A signal has asked the run to stop."""


@dataclasses.dataclass
class _State(threading.local):
    requested: bool = False
    deferred: bool = False


_state = _State()


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """A second signal acts as it usually does. Only the main thread gets signals."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    usual, usual_hook = {number: signal.getsignal(number) for number in numbers}, sys.unraisablehook

    def handle(*_: object) -> None:
        _state.requested = True
        install(usual)
        _raise_if_due()

    def install(handlers: dict[Any, Any]) -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def try_again(lost: Any) -> None:
        """Python drops an exception that is raised in a garbage collector's callback, and JAX has one."""
        if not isinstance(lost.exc_value, Stopped):
            return usual_hook(lost)
        install(dict.fromkeys(numbers, handle))
        return threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()

    install(dict.fromkeys(numbers, handle))
    sys.unraisablehook = try_again
    try:
        yield
    finally:
        install(usual)
        sys.unraisablehook, _state.requested = usual_hook, False


def requested() -> bool:
    return _state.requested


@contextmanager
def deferred(wanted: bool = True) -> Iterator[None]:
    """Inside, a signal is only noted. `deferred(False)` lets it raise again, for a long part of the work."""
    before, _state.deferred = _state.deferred, wanted
    try:
        _raise_if_due()
        yield
    finally:
        _state.deferred = before


def _raise_if_due() -> None:
    if _state.requested and not _state.deferred:
        raise Stopped
