"""Time, memory and file size of exporting the full-size Aria, with random weights, to ONNX at 4 bits.

    python -m benchmarks.aria_export

Time and memory cover creating the weights, quantizing and writing. It exits 1 if a limit is passed.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import samebits
from benchmarks.peak_memory import peak_resident_bytes
from samebits.layers.slots import slots

LIMITS = {"seconds": 180, "peak memory, GB": 8, "size, MB": 472}


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        model = samebits.create("aria")
        samebits.quantize(model, "onnx-int4")
        out = samebits.export(model, Path(scratch, "aria"), to="onnx")
        figures = {
            "seconds": time.perf_counter() - start,
            "peak memory, GB": peak_resident_bytes() / 1e9,
            "size, MB": sum(path.stat().st_size for path in out.iterdir()) / 1e6,
        }
        print(f"parameters: {sum(np.prod(slot.shape) for slot in slots(model).values()):,}")
        for name, value in figures.items():
            print(f"{name}: {value:.1f} (limit {LIMITS[name]})")
    return int(any(value > LIMITS[name] for name, value in figures.items()))


if __name__ == "__main__":
    sys.exit(main())
