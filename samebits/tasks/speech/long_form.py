"""Whisper's sequential decoding: each window begins where the last whole segment of the one before ended.

It gives transformers' greedy result with `return_timestamps`, under Whisper's usual test for no speech.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from samebits.data import mel
from samebits.data.entries import Directions
from samebits.data.sound import Reader, Sound
from samebits.data.subtitles import Segment
from samebits.models.whisper import Whisper
from samebits.models.whisper_prompt import TIME_STEP
from samebits.tasks.base import Batch
from samebits.tasks.speech.arrays import pad_features
from samebits.tasks.speech.running import Encoded, Runner

_NO_SPEECH, _UNSURE = 0.6, -1.0
"""A window is passed over if no speech is likelier than the first, and its tokens' mean log-probability is
under the second."""
_FRAME = mel.HOP / mel.SAMPLE_RATE


class Heard(NamedTuple):
    """One window with speech."""

    batch: Batch
    encoded: Encoded
    tokens: list[int]
    segments: list[Segment]
    """Its whole ones, in seconds of the sound."""


def windows(runner: Runner, sound: Sound, told: Directions) -> Iterator[Heard]:
    model = runner.model
    assert isinstance(model, Whisper)
    spoken = sound.samples // mel.HOP
    if (missing := model.window * mel.HOP - sound.samples) > 0:
        sound = Sound.of_array(np.pad(np.concatenate(list(sound.pieces())), (0, missing)))
    frames, mels = sound.samples // mel.HOP, model.config.num_mel_bins

    def log_mel(reader: Reader, first: int) -> np.ndarray:
        count = min(model.window, frames - first)
        start, stop = first * mel.HOP - mel.WHISPER_REACH, (first + count) * mel.HOP + mel.WHISPER_REACH
        beyond = max(-start, 0), max(stop - sound.samples, 0)
        return mel.whisper_log_mel(np.pad(reader.read(max(start, 0), stop), beyond, "reflect"), mels)[:count]

    reader = Reader(sound)
    peak = max(log_mel(reader, first).max() for first in range(0, frames, model.window))
    reader, seek = Reader(sound), 0
    while seek < spoken:
        batch = pad_features([features := mel.whisper_scaled(log_mel(reader, seek), peak)], model.window)
        told = runner.with_language(told, (encoded := runner.encode(batch))[0])
        (found,) = runner.search(encoded[0], [told], timed=True)
        seconds = len(features) * _FRAME
        if not (found.no_speech > _NO_SPEECH and found.log_probability < _UNSURE):
            segments, seconds = _segments(model, found.tokens, seconds)
            yield Heard(
                batch, encoded, found.tokens, [segment.shifted(seek * _FRAME) for segment in segments]
            )
        seek += max(round(seconds / _FRAME), 1)


def _segments(model: Whisper, row: Sequence[int], seconds: float) -> tuple[list[Segment], float]:
    """The whole segments of a window of so many `seconds`, and how far they reach."""
    prompt = model.prompt(timed=True)
    assert prompt.first_time is not None
    tokens = [token for token in row[len(prompt.prefix) :] if token != prompt.end]
    times = {n: (x - prompt.first_time) * TIME_STEP for n, x in enumerate(tokens) if x >= prompt.first_time}
    if not (cuts := [n for n in times if n - 1 in times]):
        end = max(times.values(), default=0) or seconds // TIME_STEP * TIME_STEP
        return [Segment(0, end, model.spelled(tokens))], seconds
    # A single time at the end says that no more speech follows in the window.
    is_done = len(tokens) - 1 in times and len(tokens) - 1 not in cuts
    edges = itertools.pairwise([0, *cuts, *[len(tokens)] * is_done])
    found = [Segment(times[a], times[b - 1], model.spelled(tokens[a:b])) for a, b in edges]
    return found, seconds if is_done else found[-1].end
