"""Palette fitting against coremltools' k-means: squared error and CPU time, with the indices included."""

import logging
import time
from collections.abc import Callable

import numpy as np

from samebits.quant import Palette
from samebits.quant.format import decode, encode

logging.getLogger("coremltools").setLevel(logging.ERROR)


def ours(w: np.ndarray, bits: int) -> np.ndarray:
    format, wide = Palette(bits), w.astype(np.float32)
    state = format.fit(wide)
    return np.asarray(decode(format, encode(format, wide, state), state))


def theirs(w: np.ndarray, bits: int) -> np.ndarray:
    """The function that `palettize_weights(mode="kmeans")` calls for each tensor."""
    from coremltools.models.neural_network.quantization_utils import _get_kmeans_lookup_table_and_weight

    table, indices = _get_kmeans_lookup_table_and_weight(bits, w)
    return table.astype(np.float16).ravel()[indices].reshape(w.shape)


def measure(
    palettize: Callable[[np.ndarray, int], np.ndarray], w: np.ndarray, bits: int
) -> tuple[float, float]:
    """The mean squared error, and the CPU seconds of a second call, after imports and compilation."""
    palettize(w, bits)
    start = time.process_time()
    rounded = palettize(w, bits)
    seconds = time.process_time() - start
    return float(np.square(rounded.astype(float) - w).mean()), seconds


def main() -> None:
    generator = np.random.default_rng(0)
    tensors = {
        "normal 4096 x 1024": generator.normal(size=(4096, 1024)),
        "Student's t(4) 4096 x 1024": generator.standard_t(4, (4096, 1024)),
        "normal 128 x 1024": generator.normal(size=(128, 1024)),
    }
    print("| Tensor | Bits | Error, over coremltools' | CPU seconds | coremltools' | Speed-up |")
    for name, values in tensors.items():
        for bits in (8, 4):
            w = (0.02 * values).astype(np.float16)
            (error, seconds), (best, theirs_seconds) = measure(ours, w, bits), measure(theirs, w, bits)
            times = f"{seconds:.3f} | {theirs_seconds:.2f} | {theirs_seconds / seconds:.0f}"
            print(f"| {name} | {bits} | {error / best:.4f} | {times} |")


if __name__ == "__main__":
    main()
