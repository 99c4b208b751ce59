import json

import numpy as np
import pytest
from flax import nnx

import samebits
from samebits import InputError
from samebits.data import read_audio
from samebits.layers.slots import slots
from samebits.tasks.speech.transcription import cut_at_pauses
from tests import families
from tests.models.parakeets import tiny
from tests.whispers import TEXTS, write_wav


@pytest.fixture(scope="module")
def parakeet(tmp_path_factory, speech):
    """A checkpoint, its quantized model, and that model's masked package with a window of 2 s."""
    folder, model = tmp_path_factory.mktemp("parakeet"), tiny(head="ctc", vocab_size=30)
    model.assets = model.assets.updated({"tokenizer.json": model.new_tokenizer(TEXTS)})
    # A head that ignores the mean state writes text that depends on the sound.
    states = model.encode(model.features(read_audio(speech.with_name("0.wav")))[None])[0]
    slots(model)["ctc_head.bias"].set_latent(-model.ctc_head.weight()[..., 0] @ states.mean(0))
    model = samebits.load(checkpoint := samebits.export(model, folder / "float", "safetensors"))
    samebits.quantize(model, "coreml-palette2")
    return (
        checkpoint,
        model,
        samebits.export(model, folder / "e.mlpackage", "coreml", window=200, contract="fluidaudio"),
    )


def test_long_audio_is_cut_in_its_pauses_and_nothing_is_lost():
    samples = np.random.default_rng(0).normal(size=100_000).astype(np.float32)
    for start in (25_000, 50_000, 75_000):
        samples[start : start + 3200] *= 0.01
    pieces = list(cut_at_pauses(samples, 32_000))
    np.testing.assert_allclose(np.cumsum(list(map(len, pieces))), [26_600, 51_600, 76_600, 100_000], atol=10)
    np.testing.assert_array_equal(np.concatenate(pieces), samples)


def test_a_package_hears_what_its_model_hears_and_borrows_the_head(parakeet, speech, cli):
    _, model, package = parakeet
    paths = [speech.with_name(f"{index}.wav") for index in range(2)]
    wanted = samebits.transcribe(model, paths)
    assert all(wanted) and wanted[0] != wanted[1]
    assert samebits.transcribe(package, read_audio(paths[0])) == wanted[0]
    assert cli("transcribe", package, *paths)[1] == f"{paths[0]}\t{wanted[0]}\n{paths[1]}\t{wanted[1]}\n"
    long = np.concatenate([read_audio(path) for path in paths])
    pieces = samebits.transcribe(model, list(cut_at_pauses(long, 32_000)))
    assert samebits.transcribe(package, long) == " ".join(pieces)
    assert samebits.transcribe(model, long[:100]) == ""


def test_whisper_takes_audio_longer_than_its_window(whisper_checkpoint, speech, tmp_path, cli):
    samples = np.tile(read_audio(speech.with_name("0.wav")), 3)
    status, printed, _ = cli("transcribe", whisper_checkpoint, path := write_wav(tmp_path / "a.wav", samples))
    pieces = samebits.transcribe(whisper_checkpoint, list(cut_at_pauses(read_audio(path), 32_000)))
    assert len(pieces) > 2
    assert (status, printed) == (0, " ".join(filter(None, pieces)) + "\n")


def test_a_parakeets_subtitles_are_cut_at_sentences_pauses_and_two_lines(parakeet, monkeypatch):
    model = nnx.clone(parakeet[1])
    model.assets = model.assets.updated({"tokenizer.json": model.new_tokenizer(["a b."])})
    words = [("a", 0.1), ("b.", 0.4), ("a", 0.8), ("b", 2), *(("a", 2.5 + n / 2) for n in range(14))]
    timed = [(token, start, start + 0.2) for word, start in words for token in model.tokenize(word)]
    monkeypatch.setattr(type(model), "token_times", lambda *_: [timed])
    found = json.loads(samebits.transcribe(model, np.zeros(160_000, np.float32), format="json"))
    assert [tuple(segment.values()) for segment in found["segments"]] == [
        (0.1, 0.6, "a b."),
        (0.8, 1, "a"),
        (2, 8.7, "b" + " a" * 13),
        (9, 9.2, "a"),
    ]


def test_a_ctc_tokens_times_are_those_of_its_frames(parakeet, speech):
    model = parakeet[1]
    states = model.encode(model.features(read_audio(speech.with_name("0.wav")))[None])
    best, step = np.asarray(model.ctc_head(states))[0].argmax(-1), model.config.subsampling_factor / 100
    rebuilt = np.full_like(best, model.config.blank)
    for token, start, end in model.token_times(states, np.int32([len(best)]))[0]:
        rebuilt[round(start / step) : round(end / step)] = token
    assert len(set(best)) > 2
    np.testing.assert_array_equal(rebuilt, best)


@pytest.mark.parametrize(
    ("make", "audio", "message"),
    [
        (tiny, "nowhere.wav", "nowhere.wav: no such file"),
        (tiny, np.zeros((2, 900), np.float32), "one channel"),
        (tiny, np.zeros(900, np.int16), "int16"),
        (tiny, np.full(900, np.nan), "not numbers"),
        (tiny, np.zeros(900), "no head.*--head-from"),
        (lambda: samebits.create("gpt2", families.SHAPES["gpt2"]), np.zeros(900), "samebits generate"),
    ],
)
def test_what_cannot_be_transcribed_is_refused(make, audio, message):
    with pytest.raises(InputError, match=message):
        samebits.transcribe(make(), audio)


def test_eval_writes_transcripts_and_can_skip_the_teacher(parakeet, speech, tmp_path, cli):
    checkpoint, model, package = parakeet

    def scores(source, *flags):
        status, printed, errors = cli("eval", source, "--data", speech, "--json", *flags)
        assert status == 0, errors
        return json.loads(printed)

    whole, alone = (
        scores(package),
        scores(package, "--teacher", "none", "--transcripts", tmp_path / "t.jsonl"),
    )
    assert whole["kl"] == pytest.approx(samebits.evaluate(model, speech)["kl"], rel=1e-2)
    assert alone == {
        name: value for name, value in whole.items() if name not in ("kl", "state_error", "teacher_runaways")
    }
    rows = [json.loads(line) for line in (tmp_path / "t.jsonl").read_text().splitlines()]
    assert [row["reference"] for row in rows] == TEXTS
    assert [row["heard"] for row in rows] == samebits.transcribe(model, [row["audio"] for row in rows])
    assert sum(row["errors"] for row in rows) / sum(row["words"] for row in rows) == pytest.approx(
        alone["wer"]
    )
    assert "kl" not in scores(checkpoint, "--transcripts", tmp_path / "t.jsonl")

    labels = speech.read_bytes()
    status, _, errors = cli("eval", checkpoint, "--data", speech, "--transcripts", speech)
    assert (status, speech.read_bytes()) == (2, labels)
    assert "name a new file" in errors
