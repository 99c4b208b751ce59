"""Adapters, added tokens and other towers, against PEFT and transformers."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import samebits
from samebits import InputError
from samebits.targets.base import relative_l2
from samebits.targets.safetensors.tensors import SINGLE, Tensors, write_tensors
from tests.families import SHAPES
from tests.multilingual import byte_tokenizer

IDS = np.array([[3, 1, 4, 1, 5, 9]])


def upstream(kind):
    torch.manual_seed(0)
    if kind == "gpt2":
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)
        )
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))


def adapted(kind, folder, **settings):
    """Saves a base and an adapter, and gives PEFT's logits."""
    (model := upstream(kind)).save_pretrained(folder / "base")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=6, **settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.peft_config["default"].base_model_name_or_path = str(folder / "base")
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return model(torch.tensor(IDS)).logits.detach()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True, "bias": "all"}),
        (
            "llama",
            {
                "target_modules": ["q_proj", "embed_tokens"],
                "use_rslora": True,
                "modules_to_save": ["lm_head"],
            },
        ),
        (
            "llama",
            {
                "target_modules": "all-linear",
                "use_dora": True,
                "rank_pattern": {"v_proj": 4},
                "alpha_pattern": {"up_proj": 1},
            },
        ),
    ],
)
def test_an_adapter_is_merged_alone_or_beside_its_base(kind, settings, tmp_path):
    expected = adapted(kind, tmp_path, **settings)
    assert relative_l2(samebits.load(tmp_path / "base")(IDS), expected) > 0.01
    assert relative_l2(samebits.load(tmp_path / "adapter")(IDS), expected) < 1e-5
    shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    assert relative_l2(samebits.load(tmp_path / "base")(IDS), expected) < 1e-5


@pytest.mark.parametrize(
    ("modules", "change", "message"),
    [
        (["wte"], {}, "is for a table that the head shares"),
        (["c_fc"], {"peft_type": "IA3"}, "of type IA3"),
        (["c_fc"], {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights is not supported"),
        (["c_fc"], {"fan_in_fan_out": False}, "do not fit"),
        (["c_fc"], {"base_model_name_or_path": "./gone"}, "the base model of the adapter .*no such file"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(modules, change, message, tmp_path):
    adapted("gpt2", tmp_path, target_modules=modules, fan_in_fan_out=True)
    config = tmp_path / "adapter" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        samebits.load(tmp_path / "adapter")


def test_added_tokens_of_the_tokenizers_config_are_whole(tmp_path):
    upstream("gpt2").save_pretrained(tmp_path)
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    listed = {"264": {"content": "<think>", "special": False}, "265": {"content": "<end>", "special": True}}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": listed}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    text = "a<think>b<end>"
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert samebits.load(tmp_path).assets.tokenizer.encode(text).ids == expected == [64, 264, 65, 265]
    settings["added_tokens_decoder"]["300"] = {"content": "<odd>", "special": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("<odd>")
    assert samebits.load(tmp_path).assets.tokenizer.encode("<odd>").ids == expected == [266]


@pytest.mark.parametrize("tower", ["model.language_model.visual", "model.visual", "vision_tower"])
def test_a_vision_tower_is_passed_over_under_any_of_its_names(tower, tmp_path):
    out = samebits.export(
        model := samebits.create("deltanet", SHAPES["deltanet"]), tmp_path / "out", "safetensors"
    )
    write_tensors(out / SINGLE, {**Tensors([out / SINGLE]), f"{tower}.blocks.0.weight": np.ones(2, "f4")})
    assert samebits.verify(out / SINGLE, model)
