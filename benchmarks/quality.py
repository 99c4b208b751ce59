"""Quality at a given size: samebits beside the vendors' quantizers, each scored from its exported file.

    python -m benchmarks.quality SUITE [--rows PATTERN] [--work runs/quality]

Everything learns from the training data alone, and is scored on `dev` or `valid`. What is finished stays in
the work folder, so a second call prints the table at once; delete a row's folder there to make it again.
"""

import dataclasses
import functools
import json
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import samebits
from benchmarks import vendor_quantizers
from benchmarks.judges import SpeechJudge, TextJudge
from benchmarks.rows import chosen, parser_for
from samebits import output
from samebits.layers.slots import slots
from samebits.tasks.setup import task_for
from samebits.train.arguments import read_config

ROOT = Path(__file__).resolve().parents[1]
DATA, EXAMPLES = ROOT.parent / "shared" / "data", ROOT / "examples"
WHISPER, SPEECH, DEV = "openai/whisper-tiny", DATA / "librispeech/train", DATA / "librispeech/dev"
GPT2, TEXT, VALID = (
    "distilbert/distilgpt2",
    DATA / "wikitext2/wiki.train.head.raw",
    DATA / "wikitext2/wiki.valid.raw",
)
UNGUIDED = {"steps": 0, "guided_rounding": False}
Rows = dict[str, Callable[[Path], Any]]


@dataclasses.dataclass(frozen=True)
class Suite:
    """A row is a function that writes a model into the folder that it is given."""

    model: str
    data: Path
    target: str | None
    work: Path
    peer_windows: int
    steps: int | None = None
    """In place of each example's own."""

    def ship(self, model: Any, out: Path) -> None:
        if self.target is None:
            samebits.save(model, out)
        else:
            samebits.export(model, out, to=self.target)

    def rounded(self, recipe: Any, out: Path) -> None:
        model = samebits.load(self.model)
        samebits.quantize(model, recipe)
        self.ship(model, out)

    def run(self, example: str, name: str = "run", **settings: Any) -> Path:
        steps = {} if self.steps is None else {"steps": self.steps}
        samebits.finetune(EXAMPLES / example, data=self.data, out=self.work / name, **steps | settings)
        return self.work / name

    def trained(self, example: str, name: str, out: Path, **settings: Any) -> None:
        self.ship(samebits.load(self.run(example, name, **settings)), out)

    def before_steps(self, example: str, name: str, out: Path, **settings: Any) -> None:
        run = self.run(example, name, **settings)
        self.ship(samebits.load(run / "start" if (run / "start").exists() else run), out)

    def ours(self, example: str, recipe: Any) -> Rows:
        own = {"recipe": str(recipe)}
        return {
            "rounded": functools.partial(self.rounded, recipe),
            "example": functools.partial(self.trained, example, "run", **own),
            "without steps": functools.partial(self.before_steps, example, "run", **own),
            "unguided": functools.partial(self.trained, example, "run-unguided", **own, **UNGUIDED),
        }

    def planned(self, example: str, **settings: Any) -> Rows:
        makers = {"planned": self.trained, "planned, without steps": self.before_steps}
        return {name: functools.partial(f, example, "run-planned", **settings) for name, f in makers.items()}

    def without_text(self, example: str) -> Rows:
        """To compare with the row `unguided`, on as many tokens."""

        def sampled(out: Path) -> None:
            if not (data := self.work / "sampled.npy").exists():
                samebits.sample(
                    self.model, data, sequences=2 * read_config(EXAMPLES / example).calibration_batches
                )
            self.ship(
                samebits.finetune(EXAMPLES / example, data=data, out=self.work / "run-sampled", **UNGUIDED),
                out,
            )

        return {"calibrated on its own text": sampled}

    def kmeans(self, recipe: Any, bits: int, channels: int | None, out: Path) -> None:
        """coremltools' palettes on the weights that the recipe quantizes, one for so many `channels`."""
        model, formats = samebits.load(self.model), samebits.load(self.model)
        samebits.quantize(formats, recipe)
        for path, slot in slots(model).items():
            if slots(formats)[path].format is not None:
                groups = np.split(slot.value(), slot.shape[0] // channels if channels else 1)
                slot.set_unquantized(
                    np.concatenate([vendor_quantizers.coreml_kmeans(w, bits) for w in groups])
                )
        self.ship(model, out)

    def peer(
        self, quantizer: Callable[..., None], key: str, *arguments: Any, **settings: Any
    ) -> Callable[[Path], None]:
        def make(out: Path) -> None:
            if not (source := self.work / "source").exists():
                self.rounded("none", source)
            task = task_for(samebits.load(self.model), None, samebits.DataOptions(batch_size=1))
            inputs = [batch[key] for batch in task.spread_inputs(task.read(self.data), self.peer_windows)]
            with output.staged(out) as new:
                quantizer(source, new, inputs, *arguments, **settings)

        return make


def whisper(suite: Suite) -> Rows:
    nncf = functools.partial(suite.peer, vendor_quantizers.nncf_encoder, "features")
    return {
        "float": functools.partial(suite.rounded, "none"),
        **suite.ours("whisper-openvino.yaml", "openvino-int4"),
        "NNCF GPTQ": nncf(gptq=True),
        "NNCF GPTQ at damping 0.01": nncf(0.01, gptq=True),
        "NNCF AWQ, scale estimation": nncf(awq=True, scale_estimation=True),
        "NNCF AWQ, scale estimation, GPTQ at damping 0.01": nncf(
            0.01, awq=True, scale_estimation=True, gptq=True
        ),
        **suite.planned("whisper-planned.yaml"),
    }


def palette(suite: Suite) -> Rows:
    recipe = EXAMPLES / "whisper-palette4.recipe.yaml"

    ours = suite.ours("whisper-palette4.yaml", recipe)
    return {
        "coremltools k-means": functools.partial(suite.kmeans, recipe, 4, None),
        "coremltools k-means per 16 channels": functools.partial(suite.kmeans, recipe, 4, 16),
        "example": ours["example"],
        "unguided": ours["unguided"],
    }


def onnx(suite: Suite) -> Rows:
    runtime = functools.partial(suite.peer, vendor_quantizers.onnx_runtime, "ids")
    return {
        "float": functools.partial(suite.rounded, "none"),
        **suite.ours("gpt2-onnx.yaml", "onnx-int4"),
        **{f"ONNX Runtime {method}": runtime(method, 4) for method in ("default", "k_quant", "hqq", "gptq")},
        "ONNX Runtime gptq, mse": runtime("gptq", 4, mse=True),
        **{f"ONNX Runtime {m}, float head": runtime(m, 4, head=False) for m in ("k_quant", "hqq")},
        **suite.planned("gpt2-onnx.yaml", recipe=None, to="onnx", size="49.6MB"),
        **suite.without_text("gpt2-onnx.yaml"),
    }


def onnx2(suite: Suite) -> Rows:
    """Of ONNX Runtime's quantizers, only the default one and HQQ take 2 bits."""
    runtime = functools.partial(suite.peer, vendor_quantizers.onnx_runtime, "ids")
    ours = suite.ours("gpt2-onnx.yaml", "onnx-int2")
    return ours | {f"ONNX Runtime {method}": runtime(method, 2) for method in ("default", "hqq")}


def dmx(suite: Suite) -> Rows:
    return suite.ours("gpt2-dmx.yaml", "dmx-bfp4")


SUITES = {
    "whisper": (whisper, WHISPER, SPEECH, "openvino", 64),
    "palette": (palette, WHISPER, SPEECH, None, 0),
    "onnx": (onnx, GPT2, TEXT, "onnx", 32),
    "onnx2": (onnx2, GPT2, TEXT, "onnx", 32),
    "dmx": (dmx, GPT2, TEXT, "dmx", 0),
}


def _line(name: str, result: dict[str, Any]) -> str:
    cells = [f"{key} {x[0]:.4g} ({x[1]:.3g} to {x[2]:.3g})" for key, x in result["scores"].items()]
    size = [f"{result['bytes'] / 1e6:.2f} MB"] * bool(result["bytes"])
    return f"| {' | '.join([name, *cells, *size])} | {result['cpu_seconds']:.0f} CPU s |"


def main() -> None:
    parser = parser_for(__doc__, "quality")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--steps", type=int, help="in place of each example's own")
    parser.add_argument("--peer-windows", type=int, help="what the vendors calibrate on; by default, ours")
    parser.add_argument("--text-windows", type=int, default=64, help="what language models are scored on")
    parser.add_argument("--runtime-defaults", action="store_true", help="score in OpenVINO under those too")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("samebits").setLevel(logging.INFO)
    rows, model, data, target, windows = SUITES[arguments.suite]
    work = arguments.work / arguments.suite
    suite = Suite(model, data, target, work, arguments.peer_windows or windows, arguments.steps)
    judge = SpeechJudge(model, DEV) if model == WHISPER else TextJudge(model, VALID, arguments.text_windows)
    for name, make in chosen(rows(suite), arguments.rows):
        out = suite.work / name.replace(",", "").replace(" ", "-")
        record = out.with_name(f"{out.name}.json")
        if not out.exists():
            start = time.process_time()
            make(out)
            weights = out.glob("*encoder*.bin" if model == WHISPER else "*.data")
            stored = sum(path.stat().st_size for path in weights)
            output.write_json(record, {"cpu_seconds": time.process_time() - start, "bytes": stored})
        if "scores" not in (result := json.loads(record.read_text())):
            output.write_json(record, result := result | {"scores": judge(out)})
        print(_line(name, result), flush=True)
        if arguments.runtime_defaults and isinstance(judge, SpeechJudge):
            scores = judge(out, exact=False)
            print(_line(f"{name}, under OpenVINO's defaults", result | {"scores": scores}), flush=True)


if __name__ == "__main__":
    main()
