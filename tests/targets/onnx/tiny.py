"""Small language models whose every weight matters to their logits."""

import jax
import numpy as np
import optax
from flax import nnx

import samebits
from samebits.layers.compiled import compiled
from samebits.layers.slots import slots
from samebits.tasks.losses import cross_entropy

CONFIGS = {
    "aria": {
        "vocab_size": 96,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_seq_len": 64,
    },
    "gpt2": {"vocab_size": 96, "n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 2},
    "llama": {
        "vocab_size": 96,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 64,
    },
    "deltanet": {
        "vocab_size": 96,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 16,
        "max_position_embeddings": 64,
    },
}
IDS = np.random.default_rng(0).integers(0, 96, 21, dtype=np.int32)
PIECES = np.split(IDS, [13, 14, 15, 19])


def model(family, recipe="none", *, seed=0, **changes):
    made = samebits.create(family, CONFIGS[family] | changes, seed=seed)
    rng = np.random.default_rng(seed)
    for slot in slots(made).values():
        if not slot.is_head:
            slot.set_latent(np.asarray(slot.weight.latent[...]) + rng.normal(0, 0.08, slot.shape))
    samebits.quantize(made, recipe)
    return made


def train(model, steps=3):
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        grads = nnx.grad(lambda model: cross_entropy(model(IDS[None, :-1]), IDS[None, 1:]).mean())(model)
        optimizer.update(model, grads)

    for _ in range(steps):
        step(model, optimizer)


def nudge(model):
    """Moves every parameter, as training would, without the cost of compiling a step."""
    rng, state = np.random.default_rng(1), nnx.state(model, nnx.Param)
    moved = jax.tree.map(lambda x: np.asarray(x) + rng.normal(0, 0.01, x.shape).astype(np.float32), state)
    nnx.update(model, jax.device_put(moved))


@compiled
def _forward(model, ids):
    return model(ids)


def logits(model):
    return np.asarray(_forward(model, IDS[None]))[0]
