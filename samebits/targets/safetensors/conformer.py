"""Parakeet as transformers keeps it: a bare encoder, or one with a CTC, TDT or RNN-T head."""

from collections.abc import Collection
from typing import Any

import numpy as np

from samebits import schema
from samebits.errors import InputError, at, suggest
from samebits.layers.slots import slots
from samebits.models.conformer import Conformer, ConformerConfig
from samebits.models.conformer.config import HEAD_FIELDS
from samebits.targets.layout import Layout, Row
from samebits.targets.safetensors.reading import config_from

_HEADS = {"parakeet_encoder": None, "parakeet_ctc": "ctc", "parakeet_tdt": "tdt", "parakeet_rnnt": "rnnt"}
_UPSTREAM_DEFAULTS = {
    "attention_bias": True,
    "convolution_bias": True,
    "num_mel_bins": 80,
    "scale_input": True,
}
_TRANSDUCER_FIELDS = ("decoder_hidden_size", "num_decoder_layers", "max_symbols_per_step")


def read_config(data: dict[str, Any], names: Collection[str]) -> ConformerConfig:
    if (model_type := data["model_type"]) not in _HEADS:
        raise InputError(f"model_type {model_type!r} is not supported; {suggest(model_type, _HEADS)}")
    head = _HEADS[model_type]
    encoder = data if head is None else data.get("encoder_config") or {}
    if not isinstance(encoder, dict):
        raise InputError(f"encoder_config is {encoder!r}, not keys and values")
    settings: dict[str, Any] = {"head": head}
    if head == "ctc":
        settings |= {
            "vocab_size": data.get("vocab_size", 1025),
            "blank_token_id": data.get("pad_token_id", 1024),
        }
    elif head is not None:
        settings |= {"vocab_size": 8193, "blank_token_id": 8192, "joint_act": data.get("hidden_act", "relu")}
        settings |= {name: data[name] for name in HEAD_FIELDS if name in data}
    with at(model_type):
        return config_from(ConformerConfig, {**_UPSTREAM_DEFAULTS, **encoder}, **settings)


def write_config(model: Conformer) -> dict[str, Any]:
    config, fields = model.config, schema.plain(model.config)
    model_type = next(name for name, head in _HEADS.items() if head == config.head)
    encoder = {name: value for name, value in fields.items() if name not in HEAD_FIELDS and value is not None}
    encoder["model_type"] = "parakeet_encoder"
    original = model.assets.json("config.json")
    original = {**original, "dtype": "float32"} if original.get("model_type") == model_type else {}
    original.pop("torch_dtype", None)
    if config.head is None:
        return {**original, **encoder, "architectures": ["ParakeetEncoder"]}
    # transformers makes the encoder in the dtype of its own config.
    encoder = {**(original.get("encoder_config") or {}), **encoder, "dtype": "float32"}
    data: dict[str, Any] = {"model_type": model_type, "architectures": [f"ParakeetFor{config.head.upper()}"]}
    data |= {"encoder_config": encoder, "vocab_size": config.vocab_size}
    if config.head == "ctc":
        return {**original, **data, "pad_token_id": config.blank}
    data |= {name: fields[name] for name in _TRANSDUCER_FIELDS}
    data |= {"hidden_act": config.joint_act, "blank_token_id": config.blank}
    if config.head == "tdt":
        data["durations"] = fields["durations"]
    return {"pad_token_id": config.blank, "decoder_start_token_id": config.blank, **original, **data}


def layout(model: Conformer, names: Collection[str] | None) -> Layout:
    """Maps the model's weights to the checkpoint's tensors. A bare encoder's have no prefix."""
    bare = not model.has_head and not any(name.startswith("encoder.") for name in names or ())
    rows = [Row(path.removeprefix("encoder.") if bare else path, path) for path in slots(model)]
    if names is None:
        variances = [row.theirs for row in rows if row.theirs.endswith(".running_var")]
        rows += [
            Row(name.replace("running_var", "num_batches_tracked"), (), _no_batches) for name in variances
        ]
    return Layout(rows, ignored=("*.num_batches_tracked", "*encode_positions.inv_freq"))


def _no_batches() -> np.ndarray:
    """PyTorch's counter, which a fixed momentum never reads but which transformers reports as missing."""
    return np.zeros((), np.int64)
