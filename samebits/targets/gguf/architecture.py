"""A model's config as the keys that llama.cpp reads, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from samebits import schema
from samebits.errors import InputError, some, suggest
from samebits.layers.rotary import RopeScaling, Rotary
from samebits.models.deltanet import DeltaNetConfig
from samebits.models.llama import LlamaConfig
from samebits.targets import decoders
from samebits.targets.gguf.container import File, Tensor

Config = LlamaConfig | DeltaNetConfig

HYBRID, FREQUENCIES = "qwen35", "rope_freqs.weight"
_ARCHITECTURES = ("llama", "qwen2", "qwen3", HYBRID)
_COMMON = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "vocab_size": "vocab_size",
}
_DELTA = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_SCALING = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_RECURRENT = "attention.recurrent_layers"
_WITHOUT_EFFECT = ("rope.scaling.finetuned", "rope.dimension_sections", "nextn_predict_layers")
"""On next-token prediction from text."""


def name_of(config: Config) -> str:
    return config.model_type if isinstance(config, LlamaConfig) else HYBRID


def check(config: Config) -> None:
    decoders.check_architecture(config)
    if isinstance(config, DeltaNetConfig) and config.linear_key_head_dim != config.linear_value_head_dim:
        raise InputError("llama.cpp needs linear_key_head_dim and linear_value_head_dim to be equal")
    if scaling := config.rotary.scaling:
        if scaling.rope_type == "llama3" and name_of(config) != "llama":
            raise InputError(f"llama.cpp has no llama3 rope_scaling for a {name_of(config)} model")
        if scaling.rope_type == "yarn" and (scaling.beta_slow, scaling.beta_fast) != (1, 32):
            raise InputError("llama.cpp takes no beta_slow or beta_fast in rope_scaling from a file")


def metadata(config: Config, mtp_layers: int = 0) -> dict[str, Any]:
    """The file's keys for the architecture.

    A hybrid also gets `full_attention_interval`, for builds that do not know `attention.recurrent_layers`.
    """
    keys, name = _keys(config, mtp_layers), name_of(config)
    if isinstance(config, DeltaNetConfig):
        keys["full_attention_interval"] = decoders.attention_interval(config)
    return {"general.architecture": name} | {f"{name}.{key}": value for key, value in keys.items()}


def _keys(config: Config, mtp_layers: int) -> dict[str, Any]:
    if isinstance(config, LlamaConfig):  # llama.cpp has no sliding window for these architectures.
        config = config.within_window()
    keys = {key: getattr(config, field) for key, field in _COMMON.items()}
    keys |= {"attention.value_length": config.head_dim, "rope.dimension_count": config.rotary.size}
    if isinstance(config, DeltaNetConfig):
        pairs = config.rotary.size // 2
        keys |= {key: getattr(config, field) for key, field in _DELTA.items()}
        keys |= {
            "ssm.inner_size": config.value_dim,
            _RECURRENT: [kind == "linear_attention" for kind in config.layer_types] + [False] * mtp_layers,
            # Pairs take turns among an image's three axes. For text, all three are the position.
            "rope.dimension_sections": [len(range(axis, pairs, 3)) for axis in range(3)] + [0],
        }
    elif config.rope_scaling and config.rope_scaling.rope_type != "llama3":
        keys |= {key: getattr(config.rope_scaling, field) for key, field in _SCALING.items()}
    for key in keys.keys() & {"rope.freq_base", "rope.scaling.factor"}:
        keys[key] = float(keys[key])
    if mtp_layers:
        keys |= {"block_count": config.num_hidden_layers + mtp_layers, "nextn_predict_layers": mtp_layers}
    return keys


def extra_tensors(config: Config) -> dict[str, Tensor]:
    """The tensors that are not weights: for Llama 3's rotary scaling, each frequency's divisor."""
    if (scaling := config.rotary.scaling) is None or scaling.rope_type != "llama3":
        return {}
    return {FREQUENCIES: Tensor("F32", _divisors(config.rotary))}


def _divisors(rotary: Rotary) -> np.ndarray:
    return Rotary(rotary.size, rotary.base).frequencies() / rotary.frequencies()


def read_config(file: File) -> Config:
    """Reads the model's config from a file. Any key that the config does not account for is refused."""
    name = str(file.metadata.get("general.architecture"))
    if name not in _ARCHITECTURES:
        raise InputError(f"the architecture {name!r} is not supported; {suggest(name, _ARCHITECTURES)}")
    keys = {
        key.removeprefix(f"{name}."): _decimal(value)
        for key, value in file.metadata.items()
        if key.startswith(f"{name}.")
    }
    if (table := file.tensors.get("token_embd.weight")) is None:
        raise InputError("it has no token_embd.weight, so it is not a whole model")
    try:
        config = _config(name, _defaults(keys) | {"vocab_size": len(table.data)} | keys, file.tensors)
    except KeyError as error:
        raise InputError(f"it has no {name}.{error.args[0]}") from None
    except (TypeError, ZeroDivisionError):
        raise InputError("its sizes are not all positive numbers") from None
    implied = _keys(config, keys.get("nextn_predict_layers", 0))
    implied |= {"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1}
    implied |= {"attention.causal": True, "expert_count": 0, "expert_used_count": 0, "pooling_type": 0}
    read = (*_COMMON, *_SCALING, "full_attention_interval", *_WITHOUT_EFFECT)
    if odd := [f"{name}.{key} = {x}" for key, x in keys.items() if key not in read and implied.get(key) != x]:
        raise InputError(f"it sets {some(odd)}, which is not supported")
    return config


def _decimal(value: Any) -> Any:
    """The shortest decimal of a float32, which is what its config had."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _defaults(keys: Mapping[str, Any]) -> dict[str, Any]:
    """What llama.cpp assumes."""
    heads = keys["attention.head_count"]
    return {
        "attention.head_count_kv": heads,
        "attention.key_length": keys["embedding_length"] // heads,
        "rope.freq_base": 10_000.0,
        "rope.scaling.type": "linear" if keys.get("rope.scaling.factor") else "none",
        "rope.scaling.original_context_length": keys["context_length"],
        "full_attention_interval": 4,
    }


def _config(name: str, keys: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Config:
    fields = {field: keys[key] for key, field in _COMMON.items()}
    fields["tie_word_embeddings"] = "output.weight" not in tensors
    fields["num_hidden_layers"] -= keys.get("nextn_predict_layers", 0)
    scaled = keys["rope.scaling.type"] != "none"
    if name == HYBRID:
        if scaled:
            raise InputError(f"it sets {name}.rope.scaling.type, which is not supported")
        fields |= {field: keys[key] for key, field in _DELTA.items()}
        fields |= {
            "linear_value_head_dim": keys["ssm.inner_size"] // keys["ssm.time_step_rank"],
            "partial_rotary_factor": keys.get("rope.dimension_count", fields["head_dim"])
            / fields["head_dim"],
            "full_attention_interval": keys["full_attention_interval"],
        }
        if _RECURRENT in keys:
            kinds = ["linear_attention" if flag else "full_attention" for flag in keys[_RECURRENT]]
            fields["layer_types"] = kinds[: fields["num_hidden_layers"]]
        return schema.build(DeltaNetConfig, fields)
    if scaled:
        fields["rope_scaling"] = {field: keys[key] for key, field in _SCALING.items()}
    if FREQUENCIES in tensors:
        if scaled:
            raise InputError(f"it has both {FREQUENCIES} and a rope.scaling.type, which is not supported")
        scaling = _llama3(tensors[FREQUENCIES].data, fields["head_dim"], fields["rope_theta"])
        fields["rope_scaling"] = schema.plain(scaling)
    biases = {
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }
    return schema.build(LlamaConfig, fields | biases | {"model_type": name})


def _llama3(divisors: np.ndarray, size: int, base: float) -> RopeScaling:
    """Released models differ only in the factor. The original context is taken to be a power of two."""
    for power in (13, *range(4, 21)):
        scaling = RopeScaling(
            rope_type="llama3",
            factor=round(float(divisors.max()), 4),
            original_max_position_embeddings=2**power,
        )
        ours = _divisors(Rotary(size, base, scaling))
        if ours.shape == divisors.shape and np.allclose(ours, divisors, rtol=1e-5):
            return scaling
    raise InputError(f"its {FREQUENCIES} is not Llama 3's scaling, and no other is supported")
