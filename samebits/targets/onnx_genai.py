"""The `onnx-genai` target: a language model's ONNX graph, in a folder for `onnxruntime_genai.Model`."""

from pathlib import Path
from typing import ClassVar

import numpy as np

from samebits import models
from samebits.models.base import LanguageModel
from samebits.models.text_settings import TextSettings
from samebits.targets.onnx import text
from samebits.targets.onnx.target import OnnxTarget


class GenAiTarget(OnnxTarget):
    """It takes the presets of `onnx`, which also reads its folders."""

    name = "onnx-genai"
    families = tuple(name for name in models.FAMILIES if issubclass(models.family(name), LanguageModel))
    formats, options = (), ("contract",)
    presets: ClassVar = {}
    tokenizer_quirks = (
        "onnxruntime-genai puts a space after each special token of a SentencePiece vocabulary, "
        "and ignores some settings of added tokens"
    )

    def write_language_graph(self, model: LanguageModel, out: Path, dtype: type[np.floating]) -> None:
        from samebits.targets.onnx import language

        language.write_genai(model, out, dtype)

    def text_settings(self, settings: TextSettings) -> TextSettings:
        return text.genai_settings(settings)

    def runtime_tokenizer(self, model: LanguageModel) -> TextSettings:
        return text.genai_tokenizer(TextSettings.of(model))


TARGET = GenAiTarget()
