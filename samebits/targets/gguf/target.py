"""Reading, writing and verifying GGUF files."""

import collections
import dataclasses
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from samebits import models
from samebits.errors import InputError, at, require, some
from samebits.layers.apply import adopt
from samebits.layers.slots import Slot, slots
from samebits.models.assets import Assets
from samebits.models.base import Model
from samebits.models.llama import LlamaConfig
from samebits.quant.format import Format
from samebits.quant.ggml import GGML
from samebits.quant.recipe import Recipe, rules_for
from samebits.quant.tiled import Tiled
from samebits.targets import clients, decoders
from samebits.targets.base import Batch, Check, ExportOptions, Target, Written, compare_outputs
from samebits.targets.gguf import architecture, presets, runtime, tensors, vocabulary
from samebits.targets.gguf.container import FILE, File, Tensor, file_of
from samebits.targets.layout import Layout, Row
from samebits.targets.sizes import declare

_log = logging.getLogger(__name__)

_FEW_TOKENS = 48
"""Of one row, for the checks in small steps."""
_FILE_TYPES = {"F32": "ALL_F32", "Q4_K": "MOSTLY_Q4_K_M", "Q5_K": "MOSTLY_Q5_K_M"}


class GgufTarget(Target):
    name = "gguf"
    families = decoders.FAMILIES
    formats = (GGML, Tiled)  # type: ignore[type-abstract]
    options = ("like",)
    presets = presets.PRESETS
    weight_file = single_file = FILE

    def recognizes(self, path: Path) -> bool:
        """A checkpoint with a converted file beside its own weights is still a checkpoint."""
        if path.is_file():
            return path.suffix.lower() == ".gguf"
        return any(path.glob("*.gguf")) and not any(path.glob("model*.safetensors*"))

    def read(self, path: Path) -> Model:
        file = File.read(place := file_of(path))
        with at(place):
            config = architecture.read_config(file)
            model = declare(models.family("llama" if isinstance(config, LlamaConfig) else "deltanet"), config)
            shapes = {path: slot.shape for path, slot in slots(model).items() if not slot.is_head}
            adopt(model, tensors.read(config, shapes, file.tensors, _not_weights(file, config)))
        beside = Assets.read(path) if path.is_dir() else Assets()
        try:
            model.assets = beside if "tokenizer.json" in beside else vocabulary.assets_of(file.metadata)
        except InputError as error:
            _log.warning("%s: %s. Name a checkpoint that has it with --tokenizer.", place, error)
        return model

    def read_recipe(self, path: Path, model: nnx.Module) -> Recipe | None:
        if not self.recognizes(path):
            return None
        self._check_family(model)
        file, paths = File.read(file_of(path)), slots(model)
        with at(path):
            return Recipe(rules_for(tensors.formats_in(model.config, paths, file.tensors)))  # type: ignore[attr-defined]

    def unstorable(self, model: Any, weights: Iterable[Slot]) -> Iterable[Slot]:
        return (slot for slot in weights if not tensors.can_store(model.config, slot))

    def check_recipe(self, model: Any) -> None:
        super().check_recipe(model)
        architecture.check(model.config)

    def write(self, model: Model, out: Path, options: ExportOptions) -> Written:
        self.check_recipe(model)
        weights = tensors.write(model.config, decoders.encoded_weights(model))
        if options.like is None:
            file = _new_file(model, weights)
        else:
            like = File.read(place := file_of(options.like))
            with at(place):
                file = _filled(like, model, weights)
        file.write(out / FILE)
        model.assets.write(out)
        if file.metadata.get("tokenizer.ggml.model") == "none":
            return Written(
                notes=("The model has no tokenizer, so llama.cpp's programs cannot give it text.",)
            )
        return Written()

    def runtime(self, path: Path, model: Model) -> runtime.LlamaCpp:
        return runtime.LlamaCpp(File.read(file_of(path)))

    def check(self, path: Path, model: Any, batches: Sequence[Batch]) -> list[Check]:
        """8-bit inputs turn the last bit of a float into a whole step, so they are off for what is judged."""
        program = runtime.LlamaCpp(file := File.read(file_of(path)))
        rows = [row[None] for batch in batches for row in np.asarray(batch["ids"])]
        whole = [(row, np.asarray(clients.forward(model, row))) for row in rows]
        start = [(whole[0][0][:, :_FEW_TOKENS], whole[0][1][:, :_FEW_TOKENS])]

        def compare(name: str, pairs: Sequence[Any], limit: float | None, *arguments: object) -> Check:
            found = (
                compare_outputs(name, program.logits(row, arguments), wanted, limit) for row, wanted in pairs
            )
            return dataclasses.replace(
                check := clients.worst(found), detail=f"{check.detail}, in {program.name}"
            )

        # A build with BLAS would decode the weights for 32 tokens or more, and round nothing.
        rounded = compare("prompt with 8-bit activations", start, None, "--ubatch-size", 16)
        program.dequantize()
        checks = [
            compare("prompt", whole, clients.LIMIT, *runtime.EXACT),
            compare("cached steps", start, clients.LIMIT, *runtime.EXACT, "--ubatch-size", 3),
            rounded,
        ]
        if "tokenizer.json" in model.assets and "tokenizer.ggml.tokens" in file.metadata:
            checks.append(_check_tokens(file_of(path), model.assets))
        return checks

    def plan_choices(self, model: Model) -> tuple[Recipe, dict[str, list[Format | None]]]:
        self.check_recipe(model)
        return self.presets["gguf-iq4_nl"](model), presets.choices(model, model.config)


def _not_weights(file: File, config: architecture.Config) -> tuple[str, ...]:
    """Patterns of the rotary frequencies, and of the layers that predict further tokens."""
    count = file.metadata[f"{architecture.name_of(config)}.block_count"]
    return architecture.FREQUENCIES, *(f"blk.{n}.*" for n in range(config.num_hidden_layers, count))


def _new_file(model: Model, weights: dict[str, Tensor]) -> File:
    gguf = require("gguf", "gguf")
    types = collections.Counter(x.type for name, x in weights.items() if x.data.ndim == 2)
    usual = types.most_common(1)[0][0]
    general = {
        "general.type": "model",
        "general.file_type": int(gguf.LlamaFileType[_FILE_TYPES.get(usual, f"MOSTLY_{usual}")]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    text = vocabulary.metadata(model.assets, model.config.vocab_size)
    return File(
        architecture.metadata(model.config) | general | text,
        architecture.extra_tensors(model.config) | weights,
    )


def _filled(like: File, model: Model, weights: dict[str, Tensor]) -> File:
    """The file with the model's weights, and with everything else as it was."""
    config = architecture.read_config(like)
    theirs, ours = (architecture.metadata(x) for x in (config, model.config))
    if odd := [key for key in ours if not key.endswith("context_length") and theirs.get(key) != ours[key]]:
        raise InputError(
            f"has {odd[0]} = {theirs.get(odd[0])}, and the model has {ours[odd[0]]}; "
            "give a file of this model, or leave out --like"
        )
    kept = _not_weights(like, config)
    Layout([Row(name, name) for name in weights], kept).check_names(like.tensors.keys())
    if odd := [
        f"{name} is {like.tensors[name].type}, not {x.type}"
        for name, x in weights.items()
        if like.tensors[name].type != x.type
    ]:
        raise InputError(f"{some(odd, 3, '; ')}. Give this file as --recipe too, or leave out --like")
    return dataclasses.replace(like, tensors=like.tensors | weights)


def _check_tokens(path: Path, assets: Assets) -> Check:
    text = vocabulary.PROBE
    if (found := runtime.tokenize(path, text)) != (expected := assets.tokenizer.encode(text).ids):
        return Check("token ids", False, f"llama.cpp reads {text!r} as {found}, and the model as {expected}")
    return Check("token ids", True, f"llama.cpp gives the tokenizer's {len(found)} ids for a mixed text")
