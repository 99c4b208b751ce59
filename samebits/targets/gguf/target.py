"""Reading, writing and verifying GGUF files."""

import collections
import contextlib
import dataclasses
import json
import logging
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from samebits import models
from samebits.errors import InputError, at, require, some
from samebits.layers.apply import adopt
from samebits.layers.slots import Slot, slots
from samebits.models import carried
from samebits.models.assets import Assets
from samebits.models.base import LanguageModel, Model
from samebits.models.deltanet import rate_as_loaded
from samebits.models.llama import LlamaConfig
from samebits.models.text_settings import TextSettings
from samebits.quant.format import Format
from samebits.quant.ggml import GGML
from samebits.quant.recipe import Recipe, rules_for
from samebits.quant.tiled import Tiled
from samebits.targets import clients, decoders, text_probes
from samebits.targets.base import Batch, Check, ExportOptions, Target, Written, compare_outputs
from samebits.targets.gguf import architecture, mtp, presets, runtime, server, tensors, vocabulary
from samebits.targets.gguf.container import FILE, File, Tensor, file_of, parts_of
from samebits.targets.layout import Layout, Row
from samebits.targets.sizes import declare

_log = logging.getLogger(__name__)

_FEW_TOKENS = 48
"""Of one row, for the checks in small steps."""
_FILE_TYPES = {"F32": "ALL_F32", **{f"Q{bits}_K": f"MOSTLY_Q{bits}_K_M" for bits in (3, 4, 5)}}


class GgufTarget(Target):
    name = "gguf"
    families = decoders.FAMILIES
    formats = (GGML, Tiled)  # type: ignore[type-abstract]
    options = ("like",)
    presets = presets.PRESETS
    weight_file = single_file = FILE
    carries = (carried.MTP,)
    packages = ("gguf",)
    holds_text = True
    tokenizer_quirks = (
        "llama.cpp puts a space after each special token of a SentencePiece vocabulary, "
        "and ignores the settings of added tokens and most normalizers"
    )

    def check_installed(self, *, to_run: bool) -> None:
        super().check_installed(to_run=to_run)
        if to_run:
            runtime.find("llama-quantize")

    def client_command(self, path: Path, model: Model) -> str:
        return shlex.join(["llama-cli", "-m", str(file_of(path))])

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
            stored = tensors.apart(config, file.tensors)
            adopt(model, tensors.read(config, shapes, stored, _not_weights(file, config)))
        beside = Assets.read(path) if path.is_dir() else Assets()
        try:
            model.assets = beside if "tokenizer.json" in beside else vocabulary.assets_of(file.metadata)
        except InputError as error:
            _log.warning("%s: %s. Name a checkpoint that has it with --tokenizer.", place, error)
        with at(place):
            mtp.read(file, model)
        return model

    def read_recipe(self, path: Path, model: nnx.Module) -> Recipe | None:
        if not self.recognizes(path):
            return None
        self._check_family(model)
        config: Any = model.config  # type: ignore[attr-defined]
        stored = tensors.apart(config, File.read(file_of(path)).tensors)
        with at(path):
            return Recipe(rules_for(tensors.formats_in(config, slots(model), stored)))

    def _check_family(self, model: nnx.Module) -> None:
        if getattr(model, "family", None) == "whisper":
            raise InputError("whisper.cpp's files are not GGUF; give a preset such as whisper-cpp-q5_1")
        super()._check_family(model)

    def unstorable(self, model: Any, weights: Iterable[Slot]) -> Iterable[Slot]:
        return (slot for slot in weights if not tensors.can_store(model.config, slot))

    def check_architecture(self, model: Any) -> None:
        architecture.check(model.config)

    def write(self, model: Model, out: Path, options: ExportOptions) -> Written:
        weights = tensors.write(model.config, decoders.encoded_weights(model))
        if options.like is None:
            file = _new_file(model, weights)
        else:
            like = File.read(place := file_of(options.like))
            with at(place):
                file = _filled(like, model, weights)
        file.write(out / FILE)
        self.write_assets(model, out)
        notes = []
        if file.metadata.get("tokenizer.ggml.model") == "none":
            notes.append("The model has no tokenizer, so llama.cpp's programs cannot give it text.")
        if window := getattr(model.config, "sliding_window", None):
            notes.append(
                f"llama.cpp has no sliding window for this model, so its context ends at {window} tokens."
            )
        if model.carried and not mtp.count(file):
            notes.append(f"The gguf export leaves out {carried.MTP}.")
        return Written(notes=tuple(notes))

    def open_text(
        self, path: Path, stored: TextSettings
    ) -> contextlib.AbstractContextManager[server.LlamaServer]:
        return server.serving(parts_of(file_of(path))[0])

    def runtime_tokenizer(self, model: LanguageModel) -> TextSettings | None:
        settings = TextSettings.of(model)
        try:
            keys = vocabulary.metadata(settings)
        except InputError:  # `write` refuses it, unless --like has the tokenizer.
            return None
        return settings.with_tokenizer(vocabulary.tokenizer_of(keys))

    def adopt_tokenization(self, model: nnx.Module) -> None:
        """llama.cpp also starts a conversation with the beginning token, where the template does not."""
        super().adopt_tokenization(model)
        if not (isinstance(model, LanguageModel) and (settings := TextSettings.of(model)).has_tokenizer):
            return
        token = model.assets.tokenizer.id_to_token
        if first := "".join(str(token(id)) for id in text_probes.missing_opening(settings)):
            # Jinja drops the line end after a comment, and still takes what follows for the start of a line.
            start = "{{ " + json.dumps(first, ensure_ascii=False) + " }}{# The beginning token. #}\n"
            templates = {name: start + source for name, source in settings.codec.templates.items()}
            model.assets = settings.with_templates(templates).assets

    def runtime(self, path: Path, model: Model) -> runtime.LlamaCpp:
        return runtime.LlamaCpp(File.read(file_of(path)))

    def check(self, path: Path, model: Any, batches: Sequence[Batch]) -> list[Check]:
        """8-bit inputs turn the last bit of a float into a whole step, so they are off for what is judged."""
        program = runtime.LlamaCpp(file := File.read(file_of(path)))
        context = architecture.read_config(file).max_position_embeddings
        rows = [row[None, :context] for batch in batches for row in np.asarray(batch["ids"])]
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
        if fault := next(_metadata_faults(file, model), None):
            checks.append(Check("metadata", False, f"the file {fault}"))
        return checks

    def plan_choices(self, model: Model) -> tuple[Recipe, dict[str, list[Format | None]]]:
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
    further, count = mtp.write(model)
    return File(
        architecture.metadata(model.config, count) | general | vocabulary.metadata(TextSettings.of(model)),
        architecture.extra_tensors(model.config) | weights | further,
    )


def _filled(like: File, model: Model, weights: dict[str, Tensor]) -> File:
    """The file with the model's weights and text settings, and with everything else as it was."""
    config = architecture.read_config(like)
    theirs, ours = (architecture.metadata(x) for x in (config, model.config))
    if odd := [key for key in ours if not key.endswith(".context_length") and theirs.get(key) != ours[key]]:
        raise InputError(
            f"has {odd[0]} = {theirs.get(odd[0])}, and the model has {ours[odd[0]]}; "
            "give a file of this model, or leave out --like"
        )
    kept, stored = _not_weights(like, config), tensors.apart(config, like.tensors)
    Layout([Row(name, name) for name in weights], kept).check_names(stored.keys())
    if odd := [
        f"{name} is {stored[name].type}, not {x.type}"
        for name, x in weights.items()
        if stored[name].type != x.type
    ]:
        raise InputError(f"{some(odd, 3, '; ')}. Give this file as --recipe too, or leave out --like")
    for name in (name for name in weights if name.endswith(".ssm_a")):
        if np.array_equal(rate_as_loaded(stored[name].data), weights[name].data):
            weights = weights | {name: stored[name]}
    context = {key: value for key, value in ours.items() if key.endswith(".context_length")}
    metadata = vocabulary.filled(like.metadata | context, TextSettings.of(model))
    return File(metadata, tensors.stacked_like(like.tensors, stored | weights), like.types)


def _metadata_faults(file: File, model: Model) -> Iterator[str]:
    """What a few tokens and conversations cannot show: the context, each token, and every template."""
    theirs, ours = (architecture.metadata(x) for x in (architecture.read_config(file), model.config))
    for key in (key for key in ours if vocabulary.rounded(theirs.get(key)) != vocabulary.rounded(ours[key])):
        yield f"has {key} = {theirs.get(key)}, and the model {ours[key]}"
    if (settings := TextSettings.of(model)).has_tokenizer:
        yield from filter(None, [vocabulary.vocabulary_fault(file.metadata, settings)])
        yield from (f"lacks the model's {key}" for key in vocabulary.differing_keys(file.metadata, settings))
        for id in set(vocabulary.stated_ends(file.metadata)) - set(settings.ends):
            yield f"names {id} as an end token, which the model does not"
