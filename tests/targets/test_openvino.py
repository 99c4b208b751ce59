import json
import shutil

import numpy as np
import pytest

import samebits
from samebits import InputError, Recipe, Rule, files
from samebits.layers.slots import slots
from samebits.quant import Float16, NNCFInt
from samebits.targets.openvino.ir import Ir
from tests.whispers import INT4, SIZES, tiny_whisper

XML, BIN = "openvino_encoder_model.xml", "openvino_encoder_model.bin"
MIXED = Recipe(
    [
        ("*.conv1", NNCFInt(bits=8)),
        ("encoder.*.fc1", NNCFInt(symmetric=False, group_size=16)),
        ("encoder.*.fc2", NNCFInt()),
        ("encoder.*.q_proj", NNCFInt(bits=8, symmetric=False)),
        Rule("encoder.layers.0", Float16(), kinds=("linear", "vector")),
    ]
)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    model = tiny_whisper(INT4)
    return model, samebits.export(model, tmp_path_factory.mktemp("ir") / "ir", to="openvino")


def same_files(a, b):
    return all((a / name).read_bytes() == (b / name).read_bytes() for name in (XML, BIN))


@pytest.mark.parametrize("recipe", [INT4, MIXED, "none"], ids=["int4", "mixed", "float"])
def test_a_built_graph_computes_the_model_and_comes_back_as_the_same_bytes(recipe, tmp_path):
    model = tiny_whisper(recipe)
    out = samebits.export(model, tmp_path / "a", to="openvino")
    checks = samebits.verify(out, against=model).checks
    assert [check.passed for check in checks] == [True, True, True, True, None, None, True, True], checks
    imported = samebits.load(out / XML)
    assert same_files(out, samebits.export(imported, tmp_path / "b", to="openvino", like=out))
    assert same_files(out, samebits.export(imported, tmp_path / "c", to="openvino"))
    # Equal constants share bytes, so the file is no larger than what `inspect` counts, plus a few shapes.
    assert 0 <= (out / BIN).stat().st_size - samebits.inspect(imported).bytes < 400


def test_a_graph_alone_is_enough_even_after_a_windows_checkout(built, tmp_path):
    model, out = built
    (tmp_path / "g.xml").write_bytes(b"\xef\xbb\xbf" + (out / XML).read_bytes().replace(b"\n", b"\r\n"))
    assert same_files(out, samebits.export(model, tmp_path / "b", to="openvino", like=tmp_path / "g.xml"))
    with pytest.raises(InputError, match=r"g\.bin: no such file.*--like"):
        samebits.load(tmp_path / "g.xml")


def test_constants_that_shared_bytes_are_parted_when_they_come_to_differ(built, tmp_path):
    fresh = samebits.create("whisper", SIZES)  # Its biases are all zero.
    samebits.quantize(fresh, INT4)
    like = samebits.export(fresh, tmp_path / "like", to="openvino")
    out = samebits.export(built[0], tmp_path / "out", to="openvino", like=like)
    assert (out / BIN).stat().st_size > (like / BIN).stat().st_size
    assert samebits.verify(out, against=built[0])


def test_a_graph_is_a_recipe(tmp_path):
    like = samebits.export(tiny_whisper(MIXED), tmp_path / "like", to="openvino")
    assert same_files(like, samebits.export(tiny_whisper(like), tmp_path / "out", to="openvino", like=like))


@pytest.mark.parametrize(
    "name",
    ["self.encoder.layers.1.fc2.weight", "self.encoder.conv1.weight/scale", "self.encoder.layer_norm.bias"],
)
def test_verify_fails_on_one_flipped_bit(built, tmp_path, cli, name):
    model, out = built[0], shutil.copytree(built[1], tmp_path / "ir")
    samebits.save(model, tmp_path / "model")
    data = bytearray((out / BIN).read_bytes())
    data[next(constant for constant in Ir(out / XML).constants if constant.name == name).span[0]] ^= 1
    (out / BIN).write_bytes(data)
    assert cli("verify", out)[0] == 1
    (out / "samebits.json").unlink()  # The tensors show it without the hashes.
    status, printed, _ = cli("verify", out, "--against", tmp_path / "model")
    assert status == 1
    assert name.removeprefix("self.").partition("/")[0] in printed


def test_verify_fails_on_a_graph_that_computes_something_else(built, tmp_path):
    out = shutil.copytree(built[1], tmp_path / "ir")
    (out / "samebits.json").unlink()
    (out / XML).write_text(
        (out / XML).read_text().replace('type="Gelu" version="opset7"', 'type="Relu" version="opset1"', 1)
    )
    (failed,) = (check for check in samebits.verify(out, against=built[0]).checks if check.passed is False)
    assert failed.name.startswith("encoder in OpenVINO")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: tiny_whisper(INT4, encoder_layers=1), "has encoder_layers = 2, and the model has 1"),
        (lambda: tiny_whisper(INT4, encoder_attention_heads=4), "encoder_attention_heads = 2"),
        (
            lambda: tiny_whisper(),
            "conv1.weight: the graph holds it as int8_asym, per channel, and the model as float32",
        ),
        (lambda: tiny_whisper(Recipe([("*", NNCFInt(bits=8))])), "decoder is trained or quantized"),
        (
            lambda: tiny_whisper(Recipe(activations={"*.fc1.input": Float16()})),
            "cannot store activations as float16",
        ),
    ],
)
def test_a_model_that_does_not_fit_leaves_no_output(built, tmp_path, model, message):
    with pytest.raises(InputError, match=message):
        samebits.export(model(), tmp_path / "out", to="openvino", like=built[1] / XML)
    assert list(tmp_path.iterdir()) == []


def test_a_trained_decoder_and_a_nan_are_never_dropped(built, tmp_path):
    for path, value, message in (
        ("decoder.layer_norm.bias", 1, "decoder is trained"),
        ("encoder.conv2.weight", np.nan, "not finite"),
    ):
        model = tiny_whisper(INT4)
        slots(model)[path].set_latent(np.full(slots(model)[path].shape, value))
        with pytest.raises(InputError, match=message):
            samebits.export(model, tmp_path / "out", to="openvino", like=built[1] / XML)


def test_a_folder_of_ours_takes_another_decoder(built, tmp_path):
    model = tiny_whisper(INT4, seed=1)
    out = samebits.export(model, tmp_path / "out", to="openvino", like=built[1])
    assert samebits.verify(out, against=model)
    assert (
        sum(check.name.startswith("decoder in") for check in samebits.verify(out, against=model).checks) == 2
    )


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (BIN, lambda data: data[:-9], "is truncated"),
        (BIN, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (XML, lambda data: data[: len(data) // 2], "is truncated or is not XML"),
        (XML, lambda data: b"<html/>", "is a web page"),
        (XML, lambda data: b"<svg/>", "not an OpenVINO IR"),
        (XML, lambda data: b'<!DOCTYPE net [<!ENTITY a "b">]><net/>', "entities"),
        (
            XML,
            lambda data: data.replace(b'name="self.encoder.layer_norm.bias"', b'name="other"'),
            "does not hold encoder.layer_norm.bias as it says",
        ),
    ],
)
def test_a_damaged_file_is_named(built, tmp_path, name, damage, message):
    out = shutil.copytree(built[1], tmp_path / "ir")
    (out / name).write_bytes(damage((out / name).read_bytes()))
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        samebits.load(out)


def test_a_tensor_that_whisper_lacks_is_named(built, tmp_path):
    (tmp_path / XML).write_bytes(
        (built[1] / XML).read_bytes().replace(b"__module.encoder.layer_norm/", b"other/")
    )
    with pytest.raises(InputError, match=r"unknown tensor self\.encoder\.layer_norm"):
        samebits.export(built[0], tmp_path / "out", like=tmp_path / XML)


def test_the_reference_graph_gets_the_bytes_that_optimum_intel_wrote(shared, tmp_path, cli):
    like = shared / "reference" / "whisper-tiny-encoder-int4.xml"
    flags = "--recipe", "openvino-int4", "--to", "openvino", "--like", like
    assert cli("export", "openai/whisper-tiny", *flags, "--out", tmp_path / "ir")[0] == 0
    assert (
        files.sha256(tmp_path / "ir" / BIN)
        == "c193104c9c0a8cb1d50a774b00de647a7b455bad4cbb4892ff91e29dd5dc1430"
    )
    assert (tmp_path / "ir" / XML).read_bytes() == like.read_bytes()
    assert (
        cli("export", tmp_path / "ir", "--to", "openvino", "--like", like, "--out", tmp_path / "again")[0]
        == 0
    )
    assert same_files(tmp_path / "ir", tmp_path / "again")
    data = shared / "data" / "librispeech" / "dev"
    status, printed, _ = cli("eval", tmp_path / "ir", "--data", data, "--max-examples", 4, "--json")
    scores = json.loads(printed)
    assert status == 0
    assert scores["runtime"].startswith("OpenVINO")
    assert 0 < scores["wer"] < 0.4
    assert 0.01 < scores["kl"] < 0.4


def test_eval_can_leave_the_runtime_its_default_settings(
    whisper_checkpoint, speech, tmp_path, cli, monkeypatch
):
    import openvino

    samebits.quantize(model := samebits.load(whisper_checkpoint), INT4)
    out, settings, original = samebits.export(model, tmp_path / "ir"), [], openvino.Core.compile_model

    def spy(core, xml, device, config):
        settings.append(config)
        return original(core, xml, device, config)

    monkeypatch.setattr(openvino.Core, "compile_model", spy)
    flags = "--data", speech, "--max-examples", 2, "--json"
    exact = json.loads(cli("eval", out, *flags)[1])
    assert [config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] for config in settings[:1]] == ["0"]
    settings.clear()
    usual = json.loads(cli("eval", out, *flags, "--runtime-defaults")[1])
    assert settings and not any(settings)
    assert usual["runtime"] == f"{exact['runtime']}, default settings"
    code, _, message = cli("eval", whisper_checkpoint, *flags, "--runtime-defaults")
    assert code == 2 and "is for an export" in message
