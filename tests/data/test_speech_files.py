import re
import unicodedata
from pathlib import Path

import av
import numpy as np
import pytest

from samebits import DataOptions, InputError
from samebits.data import read_audio
from samebits.data.bad_rows import BadRows
from samebits.data.error_rate import word_error_rate
from samebits.data.listings import read_listing
from samebits.data.mel import spec_augment
from samebits.data.speech import read_recordings
from samebits.tasks.setup import task_for
from tests.whispers import tiny_whisper, write_wav


def tone(rate):
    return (0.4 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)).astype(np.float32)


def encode(path, codec, rate=48000, layout="mono", seconds=1):
    samples = np.tile(tone(rate), (av.AudioLayout(layout).nb_channels, seconds))
    frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout=layout)
    frame.sample_rate = rate
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.wav", "pcm_u8", 8000, "mono"),
        ("a.wav", "pcm_s16le", 11025, "stereo"),
        ("a.WAV", "pcm_s24le", 44100, "stereo"),
        ("a.wav", "pcm_s32le", 96000, "5.1"),
        ("a.wav", "pcm_f32le", 22050, "mono"),
        ("a.wav", "pcm_mulaw", 8000, "mono"),
        ("é ü.flac", "flac", 48000, "stereo"),
        ("a.mp3", "libmp3lame", 44100, "stereo"),
        ("a.m4a", "aac", 44100, "stereo"),
        ("a.ogg", "libopus", 48000, "mono"),
        ("a.Opus", "libopus", 24000, "mono"),
        ("a.webm", "libopus", 48000, "stereo"),
    ],
)
def test_any_format_gives_the_same_tone(tmp_path, name, codec, rate, layout):
    audio = read_audio(encode(tmp_path / name, codec, rate, layout))
    assert [clip.stop for clip in read_recordings(tmp_path, BadRows())] == [len(audio)]
    assert abs(len(audio) - 16_000) < 800  # Lossy codecs pad.
    spectrum = np.abs(np.fft.rfft(audio[4000:12000])) / 4000
    assert spectrum.argmax() == 220
    assert spectrum.max() == pytest.approx(0.4, rel=0.05)
    assert np.array_equal(read_audio(tmp_path / name, 5000, 7001), audio[5000:7001])


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.wav", "pcm_s16le"),
        ("a.aiff", "pcm_s16be"),
        ("a.flac", "flac"),
        ("a.mp3", "libmp3lame"),
        ("a.m4a", "aac"),
        ("a.ogg", "libopus"),
        ("a.webm", "libopus"),
    ],
)
def test_a_truncated_recording_is_a_bad_row(tmp_path, name, codec):
    data = encode(path := tmp_path / name, codec, seconds=3).read_bytes()
    path.write_bytes(data[: len(data) * 2 // 3])
    assert read_recordings(path, bad_rows := BadRows()) == []
    assert re.search(f"{name}: is (truncated|damaged)", bad_rows.messages[0])


def test_a_wav_that_was_written_to_a_pipe_is_whole(tmp_path):
    data = write_wav(path := tmp_path / "a.wav", tone(16_000)).read_bytes()
    path.write_bytes(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    assert [clip.seconds for clip in read_recordings(path, BadRows())] == [1]


def test_a_long_recording_is_split_but_never_against_its_transcript(tmp_path):
    write_wav(tmp_path / "long.wav", np.tile(tone(16_000), 5))
    (listing := tmp_path / "m.csv").write_text("path,text\nlong.wav,a ferry\n")
    task = task_for(tiny_whisper(), None, DataOptions())
    pieces = task.read(listing).examples
    assert [round(piece.seconds, 2) for piece in pieces] == [1.67] * 3
    with pytest.raises(InputError, match=r"m\.csv, line 2: is 5\.0 s long, and a transcript cannot be split"):
        task.read(listing, need_labels=True)


@pytest.fixture
def folder(tmp_path):
    for name in ("a", "b é"):
        write_wav(tmp_path / f"{name}.wav", tone(16_000))
    return tmp_path


FIRST, SECOND = '"Go", he said; now', "Ça va"
LISTINGS = {
    "m.jsonl": '{"audio": "a.wav", "text": "\\"Go\\", he said; now"}\n\n'
    '{"audio": "b é.wav", "text": "Ça va"}\n',
    "nemo.json": '{"audio_filepath": "a.wav", "duration": 1, "text": "\\"Go\\", he said; now"}\n'
    '{"audio_filepath": ".\\\\b é.wav", "duration": 1, "text": "Ça va"}',
    "voice.tsv": f"client_id\tpath\tsentence\tage\n1\ta.wav\t{FIRST}\t\n2\tb é.wav\t{SECOND}\t\n",
    "excel.txt": 'File\tText\na.wav\t"""Go"", he said; now"\nb é.wav\tÇa va\n',
    "hub.csv": 'file_name,transcription\na.wav,"""Go"", he said; now"\nb é.wav,Ça va\n',
    "excel.csv": 'Recordings;\n;\nFile Name;TEXT\na.wav;"""Go"", he said; now"\n;\nb é.wav; Ça  va\n',
    "lj.csv": f"a|{FIRST.upper()}|{FIRST}\nb é|{SECOND}\n",
    "1.trans.txt": f"a {FIRST}\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", LISTINGS)
def test_every_listing_gives_the_same_entries(folder, name, encoding):
    text = (
        LISTINGS[name]
        if encoding == "utf-8"
        else unicodedata.normalize("NFD", LISTINGS[name]).replace("\n", "\r\n")
    )
    (folder / name).write_bytes(text.encode(encoding))
    bad_rows = BadRows()
    entries = [(entry.path.name, entry.text) for entry in read_listing(folder / name, bad_rows)]
    assert bad_rows.messages == []
    assert entries == [("a.wav", FIRST), ("b é.wav", SECOND)][: 1 if "trans" in name else 2]


@pytest.mark.parametrize(
    ("clips", "text", "expected"),
    [
        ("clips", 'client_id\tpath\tsentence\n1\ta.wav\t"Go\n2\ta.wav\tnow"\n', ['"Go', 'now"']),
        ("clips", 'client_id\tpath\tsentence\n1\ta.wav\t"Go, now"\n', ['"Go, now"']),
        ("clips", 'client_id\tpath\tsentence\tage\n1\ta.wav\t"Go\tnow"\t\n', ["Go now"]),
        (".", 'path\ttext\na.wav\t"Go\nnow"\na.wav\tso\n', ["Go now", "so"]),
        (".", 'path\ttext\na.wav\t"Go, now"\n', ["Go, now"]),
        (".", "sep=;\nPath;Text;Offset\na.WAV;Go;0,5\n", ["Go"]),
        ("wavs", 'My recordings\na|"Go|"Go\na|2|two\n', ['"Go', "two"]),
    ],
)
def test_quotes_and_audio_folders_follow_the_corpus(tmp_path, monkeypatch, clips, text, expected):
    (tmp_path / "corpus" / clips).mkdir(parents=True)
    (tmp_path / "corpus" / clips / "a.wav").touch()
    (tmp_path / "corpus" / "listing.txt").write_text(text)
    monkeypatch.chdir(tmp_path)
    entries = read_listing(Path("corpus/listing.txt"), bad_rows := BadRows())
    assert bad_rows.messages == []
    assert [(entry.path, entry.text) for entry in entries] == [
        (Path("corpus", clips, "a.wav"), text) for text in expected
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'path,text\na.wav,"Go\na.WAV,now"\n', "line 2: a quote is left open"),
        (b"path\ttext\toffset\na.wav\tGo\t1,234\n", "line 2: offset is '1,234', not a number of seconds"),
        (b"path,text\na.wav,caf\xe9\n", "line 2: is not UTF-8"),
        (b"path,text\na.wav,Go\0\n", "line 2: has a NUL byte"),
        (b"path,text,Text\na.wav,a,b\n", "has two columns named 'text'"),
        (b"a.wav,Go\n", "has no header row"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_line(folder, text, message):
    (folder / "m.csv").write_bytes(text)
    with pytest.raises(InputError, match=f"m.csv.*{message}"):
        read_listing(folder / "m.csv", bad_rows := BadRows())
        bad_rows.report(skip=False)


def test_a_folder_of_audio_has_no_transcripts_and_a_listing_leaves_nothing_out(folder):
    assert [(entry.path.stem, entry.text) for entry in read_listing(folder, BadRows())] == [
        ("a", None),
        ("b é", None),
    ]
    (folder / "metadata.csv").write_text("file_name,text\na.wav,one\n")
    bad_rows = BadRows()
    assert [entry.text for entry in read_listing(folder, bad_rows)] == ["one"]
    assert "b é.wav: is in no listing" in bad_rows.messages[0]


def test_all_bad_rows_are_reported_together_or_counted(folder):
    (folder / "junk.wav").write_text("not audio at all")
    (folder / "empty.wav").touch()
    (folder / "lfs.wav").write_text("version https://git-lfs.github.com/spec/v1\n")
    rows = [
        "a.wav,fine,",
        "gone.wav,x,",
        "junk.wav,x,",
        "empty.wav,x,",
        "lfs.wav,x,",
        "a.wav,one, two,3",
        "a.wav,x,7",
    ]
    (folder / "m.csv").write_text("\n".join(["path,text,offset", *rows]))
    bad_rows = BadRows()
    assert [clip.text for clip in read_recordings(folder / "m.csv", bad_rows)] == ["fine"]
    with pytest.raises(InputError, match="6 bad rows") as raised:
        bad_rows.report(skip=False)
    causes = ["no such file", "not audio", "empty", "Git LFS", "in quotes", "ends at 1.00 s"]
    for line, cause in enumerate(causes, start=3):
        assert any(f"m.csv, line {line}:" in row and cause in row for row in str(raised.value).splitlines())
    assert bad_rows.report(skip=True) == 6


def test_an_offset_selects_part_of_a_file_and_pieces_cover_it(folder):
    (folder / "m.json").write_text(
        '{"audio_filepath": "a.wav", "offset": 0.25, "duration": 0.5, "text": "x"}'
    )
    (clip,) = read_recordings(folder / "m.json", BadRows())
    pieces = clip.split(3000)
    assert [piece.continues for piece in pieces] == [False, True, True]
    assert np.array_equal(
        np.concatenate([piece.audio() for piece in pieces]), read_audio(folder / "a.wav")[4000:12000]
    )


def test_word_errors_ignore_case_and_punctuation_and_pool_over_the_set():
    assert (
        word_error_rate(["IT'S A WELL KNOWN CAT", "NO"], ["'It\u2019s a well-known hat!'", "no, no"]) == 2 / 6
    )


def test_spec_augment_masks_only_the_speech_and_follows_its_seed():
    features = np.random.default_rng(0).normal(size=(300, 80)).astype(np.float32)
    masked, again, other = (spec_augment(features, 200, np.random.default_rng(seed)) for seed in (1, 1, 2))
    assert np.array_equal(masked, again)
    assert not np.array_equal(masked, other)
    assert np.array_equal(masked[200:], features[200:])
    assert 0 < (masked != features)[:200].mean() < 0.45


def test_an_empty_cell_is_a_missing_transcript(folder):
    (folder / "m.csv").write_text("path,text\na.wav,\na.wav\na.wav,one\n")
    assert [entry.text for entry in read_listing(folder / "m.csv", BadRows())] == [None, None, "one"]


def test_tags_in_a_windows_code_page_do_no_harm(tmp_path):
    write_wav(plain := tmp_path / "plain.wav", np.sin(np.arange(4000) / 9) / 2)
    tags = b"INFOINAM\x06\0\0\0Caf\xe9\0\0"
    body = plain.read_bytes()[8:] + b"LIST" + len(tags).to_bytes(4, "little") + tags
    (tagged := tmp_path / "tagged.wav").write_bytes(b"RIFF" + len(body).to_bytes(4, "little") + body)
    np.testing.assert_array_equal(read_audio(tagged), read_audio(plain))
