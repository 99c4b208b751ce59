"""Your own model, number format and training loop. Usage: python own_model.py FOLDER"""

import dataclasses
import sys

import jax
import jax.numpy as jnp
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


model = Net(nnx.Rngs(0))
samebits.quantize(model, samebits.Recipe([samebits.Rule("*", Ternary(), state="learned")]))
optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
x = jax.random.normal(jax.random.key(0), (8, 64, 1))


@nnx.jit
def step(model: Net, optimizer: nnx.Optimizer) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda model: jnp.square(model(x) - jnp.abs(x)).mean())(model)
    optimizer.update(model, gradients)
    return loss


losses = [step(model, optimizer) for _ in range(300)]
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")

samebits.save(model, sys.argv[1])
loaded = samebits.load(sys.argv[1], into=Net(nnx.Rngs(1)))
print("the loaded model gives the same bits:", bool((loaded(x) == model(x)).all()))
