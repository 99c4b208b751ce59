"""Small models of Flax's own layers, as users write them. All take `[batch, time, 32]`."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

WIDTH = 32


class Net(nnx.Module):
    def __init__(self, forward, layer):
        self.forward, self.layer, self.head = forward, layer, nnx.Linear(WIDTH, 8, rngs=nnx.Rngs(9))

    def __call__(self, x):
        return self.head(self.forward(self.layer, x))


class Block(nnx.Module):
    def __init__(self, rngs, **types):
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs, **types)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs, **types)
        self.mlp = nnx.Linear(WIDTH, WIDTH, rngs=rngs, **types)

    def __call__(self, x):
        x = x + self.attention(self.norm(x))
        return x + nnx.gelu(self.mlp(x))


def called(layer, x):
    return layer(x)


def stack(make, seed, depth=3):
    return nnx.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(jax.random.key(seed), depth))


def scanned(layers, x):
    return nnx.scan(nnx.remat(lambda x, layer: layer(x)), out_axes=nnx.Carry, reverse=True)(x, layers)


def ensemble(layers, x):
    return nnx.vmap(called, in_axes=(0, None))(layers, x).mean(0)


def linear(rngs):
    return nnx.Linear(WIDTH, WIDTH, rngs=rngs)


def recurrent(cell):
    return lambda s: Net(called, nnx.RNN(cell(WIDTH, WIDTH, rngs=nnx.Rngs(s))))


MODELS = {
    "attention": lambda s: Net(called, nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=nnx.Rngs(s))),
    "einsum": lambda s: Net(
        lambda layer, x: layer(x).swapaxes(1, 2).reshape(x.shape),
        nnx.Einsum("btd,hdk->bhtk", (2, WIDTH, 16), (2, 16), rngs=nnx.Rngs(s)),
    ),
    "experts": lambda s: Net(called, nnx.Einsum("btd,tdk->btk", (6, WIDTH, WIDTH), rngs=nnx.Rngs(s))),
    "transposed": lambda s: Net(called, nnx.ConvTranspose(WIDTH, WIDTH, (4,), (2,), rngs=nnx.Rngs(s))),
    "turned": lambda s: Net(
        lambda layer, x: layer(x.reshape(-1, 6, 2, 16)),
        nnx.ConvTranspose(16, WIDTH, (3, 2), (2, 3), transpose_kernel=True, rngs=nnx.Rngs(s)),
    ),
    "lstm": recurrent(nnx.OptimizedLSTMCell),
    "gru": recurrent(nnx.GRUCell),
    "weight norm": lambda s: Net(
        called,
        nnx.WeightNorm(linear(nnx.Rngs(s)), scale_init=nnx.initializers.constant(2), rngs=nnx.Rngs(0)),
    ),
    "scan": lambda s: Net(scanned, stack(Block, s)),
    "ensemble": lambda s: Net(ensemble, stack(linear, s)),
    "bfloat16": lambda s: Net(called, Block(nnx.Rngs(s), dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)),
    "cast": lambda s: Net(lambda layer, x: jnp.tanh(layer(x).astype(jnp.bfloat16)), linear(nnx.Rngs(s))),
}


def inputs(count, seed=0):
    """As real activations do, they lie mostly along a few directions, which calibration can use."""
    mixing = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)) * 0.7 ** np.arange(WIDTH)[:, None]
    return (np.random.default_rng(seed).normal(size=(count, 6, WIDTH)) @ mixing).astype(np.float32)


def same_everywhere(model):
    """Weights that no processor and no version of JAX rounds in another way."""
    for _, parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        parameter[...] = jnp.asarray(
            (np.arange(parameter.size) ** 2 % 61 - 30).reshape(parameter.shape) / 256, "f4"
        )
    return model
