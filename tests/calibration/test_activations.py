"""Equalization, the choice of ranges, and static sites in a run."""

import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import samebits
from samebits import InputError, Recipe, Rule
from samebits.calibration import activations, sequential
from samebits.calibration.statistics.noise import predict
from samebits.layers.dequantized import in_float
from samebits.layers.slots import site_states, slots
from samebits.quant import StaticInt
from samebits.quant.format import same_bits
from tests import flax_models
from tests.conftest import ROOT
from tests.targets.test_static import batches_for
from tests.targets.test_static import in_float as random_model

X = flax_models.inputs(64)
LOUD = X * np.where(np.arange(32) == 5, 100, 1).astype(np.float32)


def linear(recipe):
    """It has learned to give little weight to the channel that is loud in `LOUD`."""
    model = flax_models.Net(lambda _, x: x, None)
    model.head.kernel[...] *= X[0, 0, :, None] / LOUD[0, 0, :, None]
    samebits.quantize(quantized := nnx.clone(model), recipe)
    return model, quantized


def error(model, quantized, x):
    return float(jnp.linalg.norm(quantized(x) - model(x)) / jnp.linalg.norm(model(x)))


def test_a_loud_channel_moves_into_the_weights():
    (model, equalized), (_, plain) = linear("onnx-w8a8"), linear("onnx-w8a8")
    samebits.calibrate(equalized, np.split(LOUD[:48], 4))
    activations.take_extremes(plain, [LOUD[:48]], predict)
    assert error(model, equalized, LOUD[48:]) < error(model, plain, LOUD[48:]) / 5


def test_a_range_has_the_least_error_and_not_the_extremes():
    x = np.random.default_rng(0).laplace(size=(64, 6, 32)).astype(np.float32)
    samebits.quantize(
        model := flax_models.Net(flax_models.called, flax_models.linear(nnx.Rngs(0))),
        Recipe(activations={"head.output": (format := StaticInt(bits=4))}),
    )
    y = in_float(model)(x)
    samebits.calibrate(model, [x])
    shrunk = (format.covering(share * y.min(), share * y.max()) for share in np.linspace(1, 0.3, 15))
    errors = [jnp.square(format.apply(y, state) - y).mean() for state in shrunk]
    assert jnp.square(model(x) - y).mean() < min(1.02 * min(errors), 0.7 * errors[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["whisper", "ctc", "deltanet", "llama", "gpt2", "aria"])
def test_equalization_keeps_a_familys_function_and_so_does_taking_the_recipe_off(name):
    model, generator = random_model(name), np.random.default_rng(0)
    for weight in (weight for chain in model.chains() for weight in chain.sources()):
        loud = np.where(generator.random(weight.shape[0]) < 0.1, 8, 1).astype(np.float32)
        weight.latent[...] *= loud.reshape(-1, *[1] * (len(weight.shape) - 1))
    batches, before = batches_for(model), {path: slot.value() for path, slot in slots(model).items()}
    expected = predict(model, batches[0])
    samebits.quantize(model, "onnx-w8a8")
    sequential.calibrate(model, batches, ranges_only=True)
    moved = [not np.allclose(slot.weight.unquantized(), before[path]) for path, slot in slots(model).items()]
    assert sum(moved) > 5
    equalized = in_float(model)
    samebits.quantize(model, "none")
    for found in (predict(equalized, batches[0]), predict(model, batches[0])):
        assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


def test_a_checkpoint_is_not_written_with_weights_that_expect_factors(tmp_path):
    samebits.quantize(model := random_model("gpt2"), "onnx-w8a8")
    with pytest.raises(InputError, match="give --recipe none"):
        samebits.export(model, tmp_path / "out", "safetensors")


@pytest.mark.slow
def test_a_run_calibrates_learns_resumes_and_saves_its_ranges(tmp_path):
    model, quantized = linear(Recipe(activations=[Rule("head.input", StaticInt(bits=4, smooth=True))]))
    rows = [{"x": x, "y": np.asarray(model(x))} for x in LOUD]

    def train(out, **settings):
        def loss(model, batch):
            return jnp.square(model(batch["x"]) - batch["y"]).mean()

        return samebits.finetune(
            model=quantized, data=rows, loss=loss, out=tmp_path / out, steps=6, **settings
        )

    def stop(step, _):
        if step == 4:
            raise KeyError

    with pytest.raises(KeyError):
        train("stopped", on_step=stop, save_every=2)
    models = (
        train("whole"),
        train("stopped", save_every=2),
        samebits.load(tmp_path / "whole", into=linear("none")[0]),
    )
    first, *others = (site_states(x)["head.input"].state for x in models)
    assert all(same_bits(first, other) for other in others)
    start = site_states(samebits.load(tmp_path / "whole" / "start", into=linear("none")[0]))["head.input"]
    assert 0 < abs(first["scale"] / start.state["scale"] - 1) < 0.05


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it needs Linux")
def test_calibration_ends_on_one_core():
    program = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "import numpy as np, samebits; from flax import nnx;"
        "model = nnx.Sequential(nnx.Linear(512, 512, rngs=nnx.Rngs(0)), nnx.relu);"
        "samebits.quantize(model, samebits.Recipe(activations={'*.input': samebits.quant.StaticInt()}));"
        "samebits.calibrate(model, [np.ones((512, 512), 'f4')] * 4)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120, cwd=ROOT)
