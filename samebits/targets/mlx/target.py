"""Reading, writing and verifying the folders that mlx-lm loads."""

import collections
import contextlib
import dataclasses
import itertools
import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from tokenizers import Tokenizer, normalizers

from samebits import files, output
from samebits.errors import InputError, at
from samebits.layers.apply import adopt
from samebits.layers.slots import Slot, slots
from samebits.models import splitting
from samebits.models.assets import Assets
from samebits.models.base import LanguageModel, Model
from samebits.models.deltanet import DeltaNet
from samebits.models.text_settings import TextSettings
from samebits.quant.format import Encoded, Format
from samebits.quant.mlx import FLOATS
from samebits.quant.recipe import Recipe
from samebits.targets import clients, decoders
from samebits.targets.base import Batch, Check, ExportOptions, Target, Written
from samebits.targets.mlx import presets, tensors
from samebits.targets.mlx.runtime import MlxLm
from samebits.targets.mlx.text import MlxTokenizer
from samebits.targets.safetensors import deltanet, llama
from samebits.targets.safetensors.target import declare_from
from samebits.targets.safetensors.tensors import Tensors, weight_files, write_checkpoint

_TOKENS_ON_A_CPU = 16
"""Of one row. Without a GPU, MLX's quantized products take about a second for each token of a small model."""
_MODES = ("affine", "mxfp4", "nvfp4")
_A_LOG_TYPE = "A_log_dtype"
"""A key that we add to a config that was read. A recipe cannot say this type, since it sees `-exp(A_log)`."""


class MlxTarget(Target):
    name = "mlx"
    families = decoders.FAMILIES
    formats = tensors.PACKED
    presets = presets.PRESETS
    weight_file = "model*.safetensors"
    runtime_packages = ("mlx_lm",)
    tokenizer_quirks = (
        "mlx-lm splits the text of a Qwen2 or Qwen3.5 model as Qwen does, whatever its tokenizer"
    )

    def client_command(self, path: Path, model: Model) -> str:
        return shlex.join(["mlx_lm.generate", "--model", str(path), "--prompt", "Hello"])

    def recognizes(self, path: Path) -> bool:
        """Its files have a checkpoint's names, so the config has to tell."""
        config = (path.parent if path.suffix == ".safetensors" else path) / "config.json"
        return config.is_file() and isinstance(files.read_json(config).get("quantization"), dict)

    def read(self, path: Path) -> Model:
        folder = path.parent if path.is_file() else path
        data, stored = files.read_json(folder / "config.json"), Tensors(weight_files(path))
        with at(folder / "config.json"):
            _check_settings(data)
            model = declare_from(data, [name.removeprefix("language_model.") for name in stored])
            self._check_family(model)
        weights = {path: slot for path, slot in slots(model).items() if not slot.is_head}
        with at(path):
            found = tensors.read(model.family, weights, stored)
        logarithms = {path: found[path] for path in found if path.endswith(".A_log")}
        adopt(model, found | {path: Encoded(None, -np.exp(x.decode())) for path, x in logarithms.items()})
        for name, encoded in logarithms.items():
            weights[name].set_latent(encoded.decode())
            data[_A_LOG_TYPE] = str(encoded.format or "float32")
        model.assets = Assets.read(folder).updated({"config.json": json.dumps(data).encode()})
        return model

    def unstorable(self, model: Any, weights: Iterable[Slot]) -> Iterable[Slot]:
        def fits(slot: Slot) -> bool:
            if slot.path.endswith(".A_log"):
                return slot.format is None
            return isinstance(slot.format, tensors.PACKED) or slot.format in FLOATS.values()

        return itertools.filterfalse(fits, weights)

    def check_architecture(self, model: Any) -> None:
        decoders.check_architecture(model.config)
        if window := getattr(model.config, "sliding_window", None):
            raise InputError(
                "mlx-lm ignores this model's sliding window; if no text is longer, set "
                f"max_position_embeddings to {window} in its config.json"
            )

    def write(self, model: Model, out: Path, options: ExportOptions) -> Written:
        weights = decoders.encoded_weights(model)
        dtype = jnp.dtype(model.assets.json("config.json").get(_A_LOG_TYPE, "float32"))
        for path, slot in slots(model).items():
            if path.endswith(".A_log"):
                values = slot.checkpoint_value()
                narrow = values.astype(dtype)
                weights[path] = Encoded(None, narrow if np.array_equal(narrow, values) else values)
        self.write_assets(model, out)
        output.write_json(out / "config.json", _config(model, weights))
        arrays = (
            pair for path, encoded in weights.items() for pair in tensors.write(model.family, path, encoded)
        )
        write_checkpoint(out, arrays, framework="mlx")
        return Written()

    def text_settings(self, settings: TextSettings) -> TextSettings:
        return settings.for_prompts().stated()

    def open_text(self, path: Path, stored: TextSettings) -> contextlib.nullcontext[MlxTokenizer]:
        return contextlib.nullcontext(MlxTokenizer(path.parent if path.is_file() else path))

    def runtime_tokenizer(self, model: LanguageModel) -> TextSettings | None:
        name = getattr(model.config, "model_type", "qwen35")
        if name not in splitting.byte_level() or splitting.name_of(model.assets.tokenizer) == name:
            return None
        tokenizer = Tokenizer.from_str(model.assets.tokenizer.to_str())
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), splitting.byte_level()[name]
        return TextSettings.of(model).with_tokenizer(tokenizer)

    def runtime(self, path: Path, model: Model) -> MlxLm:
        return MlxLm(path.parent if path.is_file() else path)

    def default_runtime(self, path: Path, model: Model) -> MlxLm:
        return MlxLm(path.parent if path.is_file() else path, exact=False)

    def check(self, path: Path, model: Any, batches: Sequence[Batch]) -> list[Check]:
        exact = self.runtime(path, model)
        rows = [row for batch in batches for row in np.asarray(batch["ids"])]
        if not exact.has_gpu:
            rows = [rows[0][:_TOKENS_ON_A_CPU]]
        checks = clients.check_language(exact.decoding, model, rows, clients.LIMIT)
        usual = self.default_runtime(path, model)
        rounded = clients.check_language(usual.decoding, model, rows, None, cached=False)[0]
        checks.append(dataclasses.replace(rounded, name="prompt in the file's float type"))
        checks = [dataclasses.replace(check, detail=f"{check.detail}, in {exact.name}") for check in checks]
        return checks + _check_stated_formats(path.parent if path.is_file() else path, model)

    def plan_choices(self, model: Model) -> tuple[Recipe, dict[str, list[Format | None]]]:
        return self.presets["mlx-int4"](model), presets.choices(model)


def _check_settings(data: Mapping[str, Any]) -> None:
    settings = data.get("quantization") or {}
    for part in (settings, *settings.values()):
        if isinstance(part, dict) and part.get("mode", "affine") not in _MODES:
            raise InputError(f"the quantization mode is {part['mode']!r}; samebits has {', '.join(_MODES)}")
    for key in ("rope_traditional", "quantize_activations"):
        if data.get(key):
            raise InputError(f"it sets {key}, which is not supported")


def _check_stated_formats(folder: Path, model: Model) -> list[Check]:
    """mlx-lm takes a matrix's format from its tensors' shapes, but other clients trust the config."""
    usual = files.read_json(folder / "config.json").get("quantization") or {}
    stated = [
        {"group_size": x.get("group_size"), "bits": x.get("bits"), "mode": x.get("mode", "affine")}
        for x in (usual, *usual.values())
        if isinstance(x, dict)
    ]
    for path, slot in slots(model).items():
        if isinstance(format := slot.format, tensors.PACKED) and tensors.described(format) not in stated:
            return [Check("settings", False, f"config.json does not state the format of {path}, {format}")]
    return []


def _config(model: Any, weights: Mapping[str, Encoded]) -> dict[str, Any]:
    if isinstance(model, DeltaNet):
        config = deltanet.qwen3_5_config(model)
        config["text_config"]["full_attention_interval"] = decoders.attention_interval(model.config)
    else:
        config = llama.write_config(model)
    config.get("text_config", config)["dtype"] = str(weights["norm.weight"].format or "float32")
    settings = {
        tensors.module_of(model.family, path): tensors.described(format)
        for path, encoded in weights.items()
        if isinstance(format := encoded.format, tensors.PACKED)
    }
    if not settings:
        return config
    usual = dict(collections.Counter(tuple(x.items()) for x in settings.values()).most_common(1)[0][0])
    quantization = usual | {name: x for name, x in settings.items() if x != usual}
    return config | {"quantization": quantization, "quantization_config": quantization}
