"""Where an export's weights began, recorded without a path of the machine that wrote it.

An export names a local checkpoint by a key. The path behind the key stays in the user's cache, so `eval`
finds the float model on that machine, and nobody who gets the export learns of it.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samebits import output, schema
from samebits.models.assets import Assets
from samebits.models.base import Origin
from samebits.storage import hub

_KEY = re.compile(r"<local checkpoint ([0-9a-f]{32})>")
_PATH_SETTING = re.compile(r"_?name_or_path|\w+_file")
"""The keys under which transformers records where it read a model or a tokenizer."""


def _place_of(key: str) -> Path:
    from huggingface_hub import cached_assets_path, constants

    return cached_assets_path("samebits", subfolder="origins", assets_dir=constants.HF_ASSETS_CACHE) / key


def to_ship(origin: Origin) -> Origin:
    """The origin with a key in place of a local path, which is remembered if the cache can be written."""
    if origin.source is None or hub.looks_like_hub_id(origin.source) or _KEY.fullmatch(origin.source):
        return origin
    key = hashlib.sha256(path := os.fsencode(origin.source)).hexdigest()[:32]
    with contextlib.suppress(OSError):
        output.write_whole(_place_of(key), path)
    return dataclasses.replace(origin, source=f"<local checkpoint {key}>")


def read(description: Mapping[str, Any]) -> Origin:
    """The origin in an export's manifest, with the checkpoint's path if this user wrote the export."""
    origin = schema.build(Origin, description.get("origin", {}))
    if key := _KEY.fullmatch(origin.source or ""):
        with contextlib.suppress(OSError):
            return dataclasses.replace(origin, source=os.fsdecode(_place_of(key[1]).read_bytes()))
    return origin


def without_paths(assets: Assets) -> Assets:
    """The files without the local paths that transformers left in them. The others keep their bytes."""
    names = (name for name in assets if name.endswith("config.json"))
    found = {name: settings for name in names if (settings := _public(old := assets.json(name))) != old}
    return assets.updated({name: json.dumps(x, indent=2).encode() for name, x in found.items()})


def _public(settings: dict[str, Any]) -> dict[str, Any]:
    def is_path(key: str, value: Any) -> bool:
        names_place = isinstance(value, str) and _PATH_SETTING.fullmatch(key) and re.search(r"[/\\]", value)
        return bool(names_place) and not hub.looks_like_hub_id(value)

    return {
        key: _public(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not is_path(key, value)
    }
