"""The example's vision transformer under samebits' QAT and Qwix's. It needs `pip install qwix`.

    python -m benchmarks.qwix_qat [--seeds 3] [--work runs/qwix]

Both start from the same float model, and take the same number of steps with the same optimizer. Both have a
scale for each row of weights, and one static range for each layer's input. samebits also rounds the queries
and the keys. Qwix runs with each of its ways to find a range.
"""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import optax
import qwix
from flax import nnx
from qwix._src.core import conv_general, dot_general

import samebits
from benchmarks.quality import ROOT
from benchmarks.released_models import Row
from examples import vision_transformer as example
from samebits.train.optimizer import OptimizerOptions, schedule_of

_LAYERS = ".*(stem|patches|query|key|value|out|up|down|head)"

# XLA has no int4 products on a CPU. Qwix's other path decodes the operands first, for the same result.
dot_general._fast_dot_general = dot_general._slow_dot_general
conv_general._fast_conv_general_dilated = conv_general._slow_conv_general_dilated


def plain_copy(model: nnx.Module) -> nnx.Module:
    """With Flax's own parameters, which Qwix looks for, in place of samebits' slots."""
    copy, layers = example.VisionTransformer(nnx.Rngs(0)), dict(nnx.iter_modules(model))
    for path, parameter in nnx.to_flat_state(nnx.state(copy, nnx.Param)):
        parameter[...] = getattr(layers[path[:-1]], path[-1])[...]
    return copy


def with_qwix(model: nnx.Module, rows: list[Any], bits: int, method: str, seed: int) -> nnx.Module:
    rule = qwix.QtRule(
        module_path=_LAYERS,
        weight_qtype="int4",
        act_qtype=f"int{bits}",
        act_static_scale=True,
        act_calibration_method=method,
    )
    # Under NNX it cannot keep a convolution's range, so its stem takes each image's own, which favours it.
    stem = dataclasses.replace(rule, module_path="stem|patches", act_static_scale=False)
    data = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
    model = qwix.quantize_model(model, qwix.QtProvider([stem, rule]), data["image"][: example.BATCH])
    usual = samebits.TrainConfig()
    shares = schedule_of(
        OptimizerOptions(
            steps=example.STEPS, warmup=usual.warmup, schedule=usual.schedule, weight_decay=0, clip_norm=0
        )
    )
    adam = optax.chain(
        optax.clip_by_global_norm(usual.clip_norm), optax.adam(lambda step: example.RATE * shares(step))
    )
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)

    @nnx.jit
    def step(model: nnx.Module, optimizer: Any, batch: Any) -> None:
        optimizer.update(model, nnx.grad(example.loss)(model, batch))

    generator = np.random.default_rng(seed)
    order = np.concatenate([generator.permutation(len(rows)) for _ in range(example.STEPS)])
    for chosen in order[: example.STEPS * example.BATCH].reshape(example.STEPS, -1):
        step(model, optimizer, {key: x[chosen] for key, x in data.items()})
    model.set_attributes(disable_quant_stats_update=True)
    return model


def scores(seed: int, folder: Path) -> dict[str, float]:
    rows, test = example.digits()

    def accuracy(model: nnx.Module) -> float:
        return float(np.mean(example.predictions(model, test["image"]) == test["label"]))

    in_float = example.pretrained(rows, folder / "float", seed)
    found = {"float": accuracy(plain_copy(in_float))}
    for bits in (8, 4):
        found[f"w4a{bits}, calibrated"] = accuracy(model := example.calibrated(in_float, rows, bits))
        found[f"w4a{bits}, samebits"] = accuracy(example.train(model, rows, folder / f"w4a{bits}"))
        for method in ("minmax", "absmax"):
            found[f"w4a{bits}, Qwix {method}"] = accuracy(
                with_qwix(plain_copy(in_float), rows, bits, method, seed)
            )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=ROOT / "runs" / "qwix")
    arguments = parser.parse_args()
    folders = {seed: arguments.work / str(seed) for seed in range(arguments.seeds)}
    found = [Row(x).once("accuracy", lambda seed=seed, x=x: scores(seed, x)) for seed, x in folders.items()]
    for name in found[0]:
        print(f"{name}: {np.mean([row[name] for row in found]):.1%}")


if __name__ == "__main__":
    main()
