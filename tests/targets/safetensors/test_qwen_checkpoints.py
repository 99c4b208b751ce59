import json

import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from safetensors.torch import load_file, save_file

import samebits
from samebits.quant import NNCFInt
from samebits.targets.base import relative_l2
from samebits.targets.safetensors.deltanet import read_config
from tests import families
from tests.models import qwen_checkpoints as qwen

IDS = np.random.default_rng(0).integers(96, size=(2, 70))

forward = nnx.jit(lambda model: model(IDS))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_loads_in_transformers(model, out, architecture):
    samebits.export(model, out, to="safetensors")
    again, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert type(again).__name__ == architecture and not any(report.values())
    assert relative_l2(qwen.logits_of(again, IDS), forward(model)) < 1e-4
    assert samebits.verify(out, model).passed


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_sharded_bfloat16_multimodal_checkpoint_loads_as_its_text_model(tied, tmp_path):
    upstream = qwen.multimodal(tied=tied).to(torch.bfloat16)
    upstream.save_pretrained(source := tmp_path / "source", max_shard_size="20KB")
    index = source / "model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"]
    assert len(set(places.values())) > 2 and any(name.startswith("model.visual.") for name in places)
    save_file({"mtp.fc.weight": torch.ones(2, 2)}, source / "mtp.safetensors")
    edit_json(index, weight_map=places | {"mtp.fc.weight": "mtp.safetensors"})

    model = samebits.load(source)
    upstream = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(source, dtype=torch.float32)
    assert (model.config.rope_theta, model.config.tie_word_embeddings) == (1e7, tied)
    assert relative_l2(forward(model), qwen.logits_of(upstream, IDS)) < 1e-4
    assert_loads_in_transformers(model, out := tmp_path / "out", "Qwen3_5ForCausalLM")
    theirs, ours = (json.loads((folder / "config.json").read_text()) for folder in (source, out))
    assert all(ours[key] == theirs[key] for key in ("architectures", "model_type"))
    assert load_file(out / "model.safetensors").keys() == {*places, "mtp.fc.weight"}


@pytest.mark.parametrize("dense", [{"num_experts": 0}, {"num_experts": 4, "mlp_only_layers": [0, 1]}])
def test_qwen3_next_loads_and_goes_back_as_it_came(dense, tmp_path):
    upstream = qwen.qwen3_next(**dense)
    upstream.save_pretrained(tmp_path / "source")
    model = samebits.load(tmp_path / "source")
    assert relative_l2(forward(model), qwen.logits_of(upstream, IDS)) < 1e-4
    assert_loads_in_transformers(model, tmp_path / "out", "Qwen3NextForCausalLM")
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("source", "out"))
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)


@pytest.mark.slow
def test_a_tied_head_with_its_own_format_is_written_untied(tmp_path):
    model = samebits.create("deltanet", qwen.SHAPE)
    samebits.quantize(model, samebits.Recipe([("lm_head", NNCFInt(group_size=16))], folds=["gated_norm"]))
    assert_loads_in_transformers(model, tmp_path / "out", "Qwen3_5ForCausalLM")


def test_a_stored_copy_of_a_tied_head_has_to_be_a_copy(tmp_path):
    upstream = qwen.qwen3_5(tie_word_embeddings=True)
    upstream.save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    table = tensors["model.embed_tokens.weight"]
    save_file(tensors | {"lm_head.weight": table.clone()}, tmp_path / "new")
    (tmp_path / "new").replace(path)
    assert samebits.load(tmp_path).config.tie_word_embeddings
    save_file(tensors | {"lm_head.weight": 2 * table}, tmp_path / "new")
    (tmp_path / "new").replace(path)
    with pytest.raises(samebits.InputError, match=r"lm_head\.weight differs"):
        samebits.load(tmp_path)


@pytest.mark.parametrize("kind", [transformers.Qwen3_5TextConfig, transformers.Qwen3NextConfig])
def test_missing_keys_mean_what_they_mean_in_transformers(kind):
    config, upstream = read_config({"model_type": kind.model_type, "num_experts": 0}, ()), kind()
    for name, value in vars(config).items():
        if name != "full_attention_interval":
            expected = upstream.rope_parameters.get(name) or getattr(upstream, name)
            assert value == (tuple(expected) if name == "layer_types" else expected), name


def test_rotary_settings_of_older_configs_are_read():
    older = {"rope_theta": 10_000_000, "partial_rotary_factor": 0.5, "rope_scaling": None}
    config = read_config({"model_type": "qwen3_next", "num_experts": 0, **older}, ())
    assert (config.rope_theta, config.rotary_dim) == (1e7, 128)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "qwen3_5_moe", "text_config": {"num_experts": 256}},
            "mixture-of-experts.*qwen3_5_moe",
        ),
        ({"model_type": "qwen3_next", "num_experts": 512}, "mixture-of-experts.*num_experts = 512"),
        ({"model_type": "qwen3_next", "num_experts": 4, "mlp_only_layers": [0]}, "mixture-of-experts"),
        (
            {"model_type": "qwen3_next", "mlp_only_layers": 3, "decoder_sparse_step": "x"},
            "decoder_sparse_step",
        ),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "rope_type is 'yarn'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"text_config": [1]}, "text_config: expected keys"),
        ({"num_hidden_layers": 10**9, "layer_types": None}, "num_hidden_layers is 1000000000"),
        ({"intermediate_size": 64}, r"mlp\.down_proj\.weight has shape \[32, 48\]"),
        ({"tie_word_embeddings": False}, r"lm_head\.weight is missing"),
    ],
)
def test_what_cannot_be_loaded_is_named(changes, message, tmp_path):
    samebits.export(samebits.create("deltanet", qwen.SHAPE), out := tmp_path / "out", to="safetensors")
    text = json.loads((out / "config.json").read_text())["text_config"]
    (out / "config.json").write_text(json.dumps(text | changes))
    with pytest.raises(samebits.InputError, match=message):
        samebits.load(out)


def test_a_large_model_is_written_in_shards_that_transformers_loads(tmp_path, monkeypatch):
    monkeypatch.setattr("samebits.targets.safetensors.tensors._SHARD_BYTES", 30_000)
    model = samebits.create("deltanet", families.SHAPES["deltanet"] | {"vocab_size": 96})
    assert_loads_in_transformers(model, tmp_path / "out", "Qwen3_5ForCausalLM")
    sizes = [path.stat().st_size for path in tmp_path.glob("out/model-*-of-*.safetensors")]
    assert len(sizes) > 2 and max(sizes) < 32_000
    assert not (tmp_path / "out/model.safetensors").exists()
