"""SmolLM2 from `samebits quantize` with no data, beside llama.cpp, AutoRound and mlx-lm at the same size.

    python -m benchmarks.smollm [--rows PATTERN] [--model 135M] [--work runs/smollm]

The peers get the text that the model writes for samebits, and a third more. Each file is read back, and its
decoded weights are scored in JAX on four kinds of text. What is finished stays in the work folder.
llama.cpp's programs have to be on the PATH, and `peer_quantizers.py` says what the other peers need.
"""

import functools
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import samebits
from benchmarks import plot, vendor_quantizers
from benchmarks.quality import VALID
from benchmarks.released_models import STAGES, Row
from benchmarks.rows import chosen, parser_for
from samebits import output
from samebits.data.rows import as_source
from samebits.layers.compiled import compiled, compiled_by_layer
from samebits.layers.dequantized import dequantized
from samebits.storage import hub
from samebits.tasks.language.losses import next_tokens
from samebits.tasks.language.scores import stacked
from samebits.tasks.losses import kl_divergence
from samebits.tasks.scores import Scores
from samebits.tasks.setup import task_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = VALID.parents[1] / "chats"
_ROWS, _LENGTH = 128, 256
"""Of the peers' text. `samebits quantize` calibrates on its first 96 rows."""
_WINDOWS = {"Wikipedia": 16, "Instructions": 32, "Maths": 24, "Code": 16}
_SOURCES = ("argparse", "calendar", "difflib", "fractions", "pathlib", "shutil", "statistics", "tarfile")
_RECIPES = ("Q4_0", "IQ4_NL", "mlx-int4")
_DWQ_RATES = {"4": ("1e-4",), "3": ("3e-4",)}

_hidden = compiled_by_layer(lambda model, ids, segments: model.hidden(ids, segments))
_logits = compiled(lambda model, hidden: model.project(hidden, model.head_matrix()))
_kl = jax.jit(lambda wanted, hidden, head: kl_divergence(wanted, hidden @ head.T))


def _states(model: Any, batch: Any) -> np.ndarray:
    parts = (np.split(batch[name], len(batch[name]) // 4) for name in ("ids", "segments"))
    return np.concatenate([_hidden(model, *part) for part in zip(*parts, strict=True)])


class Bench:
    def __init__(self, name: str, work: Path) -> None:
        self.name, self.work, self.teacher = name, work, samebits.load(name)
        self.task = task_for(self.teacher, None, samebits.DataOptions(batch_size=1, sequence_length=_LENGTH))
        work.mkdir(parents=True, exist_ok=True)

    @property
    def text(self) -> Path:
        if not (path := self.work / "text.npy").exists():
            np.save(path, self.task.own_text(_ROWS))
        return path

    def ours(self, flags: tuple[str, ...], row: Row) -> Path:
        row.command("quantize", self.name, *flags, "--out", row.folder / "out")
        return row.folder / "out"

    def llama_cpp(self, mix: str, row: Row) -> Path:
        source, importance = self.work / "float" / "model.gguf", self.work / "imatrix.gguf"
        if not source.exists():
            samebits.export(self.teacher, source.parent, "gguf")
        if not importance.exists():
            rows = self.teacher.assets.tokenizer.decode_batch(
                np.load(self.text).tolist(), skip_special_tokens=False
            )
            (text := self.work / "text.txt").write_text("".join(rows), encoding="utf-8")
            vendor_quantizers.llama_imatrix(source, text, importance, _LENGTH, "--parse-special")
        if not (out := row.folder / "out").exists():
            with output.staged(out) as new:
                vendor_quantizers.llama_quantize(source, new, mix, importance)
        return out

    def mlx_lm(self, row: Row) -> Path:
        import mlx_lm

        if not (out := row.folder / "out").exists():
            mlx_lm.convert(str(hub.locate(self.name)), str(out), quantize=True)
        return out

    def peer(self, peer: str, flags: tuple[str, ...], row: Row) -> Path:
        if not (out := row.folder / "out").exists():
            script = Path(__file__).with_name("peer_quantizers.py")
            subprocess.run(
                [sys.executable, script, peer, hub.locate(self.name), self.text, out, *flags], check=True
            )
        return out

    @functools.cached_property
    def windows(self) -> dict[str, tuple[Any, list[Any]]]:
        """For each kind of text, its windows as one batch, and the float model's logits for each."""
        library = Path(sysconfig.get_path("stdlib"))
        code = [{"text": (library / f"{name}.py").read_text(encoding="utf-8")} for name in _SOURCES]
        sources = VALID, CHATS / "instructions.dev.jsonl", CHATS / "maths.dev.jsonl", code
        found = {}
        for (kind, count), source in zip(_WINDOWS.items(), sources, strict=True):
            windows = [x for (x,) in self.task.spread(self.task.read(as_source(source)), count)]
            batch = stacked(windows, count)
            found[kind] = batch, [_logits(self.teacher, x) for x in _states(self.teacher, batch)]
        return found

    def scores(self, out: Path) -> dict[str, Any]:
        model, found = dequantized(samebits.load(out)), {}
        head = model.head_matrix()
        for kind, (batch, logits) in self.windows.items():
            rows = zip(logits, _states(model, batch), np.asarray(next_tokens(batch)[1]), strict=True)
            sums = [
                (np.asarray(_kl(wanted, x, head))[counted].sum(), counted.sum())
                for wanted, x, counted in rows
            ]
            scores = Scores({"kl": np.array(sums, float)})
            found[kind] = np.round([scores.mean("kl"), *(scores.interval("kl") or ())], 4).tolist()
        size = sum(path.stat().st_size for path in out.iterdir() if path.suffix in (".gguf", ".safetensors"))
        mean = round(float(np.mean([kl[0] for kl in found.values()])), 4)
        return {"megabytes": round(size / 1e6, 1), **found, "Mean": mean}

    def rows(self) -> dict[str, Callable[[Row], Path]]:
        partial = functools.partial
        return {
            **{f"samebits-{x}": partial(self.ours, ("--recipe", x)) for x in _RECIPES},
            **{
                f"samebits-mlx-int3{stage}": partial(self.ours, ("--recipe", "mlx-int3", *flags))
                for stage, flags in STAGES.items()
            },
            "samebits-planned": partial(self.ours, ("--to", "gguf", "--size", "105.5MB")),
            **{f"llama.cpp-{mix}": partial(self.llama_cpp, mix) for mix in ("Q4_0", "IQ4_NL", "Q4_K_M")},
            **{
                f"autoround-{n}": partial(
                    self.peer, "autoround", ("--bits", n, "--batch-size", "4", "--bf16")
                )
                for n in "43"
            },
            "mlx-lm": self.mlx_lm,
            **{
                f"dwq-{n}-{rate}": partial(self.peer, "dwq", ("--bits", n, "--learning-rate", rate))
                for n, rates in _DWQ_RATES.items()
                for rate in rates
            },
        }


def main() -> None:
    parser = parser_for(__doc__, "smollm")
    parser.add_argument("--model", choices=("135M", "360M"), default="135M")
    arguments = parser.parse_args()
    bench = Bench(MODEL.replace("135M", arguments.model), arguments.work / arguments.model)
    for name, make in chosen(bench.rows(), arguments.rows):
        row = Row(bench.work / name)
        scores = row.once("scores", functools.partial(bench.scores, make(row)))
        plot.record(f"SmolLM2-{arguments.model}", name, scores["megabytes"], scores["Mean"])


if __name__ == "__main__":
    main()
