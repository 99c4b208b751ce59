"""Reading, writing and verifying whisper.cpp's files."""

import dataclasses
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from flax import nnx

from samebits.data import mel
from samebits.data.entries import Directions
from samebits.errors import InputError, at
from samebits.layers.apply import adopt
from samebits.layers.compiled import compiled
from samebits.layers.slots import slots
from samebits.models.assets import Assets
from samebits.models.base import Model
from samebits.models.whisper import Whisper, tanh_gelu
from samebits.quant.format import same_bits
from samebits.quant.ggml import GGML, TYPES
from samebits.quant.recipe import Recipe
from samebits.targets import clients
from samebits.targets.base import Batch, Check, ExportOptions, Target, Written, compare_outputs
from samebits.targets.gguf.tensors import type_of
from samebits.targets.sizes import declare
from samebits.targets.whisper_cpp import tensors, vocabulary
from samebits.targets.whisper_cpp.container import FILE, MAGIC, STORED, File, file_of
from samebits.targets.whisper_cpp.presets import NAME, PRESETS, recipe
from samebits.targets.whisper_cpp.runtime import PACKAGE, WhisperCpp, ggml_values

_LIMIT = 1e-2
"""whisper.cpp's products and caches are float16 under any settings, which makes about a tenth of this."""
_TOKENS, _PROMPT = 16, 4

_forward = compiled(lambda model, features, ids: model(features, ids))


def _filters(mels: int) -> np.ndarray:
    return mel.slaney_filters(mels, 2 * mel.WHISPER_REACH).T.astype(np.float32)


class WhisperCppTarget(Target):
    name = NAME
    families = ("whisper",)
    formats = (GGML,)  # type: ignore[type-abstract]
    options = ("like",)
    presets = PRESETS
    single_file = FILE
    runtime_packages = (PACKAGE,)
    holds_text = True

    def recognizes(self, path: Path) -> bool:
        """Other tools' weights are `.bin` too, so a file of another name has to begin as these do."""
        if not path.is_file():
            return any(path.glob("ggml*.bin")) and not any(path.glob("model*.safetensors*"))
        if path.suffix.lower() != ".bin":
            return False
        with path.open("rb") as file:
            return path.name.startswith("ggml") or file.read(len(MAGIC)) == MAGIC

    def client_command(self, path: Path, model: Model) -> str:
        return shlex.join(["whisper-cli", "-m", str(file_of(path)), *_flags(model), "-f", "AUDIO"])

    def is_recorded(self, path: Path) -> bool:
        return True

    def read(self, path: Path) -> Model:
        file = File.read(place := file_of(path))
        beside = Assets.read(path) if path.is_dir() else Assets()
        with at(place):
            if file.filters.shape != (file.sizes.mels, mel.WHISPER_REACH + 1):
                raise InputError(f"is damaged: its mel filters have the shape {list(file.filters.shape)}")
            model = declare(Whisper, tensors.config_of(file.sizes))
            adopt(model, tensors.read(file, model))
            model.assets = (
                beside if "tokenizer.json" in beside else vocabulary.assets_of(file.sizes, file.tokens)
            )
        return model

    def read_recipe(self, path: Path, model: nnx.Module) -> Recipe | None:
        if not (path.exists() and self.recognizes(path)):
            return None
        return recipe(File.read(file_of(path)).type, model)

    def check_architecture(self, model: Any) -> None:
        if not model.has_head:
            raise InputError(
                "whisper.cpp needs a decoder, and this is a bare encoder; add --head-from CHECKPOINT"
            )
        tensors.sizes_of(model.config)
        vocabulary.check_special_tokens(model)

    def check_model(self, model: nnx.Module, *, is_trained: bool = True) -> None:
        super().check_model(model, is_trained=is_trained)
        by_path = slots(model)
        type = type_of(by_path[tensors.TABLE].format)
        for path, slot in by_path.items():
            if type not in STORED or slot.format != tensors.format_in(type, slot):
                raise InputError(
                    f"{path if type in STORED else tensors.TABLE}: whisper.cpp needs one type for all "
                    "matrices and the token table, float16 convolutions, and the rest in float32; give a "
                    f"preset as --recipe, such as {NAME}-f16 or {NAME}-q5_1"
                )

    def write(self, model: Whisper, out: Path, options: ExportOptions) -> Written:
        type, sizes = str(type_of(slots(model)[tensors.TABLE].format)), tensors.sizes_of(model.config)
        file = File(sizes, type, _filters(sizes.mels), vocabulary.tokens_of(model), tensors.write(model))
        if options.like is not None:
            like = File.read(place := file_of(options.like))
            if fault := next(_faults(like, model), None):
                raise InputError(f"{place}: {fault}; give a file of this model, or leave out --like")
            if like.type != type:
                raise InputError(
                    f"{place}: is {like.type}, not {type}. Give it as --recipe too, or leave out --like"
                )
            with at(place):
                tensors.read(like, model)
            file = dataclasses.replace(like, tensors=like.tensors | file.tensors)
        file.write(out / FILE)
        self.write_assets(model, out)
        flags = shlex.join(_flags(model))
        return Written(
            notes=(f"The file holds no language or task, so give whisper-cli {flags}.",) * bool(flags)
        )

    def plan_choices(self, model: Model) -> NoReturn:
        raise InputError(
            f"all matrices of whisper.cpp's file have one type; give a --recipe such as {NAME}-q5_1"
        )

    def runtime(self, path: Path, model: Model) -> WhisperCpp:
        return WhisperCpp(file_of(path), Directions(**model.options()), exact=True)

    def default_runtime(self, path: Path, model: Model) -> WhisperCpp:
        return WhisperCpp(file_of(path), Directions(**model.options()), exact=False)

    def check(self, path: Path, model: Any, batches: Sequence[Batch]) -> list[Check]:
        """whisper.cpp rounds a quantized product's inputs to 8 bits, so what is judged runs in float16.

        Its GELU is the approximation by tanh, which the model then gets too.
        """
        file, program = File.read(file_of(path)), self.default_runtime(path, model)
        fault = next(_faults(file, model), None)
        checks = [
            Check(
                "header", not fault, f"the file {fault or 'has the sizes, filters and tokens of the model'}"
            )
        ]
        if fault:
            return checks
        decoded = {name: ggml_values(x) for name, x in file.tensors.items() if x.type in TYPES}
        if decoded:
            by_name = {tensors.name_of(path): slot for path, slot in slots(model).items()}
            wrong = next(
                (name for name, x in decoded.items() if not same_bits(x, by_name[name].value())), None
            )
            said = (
                f"{wrong} to other values" if wrong else f"all {len(decoded)} matrices to the model's values"
            )
            checks.append(Check("blocks", not wrong, f"ggml decodes {said}"))
        prefix, count = model.prompt(timed=True).prefix, min(_TOKENS, model.max_tokens)
        ids = np.random.default_rng(0).integers(model.config.vocab_size, size=count, dtype=np.int32)
        ids[: len(prefix)] = prefix
        rows = [batch["features"][:1] for batch in batches]

        def compare(name: str, running: WhisperCpp, limit: float | None) -> Check:
            found = (running.logits(row[0], ids, _PROMPT) for row in rows)
            wanted = (np.asarray(_forward(model, row, ids[None]))[0, _PROMPT - 1 :] for row in rows)
            check = clients.worst(compare_outputs(name, *x, limit) for x in zip(found, wanted, strict=True))
            return dataclasses.replace(check, detail=f"{check.detail}, in {program.name}")

        with tempfile.TemporaryDirectory() as scratch, tanh_gelu(True):
            tensors.in_float16(file, decoded).write(copy := Path(scratch, FILE))
            checks.append(compare("logits", self.runtime(copy, model), _LIMIT))
        return [*checks, compare("logits, default settings", program, None)]


def _flags(model: Model) -> list[str]:
    """What `whisper-cli` has to be told, if it is not to transcribe English."""
    language, task = Directions(**model.options())
    return ["-l", str(language)] * (language not in (None, "en")) + ["--translate"] * (task == "translate")


def _faults(file: File, model: Whisper) -> Iterator[str]:
    """Where the parts before the tensors are not the model's."""
    for name, theirs, ours in zip(
        file.sizes._fields, file.sizes, tensors.sizes_of(model.config), strict=True
    ):
        if theirs != ours:
            yield f"has {name.replace('_', ' ')} = {theirs}, and the model {ours}"
    filters = _filters(model.config.num_mel_bins)
    if file.filters.shape != filters.shape or not np.allclose(file.filters, filters, rtol=0, atol=1e-6):
        yield "has other mel filters than Whisper's"
    for id, token in enumerate(vocabulary.tokens_of(model)):
        if file.tokens[id : id + 1] != [token]:
            yield f"lacks the model's token {id}, {token!r}"
