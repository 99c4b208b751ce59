"""Which target an export gets, what it tells of this machine, and what `--recipe` may change."""

import json
import shutil
import sys

import numpy as np
import pytest
import transformers
from huggingface_hub import constants

import samebits
from samebits import InputError, Recipe
from samebits.layers.slots import slots
from samebits.quant import Q8_0, CoreMLInt, Float16, MLXInt, NNCFInt, ORTInt
from samebits.quant.recipe import ALL_KINDS
from tests.families import SHAPES

LLAMA = {
    "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 32,
    "tie_word_embeddings": True,
}  # fmt: skip
ROWS = [np.arange(16)] * 4
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private") / "float"
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"_name_or_path": str(folder)}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"vocab_file": str(folder / "vocab.json")}))
    return folder


def under(recipe, source):
    samebits.quantize(model := samebits.load(source), recipe)
    return model


def target_of(out):
    return json.loads((out / "samebits.json").read_text())["target"]


@pytest.mark.parametrize(
    ("recipe", "name", "wanted"),
    [
        ("gguf-f16", "out", "gguf"),
        ("gguf-f16", "out.safetensors", "safetensors"),
        pytest.param("coreml-fp16", "out", "coreml", marks=slow),
        pytest.param("none", "out.onnx", "onnx", marks=slow),
    ],
)
def test_a_preset_or_a_suffix_decides_the_target(checkpoint, recipe, name, wanted, tmp_path):
    samebits.save(under(recipe, checkpoint), tmp_path / "saved")
    options = {"lengths": [4]} if wanted == "coreml" else {}
    out = samebits.export(tmp_path / "saved", tmp_path / name, **options)
    assert target_of(out) == wanted
    if wanted == "gguf":
        assert target_of(samebits.export(out, tmp_path / "again")) == "gguf"
        like = samebits.export(checkpoint, tmp_path / "float.gguf")
        assert target_of(samebits.export(checkpoint, tmp_path / "like", like=like)) == "gguf"


@pytest.mark.parametrize(
    ("recipe", "to", "message"),
    [("none", "openvino", "is a name for coreml"), ("gguf-f16", None, "Core ML cannot hold it")],
)
def test_a_package_never_gets_another_targets_files(checkpoint, recipe, to, message, tmp_path):
    with pytest.raises(InputError, match=message):
        samebits.export(under(recipe, checkpoint), tmp_path / "a.mlpackage", to)
    assert not list(tmp_path.iterdir())


def test_a_gguf_name_is_one_file_that_is_replaced_only_as_it_was_written(checkpoint, tmp_path):
    out = samebits.export(checkpoint, tmp_path / "tiny.gguf")
    samebits.export(model := under("gguf-q8_0", checkpoint), out)
    assert out.read_bytes() == (samebits.export(model, tmp_path / "folder") / "model.gguf").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "folder",
        "tiny.gguf",
        "tiny.gguf.samebits.json",
    ]
    assert samebits.load(out).origin.source == str(checkpoint)
    out.write_bytes(edit := out.read_bytes() + b"\0")
    with pytest.raises(InputError, match=r"the edits to tiny\.gguf"):
        samebits.export(model, out)
    (tmp_path / "tiny.gguf.samebits.json").unlink()
    with pytest.raises(InputError, match="is not an earlier samebits export"):
        samebits.export(model, out)
    assert out.read_bytes() == edit


@pytest.mark.parametrize(
    "to", ["safetensors", "gguf", "mlx", *(pytest.param(x, marks=slow) for x in ("onnx-genai", "openvino"))]
)
def test_no_file_of_an_export_has_a_local_path(checkpoint, to, tmp_path):
    out = samebits.export(checkpoint, tmp_path / "out", to)
    paths = (path for path in out.rglob("*") if path.is_file())
    assert [path.name for path in paths if tmp_path.parent.name.encode() in path.read_bytes()] == []


def test_eval_finds_the_float_model_only_where_the_export_was_written(
    checkpoint, tmp_path, monkeypatch, caplog
):
    source = shutil.copytree(checkpoint, tmp_path / "float")
    out = samebits.export(under("gguf-q4_0", source), tmp_path / "out", "safetensors")
    options = samebits.DataOptions(sequence_length=16)
    assert samebits.evaluate(out, ROWS, options=options)["kl"] > 0
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "elsewhere"))
    assert "kl" not in samebits.evaluate(out, ROWS, options=options)
    assert "name it with --teacher" in caplog.text


def test_quantize_says_when_it_rounds_a_second_time(checkpoint, caplog):
    samebits.quantize(model := under("gguf-f16", checkpoint), "gguf-q8_0")
    samebits.quantize(model, "gguf-q8_0")
    assert not caplog.text
    samebits.quantize(model, "gguf-q4_0")
    assert "rounded a second time" in caplog.text


def test_the_command_refuses_to_round_a_saved_models_codes_again(checkpoint, cli, tmp_path):
    samebits.save(under("gguf-q8_0", checkpoint), tmp_path / "saved")
    status, _, told = cli("export", tmp_path / "saved", "--recipe", "gguf-q4_0", "--out", tmp_path / "out")
    assert (status, "a second time" in told, (tmp_path / "out").exists()) == (2, True, False)


def test_what_is_not_installed_is_named_before_a_model_is_read(checkpoint, cli, tmp_path, monkeypatch):
    (out := samebits.export(checkpoint, tmp_path / "a.gguf")).write_bytes(b"damaged")
    monkeypatch.setenv("PATH", "")
    for command in (("verify", out, "--against", "missing"), ("eval", out, "--data", checkpoint)):
        assert "this needs llama.cpp" in cli(*command)[2]
    monkeypatch.setitem(sys.modules, "gguf", None)
    for flags in (
        ("--recipe", "gguf-q4_0", "--out", "b"),
        ("--out", "b.gguf"),
        ("--to", "gguf", "--out", "b"),
    ):
        assert "pip install 'samebits[gguf]'" in cli("export", tmp_path / "missing", *flags)[2]


def float_head(format, **settings):
    return Recipe([("lm_head", None), samebits.Rule("*", format)], **settings)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_none_keeps_a_tied_head_in_float(family, tmp_path):
    model = samebits.create(family, LLAMA if family == "llama" else SHAPES[family])
    head = slots(model)["lm_head.weight"].value()
    samebits.quantize(model, float_head(ORTInt(block_size=16)))
    samebits.save(model, tmp_path / "saved")
    out = samebits.export(tmp_path / "saved", tmp_path / "out", "safetensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)
    np.testing.assert_array_equal(theirs.lm_head.weight.detach(), head)
    assert not np.array_equal(theirs.get_input_embeddings().weight.detach(), head)
    np.testing.assert_array_equal(model.head_matrix(), head)
    float_head(ORTInt(block_size=16), tied_head="shared").write(tmp_path / "recipe.yaml")
    samebits.quantize(model, tmp_path / "recipe.yaml")
    np.testing.assert_array_equal(model.head_matrix(), theirs.get_input_embeddings().weight.detach())


@pytest.mark.parametrize(
    "format",
    [Q8_0(), MLXInt(), *(pytest.param(x, marks=slow) for x in (ORTInt(), NNCFInt(group_size=32)))],
    ids=str,
)
def test_a_float_head_reaches_the_targets_file(checkpoint, format, tmp_path):
    model = under(float_head(format), checkpoint)
    found = slots(samebits.load(samebits.export(model, tmp_path / "out")))
    np.testing.assert_array_equal(
        found["lm_head.weight"].value(), slots(samebits.load(checkpoint))["lm_head.weight"].value()
    )
    np.testing.assert_array_equal(
        found["embed_tokens.weight"].value(), slots(model)["embed_tokens.weight"].value()
    )
    if isinstance(format, ORTInt | NNCFInt):
        assert samebits.verify(tmp_path / "out", model)


@slow
def test_a_float_head_is_calibrated_around_and_trains(checkpoint, tmp_path):
    recipe, settings = float_head(ORTInt()), {"data": ROWS, "sequence_length": 16, "calibration_batches": 1}
    samebits.finetune(model=checkpoint, recipe=recipe, steps=1, out=tmp_path / "run", **settings)
    found, wanted = (slots(samebits.load(x))["lm_head.weight"] for x in (tmp_path / "run", checkpoint))
    assert found.is_float_head
    np.testing.assert_allclose(found.value(), wanted.value(), atol=1e-3)  # A code is 5e-3 from the next.


def test_a_model_that_an_earlier_release_saved_still_shares_its_tables_codes(checkpoint, tmp_path):
    samebits.save(model := under(float_head(ORTInt(), tied_head="shared"), checkpoint), tmp_path / "saved")
    record = json.loads((path := tmp_path / "saved/samebits.json").read_text())
    del record["recipe"]["tied_head"]
    path.write_text(json.dumps(record))
    np.testing.assert_array_equal(samebits.load(path.parent).head_matrix(), model.head_matrix())


def test_a_target_without_a_place_for_a_float_head_refuses_it(checkpoint, whisper_checkpoint, tmp_path):
    rules = [("lm_head", None), ("embed_tokens", CoreMLInt()), samebits.Rule("*", Float16(), kinds=ALL_KINDS)]
    with pytest.raises(InputError, match=r"lm_head\.weight: Core ML cannot hold it as float32"):
        samebits.export(under(Recipe(rules), checkpoint), tmp_path / "out", lengths=[4])
    recipe = Recipe([("proj_out", None), ("decoder.embed_tokens", NNCFInt(bits=8))])
    with pytest.raises(InputError, match="tied_head: shared"):
        samebits.export(under(recipe, whisper_checkpoint), tmp_path / "out")
