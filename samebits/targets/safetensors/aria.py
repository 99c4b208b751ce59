"""Aria's published checkpoints."""

from collections.abc import Collection
from typing import Any

from samebits import schema
from samebits.errors import InputError
from samebits.layers.slots import slots
from samebits.models.aria import Aria, AriaConfig
from samebits.targets.layout import Layout, Row
from samebits.targets.safetensors.reading import config_from

_ADAPTER = "embedding_adapter.weight"
_OUTSIDE_THE_TRUNK = ("lm_head.weight", _ADAPTER)


def read_config(data: dict[str, Any], names: Collection[str]) -> AriaConfig:
    if "vision_config" in data or "text_config" in data or data.get("model_type") != "aria":
        raise InputError("this is Rhymes AI's Aria; samebits has EleutherAI's piano model of the same name")
    if "emb_head.weight" in names:
        raise InputError("this is Aria's embedding variant, which predicts no tokens; load the base model")
    # One config.json serves the plain and the conditioned weights of a repository.
    return config_from(
        AriaConfig, data, embedding_size=(data.get("embedding_size") or 512) if _ADAPTER in names else None
    )


def write_config(model: Aria) -> dict[str, Any]:
    return {**model.assets.json("config.json"), "model_type": "aria", **schema.plain(model.config)}


def layout(model: Aria, names: Collection[str] | None) -> Layout:
    return Layout(
        [Row(path if path in _OUTSIDE_THE_TRUNK else f"model.{path}", path) for path in slots(model)]
    )
