"""The checks of what lies around an export's weights: its tokenizer, templates, end tokens and settings."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from samebits import schema, targets
from samebits.errors import InputError, RunError, some
from samebits.models.assets import GENERATION, Assets
from samebits.models.base import LanguageModel, Model
from samebits.models.llama import LlamaConfig
from samebits.models.text_settings import TOKENIZER, TextSettings
from samebits.targets import text_probes
from samebits.targets.base import Check, Target
from samebits.targets.safetensors.target import checkpoint
from samebits.targets.text_probes import TextRuntime, missing_opening, token_names

_FREE = ("full_attention_interval", "language", "max_seq_len", "task", "tie_word_embeddings")
"""Fields of a config that an export may state in another way, and that other checks cover."""
_FEATURES = (
    "chunk_length",
    "feature_size",
    "hop_length",
    "n_fft",
    "preemphasis",
    "sampling_rate",
    "win_length",
)
_OF_A_HEAD = ("head", "decoder_layers")


def check_text(target: Target, path: Path, stored: Assets, model: Model) -> list[Check]:
    """Compares the export's token ids, chat template and end tokens with the model's.

    `stored` has the small files that were read with the export at `path`.
    """
    if target.holds_text and model.modality == "speech":  # The target itself compares the file's tokens.
        return []
    if TOKENIZER in model.assets and TOKENIZER not in stored and not target.holds_text:
        if path.is_file() or path.suffix == ".mlmodelc":
            return [Check("tokenizer", None, "not compared: the app has to bring the model's tokenizer")]
        return [Check("tokenizer", False, f"the export has no {TOKENIZER}")]
    if not (isinstance(model, LanguageModel) and TOKENIZER in model.assets):
        return _check_files(stored, [model.assets], model)
    settings = TextSettings.of(model)
    # Without a manifest, a folder for onnxruntime-genai is taken for any ONNX folder.
    writers = (other for other in targets.all_targets() if isinstance(other, type(target)))
    forms = [model.assets, *(writer.text_settings(settings).assets for writer in writers)]
    checks = [] if target.holds_text else _check_files(stored, forms, model)
    try:
        with target.open_text(path, TextSettings(stored, model.vocab_size)) as runtime:
            return checks + check_runtime(runtime, settings)
    except RunError as error:
        return [*checks, Check("token ids", False, f"the runtime does not open the tokenizer: {error}")]


def check_runtime(runtime: TextRuntime, settings: TextSettings) -> list[Check]:
    checks = []
    for name, fault, success in (
        (
            "token ids",
            text_probes.vocabulary_fault,
            "gives training's ids for its words and every added token",
        ),
        (
            "chat tokens",
            text_probes.chat_fault,
            "gives training's ids for conversations through its own template",
        ),
    )[: 1 + bool(settings.codec.templates)]:
        found = fault(runtime, settings)
        checks.append(Check(name, found is None, f"{runtime.name} {found or success}"))
    if runtime.opens_chats and (first := missing_opening(settings)):
        detail = f"{runtime.name} puts {token_names(settings, first)} in front, which the template leaves out"
        checks.append(Check("start of a chat", None, detail))
    return [*checks, _check_ends(runtime, settings)]


def _check_ends(runtime: TextRuntime, settings: TextSettings) -> Check:
    if missing := [id for id in settings.ends if id not in runtime.ends]:
        return Check("end tokens", False, f"{runtime.name} does not stop at {token_names(settings, missing)}")
    if others := sorted(runtime.ends - runtime.own_ends - set(settings.ends)):
        detail = (
            f"{runtime.name} stops at {token_names(settings, others)}, which is no end token of the model"
        )
        return Check("end tokens", False if settings.ends else None, detail)
    return Check("end tokens", True, f"{runtime.name} stops at {token_names(settings, settings.ends)}")


def _check_files(stored: Assets, expected: Sequence[Assets], model: Model) -> list[Check]:
    """Compares all that an export's small files say with what they have to say, in any of these forms."""
    theirs, *forms = (_contents(assets, model) for assets in (stored, *expected))
    if not (names := [name for name, value in forms[0].items() if value]):
        return []
    if differing := [name for name in names if all(theirs.get(name) != form[name] for form in forms)]:
        return [Check("tokenizer", False, f"the export lacks or has changed the model's {some(differing)}")]
    return [Check("tokenizer", True, f"the same {', '.join(names)} as the model's")]


def _contents(assets: Assets, model: Model) -> Mapping[str, Any]:
    generation = assets.json(GENERATION)
    # A run of format version 1 had its language only in its config.
    spoken = {key: generation.pop(key, None) for key in ("language", "task")}
    for key in ("transformers_version", "forced_decoder_ids"):
        generation.pop(key, None)
    found = {"generation settings": generation, **spoken}
    if model.modality == "speech":
        features = assets.json("preprocessor_config.json")
        found["feature settings"] = {key: features[key] for key in _FEATURES if key in features}
    if TOKENIZER in assets:
        parts = json.loads(assets.tokenizer.to_str())
        found["chat templates"] = TextSettings(assets, 0).codec.templates
        if isinstance(model, LanguageModel):
            flags = [(x["lstrip"], x["rstrip"], x["single_word"]) for x in parts["added_tokens"]]
            found["token settings"] = TextSettings(assets, 0).codec.opening, flags
        found["vocabulary"] = (
            {token["id"]: token["content"] for token in parts["added_tokens"]},
            assets.tokenizer.get_vocab(),
            parts["model"].get("vocab") if parts["model"].get("type") == "Unigram" else None,
            parts["model"].get("merges"),
            parts["normalizer"],
        )
    return found


def check_config(stored: Model, model: Model, *, is_recorded: bool) -> list[Check]:
    """Compares what an export says of the architecture: in `config.json`, and in a graph's own record."""
    pairs, table = [(stored.config, model.config)] * is_recorded, checkpoint(model.family)
    # A Conformer's config.json may be that of its checkpoint, which had another head or window.
    if model.family != "conformer" and "model_type" in (data := stored.assets.json("config.json")):
        try:
            stated = table.read_config(data, ())
            # A GGUF file ends its context at the sliding window that the config.json beside it still states.
            if isinstance(stated, LlamaConfig) and stated.within_window() == model.config:
                stated = model.config
            pairs.append((stated, table.read_config(table.write_config(model), ())))
        except InputError as error:
            return [Check("architecture", False, f"config.json: {error}")]
    for theirs, ours in (map(schema.plain_fields, pair) for pair in pairs):
        for key in (key for key in ours if key not in _FREE and theirs[key] != ours[key]):
            if stored.has_head == model.has_head or not key.startswith(_OF_A_HEAD):
                return [Check("architecture", False, f"has {key} = {theirs[key]}, and the model {ours[key]}")]
    return []
