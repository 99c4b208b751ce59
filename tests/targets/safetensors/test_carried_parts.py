"""Qwen3.5's vision tower and multi-token-prediction layers, which travel with the text model."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import samebits
from tests.models import qwen_checkpoints as qwen

WEIGHTS = "model.safetensors"


def others(folder):
    tensors = load_file(folder / WEIGHTS)
    return {k: (x.dtype, x.tolist()) for k, x in tensors.items() if k.startswith(("model.visual.", "mtp."))}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(folder, change):
    save_file(change({k: x.clone() for k, x in load_file(folder / WEIGHTS).items()}), folder / WEIGHTS)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = qwen.multimodal(tied=True, linear_value_head_dim=8)
    model.to(torch.bfloat16).save_pretrained(folder := tmp_path_factory.mktemp("qwen"))
    rewrite(folder, lambda tensors: tensors | {"mtp.fc.weight": torch.randn(32, 64).bfloat16()})
    (config := config_of(folder))["text_config"]["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        (folder / name).write_text('{"patch_size": 2}')
    return folder


@pytest.mark.slow
def test_a_run_gives_them_back_after_its_checkpoint_is_gone(source, tmp_path):
    copy, rows = shutil.copytree(source, tmp_path / "copy"), [np.arange(16)] * 4
    samebits.finetune(model=copy, data=rows, steps=1, sequence_length=16, out=tmp_path / "run")
    shutil.rmtree(copy)
    out = samebits.export(tmp_path / "run", tmp_path / "out", "safetensors")
    assert others(out) == others(source) and len(others(out)) > 10
    assert config_of(out)["text_config"]["mtp_num_hidden_layers"] == 1
    assert all(config_of(out)[key] == config_of(source)[key] for key in ("vision_config", "image_token_id"))
    assert (out / "video_preprocessor_config.json").exists()
    _, report = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())


def test_a_nested_tower_gets_its_released_name_and_verify_compares_it(source, tmp_path):
    nested = shutil.copytree(source, tmp_path / "nested")
    rewrite(nested, lambda old: {k.replace(".visual.", ".language_model.visual."): x for k, x in old.items()})
    out = samebits.export(nested, tmp_path / "out", "safetensors")
    assert others(out) == others(source)
    (out / "samebits.json").unlink()
    assert samebits.verify(out, source)
    rewrite(out, lambda old: old | {"mtp.fc.weight": 2 * old["mtp.fc.weight"]})
    assert not samebits.verify(out, source)
    rewrite(nested, lambda old: {k: x for k, x in old.items() if "visual" not in k})
    assert not samebits.verify(nested, source)


def test_a_model_that_was_saved_without_them_takes_its_checkpoints(source, tmp_path, caplog):
    model = samebits.load(copy := shutil.copytree(source, tmp_path / "copy"))
    model.carried = model.carried.only([])
    samebits.save(model, tmp_path / "saved")
    assert others(samebits.export(tmp_path / "saved", tmp_path / "out", "safetensors")) == others(source)
    shutil.rmtree(copy)
    out = samebits.export(tmp_path / "saved", tmp_path / "out", "safetensors")
    assert "leaves out the vision tower and the multi-token-prediction layers" in caplog.text
    assert "vision_config" not in config_of(out)


@pytest.mark.parametrize("to", ["gguf", "mlx", pytest.param("onnx", marks=pytest.mark.slow)])
def test_another_target_says_what_it_leaves_out(source, to, tmp_path, caplog):
    out = samebits.export(source, tmp_path / "out", to)
    assert f"The {to} export leaves out the vision tower" in caplog.text
    assert not any(word in json.dumps(config_of(out)) for word in ("vision", "image", "Conditional"))
    assert not list(out.glob("*preprocessor_config.json"))
