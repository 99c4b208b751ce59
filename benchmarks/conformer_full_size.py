"""The 609M-parameter Conformer, with random weights, against the reference Core ML program.

Run it from the checkout as `python -m benchmarks.conformer_full_size PART`:

  export   times palettizing and exporting, into the reference text and as a new package
  parity   compares the written program with the training forward pass, before and after training steps
"""

import argparse
import filecmp
import gc
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import samebits
from benchmarks.peak_memory import peak_resident_bytes
from samebits.models.conformer import Conformer
from samebits.targets.base import relative_l2
from samebits.targets.coreml import TARGET
from tests.targets.coreml import parakeet_reference

SHARED = Path(__file__).resolve().parents[2] / "shared"
FEATURES = np.random.default_rng(0).normal(size=(1, 404, 128)).astype(np.float32)
FILES = ["model.mil", "weights/weight.bin"]


@contextmanager
def timed(name: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    times = f"{time.perf_counter() - wall:.0f} s ({time.process_time() - cpu:.0f} CPU seconds)"
    print(f"{name}: {times}, peak so far {peak_resident_bytes() / 1e9:.1f} GB", flush=True)


def palettized(options: argparse.Namespace) -> Conformer:
    model = samebits.create("conformer", {"num_hidden_layers": options.layers})
    with timed(f"palettize to {options.bits} bits"):
        samebits.quantize(model, f"coreml-palette{options.bits}")
    return model


def export(options: argparse.Namespace, text: Path) -> None:
    model = palettized(options)
    for out, like in ((text.with_name("like.mlmodelc"), text), (text.with_name("new.mlpackage"), None)):
        with timed(f"export {out.name}"):
            samebits.export(model, out, "coreml", like)
        print(f"  weight.bin: {next(out.rglob('weight.bin')).stat().st_size:,} bytes")


def parity(options: argparse.Namespace, text: Path) -> None:
    def compare(model: Conformer, name: str) -> Path:
        with timed(f"export and run, {name}"):
            out = samebits.export(model, text.with_name(f"{name}.mlmodelc"), "coreml", text)
            found = TARGET.runtime(out, model).encode(FEATURES, np.array([404]))
            print(f"{name}: relative L2 error {relative_l2(found, model.encode(FEATURES)):.1e}")
        return out

    def same(a: Path, b: Path) -> dict[str, bool]:
        return {name: filecmp.cmp(a / name, b / name, shallow=False) for name in FILES}

    fresh = compare(palettized(options), "fresh")
    gc.collect()
    with timed("import"):
        model = samebits.load(fresh)
    again = samebits.export(model, text.with_name("again.mlmodelc"), "coreml", text)
    print("the same bytes after import and export:", same(fresh, again), flush=True)
    with timed(f"{options.steps} steps of sign descent"):
        for _ in range(options.steps):
            descend(model)
    print("the same bytes after training:", same(fresh, compare(model, "trained")))


def descend(model: Conformer) -> None:
    """Adam's first step without Adam's memory, at a rate that changes many indices."""
    gradients = nnx.to_flat_state(nnx.grad(lambda model: model.encode(FEATURES)[..., ::2].mean())(model))
    for (_, parameter), (_, gradient) in zip(
        nnx.to_flat_state(nnx.state(model, nnx.Param)), gradients, strict=True
    ):
        parameter.set_value(parameter[...] - 3e-4 * jax.numpy.sign(gradient[...]))


def main() -> None:
    parts = {part.__name__: part for part in (export, parity)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--layers", type=int, default=24, help="cut the model and the program after so many")
    parser.add_argument("--bits", type=int, default=8, choices=(4, 6, 8))
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch) / "reference.mil"
        text.write_text(parakeet_reference.text(SHARED, options.layers))
        parts[options.part](options, text)


if __name__ == "__main__":
    main()
