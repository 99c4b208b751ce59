"""Aria's tokenizer, both ways.

A piece is instrument prefixes, `<S>`, a (note, onset, duration) triple for each note, and `<E>`. A drum has
no duration. Onsets count from the start of a five-second segment, and `<T>` begins the next segment.

The ids are those of EleutherAI's `ariautils`. It leaves out a channel that ever selects a sound effect or
another instrument that Aria lacks, and it mistimes notes after the last change of tempo. If that affects over
a quarter of a file's notes, training times the file as a player does. Prefixes for the composer, the form and
the genre, and the demo checkpoint's pedal tokens, are not produced.
"""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from samebits.data.midi_events import Note, read_notes, write_notes
from samebits.errors import InputError
from samebits.files import PathLike

SUFFIXES = (".mid", ".midi")
START, END, PAD, UNKNOWN, ENDING_SOON, NEXT_SEGMENT = range(6)
VOCAB_SIZE = 17_727

_PREFIXES = range(6, 39)
_NOTES = range(39, 16_679)
_DRUMS = range(16_679, 16_726)
_DURATIONS = range(16_726, 17_227)
_ONSETS = range(17_227, VOCAB_SIZE)

_PROGRAMS = (0, 16, 24, 32, 40, 48, 56, 64, 73, 80)
"""One for each instrument: piano, organ, guitar, bass, strings, ensemble, brass, reed, pipe, synth lead."""
_INSTRUMENT_OF = {8 * (p // 8) + member: index for index, p in enumerate(_PROGRAMS) for member in range(8)}
_NOTE_SHAPE = (len(_PROGRAMS), 128, 13)
"""Note ids count through instrument, pitch and velocity."""
_STEP = 10
"""Of velocities, and of times in milliseconds."""
_SEGMENT_MS = 5000
_LOWEST_DRUM, _DRUM_VELOCITY, _DRUM_MS = 35, 60, 10
_MAX_HOURS = 240


def tokenize_midi(path: PathLike) -> list[int]:
    """Tokenizes a MIDI file for Aria, as EleutherAI's `AbsTokenizer` does.

    Args:
        path: A `.mid` file.

    Returns:
        The ids from `<S>` to `<E>`, without `<D>`.

    Raises:
        InputError: If the file is missing, is damaged or has no notes.
    """
    return _tokenize(path, retime=False)


def _tokenize(path: PathLike, *, retime: bool) -> list[int]:
    notes = read_notes(Path(path), frozenset(_INSTRUMENT_OF), retime=retime)
    if notes[-1].onset_ms > _MAX_HOURS * 3_600_000:
        raise InputError(f"{path}: lasts over {_MAX_HOURS} hours; its timing is damaged, so export it again")
    ids, segment = [START], 0
    for note in notes:
        reached, offset = divmod(note.onset_ms, _SEGMENT_MS)
        ids += [NEXT_SEGMENT] * (reached - segment)
        segment, onset = reached, _ONSETS[_snap(offset, len(_ONSETS))]
        if note.program is None:
            drum = note.pitch - _LOWEST_DRUM
            ids += [_DRUMS[drum] if 0 <= drum < len(_DRUMS) else UNKNOWN, onset]
            continue
        _, pitches, levels = _NOTE_SHAPE
        key = _INSTRUMENT_OF[note.program] * pitches + note.pitch
        level, steps = max(_snap(note.velocity, levels), 1), max(_snap(note.duration_ms, len(_DURATIONS)), 1)
        ids += [_NOTES[key * levels + level], onset, _DURATIONS[steps]]
    return [*ids, END]


def midi_sequence(path: PathLike, *, retime: bool = True) -> list[int]:
    """A piece as Aria trains on it: a prefix for each instrument that plays, then the ids of its notes."""
    ids = _tokenize(path, retime=retime)
    per_instrument = len(_NOTES) // len(_PROGRAMS)
    playing = {(i - _NOTES.start) // per_instrument for i in ids if i in _NOTES}
    drums = [len(_PROGRAMS)] if any(i in _DRUMS for i in ids) else []
    return [*(_PREFIXES[index] for index in [*sorted(playing), *drums]), *ids]


@functools.lru_cache(maxsize=1 << 14)
def _snap(value: int, steps: int) -> int:
    """The nearest of `steps` multiples of ten, by its index. A tie goes to the first that bisection meets."""
    low, high, visited = 0, steps - 1, []
    while low <= high:
        visited.append(middle := (low + high) // 2)
        low, high = (middle + 1, high) if middle * _STEP < value else (low, middle - 1)
    return min(visited, key=lambda index: abs(index * _STEP - value))


def write_midi(ids: Sequence[int], path: PathLike) -> int:
    """Writes Aria's token ids as a MIDI file.

    Args:
        ids: Whatever a sampler gives. Ids after `<E>`, and those that form no whole note, make no sound.
        path: The file to write.

    Returns:
        The number of notes.
    """
    notes = list(_notes([int(i) for i in ids]))
    write_notes(notes, Path(path))
    return len(notes)


def _notes(ids: list[int]) -> Iterator[Note]:
    ids = ids[: ids.index(END)] if END in ids else ids
    segment_ms = 0
    for first, onset, duration in zip(ids, [*ids[1:], PAD], [*ids[2:], PAD, PAD], strict=False):
        if first == NEXT_SEGMENT:
            segment_ms += _SEGMENT_MS
        if onset not in _ONSETS:
            continue
        time = segment_ms + _ONSETS.index(onset) * _STEP
        if first in _DRUMS:
            yield Note(None, _LOWEST_DRUM + _DRUMS.index(first), _DRUM_VELOCITY, time, _DRUM_MS)
        elif first in _NOTES and duration in _DURATIONS:
            instrument, pitch, level = map(int, np.unravel_index(_NOTES.index(first), _NOTE_SHAPE))
            # MIDI reads a velocity of zero as a release, and cannot hold a note without length.
            steps = max(_DURATIONS.index(duration), 1)
            yield Note(_PROGRAMS[instrument], pitch, max(level, 1) * _STEP, time, steps * _STEP)


def allowed_next(ids: Sequence[int]) -> np.ndarray:
    """The bool `[VOCAB_SIZE]` mask of the ids that keep the sequence well formed."""
    before, last = (int(i) for i in [PAD, PAD, *ids[-2:]][-2:])
    choices: list[Sequence[int]]
    if last in _NOTES or last in _DRUMS:
        choices = [_ONSETS]
    elif last in _ONSETS and before in _NOTES:
        choices = [_DURATIONS]
    elif last in _PREFIXES or not len(ids):
        choices = [_PREFIXES, [START]]
    else:
        choices = [_NOTES, _DRUMS, [NEXT_SEGMENT, ENDING_SOON, END]]
    mask = np.zeros(VOCAB_SIZE, bool)
    for choice in choices:
        mask[slice(choice.start, choice.stop) if isinstance(choice, range) else list(choice)] = True
    return mask
