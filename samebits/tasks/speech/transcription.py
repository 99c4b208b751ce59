"""Greedy transcription of audio of any length into segments, in JAX or through a runtime."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from samebits.data import mel
from samebits.data.entries import Directions
from samebits.data.sound import Reader, Sound
from samebits.data.speech import SHORTEST
from samebits.data.subtitles import Segment
from samebits.models.base import SpeechModel
from samebits.models.runtime import Transcriber
from samebits.tasks.speech import long_form
from samebits.tasks.speech.arrays import LONGEST_FRAMES, pad_features
from samebits.tasks.speech.running import Runner

_PAUSE = mel.SAMPLE_RATE // 5
_AT_ONCE, _LAST_WINDOW = 600 * mel.SAMPLE_RATE, 30
"""The samples that a runtime with its own search gets at once, and the last seconds, which it gets again."""
_CUE_PAUSE, _CUE_SECONDS, _CUE_CHARACTERS = 0.8, 7, 84
"""A subtitle ends at a pause as long as the first, and before it outgrows the others: two lines of text."""


def segments(runner: Runner, sound: Sound, told: Directions, *, timed: bool) -> Iterator[Segment]:
    """Transcribes a sound. Unless it is `timed`, one window makes one segment.

    A sound of under a twentieth of a second has no segments.
    """
    model = runner.model
    if sound.samples < SHORTEST:
        return
    if isinstance(runner.runtime, Transcriber):
        yield from _by_the_runtime(runner, runner.runtime, sound, told)
    elif model.writes_times and (timed or sound.samples > (model.window or 0) * mel.HOP):
        for window in long_form.windows(runner, sound, told):
            yield from window.segments
    else:
        yield from _piece_by_piece(runner, sound, told)


def _by_the_runtime(
    runner: Runner, runtime: Transcriber, sound: Sound, told: Directions
) -> Iterator[Segment]:
    model, reader, start = runner.model, Reader(sound), 0
    while start < sound.samples:
        samples = reader.read(start, start + _AT_ONCE)
        first = pad_features([model.features(samples[: (model.window or 0) * mel.HOP])], model.window)
        told = runner.with_language(told, runner.encode(first)[0])
        found, seconds = runtime.transcribe(samples, told), len(samples) / mel.SAMPLE_RATE
        if start + len(samples) < sound.samples:
            found = [x for x in found if x.start < seconds - _LAST_WINDOW]
            seconds = max(found[-1].end if found else 0, seconds - _LAST_WINDOW)
        yield from (segment.shifted(start / mel.SAMPLE_RATE) for segment in found)
        start += round(seconds * mel.SAMPLE_RATE)


def _piece_by_piece(runner: Runner, sound: Sound, told: Directions) -> Iterator[Segment]:
    (model, runtime), reader, start = runner, Reader(sound), 0
    window = (runtime and runtime.window) or model.window or model.padded_to
    longest = min(filter(None, (window, model.window)), default=LONGEST_FRAMES) * mel.HOP
    while sound.samples - start >= SHORTEST:
        piece = next(cut_at_pauses(reader.read(start, start + longest + 1), longest))
        encoded = runner.encode(pad_features([model.features(piece)[:window]], window))
        told, seconds = runner.with_language(told, encoded[0]), len(piece) / mel.SAMPLE_RATE
        if (timed := model.token_times(*encoded)) is not None:
            found = [cue._replace(end=min(cue.end, seconds)) for cue in _cues(model, timed[0])]
        else:
            found = [Segment(0, seconds, f" {model.detokenize(runner.greedy(encoded, [told])[0])}")]
        yield from (x.shifted(start / mel.SAMPLE_RATE) for x in found if x.text.strip())
        start += len(piece)


def cut_at_pauses(samples: np.ndarray, longest: int) -> Iterator[np.ndarray]:
    """Pieces of at most `longest` samples. Each ends in the quietest fifth of a second of its later half."""
    pause = min(_PAUSE, longest // 4)
    while len(samples) > longest:
        energy = np.cumsum(np.square(samples[longest // 2 : longest], dtype=float))
        cut = longest // 2 + int(np.argmin(energy[pause:] - energy[:-pause])) + pause // 2
        yield samples[:cut]
        samples = samples[cut:]
    yield samples


def _cues(model: SpeechModel, timed: Sequence[tuple[int, float, float]]) -> list[Segment]:
    """Whole words, up to the end of a sentence, a pause or the size of a subtitle."""
    words: list[list[tuple[int, float, float]]] = []
    for item in timed:
        if not words or (model.assets.tokenizer.id_to_token(item[0]) or "").startswith("\u2581"):
            words.append([])
        words[-1].append(item)
    cues: list[Segment] = []
    tokens: list[int] = []
    for word in words:
        own, start, end = [token for token, _, _ in word], word[0][1], word[-1][2]
        last, longer = cues[-1] if cues else None, model.detokenize(tokens + own)
        if last and not (
            re.search("[.?!]$", last.text)
            or start - last.end >= _CUE_PAUSE
            or end - last.start > _CUE_SECONDS
            or len(longer) > _CUE_CHARACTERS
        ):
            cues[-1], tokens = Segment(last.start, end, f" {longer}"), tokens + own
        else:
            cues.append(Segment(max(start, last.end if last else 0), end, f" {model.detokenize(own)}"))
            tokens = own
    return cues
