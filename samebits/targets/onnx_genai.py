"""The `onnx-genai` target: a language model's ONNX graph, in a folder for `onnxruntime_genai.Model`."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from samebits import models, output
from samebits.models.base import LanguageModel
from samebits.targets.base import ExportOptions, Written
from samebits.targets.onnx.target import OnnxTarget


class GenAiTarget(OnnxTarget):
    """It takes the presets of `onnx`, which also reads its folders."""

    name = "onnx-genai"
    families = tuple(name for name in models.FAMILIES if issubclass(models.family(name), LanguageModel))
    formats, options = (), ("contract",)
    presets: ClassVar = {}

    def write_language_graph(self, model: LanguageModel, out: Path, dtype: type[np.floating]) -> None:
        from samebits.targets.onnx import language

        language.write_genai(model, out, dtype)

    def write(self, model: Any, out: Path, options: ExportOptions) -> Written:
        written, settings = super().write(model, out, options), model.assets.json("tokenizer_config.json")
        if "tokenizer.json" in model.assets and "tokenizer_class" not in settings:
            # The client picks its algorithm by this name, and older checkpoints have none.
            output.write_json(out / "tokenizer_config.json", settings | {"tokenizer_class": "GPT2Tokenizer"})
        return written


TARGET = GenAiTarget()
