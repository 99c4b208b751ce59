"""A hybrid that is trained from scratch, and then quantized to 3 bits for Core ML and for llama.cpp.

    python -m benchmarks.narrow_hybrid [--rows PATTERN] [--work runs/hybrid]

Each file is read back, and its decoded weights are scored in JAX on 64 windows of `wiki.valid.raw`.
"""

import argparse
import fnmatch
import functools
import itertools
from pathlib import Path

import samebits
from benchmarks.judges import TextJudge
from benchmarks.quality import ROOT, VALID
from benchmarks.released_models import STAGES, Row

TRAIN = VALID.with_name("wiki.train.head.raw")
SHAPE = {
    "vocab_size": 2048,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
"""The narrowest whose rows are whole blocks of the K-quants."""
_OUTPUTS = {"coreml-palette3": "LM.mlpackage", "gguf-q3_k_m": "out"}


def trained(row: Row) -> Path:
    if not (checkpoint := row.folder / "checkpoint").exists():
        settings = {"steps": 600, "learning_rate": 2e-3, "weight_decay": 0.1, "batch_size": 4}
        model = samebits.finetune(
            model="new:deltanet", data=TRAIN, architecture=SHAPE, out=row.folder / "run", **settings
        )
        samebits.export(model, checkpoint, "safetensors")
    return checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", default="*", help="a shell pattern of the rows to make")
    parser.add_argument("--work", type=Path, default=ROOT / "runs" / "hybrid")
    arguments = parser.parse_args()
    checkpoint = trained(original := Row(arguments.work / "float"))
    judge = TextJudge(str(checkpoint), VALID, 64)
    original.once("scores", functools.partial(judge, checkpoint))
    for (recipe, name), (stage, flags) in itertools.product(_OUTPUTS.items(), STAGES.items()):
        if fnmatch.fnmatch(recipe + stage, arguments.rows):
            row = Row(arguments.work / (recipe + stage))
            row.command("quantize", checkpoint, "--recipe", recipe, *flags, "--out", row.folder / name)
            row.once("scores", functools.partial(judge, row.folder / name))


if __name__ == "__main__":
    main()
