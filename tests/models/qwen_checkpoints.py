"""Tiny random Qwen3.5 and Qwen3-Next models, made by transformers."""

import torch
import transformers

SHAPE = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}


def randomized(model):
    """Moves every weight off its special start, and slows the decay so that the state crosses chunks."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(0.15 * noise + {"dt_bias": -4, "A_log": 0.5}.get(name.rpartition(".")[2], 0))
            if name.endswith("linear_attn.norm.weight"):
                parameter += 1
    return model.eval()


def qwen3_5(**changes):
    return randomized(transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**SHAPE | changes)))


def qwen3_next(**changes):
    config = transformers.Qwen3NextConfig(**SHAPE | {"num_experts": 0} | changes)
    return randomized(transformers.Qwen3NextForCausalLM(config))


def multimodal(*, tied, **changes):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
    rope = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [1, 1, 0], "mrope_interleaved": True}
    config = transformers.Qwen3_5Config(
        text_config=SHAPE | {"tie_word_embeddings": tied, "rope_parameters": rope} | changes,
        vision_config=vision | {"patch_size": 2, "num_position_embeddings": 4},
        tie_word_embeddings=tied,
    )
    return randomized(transformers.Qwen3_5ForConditionalGeneration(config))


def logits_of(model, ids):
    with torch.no_grad():
        return model(input_ids=torch.as_tensor(ids)).logits.numpy()
