"""`samebits quantize`, and the text that a model writes for it."""

import itertools
import re

import jax
import numpy as np
import pytest

import samebits
from samebits import machine
from samebits.calibration import sequential
from samebits.calibration.methods import learned_codes
from samebits.data import windows
from samebits.layers.slots import slots
from samebits.models.text_settings import TextSettings
from samebits.targets.gguf import runtime
from samebits.tasks.language import openings, own_text
from samebits.train import memory
from tests import chat_models
from tests.data.text_samples import prose
from tests.decoders import decoder

SMALL = "--sequence-length", 48, "--calibration-batches", 4


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return chat_models.qwen(tmp_path_factory.mktemp("chat") / "float", chat_models.CHATML, hybrid=False)


def scores(printed):
    return map(float, re.search(r"KL +(\S+), where plain rounding has (\S+)", printed).groups())


def spy(monkeypatch, owner, name):
    """The arguments of each call."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(given) or function(*given, **named))
    return calls


@pytest.mark.usefixtures("llama_cpp")
def test_a_model_alone_gives_a_verified_file_and_a_stop_loses_nothing(
    checkpoint, cli, tmp_path, monkeypatch, stop_at_matrix
):
    command = "quantize", checkpoint, "--recipe", "q4_0", *SMALL, "--out"
    status, printed, errors = cli(*command, tmp_path / "whole")
    assert status == 0, errors
    ours, plain = scores(printed)
    assert 0 < ours < 0.9 * plain
    assert re.search(r"ok +prompt .*llama\.cpp", printed) and "\nverified\n" in printed
    file, weights = tmp_path / "whole" / "model.gguf", checkpoint / "model.safetensors"
    assert (
        f"{weights.stat().st_size / 1e6:.1f} MB before, {file.stat().st_size / 1e6:.1f} MB after" in printed
    )
    assert printed.endswith(f"llama-cli -m {file}\n")

    assert str(tmp_path.parent) not in (tmp_path / "whole" / "samebits.json").read_text()

    solved, written = stop_at_matrix(5), spy(monkeypatch, own_text, "write")
    assert cli(*command, tmp_path / "again.gguf")[0] == 1
    assert not (tmp_path / "again.gguf").exists()
    status, resumed, _ = cli(*command, tmp_path / "again.gguf")
    assert (status, list(scores(resumed))) == (0, [ours, plain])
    assert (tmp_path / "again.gguf").read_bytes() == file.read_bytes()
    assert cli(*command, tmp_path / "again.gguf")[:2] == (0, resumed)
    assert (len(written), len(solved)) == (1, len(sequential.roundable(samebits.load(file))) + 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "again.gguf",
        "again.gguf.samebits.json",
        "whole",
    ]


@pytest.mark.slow
def test_data_is_mixed_with_own_text_and_scored_apart_and_a_missing_runtime_is_skipped(
    checkpoint, cli, tmp_path, monkeypatch
):
    def missing(name):
        raise samebits.InputError(f"{name} is not on the PATH")

    monkeypatch.setattr(runtime, "find", missing)
    np.save(data := tmp_path / "ids.npy", np.arange(40, 60)[:, None] + np.arange(48) % 2)
    calibrations, evaluations = (
        spy(monkeypatch, sequential, "calibrate"),
        spy(monkeypatch, samebits.tasks.language.task.LanguageTask, "evaluate"),
    )
    status, printed, errors = cli(
        "quantize",
        checkpoint,
        "--to",
        "gguf",
        "--size",
        "130kB",
        "--data",
        data,
        *SMALL,
        "--out",
        tmp_path / "out",
    )
    assert status == 0, errors
    assert (tmp_path / "out" / "model.gguf").stat().st_size <= 130_000
    assert re.search(r"note +runtime +skipped: llama-quantize is not on the PATH", printed)
    assert re.search(r"ok +tensors", printed)
    rows = np.concatenate([batch["ids"] for batch in calibrations[0][1]])
    given = {int(row[0]) for row in rows if len(set(row)) == 2}
    assert (len(rows), len(given)) == (16, 8)
    scored = {int(window["ids"][0]) for _, dataset in evaluations for window in dataset.examples}
    assert len(scored) == 5 and not scored & given


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "out"), [("onnx-int4", "onnx"), ("coreml-fp16", "m.mlpackage")])
def test_other_targets_take_no_steps_and_only_narrow_weights_are_calibrated(
    recipe, out, checkpoint, cli, tmp_path
):
    status, printed, errors = cli("quantize", checkpoint, "--recipe", recipe, *SMALL, "--out", tmp_path / out)
    assert status == 0, printed + errors
    assert re.findall(r"Stage \d: (\w+)", errors) == ["calibrate"] * ("int4" in recipe)


@pytest.mark.slow
def test_speech_is_quantized_on_its_data(whisper_checkpoint, speech, cli, tmp_path):
    command = "quantize", whisper_checkpoint, "--recipe", "openvino-int4", "--out", tmp_path / "ir"
    status, _, errors = cli(*command)
    assert status == 2 and "cannot make its own speech; give --data" in errors
    status, printed, errors = cli(*command, "--data", speech)
    assert status == 0, errors
    ours, plain = scores(printed)
    assert ours < plain
    assert "\nverified\n" in printed and "samebits transcribe" in printed


@pytest.mark.slow
def test_narrow_codes_are_learned_and_steps_hear_each_recording_anew(
    whisper_checkpoint, speech, cli, tmp_path, monkeypatch
):
    learned, takes = spy(monkeypatch, learned_codes, "improve"), spy(monkeypatch, windows, "varied")
    flags = "--recipe", "onnx-int2", "--data", speech, "--steps", 6
    status, printed, errors = cli("quantize", whisper_checkpoint, *flags, "--out", tmp_path / "onnx")
    assert status == 0, errors
    assert learned and len({seed for _, seed, _ in takes}) == 12
    assert re.search(r"Loops +\d in 1, where the float model has \d", printed)


def test_an_exports_answers_that_loop_are_counted(checkpoint, tmp_path):
    stuck, stops = samebits.load(checkpoint), samebits.load(checkpoint)
    settings = TextSettings.of(stuck)
    for model, token in ((stuck, settings.codec.encode("a")[-1]), (stops, min(settings.ends))):
        # Every state becomes the same, and the head scores one token highest.
        for path, slot in slots(model).items():
            if path.endswith(("o_proj.weight", "down_proj.weight", "embed_tokens.weight", "lm_head.weight")):
                value = np.zeros(slot.shape, np.float32) + (len(slot.shape) * ("proj" not in path))
                value[token % len(value)] *= 2
                slot.set_unquantized(value)
    found = samebits.evaluate(
        samebits.export(stuck, tmp_path / "out", "onnx"), [{"text": "a b c"}], teacher=stops
    )
    assert (found["answers"], found["runaways"], found["teacher_runaways"]) == (16, 16, 0)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "give --recipe"),
        (("--recipe", "Q3_K_L"), r"did you mean 'gguf-q3_k_.'\? The gguf presets are gguf-q4_0, .*gguf-bf16"),
        (("--recipe", "mlx-4bit"), r"did you mean 'mlx-int4'\? The mlx presets are mlx-int2, .*mlx-nvfp4$"),
        (("--recipe", "none"), "gives no weight a new format"),
        (("--recipe", "Q4_0", "--to", "mlx"), "the mlx target cannot hold it as Q"),
        (("--recipe", "Q4_0", "--size", "1MB"), "leave one out"),
        (("--to", "gguf", "--size", "2kB"), "bytes are too few"),
        (("--recipe", "Q4_0", "--sequence-length", 10**6), "sequence_length is"),
        (("--recipe", "Q4_0", "--calibration-batches", 0), "calibration_batches"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(flags, cause, checkpoint, cli, tmp_path):
    status, _, errors = cli("quantize", checkpoint, *flags, "--out", tmp_path / "out")
    assert status == 2 and re.search(cause, errors, re.MULTILINE), errors
    assert not list(tmp_path.iterdir())


def test_a_model_that_is_too_large_and_a_place_that_is_taken_are_refused(
    checkpoint, cli, tmp_path, monkeypatch
):
    command = "quantize", checkpoint, "--recipe", "Q4_0", "--out", tmp_path / "out"
    size = (checkpoint / "model.safetensors").stat().st_size
    monkeypatch.setattr(memory, "current_device", lambda: machine.Device("cpu", 1.5 * size))
    assert "quantizing this model needs" in cli(*command)[2]
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes.txt").write_text(prose(3, 0))
    assert "is not an earlier samebits export" in cli(*command)[2]
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "notes.txt"]


@pytest.mark.parametrize("name", ["qwen3", "hybrid"])
def test_own_text_is_drawn_from_what_the_whole_pass_predicts(name, monkeypatch):
    monkeypatch.setattr(own_text, "_MOST_ROWS", 4)
    ids = own_text.from_random_tokens(model := decoder(name), 7, 12, seed=3)
    sums = np.cumsum(jax.nn.softmax(jax.jit(lambda: model(ids))()[:, :-1]), -1, float)
    uniform = np.random.default_rng(3).random(ids.shape, np.float32)[:, 1:, None]
    np.testing.assert_array_equal(ids[:, 1:], (sums > uniform).argmax(-1))


def test_own_text_has_chats_through_the_template_prose_code_and_known_languages(checkpoint, monkeypatch):
    model = samebits.load(checkpoint)
    settings = TextSettings.of(model)
    # Each token costs the same. Most are bytes, of which the Hindi sentence has three times as many.
    monkeypatch.setattr(openings, "_losses", lambda model, ids: np.ones(ids.shape))
    starts = list(itertools.islice(openings.openings(model, settings.codec, {}, 0), 400))
    texts = [model.assets.tokenizer.decode(start.ids, skip_special_tokens=False) for start in starts]
    assert [text.startswith("<|im_start|>user\n") for text in texts] == [start.is_chat for start in starts]
    assert 0.4 < np.mean([start.is_chat for start in starts]) < 0.5
    found = {
        word: any(word in text for text in texts)
        for word in ("#include", "The city", "老城", "Altstadt", "शहर")
    }
    assert list(found.values()) == [True, True, True, True, False]

    monkeypatch.setattr(TextSettings, "ends", list(range(200)))
    ids = own_text.write(model, 24, 64)
    for row, start in zip(ids, starts, strict=False):
        assert row[: len(given := start.ids[-32:])].tolist() == given
        assert (row[len(given) :] < 200).any() == start.is_chat
