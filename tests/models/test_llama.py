import json

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import samebits
from samebits import InputError
from samebits.layers.compiled import compiled
from samebits.targets.base import relative_l2
from samebits.targets.safetensors.llama import read_config
from tests.models.qwen_checkpoints import logits_of

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256,
}  # fmt: skip
SCALED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "head_dim": 16}),
    "biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ),
    "qwen2": ("qwen2", {}),
    "mistral's window": ("mistral", {"sliding_window": 9}),
    "qwen2's window": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_parameters": SCALED | {"rope_type": "yarn"}}),
}
IDS = np.random.default_rng(0).integers(96, size=(2, 70), dtype=np.int32)

forward = compiled(lambda model, ids: model(ids))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_random_checkpoint_gives_transformers_logits_and_goes_back(name, tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(CONFIGS[name][0], **SHAPE, **CONFIGS[name][1])
    upstream = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in upstream.parameters():
        parameter += 0.2 * torch.randn(parameter.shape)
    upstream.save_pretrained(tmp_path / "source")
    model, expected = samebits.load(tmp_path / "source"), logits_of(upstream, IDS)
    assert relative_l2(forward(model, IDS), expected) < 1e-5
    out = samebits.export(model, tmp_path / "out", "safetensors")
    again, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert type(again) is type(upstream) and not any(report.values())
    np.testing.assert_array_equal(logits_of(again, IDS), expected)
    samebits.save(model, tmp_path / "saved")
    assert samebits.load(tmp_path / "saved").config == model.config


@pytest.mark.slow
def test_smollm2_gives_transformers_logits():
    model = samebits.load(SMOLLM)
    ids = np.int32(
        [model.assets.tokenizer.encode("The ferry leaves at six, and comes back by noon. " * 4).ids]
    )
    upstream = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    assert relative_l2(forward(model, ids), logits_of(upstream, ids)) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_missing_keys_mean_what_they_mean_in_transformers(kind):
    upstream = transformers.AutoConfig.for_model(kind)
    theirs = upstream.to_dict() | upstream.rope_parameters
    ours = {name: x for name, x in vars(read_config({"model_type": kind}, ())).items() if name in theirs}
    assert len(ours) > 10 and ours == {name: theirs[name] for name in ours}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "qwen3_moe"}, "mixture-of-experts"),
        ({"model_type": "llama4"}, "another architecture"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window is 0"),
        (
            {
                "model_type": "qwen3",
                "use_sliding_window": True,
                "layer_types": ["sliding_attention", "full_attention"] * 16,
            },
            "full_attention first",
        ),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "mscale": 1}}, "mscale"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"num_key_value_heads": 5}, "multiple of num_key_value_heads"),
    ],
)
def test_what_is_not_implemented_is_refused_before_the_weights_download(
    config, message, tmp_path, monkeypatch
):
    def download(name, revision, allow_patterns):
        assert not any("safetensors" in pattern for pattern in allow_patterns)
        return tmp_path

    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: tmp_path / "config.json")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(InputError, match=message):
        samebits.load("some/model")
