"""Calibration of Qwen3.5-9B's shape at Q4_K_M, compiled for one H100. Nothing is allocated or run.

    python -m benchmarks.calibration_gpu [--rows 128] [--length 2048]

It prints the compiler's figure for each distinct program, the card's peak, and what is written to the disk.
It needs the plugin that `make compile-gpu` installs.
"""

import argparse
import functools
import math
from collections.abc import Iterator
from typing import Any

from benchmarks import h100  # isort: skip

import jax
import numpy as np

from benchmarks import calibration_writes, full_size
from samebits.calibration.engine import sequence, streams
from samebits.calibration.engine.program import TracedPass
from samebits.calibration.methods import gptq
from samebits.calibration.statistics import hessians, sums
from samebits.calibration.statistics.noise import predict
from samebits.layers.apply import apply_recipe
from samebits.layers.compiled import lean_options
from samebits.layers.products import rough_products
from samebits.layers.slots import Slot, slots
from samebits.models.deltanet import DeltaNet, DeltaNetConfig
from samebits.targets.recipes import resolve


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def of_the_passes(program: TracedPass) -> Iterator[tuple[str, Any, Any]]:
    """Each program's name, function and arguments."""
    for number, piece in enumerate(program.pieces):
        yield f"forward piece {number}", piece.step.function, piece.step.shapes
    for number, block in enumerate(program.backward(program.zeros.values())):
        yield f"backward block {number}", block.step.function, block.step.shapes


def of_a_matrix(slot: Slot, program: TracedPass, rows: int) -> Iterator[tuple[str, Any, Any]]:
    (height, width), format, x = slot.shape, slot.format, program.inputs[slot.path].aval
    positions, outputs = math.prod(x.shape[:-1]), None
    added = _floats(positions, height) if program.residual(slot.path) is not None else None
    terms = [(sums.of_inputs, [(_floats(positions, 1), *[(_floats(positions, width), added)] * 2)])]
    if slot.path in program.zeros:
        blocks = sums.output_blocks(height, rows * positions)
        terms.append((sums.of_outputs(blocks), [(_floats(positions, height),)]))
        factor, total = (
            functools.partial(hessians.factor, group=1),
            _floats(blocks, *[-(-height // blocks)] * 2),
        )
        yield f"factorizing {total.shape}", factor, (total, _floats(), _floats())
        outputs = jax.eval_shape(factor, total, 0.0, 0.0)
    for term, batches in terms:
        vectors = jax.eval_shape(prepare := functools.partial(sums.vectors_of, term), batches)
        operands = jax.tree.map(lambda x: x.update(shape=x.shape[::-1]), vectors), vectors
        yield f"vectors of {slot.shape}", prepare, (batches,)
        yield f"statistics of {slot.shape}", sums.added, (sums.products_of.eval_shape(*operands), *operands)
    group, w = gptq.tried_group(format, slot.shape), _floats(height, width)
    factor = functools.partial(hessians.factor, group=group or 1)
    yield f"factorizing {(width, width)}", factor, (_floats(width, width), _floats(), _floats())
    inputs = jax.eval_shape(factor, _floats(width, width), 0.0, 0.0)
    yield f"drift of {slot.shape}", sequence.drift_of, (w, _floats(width, width), added and w, _floats())
    yield f"moving {slot.shape}", hessians.Factored.solve, (inputs, w)
    yield f"scales of {slot.shape}", format.fit_weighted, (w, _floats(width))
    rounding = functools.partial(gptq.rounded_by_columns, format, group)
    yield (
        f"rounding {slot.shape} to {format}",
        rounding,
        (w, format.abstract_state(slot.shape), inputs, outputs),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--length", type=int, default=2048)
    options = parser.parse_args()
    model = DeltaNet(DeltaNetConfig(**full_size.QWEN_9B))
    apply_recipe(model, resolve("gguf-q4_k_m", model), state="abstract")
    by_path, seen, largest = slots(model), set(), 0
    with rough_products(True), jax.default_matmul_precision("highest"):
        (program,) = streams.trace(model, [np.zeros((1, options.length), np.int32)], predict, {})
        matrices = {
            (s.shape, s.format, program.residual(p) is None): s
            for p, s in by_path.items()
            if p in program.inputs
        }
        programs = [
            *of_the_passes(program),
            *(x for s in matrices.values() for x in of_a_matrix(s, program, options.rows)),
        ]
        for name, function, arguments in programs:
            lowered = jax.jit(function, keep_unused=True).lower(*h100.on_a_card(arguments))
            if (text := lowered.as_text()) not in seen and jax.tree.leaves(arguments):
                seen.add(text)
                use = lowered.compile(lean_options("gpu")).memory_analysis()
                size = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
                largest = max(largest, size)
                print(f"{name}: {size / 1e9:.2f} GB", flush=True)
    states = (s.format.abstract_state(s.shape) for s in by_path.values() if s.format)
    held = sum(4 * math.prod(s.shape) for s in by_path.values())
    held += 2 * sum(x.size * 4 for x in jax.tree.leaves(list(states)))  # With their learned offsets.
    activations = (h100.MEMORY - held) * sequence.Limits.SHARE
    parts = {"weights": held, "activations, at most": activations, "the largest program": largest}
    parts["its matrix's drift"] = max(4 * math.prod(s.shape) for s in by_path.values())
    print(f"{len(seen)} programs, on a card of {h100.MEMORY / 1e9:.1f} GB.", _in_gigabytes(parts))
    written = calibration_writes.written(model, [program] * options.rows)
    print("Written:", _in_gigabytes(written))


def _in_gigabytes(parts: dict[str, Any]) -> str:
    listed = "; ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items())
    return f"{sum(parts.values()) / 1e9:.1f} GB ({listed})"


if __name__ == "__main__":
    main()
