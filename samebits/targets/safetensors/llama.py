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
_MISTRAL_WINDOW = 4096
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
    window, data = data.get("sliding_window", _MISTRAL_WINDOW), _COMMON | _DEFAULTS[kind] | given
    if kind == "mistral":
        data |= {"model_type": "llama", "max_position_embeddings": _within(window, data)}
    if data.get("hidden_act", "silu") not in ("silu", "swish"):
        raise InputError(f"hidden_act is {data['hidden_act']!r}; only 'silu' is supported")
    rope = dict(section(data, "rope_scaling", None) or section(data, "rope_parameters", {}))
    if (share := rope.pop("partial_rotary_factor", data.get("partial_rotary_factor", 1))) != 1:
        raise InputError(f"partial_rotary_factor is {share}; only 1 is supported")
    theta = rope.pop("rope_theta", data["rope_theta"])
    sizes = config_from(LlamaConfig, data, rope_scaling=None, num_key_value_heads=1, rope_theta=theta)
    if kind.startswith("qwen") and _slides(data, sizes.num_hidden_layers):
        raise InputError(
            "it has sliding-window attention, which is not supported; set use_sliding_window to false"
        )
    implied = {
        "head_dim": sizes.hidden_size // sizes.num_attention_heads,
        "num_key_value_heads": sizes.num_attention_heads,
    }
    with at("rope_scaling"):
        scaling = _scaling(rope, sizes.max_position_embeddings)
    return config_from(LlamaConfig, implied | data, rope_scaling=scaling, rope_theta=theta)


def _within(window: Any, data: dict[str, Any]) -> int:
    """A Mistral is a Llama for as long as a text fits in its sliding window, so that is its longest text."""
    sizes = [data["max_position_embeddings"], *([] if window is None else [window])]
    if not all(type(size) is int and size > 0 for size in sizes):
        raise InputError(f"max_position_embeddings and sliding_window have to be counts, not {sizes}")
    return min(sizes)


def _slides(data: dict[str, Any], layers: int) -> bool:
    if "layer_types" in data:
        return data["layer_types"] != ["full_attention"] * layers
    return bool(data.get("use_sliding_window")) and data.get("max_window_layers", 28) not in range(
        layers, 1 << 30
    )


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
    """The rotary settings have their older names, which transformers and every converter read."""
    source, config = model.assets.json("config.json"), model.config
    data = {key: value for key, value in source.items() if key.endswith("_token_id")}
    kind = "mistral" if source.get("model_type") == "mistral" else config.model_type
    data |= {key: x for key, x in schema.plain_fields(config).items() if key not in _UNUSED[kind]}
    if kind == "mistral":
        own_window: dict[str, Any] = {
            key: source[key] for key in ("max_position_embeddings", "sliding_window") if key in source
        }
        data |= {"model_type": kind, **own_window}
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
    """A bare `LlamaModel` has no prefix, and old checkpoints store the rotary frequencies."""
    by_path, prefix = slots(model), "" if _TABLE in (names or ()) else "model."
    rows, ignored = (
        [Row(prefix + path, path) for path in by_path if path != _HEAD],
        ("*.rotary_emb.inv_freq",),
    )
    if by_path[_HEAD].is_alias:
        return Layout(rows, ignored=ignored, copies={_HEAD: prefix + _TABLE})
    return Layout([*rows, Row(_HEAD, _HEAD)], ignored=ignored)
