"""GPT-2 as transformers keeps it."""

from collections.abc import Collection
from typing import Any

import numpy as np

from samebits import schema
from samebits.errors import InputError
from samebits.layers.slots import slots
from samebits.models.gpt2 import GPT2, GPT2Config
from samebits.targets.layout import Layout, Row
from samebits.targets.safetensors.reading import config_from

_BODY, _TABLE, _HEAD = "transformer.", "transformer.wte.weight", "lm_head.weight"
_MASKS = ("*.attn.bias", "*.attn.masked_bias")


def read_config(data: dict[str, Any], names: Collection[str]) -> GPT2Config:
    if data.get("add_cross_attention"):
        raise InputError("add_cross_attention is set; only the decoder-only GPT-2 is supported")
    return config_from(GPT2Config, data)


def write_config(model: GPT2) -> dict[str, Any]:
    original = model.assets.json("config.json")
    dtypes = {key: "float32" for key in ("dtype", "torch_dtype") if key in original}
    kind = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}
    return {
        **original,
        **kind,
        **dtypes,
        **schema.plain(model.config),
        "tie_word_embeddings": _is_tied(model),
    }


def _is_tied(model: GPT2) -> bool:
    return model.config.tie_word_embeddings and not slots(model)[_HEAD].is_float_head


def layout(model: GPT2, names: Collection[str] | None) -> Layout:
    """Maps the model's weights to the checkpoint's tensors.

    OpenAI's own checkpoints lack the `transformer.` prefix, and some others repeat the tied head.
    """
    bare = names is not None and not any(name.startswith(_BODY) for name in names)
    rows = []
    for path, slot in slots(model).items():
        if not slot.is_head or slot.is_float_head:
            is_conv1d = slot.kind == "linear" and path != _HEAD
            rows.append(
                Row(path.removeprefix(_BODY) if bare else path, path, np.transpose if is_conv1d else None)
            )
    if not _is_tied(model):
        return Layout(rows, ignored=_MASKS)
    table = next(row.theirs for row in rows if row.ours == _TABLE)
    if names is not None and _HEAD in names and table not in names:
        # safetensors' `save_model` keeps one name of a shared tensor, the first in alphabetical order.
        return Layout([Row(_HEAD, _TABLE) if row.theirs == table else row for row in rows], ignored=_MASKS)
    return Layout(rows, ignored=_MASKS, copies={_HEAD: table})
