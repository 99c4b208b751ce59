"""What quantization adds to our own step, and how its time and memory grow with length.

python -m benchmarks.step_costs [overhead length]
"""

import argparse
import statistics

from benchmarks.step_jax import Side
from benchmarks.train_step import take_turns, worker

LENGTHS = (1024, 10_240)


def overhead(rounds: int) -> None:
    """The 60M hybrid at 4,096 tokens a step, as four batches of 4 x 256."""
    settings = {"name": "deltanet", "dtype": "float32", "start": None, "accumulate": 4}
    with worker("step_jax", **settings, quantized=False) as plain, worker("step_jax", **settings) as int4:
        take_turns([plain, int4], rounds)
    ratios = [a / b for a, b in zip(int4.times, plain.times, strict=True)]
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"int4 takes {statistics.median(ratios):.3f} times ({spread}) the float step", flush=True)


def length(rounds: int) -> None:
    """Memory is the working space that XLA sets aside, beyond the inputs, the weights and the optimizer."""
    settings = {"name": "delta_rule", "dtype": "float32", "start": None}
    with (
        worker("step_jax", **settings, shape=(1, LENGTHS[0])) as short,
        worker("step_jax", **settings, shape=(1, LENGTHS[1])) as long,
    ):
        take_turns([short, long], 3 * rounds)
        rows = {
            "the delta rule's seconds": [statistics.median(each.times) for each in (short, long)],
            "the delta rule's GB": [each.call("scratch")[0] / 1e9 for each in (short, long)],
        }
    rows["the 60M hybrid's GB"] = [
        Side("deltanet", "float32", None, shape=(1, n)).scratch() / 1e9 for n in LENGTHS
    ]
    for name, (a, b) in rows.items():
        print(f"{name}, at {LENGTHS[0]:,} and {LENGTHS[1]:,} tokens: {a:.3f} and {b:.3f}, {b / a:.1f}-fold")


if __name__ == "__main__":
    parts = {"overhead": overhead, "length": length}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments.rounds)
