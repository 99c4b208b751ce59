"""Small random decoders of each architecture that llama.cpp and mlx-lm run."""

import jax
import numpy as np

import samebits
from samebits.layers.variables import variables

SIZES = {
    "vocab_size": 320, "hidden_size": 256, "intermediate_size": 192, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 256,
}  # fmt: skip
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64}
DECODERS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "llama3", **STRETCHED}},
    "qwen2": {"model_type": "qwen2", "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "qwen3": {
        "model_type": "qwen3", "head_dim": 32, "num_key_value_heads": 1, "tie_word_embeddings": False,
        "rope_scaling": {"rope_type": "yarn", **STRETCHED},
    },
    "hybrid": {
        "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 8,
        "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    },
}  # fmt: skip


def decoder(name, recipe="none", **changes):
    """Biases and norms are random too, so that no two tensors can be mixed up unnoticed."""
    model = samebits.create("deltanet" if name == "hybrid" else "llama", SIZES | DECODERS[name] | changes)
    generator = np.random.default_rng(0)
    for variable in variables(model).values():
        noise = generator.normal(0, 0.1 if variable.ndim == 1 else 0.02, variable.shape).astype("f4")
        variable.set_value(jax.device_put(variable[...] + noise))
    samebits.quantize(model, recipe)
    return model
