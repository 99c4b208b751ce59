"""Audio of any length, read from its start to its end without holding all of it."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from samebits.data import audio


class Sound(NamedTuple):
    """So many mono `samples` at 16 kHz. Each call of `pieces` goes through all of them again."""

    samples: int
    pieces: Callable[[], Iterable[np.ndarray]]

    @classmethod
    def of_array(cls, samples: np.ndarray) -> "Sound":
        return cls(len(samples), lambda: [samples])

    @classmethod
    def of_file(cls, file: audio.AudioFile, start: int, stop: int) -> "Sound":
        return cls(stop - start, functools.partial(audio.pieces, file, start, stop))


class Reader:
    """Reads spans of a sound. It forgets what lies before each span, so they may not go back."""

    def __init__(self, sound: Sound) -> None:
        self._pieces = iter(sound.pieces())
        self._held, self._start = np.zeros(0, np.float32), 0

    def read(self, start: int, stop: int) -> np.ndarray:
        """It gives fewer samples at the sound's end."""
        assert start >= self._start
        parts, end = [self._held], self._start + len(self._held)
        while end < stop and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            end += len(piece)
        joined = np.concatenate(parts) if len(parts) > 1 else self._held
        self._held, self._start = joined[start - self._start :], min(start, end)
        return self._held[: stop - start]
