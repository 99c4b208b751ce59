"""The perplexity of d-Matrix exports here and in dmx-compressor's own model, on the same windows of a text.

    python benchmarks/dmx_perplexity.py TEXT EXPORT [EXPORT ...] [--windows 128]

SAMEBITS_DMX_PYTHON names the vendor's interpreter. Last-bit differences flip some roundings, so the two
figures differ by chance; the standard error of their gap says how much.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import optax

import samebits
from samebits.layers.compiled import compiled
from samebits.layers.dequantized import dequantized
from samebits.models.base import LanguageModel
from samebits.targets.dmx import checking

# The vendor starts from random weights, so all that it computes with comes through the exported config.
_VENDOR = """
import sys, numpy, torch, transformers
from dmx.compressor import DmxModel
torch.set_grad_enabled(False)
ids, losses = torch.tensor(numpy.load("ids.npy")).long(), []
config = transformers.GPT2Config.from_pretrained(sys.argv[1], attn_implementation="eager")
model = DmxModel.from_torch(transformers.GPT2LMHeadModel(config).eval())
model(ids[:1, :2])
for export in sys.argv[1:]:
    model.configure(f"{export}/config.yaml")
    for rows in ids.split(8):
        for logits, row in zip(model(rows).logits, rows):
            losses.append(torch.nn.functional.cross_entropy(logits[:-1], row[1:], reduction="none"))
numpy.save("losses.npy", torch.stack(losses).numpy().reshape(len(sys.argv) - 1, -1))
"""


def vendor_losses(exports: list[Path], ids: np.ndarray) -> np.ndarray:
    """`[exports, tokens]`, for exports of one size."""
    if (python := checking.interpreter()) is None:
        raise SystemExit(f"set {checking.INTERPRETER}")
    with tempfile.TemporaryDirectory() as scratch:
        np.save(Path(scratch, "ids.npy"), ids)
        command = [python, "-c", _VENDOR, *(export.resolve() for export in exports)]
        subprocess.run(command, cwd=scratch, env=checking.environment_for(python, Path(scratch)), check=True)
        return np.load(Path(scratch, "losses.npy"))


@compiled
def _losses(model: LanguageModel, ids: np.ndarray) -> np.ndarray:
    return optax.softmax_cross_entropy_with_integer_labels(model(ids)[:, :-1], ids[:, 1:])


def own_losses(model: LanguageModel, ids: np.ndarray) -> np.ndarray:
    model = dequantized(model)
    return np.concatenate([np.asarray(_losses(model, row[None]))[0] for row in ids])


def windows_of(text: Path, model: LanguageModel, count: int) -> np.ndarray:
    ids = model.assets.tokenizer.encode(text.read_text(encoding="utf-8")[: count * 256 * 8]).ids
    return np.array(ids[: min(count, len(ids) // 256) * 256], np.int32).reshape(-1, 256)


def gap(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """The ratio of the perplexities less one, and its standard error."""
    difference = ours.astype(np.float64) - theirs
    return float(np.expm1(difference.mean())), float(difference.std() / np.sqrt(difference.size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("exports", type=Path, nargs="+")
    parser.add_argument("--windows", type=int, default=128)
    arguments = parser.parse_args()
    ids, ours = None, []
    for export in arguments.exports:
        model = samebits.load(export)
        ids = windows_of(arguments.text, model, arguments.windows) if ids is None else ids
        ours.append(own_losses(model, ids))
    for export, own, theirs in zip(
        arguments.exports, ours, vendor_losses(arguments.exports, ids), strict=True
    ):
        ratio, error = gap(own, theirs)
        print(
            f"{export}: {np.exp(own.mean()):.3f} here, {np.exp(theirs.mean()):.3f} in dmx-compressor, "
            f"gap {ratio:+.2%} (standard error {error:.2%}) on {own.size:,} tokens"
        )


if __name__ == "__main__":
    main()
