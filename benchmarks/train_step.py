"""One quantization-aware step (forward, backward, clipping and AdamW), beside transformers on PyTorch.

    python -m benchmarks.train_step [delta_rule deltanet whisper conformer] [--full-size] [--json]

Each side has a process of its own, and they take turns. PyTorch runs eagerly and compiled, and the faster one
counts. Both start from the same weights, scales and batch, and have to agree on the first loss.

`--full-size` is for an accelerator: the shapes of `compile_gpu.py`, with one side on the card at a time.
"""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import full_size

NAMES = ("delta_rule", "deltanet", "whisper", "conformer")
_SAME_LOSS = {"float32": 2e-3, "bfloat16": 3e-2}


def _serve(pipe: Connection, module: str, settings: dict[str, Any]) -> None:
    side = importlib.import_module(f"benchmarks.{module}").Side(**settings)
    pipe.send(None)
    for method in iter(pipe.recv, None):
        start = time.perf_counter()
        result = getattr(side, method)()
        pipe.send((result, time.perf_counter() - start))


class Worker:
    def __init__(self, pipe: Connection) -> None:
        self.pipe, self.times = pipe, []
        pipe.recv()
        self.first_loss, self.first_seconds = self.call("step")
        self.call("step")

    def call(self, method: str) -> tuple[Any, float]:
        self.pipe.send(method)
        return self.pipe.recv()

    def summary(self) -> dict[str, float]:
        median = statistics.median(self.times)
        spread = {"seconds": median, "fastest": min(self.times), "slowest": max(self.times)}
        return spread | {
            "compile_seconds": self.first_seconds - median,
            "peak_gb": self.call("peak")[0] / 1e9,
        }


@contextlib.contextmanager
def worker(module: str, **settings: Any) -> Iterator[Worker]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, module, settings))
    process.start()
    theirs.close()
    try:
        yield Worker(ours)
    finally:
        process.kill()
        process.join()


def take_turns(workers: list[Worker], rounds: int) -> None:
    for _ in range(rounds):
        for each in workers:
            time.sleep(0.05)  # Idle threads spin for a moment.
            each.times.append(each.call("step")[1])


def measure(name: str, rounds: int, modes: list[str], dtype: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        settings = {"name": name, "dtype": dtype, "start": Path(scratch) / "start.npz"}
        ours = stack.enter_context(worker("step_jax", **settings))
        platform, device = ours.call("device")[0]
        peers = {
            mode: stack.enter_context(worker("step_torch", **settings, mode=mode, platform=platform))
            for mode in modes
            if platform != "tpu"
        }
        for mode, peer in peers.items():
            _check_same_loss(ours, peer, dtype, f"{name} in {mode} PyTorch")
        take_turns([ours, *peers.values()], rounds * (3 if name == "delta_rule" else 1))
        result = {"name": name, "speedup": None, "device": device, "dtype": dtype, "ours": ours.summary()}
        result |= {mode: peer.summary() for mode, peer in peers.items()}
        rate = max(each.call("matmul_rate")[0] for each in (ours, *peers.values()))
        return _with_ratios(result, ours.call("flops")[0], rate)


def measure_full_size(name: str, rounds: int, modes: list[str], dtype: str) -> dict[str, Any]:
    """It also times our step in float, for what quantization costs."""
    with tempfile.TemporaryDirectory() as scratch:
        start, shape = Path(scratch) / "start.npz", full_size.BATCHES[name]
        settings = {"name": name, "dtype": dtype, "architecture": full_size.ARCHITECTURES.get(name)}
        with worker("step_jax", **settings, start=start, shape=shape) as ours:
            take_turns([ours], rounds)
            platform, device = ours.call("device")[0]
            result = {"name": name, "speedup": None, "device": device, "dtype": dtype, "ours": ours.summary()}
            flops, rate = ours.call("flops")[0], ours.call("matmul_rate")[0]
        if name != "delta_rule":
            with worker("step_jax", **settings, start=None, shape=shape, quantized=False) as plain:
                take_turns([plain], rounds)
                result["quantization_cost"] = 1 - plain.summary()["seconds"] / result["ours"]["seconds"]
        for mode in modes if platform != "tpu" else ():
            with worker("step_torch", **settings, start=start, mode=mode, platform=platform) as peer:
                _check_same_loss(ours, peer, dtype, f"{name} in {mode} PyTorch")
                take_turns([peer], rounds)
                result[mode] = peer.summary()
    return _with_ratios(result, flops, rate)


def _check_same_loss(ours: Worker, peer: Worker, dtype: str, place: str) -> None:
    if abs(peer.first_loss / ours.first_loss - 1) > _SAME_LOSS[dtype]:
        sys.exit(f"{place}: the first loss is {peer.first_loss}, and ours is {ours.first_loss}")


def _with_ratios(result: dict[str, Any], flops: float, matmul_rate: float) -> dict[str, Any]:
    seconds = result["ours"]["seconds"]
    result |= {"matmul_gflops": matmul_rate / 1e9, "share_of_matmul_rate": flops / seconds / matmul_rate}
    if result["dtype"] == "bfloat16" and (peak := full_size.peak_flops(result["device"])):
        result["share_of_peak"] = flops / seconds / peak
    if modes := [mode for mode in ("eager", "compiled") if mode in result]:
        result["peer"] = min(modes, key=lambda mode: result[mode]["seconds"])
        result["speedup"] = result[result["peer"]]["seconds"] / seconds
    return result


def _show(result: dict[str, Any]) -> None:
    parts = [f"{result['speedup']:.2f} times {result['peer']} PyTorch"] if result["speedup"] else []
    parts.append(f"{result['share_of_matmul_rate']:.0%} of {result['matmul_gflops']:.0f} GFLOPS")
    if "share_of_peak" in result:
        parts.append(f"{result['share_of_peak']:.0%} of the card's peak")
    if "quantization_cost" in result:
        parts.append(f"quantization takes {result['quantization_cost']:.0%}")
    print(f"{result['name']} on {result['device']}: {', '.join(parts)}")
    for side in filter(result.__contains__, ("ours", "eager", "compiled")):
        line = "{seconds:.3f} s ({fastest:.3f} to {slowest:.3f}), {peak_gb:.2f} GB, "
        line += "compiling {compile_seconds:.0f} s"
        print(f"  {side:9}", line.format(**result[side]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", default=NAMES)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--modes", nargs="*", choices=("eager", "compiled"), default=["eager", "compiled"])
    parser.add_argument("--dtype", choices=_SAME_LOSS, default="float32")
    parser.add_argument("--full-size", action="store_true")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no {min(unknown)}; choose from {', '.join(NAMES)}")
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    results = []
    for name in arguments.names:
        run = measure_full_size if arguments.full_size else measure
        results.append(run(name, arguments.rounds, arguments.modes, arguments.dtype))
        if not arguments.json:
            _show(results[-1])
    if arguments.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
