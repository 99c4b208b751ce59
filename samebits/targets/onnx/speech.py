"""The folder of a speech model for onnx-asr. A module for each family has what differs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, cast

from samebits import output
from samebits.models.base import Model, SpeechModel
from samebits.models.runtime import SpeechRuntime
from samebits.targets.base import Check
from samebits.targets.clients import Reference
from samebits.targets.onnx import conformer, whisper
from samebits.targets.onnx.graph import OnnxFile
from samebits.targets.safetensors.target import checkpoint


class Family(Protocol):
    def write_graphs(self, model: Any, out: Path) -> tuple[str, ...]:
        """Returns notes for the user."""

    def client_config(self, model: Any) -> dict[str, int]:
        """What onnx-asr reads in `config.json`, besides the checkpoint's own keys."""

    def vocabulary_files(self, model: Any) -> dict[str, str]:
        """The texts from which onnx-asr takes the tokens, by file."""

    def runtime(self, graphs: Sequence[OnnxFile], model: Any) -> SpeechRuntime: ...

    def check_decoder(self, graphs: Sequence[OnnxFile], model: Any, encoder: Reference) -> Check:
        """Compares the second graph with the model, on the states that `encoder` has computed."""


def family(model: Model) -> Family:
    return cast(Family, {"conformer": conformer, "whisper": whisper}[model.family])


def vocabulary_files(model: SpeechModel) -> dict[str, str]:
    return family(model).vocabulary_files(model) if model.writes_text else {}


def write(model: SpeechModel, out: Path) -> tuple[str, ...]:
    """Returns notes for the user."""
    notes, settings = family(model).write_graphs(model, out), family(model).client_config(model)
    if model.has_head or settings:
        model.assets.write(out)
        output.write_json(out / "config.json", checkpoint(model.family).write_config(model) | settings)
    for name, text in vocabulary_files(model).items():
        (out / name).write_bytes(text.encode())
    return notes
