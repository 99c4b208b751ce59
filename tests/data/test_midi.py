import json

import mido
import numpy as np
import pytest
from mido import Message, MetaMessage

from samebits import InputError
from samebits.data.midi import (
    END,
    NEXT_SEGMENT,
    START,
    UNKNOWN,
    allowed_next,
    midi_sequence,
    tokenize_midi,
    write_midi,
)
from samebits.data.text import read_windows


def on(pitch, velocity=60, channel=0):
    return Message("note_on", note=pitch, velocity=velocity, channel=channel)


def off(pitch, channel=0):
    return Message("note_off", note=pitch, channel=channel)


def pedal(value, channel=0):
    return Message("control_change", control=64, value=value, channel=channel)


def program(number, channel):
    return Message("program_change", program=number, channel=channel)


def tempo(microseconds):
    return MetaMessage("set_tempo", tempo=microseconds)


def note(pitch, onset, duration, velocity=60, instrument=0):
    return [39 + 1664 * instrument + 13 * pitch + velocity // 10, 17227 + onset // 10, 16726 + duration // 10]


@pytest.fixture
def save(tmp_path):
    def save(*tracks):
        """Tracks of (tick, message). A tick is a millisecond at the default tempo."""
        file = mido.MidiFile(ticks_per_beat=500)
        for events in tracks:
            deltas = np.diff([0, *(tick for tick, _ in events)]).tolist()
            file.tracks.append([m.copy(time=delta) for (_, m), delta in zip(events, deltas, strict=True)])
        file.save(tmp_path / "piece.mid")
        return tmp_path / "piece.mid"

    return save


def test_real_files_give_eleutherais_ids(shared):
    expected = json.loads((shared / "reference/aria-tokens.json").read_text())
    assert len(expected) == 6
    for name, ids in expected.items():
        assert tokenize_midi(shared / "data/midi" / name) == ids, name


RULES = {
    "leading silence goes, and each five seconds passed gives a <T>": (
        [[(700, on(60)), (900, off(60)), (11_700, on(62)), (19_000, on(62, 0))]],
        [*note(60, 0, 200), NEXT_SEGMENT, NEXT_SEGMENT, *note(62, 1000, 5000)],
    ),
    "an onset just short of a segment stays in its own": (
        [[(0, on(60, 1)), (1, off(60)), (4999, on(61, 127)), (5100, off(61))]],
        [*note(60, 0, 10, 10), *note(61, 4990, 100, 120)],
    ),
    "one release ends every earlier stroke": (
        [[(0, on(60)), (100, on(60)), (300, off(60)), (400, off(60))]],
        [*note(60, 0, 300), *note(60, 100, 200)],
    ),
    "a stroke on the tick of a release lasts only if another ends": (
        [
            [
                (0, on(60)),
                (100, on(60)),
                (100, off(60)),
                (200, on(61)),
                (200, off(61)),
                (300, off(60)),
                (300, off(61)),
            ]
        ],
        [*note(60, 0, 100), *note(60, 100, 200)],
    ),
    "chords go by track, then by the order of release": (
        [[(0, on(60)), (0, on(64)), (200, off(64)), (300, off(60))], [(0, on(50)), (100, off(50))]],
        [*note(64, 0, 200), *note(60, 0, 300), *note(50, 0, 100)],
    ),
    "the pedal of the same channel holds notes that end strictly inside it": (
        [
            [
                (0, on(60)),
                (0, on(61)),
                (0, on(62, channel=1)),
                (100, off(60)),
                (200, off(61)),
                (200, off(62, 1)),
            ],
            [(100, pedal(64)), (150, pedal(127)), (500, pedal(63))],
        ],
        [*note(60, 0, 100), *note(61, 0, 500), *note(62, 0, 200)],
    ),
    "a pedal never released lasts to the end of the last note to start": (
        [
            [
                (0, pedal(127)),
                (0, on(60)),
                (0, on(61)),
                (100, off(60)),
                (200, on(62)),
                (400, off(62)),
                (900, off(61)),
            ]
        ],
        [*note(60, 0, 400), *note(61, 0, 900), *note(62, 200, 200)],
    ),
    "a span is summed over tempos": (
        [
            [(0, tempo(500_000)), (100, tempo(1_000_000)), (900, tempo(250_000))],
            [(0, on(60)), (1100, off(60))],
        ],
        [*note(60, 0, 100 + 1600 + 100)],
    ),
    "a note after the last tempo change is measured through that change": (
        [
            [
                (0, tempo(500_000)),
                (0, on(60)),
                (100, off(60)),
                (100, tempo(1_000_000)),
                (300, on(61)),
                (400, off(61)),
            ]
        ],
        [*note(60, 0, 100), *note(61, 500, -200 + 600)],
    ),
    "the last program names the instrument, and one that Aria lacks removes its channel": (
        [
            [(0, on(70, channel=2)), (50, off(70, 2)), (100, on(60, channel=1)), (200, off(60, 1))],
            [(0, program(0, 1)), (0, program(9, 2)), (300, program(41, 1)), (300, program(0, 2))],
        ],
        note(60, 0, 100, instrument=4),
    ),
    "drums are pairs": (
        [
            [
                (0, program(120, 9)),
                (0, on(36, channel=9)),
                (10, off(36, 9)),
                (20, on(90, channel=9)),
                (30, off(90, 9)),
            ]
        ],
        [16680, 17227, UNKNOWN, 17229],
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_rules(save, rule):
    tracks, expected = RULES[rule]
    assert tokenize_midi(save(*tracks)) == [START, *expected, END]


def test_ties_follow_the_binary_search(save):
    events = [e for n in range(11) for e in ((10 * n, on(0, 15 + 10 * n)), (10 * n + 5, off(0)))]
    velocities = [10 * (i - 39) for i in tokenize_midi(save(events))[1:-1:3]]
    assert velocities == [20, 20, 40, 40, 60, 60, 70, 90, 90, 110, 110]


def test_a_file_that_the_tokenizer_mostly_mistimes_gets_a_warning(save, caplog):
    tokenize_midi(save([(0, tempo(500_000)), (0, tempo(600_000)), (100, on(60)), (200, off(60))]))
    assert "piece.mid: Aria's tokenizer mistimes 1 of its 1 notes" in caplog.text


@pytest.mark.parametrize("tempos", [[(0, 500_000), (100, 1_000_000)], [(100, 1_000_000)]])
def test_training_times_such_a_file_as_a_player_does(tempos, save, caplog):
    notes = [(0, on(60)), (50, off(60)), (300, on(61)), (400, off(61))]
    path = save([(tick, tempo(value)) for tick, value in tempos], notes)
    assert midi_sequence(path)[1:] == [START, *note(60, 0, 50), *note(61, 500, 200), END]
    assert not caplog.text


def test_a_run_of_an_earlier_version_keeps_the_tokenizers_timing(save):
    path = save([(100, tempo(1_000_000))], [(0, on(60)), (50, off(60)), (300, on(61)), (400, off(61))])
    (window,) = read_windows(path, 64, 20_000, None, earlier_rules=True).windows
    assert (
        window["ids"][window["segments"] != 0].tolist()[1:] == tokenize_midi(path) != midi_sequence(path)[1:]
    )


def test_written_files_play_the_notes(tmp_path):
    ids = [START, *note(60, 0, 500), 16680, 17237, NEXT_SEGMENT, *note(64, 20, 30, 90, instrument=8), END]
    assert write_midi([*ids, *note(1, 0, 10)], tmp_path / "out.mid") == 3
    now, strokes = 0, []
    for message in mido.MidiFile(tmp_path / "out.mid"):
        now += message.time
        if message.type == "note_on":
            strokes.append((round(now * 1000), message.note, message.velocity, message.channel == 9))
    assert strokes == [(0, 60, 60, False), (100, 36, 60, True), (5020, 64, 90, False)]
    assert midi_sequence(tmp_path / "out.mid") == [6, 14, 16, *ids]


def test_a_key_struck_again_ends_the_note_that_it_held(tmp_path):
    write_midi([START, *note(60, 0, 500), *note(60, 200, 100), *note(60, 200, 400)], tmp_path / "out.mid")
    assert tokenize_midi(tmp_path / "out.mid") == [START, *note(60, 0, 200), *note(60, 200, 400), END]


def test_any_ids_give_a_file_and_allowed_ids_give_only_whole_notes(tmp_path):
    rng = np.random.default_rng(0)
    write_midi(
        rng.choice([NEXT_SEGMENT, 39, 500, 16680, 16726, 16800, 17227, 17728], 2000), tmp_path / "a.mid"
    )
    assert mido.MidiFile(tmp_path / "a.mid").length > 0
    ids = [START]
    for _ in range(300):
        ids.append(int(rng.choice(np.flatnonzero(allowed_next(ids) & (np.arange(17727) > 5)))))
    started = sum(39 <= i < 16726 for i in ids[:-2])
    assert started <= write_midi(ids, tmp_path / "b.mid") <= started + 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "the file is empty"),
        (lambda data: b"<html></html>", "is not a MIDI file"),
        (lambda data: data[:10], "the MIDI file is damaged"),
        (lambda data: data[:-5], r"the MIDI file is damaged \(it ends too soon\)"),
        (lambda data: data.replace(b"\x90\x3c", b"\x90\xfc"), "the MIDI file is damaged"),
        (lambda data: data[:12] + b"\xe7\x28" + data[14:], "is not timed in ticks per beat"),
        (lambda data: data.replace(b"\x90\x3c", b"\xa0\x3c"), "has no notes"),
    ],
)
def test_a_damaged_file_is_named(save, change, message):
    path = save([(0, on(60)), (100, off(60))])
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=rf"piece\.mid: {message}"):
        tokenize_midi(path)


def test_a_file_in_a_riff_wrapper_is_read(save):
    path = save([(0, on(60)), (100, off(60))])
    path.write_bytes(b"RIFF\0\0\0\0RMIDdata\0\0\0\0" + path.read_bytes())
    assert tokenize_midi(path) == [START, *note(60, 0, 100), END]
