"""whisper.cpp's files, against its quantizer and in its runtime; and the route to faster-whisper."""

import dataclasses
import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import samebits
from samebits import InputError
from samebits.cli.demo import SPEECH
from samebits.data import read_audio
from samebits.data.entries import Directions
from samebits.data.sound import Sound
from samebits.data.subtitles import Segment
from samebits.layers.slots import slots
from samebits.models.runtime import Transcriber
from samebits.targets.whisper_cpp import tensors, vocabulary
from samebits.targets.whisper_cpp.container import FILE, File
from samebits.tasks.speech import transcription
from samebits.tasks.speech.running import Runner
from tests import environments
from tests.whispers import SIZES

TINY, AUDIO = "openai/whisper-tiny", SPEECH / "test-00.opus"
TOKENS = [bytes(x) for size in (1, 2) for x in itertools.product(range(256), repeat=size)]


def whisper(recipe=None, width=32, vocab=51_865, **sizes):
    widths = {"d_model": width, "encoder_ffn_dim": 4 * width, "decoder_ffn_dim": 4 * width}
    model = samebits.create("whisper", SIZES | widths | {"vocab_size": vocab, "encoder_layers": 1} | sizes)
    generator = np.random.default_rng(0)
    for slot in (slot for slot in slots(model).values() if not slot.is_head):
        slot.set_latent(
            (slot.value() + generator.normal(0, 0.05, slot.shape)).astype(np.float16).astype("f4")
        )
    if not sizes and vocab < 51_867:
        model.assets = vocabulary.assets_of(tensors.sizes_of(model.config), TOKENS)
    return model if recipe is None else quantized(model, recipe)


def quantized(model, recipe):
    samebits.quantize(model := nnx.clone(model), f"whisper-cpp-{recipe}")
    return model


def by_the_vendor(file, type):
    program, out = environments.whisper_cpp() / "whisper-quantize", file.with_name(f"{type}.bin")
    subprocess.run([program, file, out, type], check=True, capture_output=True)
    return out


@pytest.fixture(scope="module")
def model():
    return whisper("q5_1")


@pytest.fixture(scope="module")
def export(model, tmp_path_factory):
    return samebits.export(model, tmp_path_factory.mktemp("whisper") / "ggml-tuned.bin")


@pytest.mark.slow
def test_plain_rounding_gives_whisper_quantizes_bytes(tmp_path):
    half = samebits.export(quantized(model := whisper(), "f16"), tmp_path / "f16.bin")
    for type in ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0"):
        ours = samebits.export(quantized(model, type), tmp_path / type) / FILE
        assert ours.read_bytes() == by_the_vendor(half, type).read_bytes(), type


@pytest.mark.slow
def test_the_vendors_k_quants_load_run_and_come_out_as_the_same_bytes(tmp_path):
    half = samebits.export(whisper("f16", 256), tmp_path / "f16.bin")
    for type in ("q6_k", "q4_k", "q3_k", "q2_k"):
        model = samebits.load(theirs := by_the_vendor(half, type))
        out = samebits.export(model, tmp_path / f"{type}-again", like=theirs)
        assert (out / FILE).read_bytes() == theirs.read_bytes()
    assert (result := samebits.verify(out, model)), result


@pytest.mark.slow
@pytest.mark.parametrize("vocab", [51_864, 51_866])
def test_the_other_vocabularies_have_whisper_cpps_special_tokens(vocab, tmp_path):
    import _pywhispercpp as cpp

    out = samebits.export(model := whisper("q8_0", vocab=vocab), tmp_path / "a.bin")
    context = cpp.whisper_init_from_file_with_params(str(out), cpp.whisper_context_default_params())
    told = [
        cpp.whisper_token_lang(context, cpp.whisper_lang_id("yue")),
        cpp.whisper_token_transcribe(context),
    ]
    prompt = model.prompt(Directions("yue"), timed=True)
    assert list(prompt.prefix) == [cpp.whisper_token_sot(context), *told * (vocab > 51_864)]
    assert (prompt.end, prompt.first_time) == (cpp.whisper_token_eot(context), cpp.whisper_token_beg(context))


def test_verify_runs_the_file_and_finds_what_was_changed(model, export, tmp_path):
    result = samebits.verify(export, model)
    assert {check.name: check.passed for check in result.checks} == {
        **dict.fromkeys(("files", "tensors", "header", "blocks", "logits"), True),
        "logits, default settings": None,
    }
    file = File.read(export)
    for name, changes in {
        "header": {"tokens": [*file.tokens[:300], b"zzz", *file.tokens[301:]]},
        "architecture": {"sizes": file.sizes._replace(decoder_heads=1)},
        "tensors": {"tensors": file.tensors | {"decoder.ln.bias": file.tensors["decoder.ln.weight"]}},
    }.items():
        dataclasses.replace(file, **changes).write(edited := tmp_path / FILE)
        failed = [check.name for check in samebits.verify(edited, model).checks if check.passed is False]
        assert name in failed
    assert "logits" in failed


def test_like_keeps_the_files_own_order_and_refuses_another_model(model, export, tmp_path):
    file = File.read(export)
    changes = {"tensors": dict(reversed(file.tensors.items())), "tokens": [*file.tokens, b"<|endoftext|>"]}
    dataclasses.replace(file, **changes).write(like := tmp_path / "like.bin")
    assert samebits.export(model, tmp_path / "out.bin", like=like).read_bytes() == like.read_bytes()
    with pytest.raises(InputError, match=r"is Q5_1, not Q8_0\. Give it as --recipe"):
        samebits.export(other := whisper("q8_0"), tmp_path / "other", like=like)
    samebits.quantize(other, like)
    assert samebits.export(other, tmp_path / "other", like=like)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-10], "is truncated"),
        (lambda data: data[:5000], "is truncated"),
        (lambda data: b"GGUF" + data[4:], "is not a model of whisper.cpp"),
        (lambda data: b"version https://git-lfs", "Git LFS pointer"),
        (lambda data: data[:44] + bytes(4) + data[48:], "has the type F32"),
        (lambda data: data.replace(b"decoder.ln.bias", b"decoder.ln.bi_s"), "unknown tensor decoder.ln.bi_s"),
    ],
)
def test_a_damaged_file_is_named(export, tmp_path, damage, message):
    (tmp_path / FILE).write_bytes(damage(export.read_bytes()))
    with pytest.raises(InputError, match=message):
        samebits.load(tmp_path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (whisper, "such as whisper-cpp-f16"),
        (lambda: whisper("q4_k"), "32 wide.*choose whisper-cpp-q4_0"),
        (lambda: whisper("q4-0"), "did you mean 'whisper-cpp-q4_0'"),
        (lambda: whisper("f16", vocab=51_867), "without added tokens"),
        (lambda: whisper("f16", encoder_ffn_dim=64), r"4 \* d_model"),
    ],
)
def test_what_whisper_cpp_cannot_run_is_refused(make, message, tmp_path):
    with pytest.raises(InputError, match=message):
        samebits.export(make(), tmp_path / "out", "whisper-cpp")


def test_the_language_that_the_file_cannot_hold_is_named(model, tmp_path, caplog):
    (model := nnx.clone(model)).set_options(language="de", task=None, train_batch_norm=False)
    assert samebits.load(samebits.export(model, tmp_path / "out")).options()["language"] == "de"
    assert "give whisper-cli -l de" in caplog.text


def test_a_runtimes_own_search_gets_minutes_at_a_time_and_no_speech_twice(model):
    class Counting(Transcriber):
        """Each sample is its own time, and each seven seconds of the sound are a segment."""

        encode = staticmethod(lambda features, lengths: features)

        def transcribe(self, samples, directions):
            assert len(samples) <= 600 * 16_000
            starts = range(0, len(samples), 7 * 16_000)
            return [
                Segment(n / 16_000, min(n + 7 * 16_000, len(samples)) / 16_000, f"{samples[n]:.0f}")
                for n in starts
            ]

    sound = Sound(1400 * 16_000, lambda: (np.full(16_000, n, np.float32) for n in range(1400)))
    found = transcription.segments(Runner(model, Counting()), sound, Directions("en"), timed=True)
    assert list(found) == [(n, n + 7, str(n)) for n in range(0, 1400, 7)]


@pytest.mark.slow
def test_whisper_tiny_is_verified_scored_and_heard_in_whisper_cpp(tmp_path):
    from pywhispercpp.model import Model

    out = samebits.export(model := quantized(original := samebits.load(TINY), "q8_0"), tmp_path / "tiny.bin")
    assert (result := samebits.verify(out, model)), result
    theirs = Model(str(out), n_threads=1, language="en", context_params={"flash_attn": False})
    wanted = [(x.t0 / 100, x.t1 / 100, x.text) for x in theirs.transcribe(read_audio(AUDIO))]
    found = json.loads(samebits.transcribe(out, AUDIO, format="json"))
    assert [tuple(segment.values()) for segment in found["segments"]] == wanted
    assert found["text"].startswith("The lighthouse keeper")
    scores = samebits.evaluate(out, [{"audio": AUDIO, "text": found["text"]}])
    assert (scores["wer"], scores["runtime"].split()[0]) == (0, "whisper.cpp")
    assert 0 < scores["kl"] < 0.005
    rebuilt, text = samebits.load(out), " Zorblat's café, 明天 — 1990!"
    assert rebuilt.tokenize(text) == original.tokenize(text)
    assert rebuilt.special.languages == original.special.languages


@pytest.mark.slow
def test_a_checkpoint_goes_through_ctranslate2_into_faster_whisper(tmp_path):
    from faster_whisper import WhisperModel

    model = samebits.load(TINY)
    table, (keeper, ship) = slots(model)[tensors.TABLE], (model.tokenize(x)[4] for x in ("keeper", "ship"))
    values = np.array(table.value())
    values[[keeper, ship]] = values[[ship, keeper]]  # It stands for what a run has taught.
    table.set_latent(values)
    out = samebits.export(model, tmp_path / "tuned", "safetensors")
    converter = Path(sys.executable).with_name("ct2-transformers-converter")
    flags = "--output_dir", tmp_path / "ct2", "--copy_files", "tokenizer.json", "preprocessor_config.json"
    subprocess.run([converter, "--model", out, *flags], check=True)
    segments, _ = WhisperModel(str(tmp_path / "ct2"), "cpu").transcribe(read_audio(AUDIO), "en", beam_size=1)
    wanted = json.loads(samebits.transcribe(model, AUDIO, format="json"))
    assert wanted["text"].startswith("The lighthouse ship")
    assert "".join(segment.text for segment in segments).strip() == wanted["text"]
