"""Whisper's sequential decoding against transformers', its subtitles, and its scores."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
import transformers

import samebits
from samebits.cli.demo import SPEECH
from samebits.data import read_audio
from samebits.data.subtitles import Segment, formatted
from samebits.models.whisper import Whisper
from samebits.models.whisper_prompt import Decoded
from tests.multilingual import ID, byte_tokenizer, save, upstream_whisper
from tests.whispers import write_wav

TOKENIZER = byte_tokenizer(timed=True)
EXTRACTOR = transformers.WhisperFeatureExtractor(chunk_length=2)
WHOLE = {"sampling_rate": 16_000, "truncation": False, "padding": "longest", "return_tensors": "pt"}


def upstream_segments(model, extractor, samples):
    inputs = extractor(samples, return_attention_mask=True, **WHOLE)
    test = {"no_speech_threshold": 0.6, "logprob_threshold": -1.0, "temperature": 0.0}
    return model.generate(**inputs, language="en", return_timestamps=True, return_segments=True, **test)[
        "segments"
    ][0]


def assert_same(found, wanted, decode):
    texts = [" ".join(decode(segment["tokens"].tolist()).split()) for segment in wanted]
    kept = [
        (round(float(x["start"]), 3), round(float(x["end"]), 3), text)
        for x, text in zip(wanted, texts, strict=True)
        if text
    ]
    assert [tuple(segment.values()) for segment in json.loads(found)["segments"]] == kept


def decode(tokens):
    return TOKENIZER.decode([token for token in tokens if token < 256])


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    """Speech, six seconds of silence, and quiet speech."""
    speech = read_audio(SPEECH / "test-00.opus")
    samples = np.concatenate([speech[:70_000], np.zeros(96_000), speech[70_000:130_007] / 30])
    return write_wav(tmp_path_factory.mktemp("talk") / "talk.wav", samples)


@pytest.fixture(scope="module")
def upstream(talk, tmp_path_factory):
    """A random model that has learned only to tell silence from speech."""
    model = upstream_whisper(
        timed=True,
        positions=32,
        max_initial_timestamp_index=10,
        suppress_tokens=[5, *range(257, 266)],
        max_length=32,
    )
    features = EXTRACTOR(read_audio(talk), **WHOLE).input_features
    features = torch.cat([features[..., start : start + 200] for start in (0, 200, 600, 1100)])
    labels = torch.tensor([[ID["en"]], [ID["en"]], [TOKENIZER.token_to_id("<|nospeech|>")], [ID["en"]]])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(40):
        optimizer.zero_grad()
        model(
            features, decoder_input_ids=torch.full((4, 1), ID["startoftranscript"]), labels=labels
        ).loss.backward()
        optimizer.step()
    return model, save(model, tmp_path_factory.mktemp("timed"))


def test_segments_equal_transformers_and_silence_is_passed_over(upstream, talk):
    model, folder = upstream
    wanted = upstream_segments(model, EXTRACTOR, read_audio(talk))
    assert len(wanted) > 5
    assert not [segment for segment in wanted if 7 < segment["start"] < 8]
    assert_same(samebits.transcribe(folder, talk, language="en", format="json"), wanted, decode)
    text = "".join(decode(segment["tokens"].tolist()) for segment in wanted)
    assert samebits.transcribe(folder, read_audio(talk), language="en") == text.strip()


@pytest.mark.slow
def test_an_exports_own_decoder_gives_the_same_segments(upstream, talk, tmp_path):
    out = samebits.export(upstream[1], tmp_path / "ir", "openvino")
    wanted = upstream_segments(upstream[0], EXTRACTOR, read_audio(talk))
    assert_same(samebits.transcribe(out, talk, language="en", format="json"), wanted, decode)


def test_eval_scores_the_teachers_windows_over_text_and_time_tokens(upstream, talk, tmp_path):
    model, folder = upstream
    samebits.quantize(rounded := samebits.load(folder), samebits.Recipe([("*.fc1", samebits.quant.Q4_0())]))
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(
        samebits.export(rounded, tmp_path / "rounded", "safetensors")
    )
    calls, distances, generate = [], [], transformers.GenerationMixin.generate

    def noted(self, features, **settings):
        calls.append((features, found := generate(self, features, **settings)))
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.GenerationMixin, "generate", noted)
        segments = upstream_segments(model, EXTRACTOR, read_audio(talk))
    for features, found in calls:
        ids = found.sequences
        wanted, logits = (
            x(features, decoder_input_ids=ids[:, :-1]).logits[0].log_softmax(-1) for x in (model, theirs)
        )
        if wanted[0, TOKENIZER.token_to_id("<|nospeech|>")].exp() < 0.6:
            kl = (wanted.exp() * (wanted - logits)).sum(-1)
            distances += zip(kl[2:].tolist(), ids[0, 3:].tolist(), strict=True)
    options = samebits.DataOptions(language="en")
    heard = json.loads(samebits.transcribe(rounded, talk, language="en", format="json"))
    scores = samebits.evaluate(rounded, [talk], options=options, transcripts=tmp_path / "heard.jsonl")
    assert scores["kl"] == pytest.approx(np.mean([kl for kl, _ in distances]), rel=1e-3)
    times = [kl for kl, id in distances if id >= TOKENIZER.token_to_id("<|0.00|>")]
    assert scores["time_kl"] == pytest.approx(np.mean(times), rel=1e-3)
    said = [segment for segment in segments if decode(segment["tokens"].tolist()).strip()]
    assert scores["segments_kept"] == len(heard["segments"]) / len(said)
    assert json.loads((tmp_path / "heard.jsonl").read_text())["heard"] == heard["text"]


def saying(monkeypatch, *texts):
    """The models say these texts in turn, in every window."""
    rows = iter(texts * 1000)
    start = "<|startoftranscript|><|en|><|transcribe|>"
    monkeypatch.setattr(
        Whisper,
        "search",
        lambda *_, timed: [Decoded(TOKENIZER.encode(f"{start}{next(rows)}<|endoftext|>").ids, 0, 0)],
    )


def test_eval_tells_how_much_punctuation_is_kept(upstream, tmp_path, monkeypatch):
    saying(
        monkeypatch,
        *["<|0.00|> Yes, it is.<|1.00|><|1.00|> Is it?<|1.50|>"] * 2,
        *["<|0.00|> YES IT IS IT.<|1.50|>"] * 2,
    )
    rows = [{"audio": write_wav(tmp_path / "a.wav", np.zeros(64_000)), "text": "yes it is is it " * 2}]
    scores = samebits.evaluate(
        upstream[1], rows, teacher=upstream[1], options=samebits.DataOptions(language="en")
    )
    assert [scores[name] for name in ("punctuation_kept", "segments_kept", "wer")] == [1 / 3, 1 / 2, 1 / 5]


def test_memory_does_not_grow_with_the_recording(upstream, tmp_path, monkeypatch):
    saying(monkeypatch, "<|0.00|> a<|1.00|>")
    model, peaks = samebits.load(upstream[1]), []
    for seconds in (4, 6, 60):
        path = write_wav(tmp_path / "a.wav", np.zeros(16_000 * seconds))
        tracemalloc.start()
        assert samebits.transcribe(model, path, language="en").count("a") == seconds // 2
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 1e6  # The samples alone take 3.8 MB.


def test_subtitles_have_their_formats_clocks_and_escapes():
    segments = [
        Segment(0, 1.5, " A <b> & c"),
        Segment(2, 3, " "),
        Segment(3599.9996, 3723.04, " d --> e\n\nf"),
    ]
    assert formatted(segments, "srt") == (
        "1\n00:00:00,000 --> 00:00:01,500\nA <b> & c\n\n2\n01:00:00,000 --> 01:02:03,040\nd -> e f\n"
    )
    assert formatted(segments, "vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nA &lt;b&gt; &amp; c\n\n"
        "01:00:00.000 --> 01:02:03.040\nd --&gt; e f\n"
    )


def test_the_command_prints_each_format(upstream, tmp_path, cli, monkeypatch):
    saying(monkeypatch, "<|0.20|> Yes.<|0.60|><|0.60|> No.<|0.90|>")
    path = write_wav(tmp_path / "a.wav", np.zeros(16_000))
    command = "transcribe", upstream[1], path
    assert cli(*command, "--format", "srt")[1].startswith("1\n00:00:00,200 --> 00:00:00,600\nYes.\n\n2\n")
    lines = cli(*command, path, "--format", "json")[1].splitlines()
    assert [(row["audio"], row["text"]) for row in map(json.loads, lines)] == [(str(path), "Yes. No.")] * 2
    status, _, errors = cli(*command, path, "--format", "vtt")
    assert (status, "one file at a time" in errors) == (2, True)
    with pytest.raises(samebits.InputError, match="format is 'str'"):
        samebits.transcribe(upstream[1], path, format="str")


@pytest.mark.slow
def test_whisper_tiny_equals_transformers_on_a_minute_of_speech(shared):
    clips = sorted((shared / "data/librispeech/train").rglob("*.flac"))[:5]
    samples, name = np.concatenate(list(map(read_audio, clips))), "openai/whisper-tiny"
    processor = transformers.WhisperProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    wanted = upstream_segments(model, processor.feature_extractor, samples)
    assert wanted[-1]["end"] > 45
    found = samebits.transcribe(name, samples, format="json")
    assert_same(found, wanted, lambda tokens: processor.tokenizer.decode([x for x in tokens if x < 50_257]))
