import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import samebits
from samebits import InputError, Recipe
from samebits.quant import Format, NNCFInt


@dataclasses.dataclass(frozen=True)
class Ternary(Format):
    gain: float = 1.5

    def fit(self, w):
        return self.gain * jnp.abs(w).mean(tuple(range(1, w.ndim)), keepdims=True)

    def encode(self, w, state):
        return jnp.clip(jnp.round(w / state), -1, 1).astype(jnp.int8)

    def decode(self, codes, state):
        return codes * state


class Net(nnx.Module):
    def __init__(self, seed, width=16):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(10, 8, rngs=rngs)
        self.conv = nnx.Conv(8, width, 3, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(width, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(width, width, rngs=rngs), nnx.Linear(width, 10, rngs=rngs)])

    def __call__(self, ids):
        x = self.dropout(self.norm(self.conv(self.embed(ids))))
        return self.layers[1](nnx.relu(self.layers[0](x)))


IDS = np.random.default_rng(0).integers(10, size=(16, 12))


@pytest.mark.parametrize("state", ["fixed", "learned", "tuned", "refit"])
def test_a_users_model_and_format_train_save_and_load(tmp_path, state):
    model = Net(0)
    samebits.quantize(model, Recipe([("embed", NNCFInt(bits=8)), samebits.Rule("*", Ternary(), state)]))
    optimizer = nnx.Optimizer(model, optax.adamw(3e-2), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss_of = lambda m: optax.softmax_cross_entropy_with_integer_labels(m(IDS), np.roll(IDS, 1, 1)).mean()  # noqa: E731
        loss, gradients = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, gradients)
        return loss

    losses = [step(model, optimizer) for _ in range(60)]
    assert losses[-1] < losses[0] / 3
    # Flax keeps output channels last, and each has its own scale.
    for kernel in (model.conv.kernel[...], model.layers[0].kernel[...]):
        assert all(len(np.unique(np.abs(channel))) <= 2 for channel in np.moveaxis(kernel, -1, 0))

    model.eval()
    samebits.save(model, tmp_path / "saved")
    restored = Net(1)
    assert samebits.load(tmp_path / "saved", into=restored) is restored
    assert np.array_equal(restored(IDS), model(IDS))


def test_a_saved_model_that_does_not_fit_leaves_the_users_model_as_it_was(tmp_path):
    samebits.quantize(saved := Net(0), Recipe([("*", Ternary())]))
    samebits.save(saved, tmp_path / "saved")
    with pytest.raises(InputError, match="into=model"):
        samebits.load(tmp_path / "saved")
    other = Net(1, width=12)
    with pytest.raises(InputError, match="was saved with shape"):
        samebits.load(tmp_path / "saved", into=other)
    assert isinstance(other.conv.kernel, nnx.Param)


def test_presets_and_calibration_work_on_a_users_model():
    original, model = Net(0, width=128), Net(0, width=128)
    samebits.quantize(model, Recipe([("layers", NNCFInt(group_size=128)), ("conv", NNCFInt())]))
    original.eval(), model.eval()
    before = np.abs(model(IDS[12:]) - original(IDS[12:])).mean()
    samebits.calibrate(model, [IDS[:12]])
    assert np.abs(model(IDS[12:]) - original(IDS[12:])).mean() < 0.6 * before
    samebits.quantize(model, "openvino-int8")
    matrices = [weight for weight in samebits.inspect(model).weights if len(weight.shape) > 1]
    assert [weight.format for weight in matrices] == [NNCFInt(bits=8, symmetric=False)] * 4
