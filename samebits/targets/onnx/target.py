"""The `onnx` target. Its other modules import the `onnx` package, so they are imported when needed."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from flax import nnx

from samebits import output
from samebits.errors import InputError, require
from samebits.layers.slots import sites, slots
from samebits.models.base import LanguageModel, Model
from samebits.models.runtime import Runtime
from samebits.quant.format import Format
from samebits.quant.ort import ORTActivations, ORTInt
from samebits.quant.recipe import Recipe
from samebits.targets.base import Batch, Check, ExportOptions, Target, Written
from samebits.targets.onnx.names import ADAPTER, ADAPTER_PATH, graph_file
from samebits.targets.onnx.presets import PRESETS, choices, input_site
from samebits.targets.safetensors.target import checkpoint
from samebits.targets.safetensors.tensors import SINGLE, write_tensors

if TYPE_CHECKING:
    from samebits.targets.onnx.graph import Graph


class OnnxTarget(Target):
    name = "onnx"
    families = ("aria", "deltanet", "gpt2")
    options = ("like",)
    presets = PRESETS
    weight_file = "*.data"

    def plan_choices(self, model: Model) -> tuple[Recipe, dict[str, list[Format | None]]]:
        return PRESETS["onnx-int4"](model), choices(model)

    def recognizes(self, path: Path) -> bool:
        if path.is_file():
            return path.suffix == ".onnx"
        return any(path.glob("*.onnx")) and not (path / SINGLE).exists()

    def read(self, path: Path) -> Model:
        graph = _open(path)
        from samebits.targets.onnx import existing

        return existing.read(graph)

    def read_recipe(self, path: Path, model: nnx.Module) -> Recipe | None:
        if path.suffix != ".onnx":
            return None
        graph = _open(path)
        from samebits.targets.onnx import existing

        return existing.recipe(graph, model)

    def write(self, model: Model, out: Path, options: ExportOptions) -> Written:
        require("onnx", "onnx")
        from samebits.targets.onnx import existing, fused

        _check_sites(model)
        notes = []
        if options.like is None:
            fused.build(cast(LanguageModel, model), out)
        else:
            notes = existing.fill(_open(options.like), model, out)
        model.assets.write(out)
        output.write_json(out / "config.json", checkpoint(model.family).write_config(model))
        if adapter := slots(model).get(ADAPTER_PATH):
            write_tensors(out / ADAPTER, {ADAPTER_PATH: adapter.value()})
            notes.append(f"The graph runs unconditioned; the conditioning matrix is beside it in {ADAPTER}.")
        return Written(notes=tuple(notes))

    def check(self, path: Path, model: Model, batches: Sequence[Batch]) -> list[Check]:
        graph = _open(path)
        require("onnxruntime", "onnx")
        from samebits.targets.onnx import checks

        return checks.check(graph, cast(LanguageModel, model), batches)

    def runtime(self, path: Path, model: Model) -> Runtime:
        graph = _open(path)
        require("onnxruntime", "onnx")
        from samebits.targets.onnx.session import Session

        return Session(graph, cast(LanguageModel, model).max_positions)


def _open(path: Path) -> "Graph":
    require("onnx", "onnx")
    from samebits.targets.onnx.graph import Graph

    return Graph(graph_file(path))


def _check_sites(model: Model) -> None:
    """A graph can round activations only where MatMulNBits does."""
    possible = {}
    for path, slot in slots(model).items():
        quantizer = slot.weight.quantizer if slot.is_alias else slot.quantizer
        if quantizer is not None and isinstance(quantizer.format, ORTInt) and slot.kind == "linear":
            possible[input_site(path)] = ORTActivations(block_size=quantizer.format.block_size)
    for path, site in sites(model).items():
        if site.format not in (None, possible.get(path)):
            raise InputError(
                f"{path}: ONNX Runtime cannot round this activation to {site.format}. It rounds only the "
                "inputs of ORTInt matrices, as ORTActivations with their block size; change the rule"
            )
