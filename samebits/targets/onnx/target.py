"""The `onnx` target. Its other modules import the `onnx` package, so they are imported when needed."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from flax import nnx

from samebits import output
from samebits.errors import InputError, at, require
from samebits.layers.slots import Slot, sites, slots
from samebits.models.assets import Assets
from samebits.models.base import LanguageModel, Model, SpeechModel
from samebits.models.runtime import Runtime
from samebits.models.text_settings import TextSettings
from samebits.quant.format import Format
from samebits.quant.half import BFloat16, Float16
from samebits.quant.ort import ORTActivations, ORTInt
from samebits.quant.recipe import Recipe
from samebits.quant.static import ChannelInt, StaticInt
from samebits.targets import programs, static
from samebits.targets.base import Batch, Check, ExportOptions, Target, Written
from samebits.targets.onnx import text
from samebits.targets.onnx.names import ADAPTER, ADAPTER_PATH, GENAI_CONFIG, GRAPH, graph_file, graph_files
from samebits.targets.onnx.presets import PRESETS, choices, input_site, is_float16
from samebits.targets.record import KEY, Contents
from samebits.targets.safetensors.target import checkpoint
from samebits.targets.safetensors.tensors import SINGLE, write_tensors
from samebits.targets.text_probes import TextRuntime

if TYPE_CHECKING:
    from samebits.targets.onnx.graph import OnnxFile


class OnnxTarget(Target):
    name = "onnx"
    formats: ClassVar[tuple[type[Format], ...]] = (ORTInt, ChannelInt)
    options: ClassVar[tuple[str, ...]] = ("like", "contract", "example")
    presets = PRESETS
    weight_file = "*.data"

    def plan_choices(self, model: Model) -> tuple[Recipe, dict[str, list[Format | None]]]:
        return PRESETS["onnx-int4"](model), choices(model)

    def unstorable(self, model: nnx.Module, weights: Iterable[Slot]) -> Iterable[Slot]:
        floats = None, Float16(), BFloat16()
        return (
            x for x in weights if not isinstance(x.format, ORTInt | ChannelInt) and x.format not in floats
        )

    def check_activations(self, model: nnx.Module) -> None:
        """A graph has static sites anywhere, and others only where MatMulNBits rounds."""
        possible = {}
        for path, slot in slots(model).items():
            format = Slot(path, slot.weight).format if slot.is_alias else slot.format
            if isinstance(format, ORTInt) and slot.kind != "embedding":
                possible[input_site(path)] = ORTActivations(block_size=format.block_size)
        for path, site in sites(model).items():
            if isinstance(site.format, StaticInt):
                static.check_site(path, site, "onnx")
            elif site.format not in (None, possible.get(path)):
                raise InputError(
                    f"{path}: ONNX Runtime cannot round this activation to {site.format}. Use StaticInt or, "
                    "for the input of an ORTInt matrix, ORTActivations with its block size"
                )

    def check_request(self, model: nnx.Module, options: ExportOptions) -> None:
        super().check_request(model, options)
        if options.contract is None:
            return
        if options.contract != "cuda" or options.like is not None or not isinstance(model, LanguageModel):
            raise InputError(f"--contract is {options.contract!r}; only a new language graph has one, `cuda`")
        if not is_float16(model):
            raise InputError("CUDA's attention takes only float16; use a float16 recipe, as onnx-int4-fp16")

    packages, runtime_packages = ("onnx",), ("onnxruntime",)

    def recognizes(self, path: Path) -> bool:
        if path.is_file():
            return path.suffix == ".onnx"
        return any(path.glob("*.onnx")) and not (path / SINGLE).exists()

    def contents(self, path: Path) -> Contents | None:
        graphs = _open_all(path)
        from samebits.targets.onnx import recorded

        return recorded.contents(graphs)

    def is_recorded(self, path: Path) -> bool:
        return KEY in _open_all(path)[0].metadata

    def read(self, path: Path) -> Model:
        if (contents := self.contents(path)) is None:
            from samebits.targets.onnx import existing

            return existing.read(_open(path))
        with at(path):
            model = contents.model()
        model.assets = Assets.read(path if path.is_dir() else path.parent)
        return model

    def read_recipe(self, path: Path, model: nnx.Module) -> Recipe | None:
        if path.suffix != ".onnx":
            return None
        graph = _open(path)
        from samebits.targets.onnx import existing

        return existing.recipe(graph, model)

    def write(self, model: nnx.Module, out: Path, options: ExportOptions) -> Written:
        require("onnx", "onnx")
        from samebits.targets.onnx import existing, lowering, speech

        if not isinstance(model, LanguageModel):
            if options.like is not None:
                raise InputError("an ONNX graph can be filled only for a language model; leave out --like")
            if isinstance(model, SpeechModel):
                return Written(notes=speech.write(model, out))
            graph = programs.first_graph(model, programs.arguments_of(model, options.example))
            lowering.write(model, *graph, out / GRAPH)
            return Written()
        if options.like is None:
            self.write_language_graph(model, out, np.float16 if options.contract else np.float32)
        else:
            existing.fill(_open(options.like), model, out)
        self.write_assets(model, out)
        output.write_json(out / "config.json", checkpoint(model.family).write_config(model))
        if adapter := slots(model).get(ADAPTER_PATH):
            write_tensors(out / ADAPTER, {ADAPTER_PATH: adapter.value()})
            note = f"The graph runs unconditioned; the conditioning matrix is beside it in {ADAPTER}."
            return Written(notes=(note,))
        return Written()

    def write_language_graph(self, model: LanguageModel, out: Path, dtype: type[np.floating]) -> None:
        from samebits.targets.onnx import language

        language.write_plain(model, out, dtype)

    def open_text(self, path: Path, stored: TextSettings) -> contextlib.AbstractContextManager[TextRuntime]:
        if (path / GENAI_CONFIG).is_file():
            return contextlib.nullcontext(text.GenAiTokenizer(path))
        return super().open_text(path, stored)

    def check(self, path: Path, model: nnx.Module, batches: Sequence[Batch]) -> list[Check]:
        graphs = _open_all(path)
        from samebits.targets.onnx import checks

        return checks.check(path, graphs, model, batches)

    def runtime(self, path: Path, model: Model) -> Runtime:
        graphs = _open_all(path)
        from samebits.targets.onnx import speech
        from samebits.targets.onnx.session import Session

        if isinstance(model, LanguageModel):
            return Session(graphs[0], model.max_positions)
        return speech.family(model).runtime(graphs, model)


def _open(path: Path) -> "OnnxFile":
    require("onnx", "onnx")
    from samebits.targets.onnx.graph import OnnxFile

    return OnnxFile(graph_file(path))


def _open_all(path: Path) -> list["OnnxFile"]:
    return [_open(file) for file in graph_files(path)]
