"""AutoRound and `mlx_lm.dwq` on rows of token ids. It needs `pip install auto-round`.

    python benchmarks/peer_quantizers.py autoround|dwq MODEL IDS.npy OUT [--bits 3|4] [--learning-rate R]

On Linux, MLX comes with a BLAS that is fifty times too slow: preload another, such as MKL's `libmkl_rt.so`.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import numpy as np


def autoround(model: str, ids: np.ndarray, out: Path, options: argparse.Namespace) -> None:
    """A float checkpoint of its rounded values: Q4_0, or else MLX's affine groups of 64.

    The tied table stays float, which favours it.
    """
    import torch
    import transformers
    from auto_round import AutoRound

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    affine = {"bits": options.bits, "group_size": 64, "sym": False}
    rounded, _ = AutoRound(
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        tokenizer,
        **({"scheme": "GGUF:Q4_0"} if options.bits == 4 else affine),
        dataset=[torch.tensor(row[None]).long() for row in ids],
        iters=200,
        nsamples=len(ids),
        seqlen=ids.shape[1],
        batch_size=options.batch_size or 8,
        device_map="cpu",
        enable_alg_ext=True,
        amp=options.bf16,
        enable_torch_compile=False,
    ).quantize()
    plain = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    values = rounded.state_dict()
    layers = {name: values[name].float() for name in plain.state_dict() if ".layers." in name}
    plain.load_state_dict(layers, strict=False)
    plain.save_pretrained(out)
    tokenizer.save_pretrained(out)


def dwq(model: str, ids: np.ndarray, out: Path, options: argparse.Namespace) -> None:
    """mlx-lm's own loop and loss, for one pass, from `mlx_lm.convert -q`'s codes."""
    import mlx.core as mx
    from mlx import optimizers
    from mlx_lm import utils
    from mlx_lm.quant.dwq import dwq_quantize

    teacher, tokenizer, config = utils.load(model, return_config=True)
    student = copy.deepcopy(teacher)
    _, config = utils.quantize_model(student, config, group_size=64, bits=options.bits)
    stored = student.model.norm.weight.dtype

    def product(x: Any, codes: Any, scales: Any, biases: Any, **_: Any) -> Any:
        """On a CPU, MLX's quantized product would take a day. This is the same sum, through BLAS."""
        ones, zeros = mx.stop_gradient(mx.ones_like(scales)), mx.stop_gradient(mx.zeros_like(biases))
        if (key := (codes.shape, np.array(codes[:8]).tobytes())) not in unpacked:
            unpacked[key] = mx.dequantize(codes, ones, zeros, 64, options.bits).reshape(len(codes), -1, 64)
        return x @ (unpacked[key] * scales[..., None] + biases[..., None]).reshape(len(codes), -1).T

    unpacked: dict[Any, Any] = {}
    mx.quantized_matmul = product
    teacher.set_dtype(mx.float32)
    student.set_dtype(mx.float32)
    rows, size = [(row.tolist(), 0) for row in ids], options.batch_size or 4
    optimizer = optimizers.Adam(learning_rate=options.learning_rate, bias_correction=True)
    targets = lambda batch, *_, **__: teacher(batch)  # noqa: E731
    dwq_quantize(student, targets, optimizer, rows, rows[:size], size, ids.shape[1], 0, dtype=mx.float32)
    student.set_dtype(stored)
    utils.save(out, model, student, tokenizer, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=("autoround", "dwq"))
    parser.add_argument("model", help="a checkpoint's folder")
    parser.add_argument("ids", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--bits", type=int, choices=(3, 4), default=4)
    parser.add_argument("--learning-rate", type=float, default=1e-6, help="dwq's")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--bf16", action="store_true", help="AutoRound's mixed precision, if the CPU has it")
    options = parser.parse_args()
    {"autoround": autoround, "dwq": dwq}[options.peer](
        options.model, np.load(options.ids), options.out, options
    )


if __name__ == "__main__":
    main()
