"""Merging a LoRA adapter, as PEFT saves it, into its base checkpoint's tensors."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from samebits import files
from samebits.errors import InputError, at, some
from samebits.targets.safetensors.tensors import Tensors

_log = logging.getLogger(__name__)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_REMEDY = "merge it with PEFT's `merge_and_unload`, and save the result"
_UNSUPPORTED = (
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "use_qalora",
    "arrow_config",
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
"""Ways to start an adapter after which it no longer fits the base as it was published."""
_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.base_layer|\.modules_to_save)?"
    r"\.(?P<part>lora_(?:embedding_)?[AB]|lora_magnitude_vector|weight|bias)(?:\.weight)?"
)


def base_of(folder: Path) -> str:
    """The hub id or the path of the checkpoint that the adapter was trained on."""
    if (
        not isinstance(base := files.read_json(folder / CONFIG).get("base_model_name_or_path"), str)
        or not base
    ):
        raise InputError(f"{folder / CONFIG}: names no base model; put the adapter beside its base's files")
    return base


class Merged(Mapping[str, np.ndarray]):
    """The base's tensors with the adapter in `folder`. `tied` names those that are also a model's head."""

    def __init__(self, base: Mapping[str, np.ndarray], folder: Path, tied: Collection[str]) -> None:
        self._base, self._folder, self._config = base, folder, files.read_json(folder / CONFIG)
        with at(folder / CONFIG):
            _check(self._config)
        if not (folder / WEIGHTS).exists():
            raise InputError(
                f"{folder}: has {CONFIG} and no {WEIGHTS}; a pickled adapter is not read, so {_REMEDY}"
            )
        self._own = Tensors([folder / WEIGHTS])
        self._parts: dict[str, dict[str, str]] = {}
        self._modules: dict[str, str] = {}
        for name in self._own:
            parts = _NAME.fullmatch(name)
            target = parts and self._in_base(
                f"{parts['module']}.{'bias' if parts['part'] == 'bias' else 'weight'}"
            )
            if not parts or not target or target in tied:
                why = "is for a table that the head shares" if target else "has no place in the base model"
                raise InputError(f"{folder / WEIGHTS}: the adapter's {name} {why}; {_REMEDY}")
            self._parts.setdefault(target, {})[parts["part"]] = name
            self._modules[target] = parts["module"]
        _log.info("%s: the adapter is merged into %d tensors.", folder, len(self._parts))

    def _in_base(self, name: str) -> str | None:
        """A checkpoint may have been saved without the outer module's name."""
        return next((form for form in (name, name.partition(".")[2]) if form in self._base), None)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._parts:
            return self._base[name]
        parts = {part: self._own[own].astype(np.float32) for part, own in self._parts[name].items()}
        try:
            return self._merged(
                parts.get("weight", parts.get("bias", self._base[name])), parts, self._modules[name]
            )
        except (KeyError, ValueError):
            raise InputError(
                f"the adapter's {some(list(self._parts[name].values()))} do not fit {name}"
            ) from None

    def _merged(self, w: np.ndarray, parts: Mapping[str, np.ndarray], module: str) -> np.ndarray:
        if not any(part.startswith("lora") for part in parts):
            return w
        is_table = "lora_embedding_A" in parts
        a, b = (parts[f"lora_embedding_{x}" if is_table else f"lora_{x}"] for x in "AB")
        patterns = (self._config.get("alpha_pattern") or {}).items()
        alpha = next(
            (x for key, x in patterns if re.fullmatch(rf"(.*\.)?({key})", module)),
            self._config.get("lora_alpha", 8),
        )
        scale = alpha / len(a) ** (0.5 if self._config.get("use_rslora") else 1)
        transposed = is_table or self._config.get("fan_in_fan_out")
        rows = (w.T if transposed else w).astype(np.float32)
        change = b.reshape(len(b), -1) @ a.reshape(len(a), -1)
        if len(change) != len(rows):
            raise ValueError
        rows = rows + np.float32(scale) * change.reshape(rows.shape)
        if (lengths := parts.get("lora_magnitude_vector")) is not None:  # DoRA
            flat = rows.reshape(len(rows), -1)
            rows = (flat * (lengths.ravel() / np.linalg.norm(flat, axis=1))[:, None]).reshape(rows.shape)
        return rows.T if transposed else rows

    def __contains__(self, name: object) -> bool:
        return name in self._base

    def __iter__(self) -> Iterator[str]:
        return iter(self._base)

    def __len__(self) -> int:
        return len(self._base)


def _check(config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise InputError(f"the adapter is of type {kind}, and only LORA is merged here; {_REMEDY}")
    odd = [key for key in _UNSUPPORTED if config.get(key)]
    odd += ["init_lora_weights"] * str(config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE)
    if odd:
        raise InputError(f"the adapter's {some(odd)} is not supported; {_REMEDY}")
