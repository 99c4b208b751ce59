"""Trains your own model through your own number format. Usage: python own_model.py [RUN_FOLDER]"""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import samebits


@dataclasses.dataclass(frozen=True)
class Ternary(samebits.quant.Format):
    """-1, 0 or 1 times a scale for each output channel."""

    def fit(self, w: jax.Array) -> dict[str, jax.Array]:
        return {"scale": 1.5 * jnp.abs(w).mean(tuple(range(1, w.ndim)), keepdims=True)}

    def encode(self, w: jax.Array, state: dict[str, jax.Array]) -> jax.Array:
        return jnp.clip(jnp.round(samebits.quant.divide(w, state["scale"])), -1, 1).astype(jnp.int8)

    def decode(self, codes: jax.Array, state: dict[str, jax.Array]) -> jax.Array:
        return codes * state["scale"]


class Net(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(1, 32, 5, rngs=rngs)
        self.head = nnx.Linear(32, 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(nnx.gelu(self.conv(x)))


def loss(model: Net, batch: dict[str, jax.Array]) -> jax.Array:
    return jnp.square(model(batch["signal"]) - batch["target"]).mean()


rows = [{"signal": x, "target": np.abs(x)} for x in np.random.default_rng(0).normal(size=(256, 64, 1))]
train, test = rows[:224], rows[224:]
out = sys.argv[1] if len(sys.argv) > 1 else "runs/own-model"

model = Net(nnx.Rngs(0))
samebits.quantize(model, samebits.Recipe([samebits.Rule("*", Ternary(), state="learned")]))
trained = samebits.finetune(
    model=model, data=train, out=out, optimizer=optax.adam(3e-3), loss=loss, steps=300
)
print(samebits.inspect(trained))
before, after = (samebits.evaluate(m, test, loss=loss)["loss"] for m in (model, trained))
print(f"held-out loss {before:.3f} -> {after:.3f}")

loaded, x = samebits.load(out, into=Net(nnx.Rngs(1))), test[0]["signal"]
print("the loaded model gives the same bits:", bool((loaded(x) == trained(x)).all()))
