"""The whole path in a few minutes, on the synthetic speech that ships with the package."""

import contextlib
import dataclasses
import logging
import tempfile
from pathlib import Path

from samebits import evaluate, export, finetune, load, quantize, verify
from samebits.errors import require
from samebits.targets.verification import Verification
from samebits.tasks.base import Metrics

_log = logging.getLogger(__name__)

SPEECH = Path(__file__).parents[1] / "synthetic_speech"
_MODEL, _RECIPE = "openai/whisper-tiny", "openvino-int4"


@dataclasses.dataclass(frozen=True)
class DemoResult:
    scores: dict[str, Metrics]
    """Of the float, the rounded and the trained encoder, each in OpenVINO, on sentences not trained on."""
    verification: Verification


def demo(out: Path | None = None) -> DemoResult:
    require("openvino", "openvino")
    with contextlib.ExitStack() as stack:
        out = out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="samebits-demo-")))
        _log.info("Quantizing %s to %s. The speech is synthetic.", _MODEL, _RECIPE)
        original, rounded = load(_MODEL), load(_MODEL)
        quantize(rounded, _RECIPE)
        trained = finetune(
            model=_MODEL,
            recipe=_RECIPE,
            data=SPEECH / "train.jsonl",
            out=out / "run",
            distill=1,
            calibration_batches=3,
            steps=3,
        )
        scores = {}
        for name, model in {"float": original, "rounded": rounded, "trained": trained}.items():
            _log.info("Exporting and scoring the %s encoder.", name)
            folder = export(model, out / name, to="openvino")
            size = (folder / "openvino_encoder_model.bin").stat().st_size / 1e6
            scores[name] = {**evaluate(folder, SPEECH / "test.jsonl", teacher=original), "megabytes": size}
        return DemoResult(scores, verify(out / "trained", against=trained, data=SPEECH / "test.jsonl"))
