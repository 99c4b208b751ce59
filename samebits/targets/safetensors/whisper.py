"""Whisper checkpoints as transformers keeps them."""

from collections.abc import Collection
from typing import Any

from samebits import schema
from samebits.errors import InputError
from samebits.layers.slots import slots
from samebits.models.whisper import Whisper, WhisperConfig
from samebits.targets.layout import Layout, Row
from samebits.targets.safetensors.reading import config_from

_FIXED = {"activation_function": "gelu", "scale_embedding": False, "tie_word_embeddings": True}


def check_settings(data: dict[str, Any]) -> None:
    for key, value in _FIXED.items():
        if data.get(key, value) != value:
            raise InputError(
                f"{key} is {data[key]!r}; every released Whisper has {value!r}, and only that is supported"
            )


def read_config(data: dict[str, Any], names: Collection[str]) -> WhisperConfig:
    check_settings(data)
    bare = {} if any("decoder." in name for name in names) else {"decoder_layers": 0}
    return config_from(WhisperConfig, data, **bare)


def write_config(model: Whisper) -> dict[str, Any]:
    if not model.has_head:
        raise InputError(
            "a Whisper checkpoint needs a decoder, and this is a bare encoder; add --head-from CHECKPOINT"
        )
    sizes = {key: value for key, value in schema.plain(model.config).items() if value is not None}
    earlier = {key: value for key, value in model.assets.json("config.json").items() if key != "torch_dtype"}
    kind = {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"], "dtype": "float32"}
    return {**earlier, **kind, **sizes}


def layout(model: Whisper, names: Collection[str] | None) -> Layout:
    prefix = "model." if names is None or "model.encoder.conv1.weight" in names else ""
    rows = [Row(prefix + path, path) for path, slot in slots(model).items() if not slot.is_head]
    return Layout(rows, copies={"proj_out.weight": f"{prefix}decoder.embed_tokens.weight"})
