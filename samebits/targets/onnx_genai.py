"""The `onnx-genai` target: a language model's ONNX graph, in a folder that `onnxruntime_genai.Model` opens."""

from pathlib import Path
from typing import ClassVar

from samebits.models.base import LanguageModel
from samebits.targets.onnx.target import OnnxTarget


class GenAiTarget(OnnxTarget):
    """It takes the presets of `onnx`, which also reads its folders."""

    name = "onnx-genai"
    families = ("aria", "deltanet", "gpt2")
    formats, options = (), ()
    presets: ClassVar = {}

    def write_language_graph(self, model: LanguageModel, out: Path) -> None:
        from samebits.targets.onnx import language

        language.write_genai(model, out)


TARGET = GenAiTarget()
