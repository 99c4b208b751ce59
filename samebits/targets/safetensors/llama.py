"""Llama, Mistral, Qwen2 and Qwen3 checkpoints, as transformers keeps them."""

from collections.abc import Collection
from typing import Any

from samebits import schema
from samebits.errors import InputError, at
from samebits.layers.slots import slots
from samebits.models.llama import Llama, LlamaConfig
from samebits.targets.layout import Layout, Row
from samebits.targets.safetensors.reading import config_from, section

_HEAD, _TABLE = "lm_head.weight", "embed_tokens.weight"
_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}

# What transformers assumes for a key that config.json leaves out.
_COMMON = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rope_theta": 10_000.0,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_QWEN = {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
}
_DEFAULTS = {
    "llama": {"vocab_size": 32_000, "intermediate_size": 11_008, "max_position_embeddings": 2048},
    "mistral": {
        "vocab_size": 32_000,
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_WINDOW, _FULL_LAYERS = 4096, 28
_BIASES = ("attention_bias", "mlp_bias")
_UNUSED = {"llama": (), "mistral": _BIASES, "qwen2": _BIASES, "qwen3": ("mlp_bias",)}
"""Keys that transformers does not read for that model."""


def read_config(data: dict[str, Any], names: Collection[str]) -> LlamaConfig:
    if (kind := str(data.get("model_type"))) not in _ARCHITECTURES:
        what = "a mixture-of-experts (MoE) model" if "moe" in kind else "another architecture"
        raise InputError(
            f"model_type {kind!r} is {what}; only dense {', '.join(_ARCHITECTURES)} are supported"
        )
    given = {key: value for key, value in data.items() if value is not None and key not in _UNUSED[kind]}
    window, data = data.get("sliding_window", _WINDOW), _COMMON | _DEFAULTS[kind] | given
    data |= {"model_type": "llama" if kind == "mistral" else kind, "sliding_window": None, "full_layers": 0}
    if data.get("hidden_act", "silu") not in ("silu", "swish"):
        raise InputError(f"hidden_act is {data['hidden_act']!r}; only 'silu' is supported")
    rope = dict(section(data, "rope_scaling", None) or section(data, "rope_parameters", {}))
    if (share := rope.pop("partial_rotary_factor", data.get("partial_rotary_factor", 1))) != 1:
        raise InputError(f"partial_rotary_factor is {share}; only 1 is supported")
    theta = rope.pop("rope_theta", data["rope_theta"])
    sizes = config_from(LlamaConfig, data, rope_scaling=None, num_key_value_heads=1, rope_theta=theta)
    data |= _sliding(kind, window, data, sizes)
    implied = {
        "head_dim": sizes.hidden_size // sizes.num_attention_heads,
        "num_key_value_heads": sizes.num_attention_heads,
    }
    with at("rope_scaling"):
        scaling = _scaling(rope, sizes.max_position_embeddings)
    return config_from(LlamaConfig, implied | data, rope_scaling=scaling, rope_theta=theta)


def _sliding(kind: str, window: Any, data: dict[str, Any], sizes: LlamaConfig) -> dict[str, Any]:
    """The config's fields for a sliding window, if any layer has one that a text can outgrow."""
    if kind == "llama" or (kind != "mistral" and not data.get("use_sliding_window")) or window is None:
        return {}
    layers, full = (
        sizes.num_hidden_layers,
        0 if kind == "mistral" else data.get("max_window_layers", _FULL_LAYERS),
    )
    if kind != "mistral" and isinstance(types := data.get("layer_types"), list):
        full = types.count("full_attention")
        if types != _layer_types(full, layers):
            raise InputError("layer_types has to list full_attention first, and then sliding_attention")
    config = config_from(LlamaConfig, vars(sizes), sliding_window=window, full_layers=full)
    is_used = config.full_layers < layers and config.sliding_window < sizes.max_position_embeddings
    return {"sliding_window": window, "full_layers": full} if is_used else {}


def _layer_types(full: int, layers: int) -> list[str]:
    """As config.json lists them, for a model whose first `full` layers have no sliding window."""
    return ["full_attention"] * full + ["sliding_attention"] * (layers - full)


def _scaling(rope: dict[str, Any], positions: int) -> dict[str, Any] | None:
    """Any key that `RopeScaling` lacks is refused when the config is built."""
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind == "default":
        return None
    if kind not in ("linear", "llama3", "yarn"):
        raise InputError(f"rope_type is {kind!r}; only linear, llama3 and yarn are supported")
    given = {key: value for key, value in rope.items() if value is not None}
    return {"rope_type": kind, "original_max_position_embeddings": positions, **given}


def write_config(model: Llama) -> dict[str, Any]:
    """The model's `config.json`.

    The rotary settings have their older names, which transformers and every converter read.
    """
    source, config = model.assets.json("config.json"), model.config
    data = {key: value for key, value in source.items() if key.endswith("_token_id")}
    is_mistral = config.model_type == "llama" and (
        config.sliding_window or source.get("model_type") == "mistral"
    )
    kind = "mistral" if is_mistral else config.model_type
    unused = *_UNUSED[kind], "sliding_window", "full_layers"
    data |= {key: x for key, x in schema.plain_fields(config).items() if key not in unused}
    if is_mistral:
        data |= {"model_type": kind, "sliding_window": config.sliding_window}
    elif config.sliding_window:
        data |= {
            "use_sliding_window": True,
            "sliding_window": config.sliding_window,
            "max_window_layers": config.full_layers,
            "layer_types": _layer_types(config.full_layers, config.num_hidden_layers),
        }
    if config.rope_scaling is not None:
        context, scaling = "original_max_position_embeddings", schema.plain_fields(config.rope_scaling)
        own = {
            "linear": (),
            "llama3": (context, "low_freq_factor", "high_freq_factor"),
            "yarn": (context, "beta_fast", "beta_slow", "attention_factor"),
        }
        keys = ("rope_type", "factor", *own[config.rope_scaling.rope_type])
        data["rope_scaling"] = {key: scaling[key] for key in keys if scaling[key] is not None}
    return {
        "architectures": [_ARCHITECTURES[kind]],
        **data,
        "hidden_act": "silu",
        "dtype": "float32",
        "tie_word_embeddings": slots(model)[_HEAD].is_alias,
    }


def layout(model: Llama, names: Collection[str] | None) -> Layout:
    """Maps the model's weights to the checkpoint's tensors.

    A bare `LlamaModel` has no prefix, and old checkpoints store the rotary frequencies.
    """
    by_path, prefix = slots(model), "" if _TABLE in (names or ()) else "model."
    rows, ignored = (
        [Row(prefix + path, path) for path in by_path if path != _HEAD],
        ("*.rotary_emb.inv_freq",),
    )
    if by_path[_HEAD].is_alias:
        return Layout(rows, ignored=ignored, copies={_HEAD: prefix + _TABLE})
    return Layout([*rows, Row(_HEAD, _HEAD)], ignored=ignored)
