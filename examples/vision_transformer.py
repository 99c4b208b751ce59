"""Trains a small vision transformer for an NPU: 4-bit weights, and static activations of 8 bits and of 4.

Usage: python vision_transformer.py [FOLDER]. It needs scikit-learn, for its digits, and `samebits[onnx]`.
"""

import dataclasses
import sys
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import optax
from flax import nnx
from sklearn.datasets import load_digits

import samebits

WIDTH, BATCH, STEPS, RATE = 32, 64, 400, 1e-3
Batch = dict[str, jax.Array]


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm1, self.norm2 = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs), nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.norm1(x))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class VisionTransformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem = nnx.Conv(1, 16, (3, 3), rngs=rngs)
        self.patches = nnx.Conv(16, WIDTH, (2, 2), strides=2, rngs=rngs)
        self.token = nnx.Param(0.02 * rngs.normal((1, 1, WIDTH)))
        self.positions = nnx.Param(0.02 * rngs.normal((17, WIDTH)))
        self.blocks = nnx.Sequential(Block(rngs), Block(rngs))
        self.norm, self.head = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, 10, rngs=rngs)

    def __call__(self, image: jax.Array) -> jax.Array:
        x = self.patches(nnx.relu(self.stem(image))).reshape(-1, 16, WIDTH)
        x = jax.numpy.concatenate([jax.numpy.tile(self.token[...], (x.shape[0], 1, 1)), x], axis=1)
        return self.head(self.norm(self.blocks(x + self.positions[...])[:, 0]))


def loss(model: nnx.Module, batch: Batch) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["image"]), batch["label"]).mean()


def digits() -> tuple[list[Batch], Batch]:
    """Two thirds as rows to train on, and the last third as one batch to test on."""
    images, labels = load_digits(return_X_y=True)
    images, labels = (images / 16).reshape(-1, 8, 8, 1).astype(np.float32), labels.astype(np.int32)
    rows = [{"image": x, "label": y} for x, y in zip(images[:1200], labels[:1200], strict=True)]
    return rows, {"image": images[1200:], "label": labels[1200:]}


def predictions(model: nnx.Module, images: np.ndarray) -> np.ndarray:
    return np.asarray(nnx.jit(lambda model: model(images))(model)).argmax(-1)


def train(
    model: nnx.Module, rows: list[Batch], out: Path, steps: int = STEPS, rate: float = RATE
) -> nnx.Module:
    settings = {"steps": steps, "learning_rate": rate, "batch_size": BATCH, "save_every": steps}
    return samebits.finetune(model=model, data=rows, loss=loss, out=out, **settings)


def pretrained(rows: list[Batch], out: Path, seed: int = 0) -> nnx.Module:
    return train(VisionTransformer(nnx.Rngs(seed)), rows, out, steps=800, rate=5e-3)


def calibrated(model: nnx.Module, rows: list[Batch], bits: int) -> nnx.Module:
    """With the sites of the preset `onnx-w4a8` at that width, and with 4 bits for the stem too."""
    sites = samebits.inspect(model, recipe="onnx-w4a8").activations
    activations = [samebits.Rule(path, dataclasses.replace(x, bits=bits)) for path, x in sites.items()]
    weights = [samebits.Rule("*", samebits.quant.ChannelInt(bits=4), kinds=("linear", "conv"))]
    samebits.quantize(model := nnx.clone(model), samebits.Recipe(weights, activations))
    samebits.calibrate(model, rows, loss=loss, options=samebits.DataOptions(batch_size=BATCH))
    return model


def main(folder: Path) -> None:
    rows, test = digits()

    def accuracy(model: nnx.Module) -> str:
        return f"{np.mean(predictions(model, test['image']) == test['label']):.1%}"

    in_float = pretrained(rows, folder / "float")
    print(f"float: {accuracy(in_float)}")
    for bits in (4, 8):
        model = calibrated(in_float, rows, bits)
        trained = train(model, rows, folder / f"w4a{bits}")
        print(f"w4a{bits}: {accuracy(model)} when calibrated, and {accuracy(trained)} after the steps")

    out = samebits.export(trained, folder / "onnx", example=test["image"])
    assert samebits.verify(out, against=trained, example=test["image"])
    logits = onnxruntime.InferenceSession(out / "model.onnx").run(None, {"image": test["image"]})[0]
    same = np.sum(logits.argmax(-1) == predictions(trained, test["image"]))
    print(f"ONNX Runtime makes the same prediction for {same} of {len(logits)} images")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/vision-transformer"))
