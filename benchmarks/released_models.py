"""Released models of 0.6B parameters and more, from their hub names to scored exports.

    python -m benchmarks.released_models ctc|tdt|turbo [--rows PATTERN] [--work runs/released]

Our rows run the commands that a user types, each in a process of its own, and report their time and memory.
Everything is calibrated on the training data and scored on `dev`. What is finished stays in the work folder.
"""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import samebits
from benchmarks import vendor_quantizers
from benchmarks.judges import SpeechJudge
from benchmarks.quality import DEV, EXAMPLES, SPEECH
from benchmarks.rows import chosen, parser_for
from samebits import output
from samebits.layers.slots import slots
from samebits.quant import Float16, Palette, Sliced
from samebits.quant.recipe import assign
from samebits.targets.recipes import resolve

CTC, TDT, TURBO = "nvidia/parakeet-ctc-0.6b", "nvidia/parakeet-tdt-0.6b-v3", "openai/whisper-large-v3-turbo"
CORE_ML = ("Encoder.mlpackage", "--to", "coreml", "--contract", "fluidaudio")
OPENVINO = ("ir", "--to", "openvino")
STAGES = {"-rounded": ("--no-learn-codes", "--steps", 0), "-learned": ("--steps", 0), "": ()}
"""The flags that stop `samebits quantize` after guided rounding, after learning the codes, or not early."""


@dataclasses.dataclass(frozen=True)
class Row:
    """A folder with the row's files, and a record of each command that has run there."""

    folder: Path

    def once(self, name: str, work: Callable[[], Any]) -> Any:
        if not (path := self.folder / f"{name}.json").exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            output.write_json(path, work())
        print(f"{self.folder.name}, {name}: {(found := json.loads(path.read_text()))}", flush=True)
        return found

    def command(self, name: str, *arguments: Any) -> None:
        def run() -> dict[str, float]:
            start = time.perf_counter()
            child = subprocess.Popen(
                [sys.executable, "-m", "samebits", name.split()[0], *map(str, arguments)]
            )
            _, status, usage = os.wait4(child.pid, 0)
            if status:
                raise SystemExit(f"samebits {name} failed")
            return {
                "minutes": round((time.perf_counter() - start) / 60, 2),
                "cpu_minutes": round((usage.ru_utime + usage.ru_stime) / 60, 2),
                "peak_gb": round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, 2),
            }

        self.once(name, run)

    def ship(self, target: tuple[str, ...], *settings: Any) -> Path:
        run, out = self.folder / "run", self.folder / target[0]
        self.command("train", *settings, "--data", SPEECH, "--out", run)
        self.command("export", run, *target[1:], "--out", out)
        self.command(
            "verify", out, "--against", run, "--data", SPEECH, "--batch-size", 1, "--max-examples", 1
        )
        encoder = [*out.rglob("weight.bin"), *out.glob("openvino_encoder_model.bin")]
        self.once("megabytes", lambda: sum(path.stat().st_size for path in encoder) / 1e6)
        return out


def calibrated(row: Row, bits: int, *settings: Any) -> Path:
    return row.ship(
        CORE_ML, "--config", EXAMPLES / "parakeet-coreml.yaml", "--recipe", f"coreml-palette{bits}", *settings
    )


def quantized(row: Row, bits: int, flags: tuple[Any, ...]) -> Path:
    out = row.folder / CORE_ML[0]
    row.command("quantize", CTC, "--recipe", f"coreml-palette{bits}", "--data", SPEECH, *flags, "--out", out)
    return out


def four_clips(row: Row) -> Path:
    settings = "--config", EXAMPLES / "parakeet-coreml.yaml", "--calibration-batches", 2
    row.command("train", *settings, "--data", SPEECH, "--out", row.folder / "run")
    return row.folder / "run"


def kmeans(row: Row, bits: int) -> Any:
    """The float model with the values that coremltools' tables give, in the presets' slices."""
    model = samebits.load(CTC)
    by_path = slots(model)
    recipe = resolve(f"coreml-palette{bits}", model)
    for path, rule in assign(recipe.rules, {path: slot.kind for path, slot in by_path.items()}).items():
        w = by_path[path].value()
        if isinstance(rule.format, Float16):
            w = w.astype(np.float16)
        elif isinstance(rule.format, Palette):
            w = vendor_quantizers.coreml_kmeans(w, bits)
        else:
            parts = np.split(w, rule.format.parts if isinstance(rule.format, Sliced) else 1)
            w = np.concatenate([vendor_quantizers.coreml_kmeans_with_outliers(part, bits) for part in parts])
        by_path[path].set_unquantized(w)
    return model


def turbo(row: Row) -> Path:
    settings = "--recipe", "openvino-int4", "--steps", 0, "--batch-size", 1, "--calibration-batches", 4
    return row.ship(OPENVINO, TURBO, *settings)


SUITES: dict[str, tuple[str, int, dict[str, Callable[[Row], Any]]]] = {
    "ctc": (
        CTC,
        41,
        {
            **{
                f"samebits-{bits}{stage}": functools.partial(quantized, bits=bits, flags=STAGES[stage])
                for bits in (3, 2)
                for stage in ("-rounded", "")
            },
            **{f"kmeans-{bits}": functools.partial(kmeans, bits=bits) for bits in (3, 2)},
            "four-clips": four_clips,
        },
    ),
    "tdt": (TDT, 41, {"samebits-3": lambda row: calibrated(row, 3, TDT)}),
    "turbo": (TURBO, 6, {"samebits-4": turbo}),
}
"""The checkpoint, how many recordings it is scored on, and the rows."""


def main() -> None:
    parser = parser_for(__doc__, "released")
    parser.add_argument("suite", choices=SUITES)
    arguments = parser.parse_args()
    checkpoint, count, rows = SUITES[arguments.suite]
    judge = functools.cache(lambda: SpeechJudge(checkpoint, DEV, count))
    for name, make in chosen(rows | {"float": lambda _: None}, arguments.rows):
        row = Row(arguments.work / arguments.suite / name)
        made = make(row)
        row.once("scores", lambda made=made: judge()(made))


if __name__ == "__main__":
    main()
