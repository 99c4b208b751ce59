"""What a Whisper with timestamps trains on: full windows, times, previous text, silence and its style."""

import json
import re

import numpy as np
import pytest
import torch

import samebits
from samebits import DataOptions, InputError
from samebits.data import read_audio
from samebits.data.rows import as_source
from samebits.data.subtitles import Segment
from samebits.data.windows import Window
from samebits.tasks.base import DISTANCE, Objective
from samebits.tasks.setup import task_for
from samebits.tasks.speech.labels import Labels
from tests.multilingual import byte_tokenizer, save, sweep, upstream_features, upstream_whisper
from tests.whispers import write_wav

TOKENIZER = byte_tokenizer(timed=True)
START = "<|startoftranscript|><|en|><|transcribe|>"


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    model = upstream_whisper(timed=True, positions=160, language="en")
    return model, save(model, tmp_path_factory.mktemp("timed"))


@pytest.fixture
def task(upstream):
    return task_for(samebits.load(upstream[1]), samebits.load(upstream[1]), DataOptions())


def windows_of(task, data, **settings):
    settings = {"as_written": False, "is_new": False} | settings
    return task.for_training(task.read(as_source(data), need_labels=True), **settings)


def row(task, window):
    return TOKENIZER.decode(task.labels.tokens(window), skip_special_tokens=False)


def words(count, seconds=0.45):
    """Each clip has a level of its own."""
    samples = (np.full(round(seconds * 16_000), (n + 1) / 1000, np.float32) for n in range(count))
    return [
        {"audio": {"array": x, "sampling_rate": 16_000}, "text": f"W{n}x."} for n, x in enumerate(samples)
    ]


def test_short_clips_fill_windows_of_every_kind_and_each_is_learned_once(task):
    found = windows_of(task, words(150), is_new=True).examples
    rows = [row(task, window) for window in found]
    own = [text.partition("<|startoftranscript|>")[2] for text in rows]
    assert sorted(int(n) for text in own for n in re.findall(r"W(\d+)x", text)) == list(range(150))
    assert {len(window.clips) for window in found} >= {0, 1, 4}
    assert len(found) < 50
    assert 0.5 < np.mean(["<|notimestamps|>" not in text for text in rows]) < 0.75
    assert 0.3 < np.mean([text.startswith("<|startofprev|>") for text in rows]) < 0.5
    timed = "<|0.00|> W0x.<|0.44|><|0.44|> W1x.<|0.90|><|0.90|> W2x.<|1.36|><|1.36|> W3x.<|1.80|>"
    assert rows[0] == f"{START}{timed}<|endoftext|>"
    assert rows[2].startswith("<|startofprev|><|0.00|> W4x.")
    levels = np.round(found[0].audio(32_000)[::7200] * 1000)
    assert levels.tolist() == [1, 2, 3, 4]


def test_a_window_ends_within_the_next_clip_and_marks_only_its_start(task):
    first, *_ = found = windows_of(task, words(9, 1.5), is_new=True).examples
    assert row(task, first) == f"{START}<|0.00|> W0x.<|1.50|><|1.50|><|endoftext|>"
    assert np.round(first.audio(32_000)[[23_999, 24_000, 31_999]] * 1000).tolist() == [1, 2, 2]
    assert all(window.cut_off is None for window in found if not window.timed)


def test_held_out_windows_leave_no_sound_or_text_behind_and_languages_stay_apart(task):
    rows = [x | {"language": ("de", "en")[n % 2]} for n, x in enumerate(words(40, 0.8))]
    dataset = windows_of(task, rows, is_new=True)
    assert all({clip.directions for clip in x.clips + x.previous} <= {x.directions} for x in dataset.examples)
    dataset = windows_of(task, words(12, 1.5), is_new=True)
    rest = dataset.without([1]).examples
    assert "W1x." not in {clip.text for x in rest for clip in (*x.clips, *x.previous, x.cut_off) if clip}


@pytest.mark.parametrize(
    ("text", "scored"),
    [
        (f"{START}<|0.00|> a<|0.50|><|endoftext|>", 5),
        (f"{START}<|notimestamps|> a<|endoftext|>", 3),
        (f"<|startofprev|><|0.00|> b<|0.20|>{START}<|notimestamps|> a<|endoftext|>", 3),
        ("<|startofprev|> b<|startoftranscript|><|nospeech|><|endoftext|>", 2),
    ],
)
def test_previous_text_and_the_prefix_are_not_scored(task, text, scored):
    tokens = np.int32([[*(ids := TOKENIZER.encode(text).ids), 0, 0]])
    mask = task.model.scored(tokens, np.int32([len(ids)]))
    assert np.flatnonzero(mask).tolist() == list(range(len(ids) - 1 - scored, len(ids) - 1))


def test_silence_is_taught_as_no_speech_and_as_an_empty_transcript(task):
    assert row(task, Window((), timed=True)) == "<|startoftranscript|><|nospeech|><|endoftext|>"
    assert row(task, Window(())) == f"{START}<|notimestamps|><|endoftext|>"


def test_a_transcript_with_time_tokens_has_transformers_loss_on_them(upstream, tmp_path):
    text, audio, losses = "<|0.20|> good<|0.80|><|1.00|> day<|1.40|>", sweep(tmp_path / "a.wav"), []
    ids = torch.tensor([TOKENIZER.encode(f"{START}{text}<|endoftext|>").ids])
    logits = upstream[0](upstream_features(audio), decoder_input_ids=ids[:, :-1]).logits
    samebits.finetune(
        model=upstream[1],
        data=[{"audio": audio, "text": text}],
        out=tmp_path / "run",
        steps=1,
        on_step=lambda _, metrics: losses.append(metrics["loss"]),
    )
    assert losses == [
        pytest.approx(torch.nn.functional.cross_entropy(logits[0, 2:], ids[0, 3:]).item(), abs=1e-4)
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<|1.00|> a<|0.50|>", "go back from 1 to 0.5"),
        ("<|7.00|> a<|8.00|>", "leave no time for 'a'"),
        ("<|startoftranscript|><|en|> a", "special token <|startoftranscript|>"),
    ],
)
def test_times_that_cannot_be_right_make_a_bad_row(task, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        windows_of(task, [words(1, 1.5)[0] | {"text": text}])


CUES = [(0.2, 0.8, "One."), (1, 1.8, "Two."), (1.6, 2.6, "Three."), (1.7, 2, "Hm."), (10, 11, "Four.")]


def test_a_long_recording_is_cut_at_its_cues_however_they_are_given(task, tmp_path):
    audio = write_wav(tmp_path / "a.wav", np.linspace(0, 0.9, 12 * 16_000))
    blocks = (f"00:00:{start:06.3f} --> 00:00:{end:06.3f}\n{text}\n" for start, end, text in CUES)
    (tmp_path / "a.srt").write_text("\n".join(blocks))
    tokens = "<|0.20|> One.<|0.80|><|1.00|> Two.<|1.80|><|1.80|> Three. Hm.<|2.60|><|10.00|> Four.<|11.00|>"
    for data in (tmp_path, [{"audio": audio, "text": tokens}]):
        found = windows_of(task, data, is_new=True).examples
        assert [
            row(task, Window(x.clips, timed=True))[len(START) : -len("<|endoftext|>")] for x in found
        ] == [
            "<|0.20|> One.<|0.80|><|1.00|> Two.<|1.80|>",
            "<|0.00|> Three. Hm.<|0.80|>",
            "<|0.00|> Four.<|1.00|>",
        ]
        np.testing.assert_array_equal(found[1].clips[0].audio(), read_audio(audio, 28_800, 41_600))
    (whole, *pieces) = task.read(tmp_path).examples
    assert (whole.text, pieces[-1].stop) == ("One. Two. Three. Hm. Four.", 11 * 16_000)


def test_the_speech_of_a_skipped_cue_is_not_taught_as_silence(upstream, tmp_path):
    write_wav(tmp_path / "a.wav", np.zeros(32_000))
    (tmp_path / "a.vtt").write_text(
        "WEBVTT\n\n00:00.0 --> 00:00.5\nA\n\n00:00.5 --> x\nB\n\n00:01.0 --> 00:01.5\nC\n"
    )
    task = task_for(samebits.load(upstream[1]), None, DataOptions(skip_bad_rows=True))
    clips = task.read(tmp_path, need_labels=True).examples
    assert [(clip.start, clip.stop, clip.text) for clip in clips] == [(0, 8000, "A"), (16_000, 24_000, "C")]


def test_capitals_teach_the_words_and_leave_the_style_unless_they_are_wanted(task, monkeypatch):
    monkeypatch.setattr(
        Labels, "_listen", lambda *_: [Segment(0.1, 0.6, " Yes, Anne."), Segment(0.7, 1.4, " Go!")]
    )
    data = [words(1, 1.5)[0] | {"text": "YES ANN GO"}]
    for as_written, wanted in (
        (False, " Yes, Ann.<|0.60|><|0.70|> Go!"),
        (True, " YES ANN<|0.60|><|0.70|> GO"),
    ):
        (window,) = windows_of(task, data, as_written=as_written).examples
        batch = task.batch([window], Objective(distill=0), None)
        found = TOKENIZER.decode(batch["tokens"][0, : batch["counts"][0]].tolist(), skip_special_tokens=False)
        assert found == f"{START}<|0.10|>{wanted}<|1.40|><|endoftext|>"


def test_calibration_and_distillation_see_times_and_previous_text(task):
    dataset = task.read(as_source([{"audio": x["audio"]} for x in words(32)]))
    calibration = np.concatenate(
        [batch["tokens"] for batch in task.calibration_inputs(dataset, 2, guided=True)]
    )
    found = task.for_training(dataset, as_written=False, is_new=False).examples
    for tokens in (calibration, task.batch(found[:4], DISTANCE, None)["teacher_tokens"]):
        texts = [TOKENIZER.decode(x.tolist(), skip_special_tokens=False) for x in tokens]
        assert [f"{START}<|notimestamps|>" in text for text in texts] == [False, False, False, True]
        assert [bool(re.search(re.escape(START) + r"<\|\d", text)) for text in texts] == [
            True,
            True,
            True,
            False,
        ]


@pytest.mark.slow
def test_a_run_on_windows_resumes_to_the_same_bits_and_ships_calibrated(upstream, tmp_path):
    recipe = samebits.Recipe([("*.fc1", samebits.quant.Q4_0()), ("*.embed_tokens", samebits.quant.Q4_0())])
    settings = {
        "model": upstream[1],
        "data": words(24),
        "recipe": recipe,
        "distill": 0.5,
        "schedule": "constant",
    }
    settings |= {"warmup": 0, "calibration_batches": 2}
    whole = samebits.finetune(**settings, steps=3, out=tmp_path / "whole")
    samebits.finetune(**settings, steps=2, out=tmp_path / "parts")
    resumed = samebits.finetune(**settings, steps=3, out=tmp_path / "parts")
    assert json.loads((tmp_path / "parts/run.json").read_text())["resumed_at"] == [2]
    np.testing.assert_array_equal(*(x.decoder.layer_norm.bias() for x in (whole, resumed)))
