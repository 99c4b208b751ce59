"""SmolLM2-135M-Instruct for llama.cpp and mlx-lm: samebits beside the vendors' quantizers at the same size.

    python -m benchmarks.smollm [--rows PATTERN] [--work runs/smollm]

Everything is calibrated on windows of WikiText-2's training text. Each file is read back, and its decoded
weights are scored in JAX: on `wiki.valid.raw`, and on the float model's own answers in chats. What is
finished stays in the work folder. llama.cpp's programs have to be on the PATH.
"""

import argparse
import fnmatch
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import samebits
from benchmarks import vendor_quantizers
from benchmarks.quality import EXAMPLES, ROOT, TEXT, VALID
from benchmarks.released_models import Row
from samebits import output
from samebits.layers.dequantized import dequantized
from samebits.storage import hub
from samebits.tasks.base import Dataset
from samebits.tasks.language.scores import example_scores
from samebits.tasks.setup import task_for
from samebits.train.arguments import read_config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GGUF, MLX = EXAMPLES / "smollm-gguf.yaml", EXAMPLES / "smollm-mlx.yaml"
_WINDOWS, _ANSWER_TOKENS = 32, 96
_REQUESTS = (
    "How do I make pancakes?",
    "Write a Python function that reverses a string.",
    "Write a short poem about rain.",
    "What is 17 times 6? Show your steps.",
    "My laptop will not turn on. What should I try?",
    "Draft an email that asks my landlord to fix the heating.",
    "Give me three ideas for a weekend with small children.",
    "Explain what a SQL join is, with an example.",
    "I feel nervous about a job interview tomorrow.",
    "Tell me a story about a fox who cannot sleep.",
    "What should I pack for a week of hiking?",
    "Why is the sky blue?",
)


class Bench:
    def __init__(self, work: Path) -> None:
        self.work, self.teacher = work, samebits.load(MODEL)
        self.task = task_for(self.teacher, None, samebits.DataOptions(batch_size=1, sequence_length=256))

    def ours(self, example: Path, recipe: str | Path, row: Row, *settings: Any) -> Path:
        row.command(
            "train",
            "--config",
            example,
            "--recipe",
            recipe,
            *settings,
            "--data",
            TEXT,
            "--out",
            row.folder / "run",
        )
        row.command("export", row.folder / "run", "--out", out := row.folder / "out")
        row.command("verify", out, "--against", row.folder / "run", "--batch-size", 1)
        return out

    def planned(self, row: Row) -> Path:
        recipe, settings = (
            row.folder / "recipe.yaml",
            ("--to", "gguf", "--size", "105.4MB", "--batch-size", 1, "--batches", 1),
        )
        row.command("plan", MODEL, *settings, "--data", TEXT, "--out", recipe)
        return self.ours(GGUF, recipe, row, "--calibration-batches", 8)

    def llama_cpp(self, mix: str, weighted: bool, row: Row) -> Path:
        if not (source := self.work / "float" / "model.gguf").exists():
            samebits.export(self.teacher, source.parent, "gguf")
        if weighted and not (self.work / "imatrix.gguf").exists():
            config = read_config(GGUF)
            batches = self.task.spread_inputs(
                self.task.read(TEXT), config.calibration_batches * config.batch_size
            )
            text = "".join(
                self.teacher.assets.tokenizer.decode(batch["ids"][0].tolist()) for batch in batches
            )
            (self.work / "calibration.txt").write_text(text, encoding="utf-8")
            vendor_quantizers.llama_imatrix(
                source, self.work / "calibration.txt", self.work / "imatrix.gguf", 256
            )
        if not (out := row.folder / "out").exists():
            with output.staged(out) as new:
                vendor_quantizers.llama_quantize(
                    source, new, mix, self.work / "imatrix.gguf" if weighted else None
                )
        return out

    def mlx_lm(self, row: Row) -> Path:
        import mlx_lm

        if not (out := row.folder / "out").exists():
            mlx_lm.convert(str(hub.locate(MODEL)), str(out), quantize=True)
        return out

    @functools.cached_property
    def datasets(self) -> dict[str, Dataset]:
        if not (chats := self.work / "chats.jsonl").exists():
            turns = [{"role": "user", "content": request} for request in _REQUESTS]
            answers = (
                samebits.generate(self.teacher, [turn], max_tokens=_ANSWER_TOKENS, temperature=0)
                for turn in turns
            )
            rows = [
                {"messages": [turn, {"role": "assistant", "content": x}]}
                for turn, x in zip(turns, answers, strict=True)
            ]
            output.write_whole(chats, "".join(json.dumps(row) + "\n" for row in rows).encode())
        windows = [rows[0] for rows in self.task.spread(self.task.read(VALID), _WINDOWS)]
        return {"wiki": Dataset(windows, ""), "chats": self.task.read(chats)}

    def scores(self, out: Path) -> dict[str, Any]:
        task = task_for(dequantized(samebits.load(out)), self.teacher, self.task.options)
        found = {name: example_scores(task, dataset) for name, dataset in self.datasets.items()}
        size = sum(path.stat().st_size for path in out.iterdir() if path.suffix in (".gguf", ".safetensors"))
        kl = {
            name: np.round([x.mean("kl"), *(x.interval("kl") or ())], 4).tolist() for name, x in found.items()
        }
        return {"megabytes": round(size / 1e6, 1), **kl}

    def rows(self) -> dict[str, Callable[[Row], Path]]:
        weighted = ("Q4_0", "IQ4_NL", "Q4_K_M")
        return {
            "llama.cpp-Q4_0": functools.partial(self.llama_cpp, "Q4_0", False),
            **{f"llama.cpp-{mix}-imatrix": functools.partial(self.llama_cpp, mix, True) for mix in weighted},
            "mlx-lm": self.mlx_lm,
            "samebits-q4_0": functools.partial(self.ours, GGUF, "gguf-q4_0"),
            "samebits-iq4_nl": lambda row: self.ours(GGUF, "gguf-iq4_nl", row, "--calibration-batches", 12),
            "samebits-planned": self.planned,
            "samebits-mlx": functools.partial(self.ours, MLX, "mlx-int4"),
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", nargs="+", default=["*"], help="shell patterns of the rows to make")
    parser.add_argument("--work", type=Path, default=ROOT / "runs" / "smollm")
    arguments = parser.parse_args()
    bench = Bench(arguments.work)
    for name, make in bench.rows().items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.rows):
            row = Row(arguments.work / name)
            row.once("scores", functools.partial(bench.scores, make(row)))


if __name__ == "__main__":
    main()
