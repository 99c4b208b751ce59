"""MIDI files to timed notes and back, under the conventions of EleutherAI's `ariautils`."""

import bisect
import io
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import mido

from samebits import files, output
from samebits.errors import InputError

_log = logging.getLogger(__name__)

DRUM_CHANNEL = 9
MAX_FILE_BYTES = 32 << 20

_SUSTAIN, _PEDAL_DOWN = 64, 64
_DEFAULT_TEMPO = 500_000
_TICKS_PER_BEAT = 500
"""At the default tempo, a tick is then a millisecond."""


class Note(NamedTuple):
    """`program` is the General MIDI program of the note's channel, or None for a drum."""

    program: int | None
    pitch: int
    velocity: int
    onset_ms: int
    duration_ms: int


class _Press(NamedTuple):
    channel: int
    pitch: int
    velocity: int
    start: int
    end: int


_Event = tuple[int, mido.Message]


def read_notes(path: Path, programs: frozenset[int], *, retime: bool = False) -> list[Note]:
    """The notes in order of onset, timed from the first one, with the sustain pedal in their durations.

    A channel that ever selects a program outside `programs` is left out. Drums always stay. With `retime`,
    a file in which `ariautils` would mistime over a quarter of the notes is timed as a player times it.
    """
    midi = _parse(path)
    tracks = [list(_timed(track)) for track in midi.tracks]
    events = sorted((event for track in tracks for event in track), key=lambda event: event[0])
    changes = [m for _, m in events if m.type == "program_change" and m.channel != DRUM_CHANNEL]
    program_of = {m.channel: m.program for m in changes}
    dropped = {m.channel for m in changes if m.program not in programs}
    presses = [press for track in tracks for press in _presses(track) if press.channel not in dropped]
    if not presses:
        raise InputError(f"{path}: has no notes" + " of an instrument that Aria knows" * bool(dropped))
    presses.sort(key=lambda press: press.start)
    tempos = [(tick, m.tempo) for tick, m in events if m.type == "set_tempo"]
    clock = _Clock(tempos, midi.ticks_per_beat)
    mistimed = sum(clock.mistimes(press.start) for press in presses)
    if mistimed > len(presses) / 4 and retime:
        # With a tempo at each end of the file, no note meets the clock's departures from the standard.
        clock = _Clock([(0, _DEFAULT_TEMPO), *tempos, (events[-1][0], tempos[-1][1])], midi.ticks_per_beat)
    elif mistimed > len(presses) / 4:
        _log.warning(
            "%s: Aria's tokenizer mistimes %d of its %d notes, which lie outside its tempo events; "
            "set the tempo at the start of the file, and repeat the last tempo at its end",
            *(path, mistimed, len(presses)),
        )
    pedals = _pedal_intervals(events, last_tick=presses[-1].end)
    onsets = clock.since(presses[0].start, (press.start for press in presses))
    return [
        Note(
            None if press.channel == DRUM_CHANNEL else program_of.get(press.channel, 0),
            press.pitch,
            press.velocity,
            onset,
            clock.between(press.start, _sustained(press.end, pedals[press.channel])),
        )
        for press, onset in zip(presses, onsets, strict=True)
    ]


def _parse(path: Path) -> mido.MidiFile:
    data = files.check_file(path, MAX_FILE_BYTES).read_bytes()
    if data[:4] == b"RIFF" and data[8:16] == b"RMIDdata":  # Windows' wrapper round a standard file
        data = data[20:]
    if data[:4] != b"MThd":
        raise InputError(f"{path}: is not a MIDI file; it does not begin with MThd")
    try:
        midi = mido.MidiFile(file=io.BytesIO(data))
    except Exception as error:  # mido has no base class for its errors, and some are plain `Exception`s.
        cause = "it ends too soon" if isinstance(error, EOFError) else error
        raise InputError(f"{path}: the MIDI file is damaged ({cause}); export it again") from None
    if midi.ticks_per_beat <= 0:
        raise InputError(f"{path}: is not timed in ticks per beat; export it again without SMPTE timing")
    return midi


def _timed(track: mido.MidiTrack) -> Iterator[_Event]:
    tick = 0
    for message in track:
        tick += message.time
        yield tick, message


def _presses(track: Iterable[_Event]) -> Iterator[_Press]:
    """A track's notes, in the order in which they end."""
    held: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for tick, message in track:
        if message.type == "note_on" and message.velocity:
            held[message.channel, message.note].append((tick, message.velocity))
        elif message.type in ("note_on", "note_off"):
            key = (message.channel, message.note)
            ended = [_Press(*key, velocity, start, tick) for start, velocity in held[key] if start < tick]
            # A key struck again on this very tick sounds on, if the release belongs to an earlier stroke.
            held[key] = held[key][len(ended) :] if ended else []
            yield from ended


def _pedal_intervals(events: Iterable[_Event], last_tick: int) -> dict[int, list[tuple[int, int]]]:
    intervals, down = defaultdict(list), dict[int, int]()
    for tick, message in events:
        if message.type == "control_change" and message.control == _SUSTAIN:
            if message.value >= _PEDAL_DOWN:
                down.setdefault(message.channel, tick)
            elif message.channel in down:
                intervals[message.channel].append((down.pop(message.channel), tick))
    for channel, tick in down.items():
        intervals[channel].append((tick, last_tick))
    return intervals


def _sustained(end: int, intervals: Sequence[tuple[int, int]]) -> int:
    earlier = bisect.bisect_left(intervals, end, key=lambda interval: interval[0])
    return max(end, intervals[earlier - 1][1]) if earlier else end


class _Clock:
    """Spans of ticks in milliseconds, as `ariautils` measures them, since Aria learned from its figures.

    It adds the pieces under each tempo in order, in float seconds, and departs from the MIDI standard in
    three ways. The first tempo also holds before its own tick. If that is the only tempo, a span that ends
    by that tick is empty. A span that starts after the last change is measured back to that change under
    the tempo before it, and forward from there under the last one.
    """

    def __init__(self, tempos: Sequence[tuple[int, int]], ticks_per_beat: int) -> None:
        tempos = tempos or [(0, _DEFAULT_TEMPO)]
        self.first, *self.changes = (tick for tick, _ in tempos)
        self.tick_seconds = [tempo * 1e-6 / ticks_per_beat for _, tempo in tempos]

    def since(self, start: int, ends: Iterable[int]) -> Iterator[int]:
        """The span from `start` to each of the ascending `ends`."""
        piece, seconds = bisect.bisect_left(self.changes, start, hi=max(len(self.changes) - 1, 0)), 0.0
        for end in ends:
            while piece < len(self.changes) and self.changes[piece] <= end:
                seconds += (self.changes[piece] - start) * self.tick_seconds[piece]
                start, piece = self.changes[piece], piece + 1
            rest = (end - start) * self.tick_seconds[piece] if self.changes or end > self.first else 0.0
            yield round((seconds + rest) * 1e3)

    def between(self, start: int, end: int) -> int:
        return next(self.since(start, [end]))

    def mistimes(self, start: int) -> bool:
        """Whether a note that starts here gets another length than a player would give it."""
        if not self.changes:
            return start < self.first
        return start > self.changes[-1] and self.tick_seconds[-1] != self.tick_seconds[-2]


def write_notes(notes: Iterable[Note], path: Path) -> None:
    """Writes a file with one channel for each program. A key struck again ends the note that it held."""
    free = (channel for channel in range(16) if channel != DRUM_CHANNEL)
    channels: dict[int | None, int] = {None: DRUM_CHANNEL}
    track = mido.MidiTrack([mido.MetaMessage("set_tempo", tempo=_DEFAULT_TEMPO)])
    events, next_stroke = [], dict[tuple[int, int], int]()
    for note in sorted(notes, key=lambda note: (note.onset_ms, note.duration_ms), reverse=True):
        if note.program not in channels:
            channels[note.program] = next(free)
            track.append(mido.Message("program_change", channel=channels[note.program], program=note.program))
        key = (channels[note.program], note.pitch)
        end = note.onset_ms + note.duration_ms
        end = min(end, next_stroke.get(key, end))
        if end > note.onset_ms:  # Otherwise a longer stroke of this key begins at the same time.
            events += [(note.onset_ms, note.velocity, key), (end, 0, key)]
            next_stroke[key] = note.onset_ms
    now = 0
    for time, velocity, (channel, pitch) in sorted(events):
        kind = "note_on" if velocity else "note_off"
        track.append(mido.Message(kind, channel=channel, note=pitch, velocity=velocity, time=time - now))
        now = time
    data = io.BytesIO()
    mido.MidiFile(type=0, ticks_per_beat=_TICKS_PER_BEAT, tracks=[track]).save(file=data)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        output.write_whole(path, data.getvalue())
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}); choose another place") from None
