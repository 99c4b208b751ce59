"""Fine-tuning on labels: through the quantizer, beside fine-tuning in float and quantizing afterwards.

    python -m benchmarks.finetuning text|speech [--rows PATTERN] [--steps 40] [--work runs/finetuning]

Every row sees the same batches at the same peak rate. `text` adapts DistilGPT2 to WikiText-2, and `speech`
adapts whisper-tiny to a mistuned radio, with its encoder quantized. What is finished stays in the work
folder. The torchao rows need `pip install torchao`.
"""

import argparse
import dataclasses
import fnmatch
import functools
import json
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from scipy import signal

import samebits
from benchmarks import quality, torchao_qat, vendor_quantizers
from benchmarks.judges import TextJudge, summary
from benchmarks.quality import Rows
from benchmarks.released_models import Row
from samebits import output
from samebits.data.mel import SAMPLE_RATE
from samebits.quant import Palette, Recipe, Rule
from samebits.targets.openvino.runtime import OpenVinoRuntime
from samebits.tasks.setup import task_for
from samebits.tasks.speech.scores import example_scores

_SHIFT_HZ, _SIGNAL_TO_NOISE_DB = 300, 15
_PALETTE = Recipe([Rule("encoder", Palette(bits=3))])


@dataclasses.dataclass(frozen=True)
class Bench:
    """A row makes its model in the folder that it is given, and returns the model's path or name."""

    work: Path
    settings: dict[str, Any]

    def train(self, folder: Path, **more: Any) -> Path:
        samebits.finetune(**self.settings | more, out=folder / "run")
        return folder / "run"

    def in_float(self) -> Path:
        if not (saved := self.work / "float" / "checkpoint").exists():
            samebits.export(self.train(saved.parent, recipe="none"), saved, "safetensors")
        return saved

    def vendors(self, target: str | None) -> quality.Suite:
        """What the vendors' quantizers start from, with as much data as our calibration has."""
        windows = self.settings["calibration_batches"] * self.settings["batch_size"]
        return quality.Suite(str(self.in_float()), self.settings["data"], target, self.work, windows)

    def ours(self, name: str, recipe: Any) -> Rows:
        def calibrated(folder: Path) -> Path:
            return self.train(folder, model=self.in_float(), recipe=recipe, distill=1, steps=0)

        return {
            f"{name}-calibrated": calibrated,
            f"{name}-qat": functools.partial(self.train, recipe=recipe, quantize_from=0),
        }

    def floats(self) -> Rows:
        return {"unadapted": lambda _: self.settings["model"], "float": lambda _: self.in_float()}


def _made(make: Callable[[Path], None], folder: Path) -> Path:
    make(folder / "out")
    return folder / "out"


def text(work: Path, settings: dict[str, Any]) -> tuple[Rows, Callable[[Any], Any]]:
    bench = Bench(work, settings | {"model": quality.GPT2, "data": quality.TEXT, "calibration_batches": 16})

    def hqq(bits: int, folder: Path) -> Path:
        peer = bench.vendors("onnx").peer(vendor_quantizers.onnx_runtime, "ids", "hqq", bits, head=False)
        return _made(peer, folder)

    def torchao(bits: int, folder: Path) -> Path:
        return _made(functools.partial(torchao_qat.train, bench.settings, bits), folder)

    rows = bench.floats()
    for bits in (4, 2):
        rows |= bench.ours(f"int{bits}", f"onnx-int{bits}")
        rows |= {f"int{bits}-{peer.__name__}": functools.partial(peer, bits) for peer in (hqq, torchao)}
    return rows, TextJudge(quality.GPT2, quality.VALID, 32, with_kl=False)


def _radio(source: Path, out: Path, every: int = 1) -> Path:
    """Each recording shifted in frequency, with white noise, in the telephone band of 300 to 3,400 Hz."""
    if not out.exists():
        task = task_for(samebits.load(quality.WHISPER), None, samebits.DataOptions())
        band, rows = signal.butter(6, (300, 3400), "bandpass", fs=SAMPLE_RATE, output="sos"), []
        with output.staged(out) as new:
            for index, clip in enumerate(task.read(source, need_labels=True).examples[::every]):
                analytic = signal.hilbert(clip.audio())
                turns = _SHIFT_HZ * np.arange(len(analytic)) / SAMPLE_RATE
                audio = (analytic * np.exp(2j * np.pi * turns)).real
                level = audio.std() * 10 ** (-_SIGNAL_TO_NOISE_DB / 20)
                noise = np.random.default_rng([len(audio), index]).normal(0, level, len(audio))
                soundfile.write(new / f"{index}.flac", signal.sosfilt(band, audio + noise) / 2, SAMPLE_RATE)
                rows.append(json.dumps({"audio": f"{index}.flac", "text": clip.text}) + "\n")
            (new / "rows.jsonl").write_text("".join(rows), encoding="utf-8")
    return out / "rows.jsonl"


def speech(work: Path, settings: dict[str, Any]) -> tuple[Rows, Callable[[Any], Any]]:
    train, dev = _radio(quality.SPEECH, work / "train"), _radio(quality.DEV, work / "dev", 2)
    own = {"model": quality.WHISPER, "data": train, "calibration_batches": 8}
    bench = Bench(work, settings | own | {"normalize_text": True, "language": "en"})

    def nncf(folder: Path) -> Path:
        peer = bench.vendors("openvino").peer(vendor_quantizers.nncf_encoder, "features", 0.01, gptq=True)
        return _made(peer, folder)

    def kmeans(folder: Path) -> Path:
        return _made(functools.partial(bench.vendors(None).kmeans, _PALETTE, 3, 16), folder)

    def judge(path: Any) -> dict[str, Any]:
        in_openvino = (encoder := Path(path) / vendor_quantizers.ENCODER).exists()
        model = samebits.load(bench.in_float() if in_openvino else path)
        task = task_for(model, None, samebits.DataOptions(normalize_text=True, language="en"))
        runtime = OpenVinoRuntime(encoder, None, task.model) if in_openvino else None
        return summary(example_scores(task, task.read(dev), runtime), "loss", "wer")

    rows = bench.floats() | bench.ours("int4", "openvino-int4") | {"int4-nncf": nncf}
    return rows | bench.ours("palette3", _PALETTE) | {"palette3-kmeans": kmeans}, judge


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    suites = {"text": text, "speech": speech}
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--rows", nargs="+", default=["*"], help="shell patterns of the rows to make")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--work", type=Path, default=quality.ROOT / "runs" / "finetuning")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("samebits").setLevel(logging.INFO)
    (work := arguments.work / arguments.suite).mkdir(parents=True, exist_ok=True)
    settings = {"distill": 0, "steps": arguments.steps, "batch_size": 2, "learning_rate": 1e-4}
    rows, judge = suites[arguments.suite](work, settings)

    def measure(name: str) -> dict[str, Any]:
        start, model = time.process_time(), rows[name](work / name)
        return {"cpu_minutes": round((time.process_time() - start) / 60, 1), **judge(model)}

    for name in rows:
        if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.rows):
            Row(work / name).once("scores", functools.partial(measure, name))


if __name__ == "__main__":
    main()
