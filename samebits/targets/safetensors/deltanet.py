"""Dense Qwen3.5 and Qwen3-Next checkpoints, as transformers keeps them."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from samebits import schema
from samebits.errors import InputError
from samebits.layers.slots import slots
from samebits.models import carried
from samebits.models.deltanet import DeltaNet, DeltaNetConfig
from samebits.targets.layout import Layout, Row
from samebits.targets.safetensors.reading import config_from, section

_HEAD, _TABLE = "lm_head.weight", "embed_tokens.weight"
_PREFIXES = ("model.language_model.", "model.", "language_model.", "")
_NOT_TEXT = tuple(f"{prefix}{part}.*" for prefix in ("", "*.") for part in ("visual", "vision_tower", "mtp"))
"""The vision tower and the multi-token-prediction layers, which are carried and not run."""

# What transformers assumes for a key that config.json leaves out, where our own default differs.
_QWEN3_5 = {
    "vocab_size": 248_320,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_QWEN3_NEXT = _QWEN3_5 | {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_key_value_heads": 2,
    "num_experts": 512,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Experts:
    num_experts: int = 0
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        schema.check_positive(self, "decoder_sparse_step")


def read_config(data: dict[str, Any], names: Collection[str]) -> DeltaNetConfig:
    defaults = _QWEN3_NEXT if _is_next(data) else _QWEN3_5
    text = defaults | {
        key: value for key, value in section(data, "text_config", data).items() if value is not None
    }
    if text.get("hidden_act", "silu") not in ("silu", "swish"):
        raise InputError(f"hidden_act is {text['hidden_act']!r}; only 'silu' is supported")
    rope = section(text, "rope_scaling", None) or section(text, "rope_parameters", {})
    if (kind := rope.get("rope_type", rope.get("type", "default"))) not in ("default", "mrope"):
        raise InputError(f"rope_type is {kind!r}; only 'default' is supported, so remove the scaling")
    rotary = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    # A multimodal wrapper and its text model each have the flag. Where they differ, the tensors decide.
    flags = [bool(part.get("tie_word_embeddings")) for part in (data, text)]
    tied = all(flags) or (any(flags) and _HEAD not in names)
    config = config_from(DeltaNetConfig, text | rotary, tie_word_embeddings=tied)
    _refuse_experts(str(data.get("model_type")), config_from(_Experts, text), config.num_hidden_layers)
    return config


def _is_next(data: dict[str, Any]) -> bool:
    return data.get("model_type") == "qwen3_next"


def _refuse_experts(model_type: str, experts: _Experts, layers: int) -> None:
    routed = range(experts.decoder_sparse_step - 1, layers, experts.decoder_sparse_step)
    if "moe" in model_type or (experts.num_experts and set(routed) - set(experts.mlp_only_layers)):
        count = f" with num_experts = {experts.num_experts}" if experts.num_experts else ""
        raise InputError(
            f"this is a mixture-of-experts (MoE) model, {model_type}{count}; only dense ones are supported"
        )


def write_config(model: DeltaNet) -> dict[str, Any]:
    """The model's `config.json`: Qwen3-Next's if it came from one, and otherwise Qwen3.5's."""
    if not _is_next(model.assets.json("config.json")):
        return qwen3_5_config(model)
    dense = {"num_experts": 0, "mlp_only_layers": list(range(model.config.num_hidden_layers))}
    return {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        **_text_config(model),
        **dense,
    }


def qwen3_5_config(model: DeltaNet) -> dict[str, Any]:
    """The `config.json` of a released Qwen3.5 checkpoint.

    mlx-lm and onnxruntime-genai's builder know Qwen3.5 only by the names of its released checkpoints.
    """
    data, source = _text_config(model), model.assets.json("config.json")
    wrapper = source if "text_config" in source else {}
    return {
        "architectures": wrapper.get("architectures") or ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        **carried.settings_of(wrapper, model.carried.parts),
        "text_config": {"model_type": "qwen3_5_text", **data},
        "tie_word_embeddings": data["tie_word_embeddings"],
    }


def _text_config(model: DeltaNet) -> dict[str, Any]:
    source = model.assets.json("config.json")
    text = source.get("text_config") or source
    data = {key: value for key, value in text.items() if key.endswith("_token_id")}
    data |= carried.settings_of(text, model.carried.parts) | schema.plain_fields(model.config)
    del data["full_attention_interval"]
    rotary = {"rope_theta": data.pop("rope_theta"), "partial_rotary_factor": data["partial_rotary_factor"]}
    return data | {
        "rope_parameters": {**(text.get("rope_parameters") or {}), "rope_type": "default", **rotary},
        "hidden_act": "silu",
        "dtype": "float32",
        "tie_word_embeddings": slots(model)[_HEAD].is_alias,
    }


def layout(model: DeltaNet, names: Collection[str] | None) -> Layout:
    by_path, config = slots(model), model.config
    is_next, rows = _is_next(model.assets.json("config.json")), []
    written = "model." if is_next else "model.language_model."
    prefix = next((prefix for prefix in _PREFIXES if prefix + _TABLE in (names or ())), written)
    if is_next:
        for number, kind in enumerate(config.layer_types):
            if kind == "linear_attention":
                rows += _fused_rows(config, prefix, f"layers.{number}.linear_attn.in_proj_")
    placed = {_HEAD, *(path for row in rows for path in row.paths)}
    rows += [Row(prefix + path, path) for path in by_path if path not in placed]
    if by_path[_HEAD].is_alias:
        return Layout(rows, ignored=_NOT_TEXT, copies={_HEAD: prefix + _TABLE})
    return Layout([*rows, Row(_HEAD, _HEAD)], ignored=_NOT_TEXT)


def _fused_rows(config: DeltaNetConfig, prefix: str, stem: str) -> list[Row]:
    """Qwen3-Next joins the input projections, and orders their rows by key head."""
    by_key_head = functools.partial(_interleave, config.linear_num_key_heads)

    def qkvz(qkv: np.ndarray, z: np.ndarray) -> np.ndarray:
        return by_key_head(*np.split(qkv, [config.key_dim, 2 * config.key_dim]), z)

    return [
        Row(f"{prefix}{stem}qkvz.weight", (f"{stem}qkv.weight", f"{stem}z.weight"), qkvz),
        Row(f"{prefix}{stem}ba.weight", (f"{stem}b.weight", f"{stem}a.weight"), by_key_head),
    ]


def _interleave(groups: int, *matrices: np.ndarray) -> np.ndarray:
    width = matrices[0].shape[1]
    return np.concatenate([matrix.reshape(groups, -1, width) for matrix in matrices], axis=1).reshape(
        -1, width
    )
