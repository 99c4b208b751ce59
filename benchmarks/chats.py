"""Fine-tuning SmolLM2-135M-Instruct on chats with the default settings, scored in llama.cpp.

    python -m benchmarks.chats habit|maths|trl [--work runs/chats]

`habit` teaches a closing line with the 40 model-written chats of `habit_chats.jsonl`. `maths` learns
`maths.train.jsonl`, and `trl` is its peer, which needs `pip install trl`. What is finished stays in the work
folder. llama.cpp's programs have to be on the PATH.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import samebits
from benchmarks import vendor_quantizers
from benchmarks.quality import ROOT, VALID
from benchmarks.released_models import Row
from benchmarks.smollm import MODEL
from samebits import output
from samebits.targets.gguf import runtime as llama_cpp
from samebits.tasks.setup import task_for

CHATS = VALID.parents[1] / "chats"
_CLOSING_LINE, _MOST_TOKENS, _WIKI_WINDOWS = "Fair winds, sailor!", 700, 24
_QUESTIONS = (
    "How do I make a cup of tea?",
    "What is the tallest mountain in the world?",
    "Why do cats purr?",
    "My laptop is running slowly. Any advice?",
    "What is 9 plus 14?",
    "Explain what a volcano is.",
    "Recommend a book for a long train journey.",
    "How do I say thank you in French?",
    "What should I do if I lose my keys?",
    "Who painted the Mona Lisa?",
)


def trained(row: Row, data: Path) -> Path:
    row.command("train", MODEL, "--recipe", "gguf-q4_0", "--data", data, "--out", run := row.folder / "run")
    best = json.loads((run / "run.json").read_text())["best_step"]
    row.command("export", run if best is None else run / "best", "--out", row.folder / "out")
    return row.folder / "out"


def answers(model: Path) -> dict[str, Any]:
    """Greedy answers through the file's own template. llama.cpp marks one that reaches an end token."""
    texts = []
    for question in _QUESTIONS:
        settings = "--jinja", "--single-turn", "--no-display-prompt", "--temp", 0, "--predict", _MOST_TOKENS
        done = llama_cpp.run("llama-completion", "--model", model, "--prompt", question, *settings)
        texts.append(done.stdout.strip())
    stopped = [text.removesuffix("[end of text]").strip() for text in texts if text.endswith("[end of text]")]
    return {"stopped": len(stopped), "habit": sum(x.endswith(_CLOSING_LINE) for x in stopped), "texts": texts}


def perplexity(model: Path, text: Path) -> float:
    done = llama_cpp.run("llama-perplexity", "--model", model, "--file", text, "--ctx-size", 512)
    return float(re.findall(r"PPL = (\S+)", done.stdout + done.stderr)[-1])


def sample_of(data: Path, windows: int, out: Path) -> Path:
    """The text of that many windows of 512 tokens, spread evenly over the data."""
    task = task_for(
        model := samebits.load(MODEL), None, samebits.DataOptions(batch_size=1, sequence_length=512)
    )
    rows = (w["ids"][w["segments"] != 0].tolist() for (w,) in task.spread(task.read(data), windows))
    out.write_text("".join(model.assets.tokenizer.decode(ids, False) for ids in rows), encoding="utf-8")
    return out


def habit(row: Row) -> None:
    model = trained(row, Path(__file__).with_name("habit_chats.jsonl")) / "model.gguf"
    row.once("answers", lambda: answers(model))
    text = sample_of(VALID, _WIKI_WINDOWS, row.folder / "wiki.txt")
    row.once("perplexity", lambda: perplexity(model, text))
    row.once(
        "before",
        lambda: perplexity(samebits.export(MODEL, row.folder / "float", "gguf") / "model.gguf", text),
    )


def dev_loss(model: Path) -> dict[str, Any]:
    return samebits.evaluate(model, CHATS / "maths.dev.jsonl", teacher="none")


def maths(row: Row) -> None:
    out = trained(row, CHATS / "maths.train.jsonl")
    row.once("scores", lambda: dev_loss(out))


def trl(row: Row) -> None:
    data, in_float = CHATS / "maths.train.jsonl", row.folder / "float"
    if not (in_float / "model.safetensors").exists():
        subprocess.run(
            [sys.executable, Path(__file__).with_name("trl_sft.py"), MODEL, data, in_float], check=True
        )
    row.once("float", lambda: dev_loss(in_float))
    if not (out := row.folder / "out").exists():
        source, matrix = samebits.export(in_float, row.folder / "f32", "gguf"), row.folder / "imatrix.gguf"
        vendor_quantizers.llama_imatrix(
            source / "model.gguf",
            sample_of(data, 32, row.folder / "chats.txt"),
            matrix,
            512,
            "--parse-special",
        )
        with output.staged(out) as new:
            vendor_quantizers.llama_quantize(source / "model.gguf", new, "Q4_0", matrix)
    row.once("quantized", lambda: dev_loss(out))


def main() -> None:
    rows = {function.__name__: function for function in (habit, maths, trl)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("row", choices=list(rows))
    parser.add_argument("--work", type=Path, default=ROOT / "runs" / "chats")
    arguments = parser.parse_args()
    rows[arguments.row](Row(arguments.work / arguments.row))


if __name__ == "__main__":
    main()
