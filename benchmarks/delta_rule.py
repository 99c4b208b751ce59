"""The gated delta rule, forward and backward, beside transformers' own on PyTorch in eager mode.

Run it as `python benchmarks/delta_rule.py`. The two sides alternate, so that they meet the same load.
"""

import functools
import statistics
import time

import jax
import numpy as np
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from samebits.layers.delta_rule import chunked_delta_rule

HEADS, SIZE, ROUNDS = 4, 128, 15


def make_inputs(tokens: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    q, k, v, cotangent = rng.standard_normal((4, 1, tokens, HEADS, SIZE), np.float32)
    g, beta = rng.random((2, 1, tokens, HEADS), np.float32)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    return [q, k, v, -0.1 * g, beta, cotangent]


@jax.jit
def ours(*inputs: jax.Array) -> tuple[jax.Array, ...]:
    outputs, backward = jax.vjp(lambda q, *rest: chunked_delta_rule(q * SIZE**-0.5, *rest)[0], *inputs[:-1])
    return outputs, *backward(inputs[-1])


def theirs(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    outputs, _ = torch_chunk_gated_delta_rule(*inputs[:-1])
    return outputs.detach(), *torch.autograd.grad(outputs, inputs[:-1], inputs[-1])


def main() -> None:
    print("tokens  ours ms (range)  PyTorch ms (range)  speed-up  our scratch MB  largest relative error")
    for tokens in (1024, 2048, 10_240):
        arrays = make_inputs(tokens)
        sides = (
            functools.partial(ours, *map(jax.device_put, arrays)),
            functools.partial(theirs, *(torch.tensor(x, requires_grad=True) for x in arrays)),
        )
        results = [[np.asarray(x) for x in side()] for side in sides]
        error = max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(*results, strict=True))
        times: list[list[float]] = [[], []]
        for _ in range(ROUNDS if tokens < 10_000 else 3):
            for side, found in zip(sides, times, strict=True):
                start = time.perf_counter()
                jax.block_until_ready(side())
                found.append(1000 * (time.perf_counter() - start))
        cells = [f"{statistics.median(t):.0f} ({min(t):.0f}-{max(t):.0f})" for t in times]
        speedup = statistics.median(times[1]) / statistics.median(times[0])
        scratch = ours.lower(*arrays).compile().memory_analysis().temp_size_in_bytes / 1e6
        print(f"{tokens:6}  {cells[0]:>15}  {cells[1]:>18}  {speedup:8.2f}  {scratch:14.0f}  {error:22.1e}")


if __name__ == "__main__":
    main()
