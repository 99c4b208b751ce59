"""Static 8-bit activations: samebits beside ONNX Runtime and NNCF, each scored from its file in its runtime.

    python -m benchmarks.static_activations MODEL [--rows PATTERN] [--work runs/static]

MODEL is `whisper` or `smollm`. A row of ours with steps is also scored before them. What is finished
stays in the work folder. The row `speed` times the encoders that are there, so run it alone.
"""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import samebits
from benchmarks import smollm, static_peers
from benchmarks.judges import SpeechJudge
from benchmarks.quality import DEV, SPEECH, WHISPER
from benchmarks.released_models import Row
from benchmarks.rows import chosen, parser_for
from samebits import output
from samebits.targets import programs
from samebits.targets.onnx import names
from samebits.targets.onnx.graph import OnnxFile
from samebits.targets.onnx.session import Loaded, Session
from samebits.targets.openvino.graph import ENCODER, MODEL
from samebits.targets.openvino.runtime import Compiled, LanguageRequests
from samebits.tasks.language.losses import next_tokens
from samebits.tasks.losses import kl_divergence
from samebits.tasks.scores import Scores
from samebits.tasks.setup import task_for

Rows = dict[str, Callable[[Row], None]]
_ALPHAS, _METHODS = (0.5, 0.8, 0.95), ("MinMax", "Percentile")
_kl = jax.jit(kl_divergence)


class Suite:
    name: str
    graphs: dict[str, str]
    """The file that a peer quantizes, by target."""

    def __init__(self, work: Path) -> None:
        self.work = work

    def feeds(self, target: str) -> static_peers.Feeds:
        raise NotImplementedError

    def scores(self, out: Path) -> dict[str, Any]:
        raise NotImplementedError

    def float_graph(self, target: str) -> Path:
        if not (folder := self.work / f"float-{target}").exists():
            samebits.export(self.name, folder, target)
        return folder / self.graphs[target]

    def peer(self, quantizer: Callable[..., None], target: str, row: Row, **settings: Any) -> None:
        if not (out := row.folder / "out").exists():
            with output.staged(out) as new:
                quantizer(self.float_graph(target), new, self.feeds(target), **settings)
        row.once("scores", lambda: self.scores(out))

    def ours(self, recipe: str, data: Path, row: Row, *settings: Any, steps: int = 0) -> None:
        run, settings = row.folder / "run", (*settings, "--distill", 1, "--steps", steps)
        row.command("train", self.name, "--recipe", recipe, "--data", data, *settings, "--out", run)
        for name, model in ({"before": run / "start", "after": run} if steps else {"before": run}).items():
            row.command(f"export {name}", model, "--unfinished", "--out", row.folder / name)
            row.once(f"{name} the steps", functools.partial(self.scores, row.folder / name))
        row.command("verify", row.folder / name, "--against", run, "--data", data)

    def peers(self, bits: int) -> Rows:
        ort = functools.partial(self.peer, static_peers.onnx_runtime, "onnx", bits=bits)
        nncf = functools.partial(self.peer, static_peers.nncf, "openvino", bits=bits)
        return {f"nncf-w{bits}a8-{alpha}": functools.partial(nncf, alpha=alpha) for alpha in _ALPHAS} | {
            f"ort-w{bits}a8-{method}": functools.partial(ort, method=method) for method in _METHODS
        }


class WhisperSuite(Suite):
    name, graphs = WHISPER, {"onnx": names.ENCODER, "openvino": ENCODER}

    @functools.cached_property
    def judge(self) -> SpeechJudge:
        return SpeechJudge(WHISPER, DEV)

    def feeds(self, target: str) -> static_peers.Feeds:
        """The windows that samebits calibrates on."""
        task = task_for(samebits.load(WHISPER), None, samebits.DataOptions())
        batches = task.calibration_inputs(task.read(SPEECH), 16, guided=False)
        return [{programs.FEATURES: row.T[None].copy()} for batch in batches for row in batch["features"]]

    def scores(self, out: Path) -> dict[str, Any]:
        return self.judge(out)

    def speed(self, row: Row) -> None:
        """Milliseconds for one window: the median of 15 rounds, in each of which every encoder runs once."""
        encoders: dict[str, Any] = {}
        for out in (*self.work.glob("float-*"), *self.work.glob("*/before")):
            name = out.relative_to(self.work).parts[0]
            if (out / ENCODER).exists():
                encoders[name] = Compiled(out / ENCODER)
                encoders[f"{name}, default settings"] = Compiled(out / ENCODER, exact=False)
            else:
                encoders[name] = Loaded(OnnxFile(out / names.ENCODER))
        window = self.feeds("onnx")[0]

        def milliseconds(run: Any) -> float:
            start = time.perf_counter()
            run(window)
            return 1000 * (time.perf_counter() - start)

        rounds = [list(map(milliseconds, encoders.values())) for _ in range(16)][1:]
        row.once("speed", lambda: dict(zip(encoders, np.median(rounds, 0).round(1).tolist(), strict=True)))

    def rows(self) -> Rows:
        steps = {"onnx-w8a8": 200, "openvino-w8a8": 0, "onnx-w4a8": 200}
        ours = {name: functools.partial(self.ours, name, SPEECH, steps=n) for name, n in steps.items()}
        return ours | self.peers(8) | self.peers(4) | {"speed": self.speed}


class SmolLMSuite(Suite):
    """Everything learns from text that the model writes, and is scored on the four kinds of `smollm.py`."""

    name, graphs = smollm.MODEL, {"onnx": names.GRAPH, "openvino": MODEL}

    @functools.cached_property
    def bench(self) -> smollm.Bench:
        return smollm.Bench(self.name, self.work)

    def feeds(self, target: str) -> static_peers.Feeds:
        rows = np.load(self.bench.text).astype(np.int64)[:96, None]  # As many as samebits gets.
        length = rows.shape[-1]
        if target == "openvino":
            rest = {"position_ids": np.arange(length)[None], "beam_idx": np.zeros(1, np.int32)}
            return [{"input_ids": ids, "attention_mask": np.ones_like(ids), **rest} for ids in rows]
        rest = {names.LAST_INDEX: np.int32([length - 1]), names.TOTAL_LENGTH: np.array(length, np.int32)}
        empty = Session(OnnxFile(self.float_graph(target)), length).new_cache().states
        return [{names.TOKENS: ids, **rest, **empty} for ids in rows]

    def scores(self, out: Path) -> dict[str, Any]:
        is_ir, found = (out / MODEL).exists(), {}
        runtime = (
            LanguageRequests(Compiled(out / MODEL), 256)
            if is_ir
            else Session(OnnxFile(out / names.GRAPH), 256)
        )
        for kind, (batch, logits) in self.bench.windows.items():
            sums = []
            rows = zip(logits, batch["ids"], batch["segments"], next_tokens(batch)[1], strict=True)
            for wanted, ids, segments, counted in rows:
                documents = np.split(ids, np.flatnonzero(np.diff(segments)) + 1)
                got = np.concatenate([runtime.logits(part[None])[0] for part in documents])
                sums.append((float(_kl(wanted, got)[counted].sum()), int(counted.sum())))
            found[kind] = round(Scores({"kl": np.array(sums, float)}).mean("kl"), 4)
        return found | {"Mean": round(float(np.mean(list(found.values()))), 4)}

    def rows(self) -> Rows:
        def ours(row: Row) -> None:
            self.ours("onnx-w8a8", self.bench.text, row, "--calibration-batches", 24)

        return {"onnx-w8a8": ours} | self.peers(8)


def main() -> None:
    suites = {"whisper": WhisperSuite, "smollm": SmolLMSuite}
    parser = parser_for(__doc__, "static")
    parser.set_defaults(rows=["*8*"])
    parser.add_argument("model", choices=suites)
    arguments = parser.parse_args()
    suite = suites[arguments.model](arguments.work / arguments.model)
    for name, make in chosen(suite.rows(), arguments.rows):
        make(Row(suite.work / name))


if __name__ == "__main__":
    main()
