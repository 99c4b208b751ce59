"""A user's script with its own model, optimizer and loss. Usage: own_script.py OUT [STEP_TO_DIE_AT]"""

import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import samebits
from samebits.quant import ORTInt

RECIPE = samebits.Recipe([samebits.Rule("*", ORTInt(block_size=16), "learned")])
_X = np.random.default_rng(0).normal(size=(40, 16)).astype(np.float32)
ROWS = [{"x": x, "label": int(x[:4].argmax())} for x in _X]


class Classifier(nnx.Module):
    """It has batch statistics and a random key, which have to be resumed too."""

    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.first, self.norm = nnx.Linear(16, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs)
        self.dropout, self.last = nnx.Dropout(0.1, rngs=rngs), nnx.Linear(32, 4, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(nnx.relu(self.norm(self.first(x)))))


def cross_entropy(model, batch):
    logits = model(batch["x"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()


def train(out, **settings):
    """An epoch is five steps."""
    usual = {
        "model": Classifier(),
        "recipe": RECIPE,
        "data": ROWS,
        "loss": cross_entropy,
        "optimizer": optax.lion(optax.linear_schedule(1e-2, 1e-3, 12)),
        "steps": 12,
        "save_every": 3,
    }
    return samebits.finetune(**usual | settings, out=out)


if __name__ == "__main__":
    last = int(sys.argv[2]) if sys.argv[2:] else None

    def die(step, metrics):
        if step == last:
            while not os.path.isdir(f"{sys.argv[1]}/checkpoints/{step // 3 * 3}"):  # noqa: PTH112
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGKILL)

    train(sys.argv[1], on_step=die, batch_size=4, accumulate=2, ema_decay=0.5)
    print(jax.device_count())
