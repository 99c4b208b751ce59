"""Rows in memory, and the tables that `datasets` and pyarrow write, read as the same JSON Lines do."""

import json

import datasets
import grain
import numpy as np
import pyarrow
import pytest
from pyarrow import feather, parquet
from scipy import signal

from samebits import InputError
from samebits.data import read_audio
from samebits.data.bad_rows import BadRows
from samebits.data.rows import as_source
from samebits.data.speech import read_recordings
from samebits.data.text import read_windows
from tests.data.text_samples import VOCAB, make_codec, prose, turns, write_rows

TEXTS = [{"text": prose(20, seed)} for seed in range(6)]
CHATS = [{"messages": turns(prose(5, seed), prose(7, seed + 1))} for seed in range(6)]
IDS = [{"input_ids": list(range(seed, seed + 9))} for seed in range(6)]


def saved(data, folder):
    data.save_to_disk(folder, num_shards=2)
    return folder


def shards(data, folder):
    for index in range(2):
        data.shard(2, index, contiguous=True).to_parquet(
            folder / "data" / f"train-0000{index}-of-00002.parquet"
        )
    return folder


def arrow_file(data, folder):
    feather.write_feather(data.data.table, folder / "rows.arrow")
    return folder / "rows.arrow"


FORMS = {
    "a data set": lambda data, folder: data,
    "a list": lambda data, folder: data.to_list(),
    "Grain": lambda data, folder: grain.MapDataset.source(data.to_list()),
    "saved": saved,
    "one saved split": lambda data, folder: datasets.DatasetDict(train=data).save_to_disk(folder) or folder,
    "Parquet shards": shards,
    "an Arrow file": arrow_file,
}


def windows(data):
    return read_windows(
        as_source(data), 32, VOCAB, make_codec, limit=None, skip_bad_rows=False
    ).windows.fingerprint


def recordings(data):
    found = read_recordings(as_source(data), bad_rows := BadRows(), None)
    bad_rows.report(skip=False)
    return found


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [TEXTS, CHATS, IDS], ids=["texts", "chats", "ids"])
def test_text(rows, form, tmp_path):
    data = FORMS[form](datasets.Dataset.from_list(rows), tmp_path)
    assert windows(data) == windows(write_rows(tmp_path.with_suffix(".jsonl"), rows))


def test_rows_of_several_kinds_in_one_table_and_arrays_of_ids(tmp_path):
    rows = [*TEXTS, *CHATS]
    table = pyarrow.Table.from_pylist([{"text": None, "messages": None} | row for row in rows])
    parquet.write_table(table, tmp_path / "a.parquet")
    assert windows(tmp_path / "a.parquet") == windows(write_rows(tmp_path / "a.jsonl", rows))
    ids = np.array([row["input_ids"] for row in IDS])
    assert windows(ids) == windows(list(ids)) == windows(datasets.Dataset.from_list(IDS).with_format("numpy"))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("cell", ["bytes", "path", "array"])
def test_speech(speech, cell, form, tmp_path):
    def audio(path):
        samples = {"array": read_audio(path).tolist(), "sampling_rate": 16_000}
        return {
            "bytes": {"bytes": path.read_bytes(), "path": "gone.wav"},
            "path": str(path),
            "array": samples,
        }[cell]

    rows = [json.loads(line) for line in speech.read_text().splitlines()][:2]
    data = datasets.Dataset.from_list([row | {"audio": audio(speech.parent / row["audio"])} for row in rows])
    found = recordings(FORMS[form](data, tmp_path))
    for ours, wanted in zip(found, recordings(speech)[:2], strict=True):
        assert ours.text == wanted.text
        np.testing.assert_array_equal(ours.audio(), wanted.audio())


def test_an_audio_column_of_datasets_is_read_without_its_decoder(speech):
    data = datasets.Dataset.from_list(
        [{"audio": {"bytes": (speech.parent / "0.wav").read_bytes(), "path": None}}]
    )
    (clip,) = recordings(data.cast_column("audio", datasets.Audio()))
    np.testing.assert_array_equal(clip.audio(), recordings(speech)[0].audio())


def test_samples_of_another_rate_are_resampled(speech):
    wanted = recordings(speech)[0].audio()
    stereo = np.stack([signal.resample_poly(wanted, 3, 1)] * 2)
    (clip,) = recordings([{"audio": {"array": stereo, "sampling_rate": 48_000}}])
    assert np.linalg.norm(clip.audio() - wanted) < 0.05 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        ({"array": [0.1] * 9000}, "sampling_rate is None"),
        ({"array": np.full(9000, 3000.0), "sampling_rate": 16_000}, "from -1 to 1"),
        ({"bytes": b"not sound"}, r"data\[0\]"),
        (None, "names no audio file"),
    ],
)
def test_bad_audio_is_named(audio, message):
    with pytest.raises(InputError, match=message):
        recordings([{"audio": audio, "text": "a"}])


def test_several_splits_and_cut_files_are_refused(tmp_path):
    data = datasets.Dataset.from_list(TEXTS)
    datasets.DatasetDict(train=data, test=data).save_to_disk(tmp_path / "saved")
    for split in ("train", "test"):
        data.to_parquet(path := tmp_path / "hub" / f"{split}-00000.parquet")
    for folder in ("saved", "hub"):
        with pytest.raises(InputError, match="splits t"):
            windows(tmp_path / folder)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="is truncated"):
        windows(path)
