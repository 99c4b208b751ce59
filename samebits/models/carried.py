"""The parts of a checkpoint that samebits neither runs nor trains, and keeps for the model's exports."""

import functools
import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from samebits.models.assets import Assets

VISION, MTP = "the vision tower", "the multi-token-prediction layers"
PARTS = (VISION, MTP)

_PREFIXES = {"visual": "model.visual.", "vision_tower": "vision_tower.", "mtp": "mtp."}
"""By module, the start of its tensors' names in a released checkpoint. Some tools nest the modules deeper."""
_NAME = re.compile(rf"(?:.*?\.)??({'|'.join(_PREFIXES)})\.(.+)")
_CONFIG_KEYS = {VISION: ("vision_", "image_", "video_"), MTP: ("mtp_", "num_nextn_")}
"""How the keys of `config.json` that describe each part begin."""
_VISION_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def _part_of(name: str) -> str:
    return MTP if name.startswith(_PREFIXES["mtp"]) else VISION


class Carried(Mapping[str, np.ndarray]):
    """Tensors in the checkpoint's own dtypes, by their released names. Immutable, so it can be static."""

    def __init__(self, tensors: Mapping[str, np.ndarray] | None = None) -> None:
        """Takes those of a checkpoint's tensors that belong to one of `PARTS`."""
        tensors = tensors or {}
        matches = filter(None, map(_NAME.fullmatch, sorted(tensors)))
        self._tensors = {_PREFIXES[match[1]] + match[2]: tensors[match[0]] for match in matches}

    @property
    def parts(self) -> list[str]:
        return [part for part in PARTS if part in map(_part_of, self)]

    def only(self, parts: Collection[str]) -> "Carried":
        return Carried({name: x for name, x in self.items() if _part_of(name) in parts})

    @functools.cached_property
    def _digest(self) -> bytes:
        digest = hashlib.sha256()
        for name, x in sorted(self.items()):
            digest.update(f"{name} {x.dtype} {x.shape}".encode() + x.tobytes())
        return digest.digest()

    def __getitem__(self, name: str) -> np.ndarray:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __hash__(self) -> int:
        return len(self)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Carried) and self._digest == other._digest)

    def __deepcopy__(self, memo: object) -> "Carried":
        return self

    def __repr__(self) -> str:
        return f"Carried({self.parts})"


def settings_of(section: Mapping[str, Any], parts: Collection[str]) -> dict[str, Any]:
    """The keys in one section of a `config.json` that describe these parts."""
    prefixes = tuple(prefix for part in parts for prefix in _CONFIG_KEYS[part])
    return {key: value for key, value in section.items() if key.startswith(prefixes)}


def _sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [section for section in (config, config.get("text_config")) if isinstance(section, dict)]


def parts_named_in(assets: Assets) -> list[str]:
    """The parts that the model's `config.json` says it has."""
    sections = _sections(assets.json("config.json"))
    keys = {VISION: "vision_config", MTP: "mtp_num_hidden_layers"}
    return [part for part in PARTS if any(section.get(keys[part]) for section in sections)]


def assets_without(assets: Assets, parts: Collection[str]) -> Assets:
    """The files of a model that no longer has these parts."""
    contents, config = dict(assets), assets.json("config.json")
    for section in _sections(config):
        for key in settings_of(section, parts):
            del section[key]
    if VISION in parts:
        contents = {name: data for name, data in contents.items() if name not in _VISION_FILES}
        classes = config.get("architectures") or ()
        config["architectures"] = [name.replace("ConditionalGeneration", "CausalLM") for name in classes]
    return Assets(contents | {"config.json": json.dumps(config, indent=2).encode()})
