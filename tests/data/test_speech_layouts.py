"""What a listing or a folder says about its recordings is honoured, or refused by name."""

import json
import time
import tracemalloc

import numpy as np
import pyarrow
import pytest
import soundfile
from pyarrow import parquet

from samebits import InputError
from samebits.data import read_audio
from samebits.data.bad_rows import BadRows
from samebits.data.speech import read_recordings
from tests.whispers import write_wav


def write(folder, files):
    """A name that ends in `.wav` gets two seconds of sound."""
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_wav(path, np.full(32_000, 0.1)) if name.endswith(".wav") else path.write_text(text)
    return folder


def read(source):
    clips = read_recordings(source, bad_rows := BadRows())
    bad_rows.report(skip=False)
    return [(clip.start / 16_000, clip.stop / 16_000, clip.text) for clip in clips]


def read_row(folder, fields):
    return read(
        write(folder, {"a.wav": "", "m.jsonl": json.dumps({"audio": "a.wav", "text": "b", **fields})})
        / "m.jsonl"
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"start": 0.5, "end": 1.5},
        {"audio": {"path": "a.wav", "start_time": 0.5, "end_time": 1.5}, "duration": 1},
        {"Offset (s)": "0,5", "Duration (s)": 1},
        {"begin_time": "00:00:00.500", "stop": "0:01,5"},
        {"start_ms": 500, "end_ms": 1500},
        {"start_sample": 4000, "end_sample": 12_000, "sampling_rate": 8000},
    ],
)
def test_a_segment_under_any_of_its_names(fields, tmp_path, caplog):
    assert read_row(tmp_path, fields) == [(0.5, 1.5, "b")]
    assert not caplog.text


def test_a_file_that_is_already_its_segment_is_read_whole(tmp_path):
    assert read_row(tmp_path, {"begin_time": 731.2, "end_time": 733.2}) == [(0, 2, "b")]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"start": 8000, "stop": 24_000}, "start and end, which are read as seconds"),
        ({"start": 1.5, "end": 0.5}, "its start is 1.5, its end 0.5"),
        ({"start": 0.5, "end": 1.5, "duration": 2}, "and its duration is 2"),
        ({"offset": 0.5, "start": 1}, "start is 1, and another column"),
        ({"start_frame": 12}, "startframe is not in seconds"),
    ],
)
def test_times_that_make_no_sense_are_refused(fields, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_row(tmp_path, fields)


def test_unused_columns_are_named_once_and_an_odd_one_is_questioned(tmp_path, caplog):
    table = "path,text,Speaker ID,words\na.wav,id-1,7,one\na.wav,id-2,8,two\n"
    read(write(tmp_path, {"a.wav": "", "m.csv": table}) / "m.csv")
    assert caplog.messages == [
        "These columns of the data are not used: Speaker ID, words.",
        "The column that is read as the text holds ids, such as 'id-1': is it the right one?",
    ]
    with pytest.raises(InputError, match=r"holds file names, such as 'a\.txt'; put the text itself there"):
        read(write(tmp_path, {"n.csv": "path,text\na.wav,a.txt\n"}) / "n.csv")


SUBTITLES = (
    "1\n00:00:00,000 --> 00:00:00,500\n<i>one</i>\n\n2\n00:00:01,000 --> 00:00:02,000\ntwo &amp;\nthree\n"
)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"wav.scp": "r a.wav\n", "text": "r one two\n"}, [(0, 2, "one two")]),
        (
            {
                "data/x/wav.scp": "r a.wav",
                "data/x/text": "u one\nv two",
                "data/x/segments": "u r 0 0.5\nv r 1 -1",
            },
            [(0, 0.5, "one"), (1, 2, "two")],
        ),
        ({"a.TXT": "one\ntwo\n", "b.wav": ""}, [(0, 2, "one two"), (0, 2, None)]),
        ({"a.srt": SUBTITLES}, [(0, 0.5, "one"), (1, 2, "two & three")]),
        ({"a.vtt": "WEBVTT\n\n00:01.000 --> 00:02.000 align:start\n<v Al>one"}, [(1, 2, "one")]),
        ({"metadata.csv.txt": "path;text;offset;duration\na.wav;one;0,250;1,125\n"}, [(0.25, 1.375, "one")]),
    ],
)
def test_transcripts_beside_the_recordings_are_read(files, expected, tmp_path):
    assert read(write(tmp_path, {"a.wav": "", **files})) == expected


def test_metadata_in_parquet_is_read(tmp_path):
    table = pyarrow.table({"file_name": ["a.wav"], "transcription": ["one"]})
    parquet.write_table(table, write(tmp_path, {"a.wav": ""}) / "metadata.parquet")
    assert read(tmp_path) == [(0, 2, "one")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train/a.wav": "", "test/b.wav": "", "c.wav": ""}, "has the splits test, train"),
        ({"dev-clean/1/a.wav": "", "test-other/2/b.wav": ""}, "has the splits dev, test"),
        ({"wav.scp": "r sox a.flac -t wav - |"}, "commands are not run"),
        (
            {"a.wav": "", "wav.scp": "r a.wav", "text": "r one\ns two"},
            "text, line 2: its utterance has no recording",
        ),
        ({"a.wav": "", "a.txt": "0 46797 She had"}, "begins with two times"),
        ({"a.wav": "", "a.srt": SUBTITLES.replace("\n\n", "\n")}, "a.srt, line 2: expected two times"),
        (
            {"a.wav": "", "metadata.csv": 'id,path,text\n1,a.wav,"Hello he said\n2,a.wav,two\n'},
            "line 2: a quote is left open",
        ),
        ({"a.wav": "", "metadata.csv": 'text;file\n"Hello;a\ntwo;a\n'}, "a quote is left open"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path, files))


def test_recordings_that_are_called_train_and_test_are_no_splits(tmp_path):
    assert len(read(write(tmp_path, {"train.wav": "", "test.wav": ""}))) == 2


@pytest.mark.parametrize(
    ("name", "message"), [("all.tar.gz", "is an archive"), ("all.bin", "has a NUL byte")]
)
def test_a_large_file_of_another_kind_is_not_read_whole(name, message, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.write(b"text, and then zeros")
        file.truncate(2 << 30)
    tracemalloc.start()
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 24


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 16_000), ("a.wav", 44_100), ("a.flac", 22_050)])
def test_a_late_span_has_the_samples_of_the_whole(name, rate, tmp_path):
    soundfile.write(tmp_path / name, np.random.default_rng(0).uniform(-0.5, 0.5, (12 * rate, 2)), rate)
    whole = read_audio(tmp_path / name)
    for start, stop in ((64_000, 70_000), (112_345, 150_001), (180_000, None), (400_000, None)):
        np.testing.assert_array_equal(read_audio(tmp_path / name, start, stop), whole[start:stop])


def test_a_late_span_costs_no_more_than_an_early_one(tmp_path):
    path = write_wav(tmp_path / "a.wav", np.zeros(30 * 60 * 16_000, np.float32))

    def seconds(start):
        before = time.process_time()
        read_audio(path, start, start + 160_000)
        return time.process_time() - before

    early, late = (min(seconds(start) for _ in range(5)) for start in (0, 29 * 60 * 16_000))
    assert late < 4 * early


@pytest.mark.parametrize(
    ("rows", "texts"),
    [
        (["Go on.|0", "Stop there.|1"], ["Go on.", "Stop there."]),
        (["p225|Go on.", "p226|Stop there."], ["Go on.", "Stop there."]),
        (["Go on, then.|anna", "Stop there.|anna"], ["Go on, then.", "Stop there."]),
        (
            ["Mr. Ng, in 1984.|Mister Ng, in nineteen eighty-four.", "Go.|Go."],
            ["Mister Ng, in nineteen eighty-four.", "Go."],
        ),
    ],
)
def test_the_transcript_is_found_among_three_unnamed_columns(rows, texts, tmp_path):
    write(tmp_path, {"a.wav": "", "m.csv": "".join(f"a|{row}\n" for row in rows)})
    assert [text for *_, text in read(tmp_path / "m.csv")] == texts


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ("a|Go on.|Weiter so.\na|Stop there.|Halt.", "either of two columns could be the transcript"),
        ("a|yes|anna\na|yes|bert", "either of two columns could be the transcript"),
        ("a|Go on.\na|Stop there | and wait.", "line 2: has a cell more"),
        ("a|7|Go on.\na|8|Stop.\na|9", "line 3: lacks a cell"),
        ("path,text,transcription\na,Weiter so.,Go on.", "line 2: `text` and `transcription` differ"),
    ],
)
def test_a_column_that_could_be_the_transcript_too_is_refused(listing, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path, {"a.wav": "", "m.csv": listing}) / "m.csv")
