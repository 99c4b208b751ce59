import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import samebits
from samebits.layers.slots import slots
from samebits.models.whisper import Whisper
from samebits.quant import NNCFInt
from samebits.targets.base import relative_l2
from samebits.train import rounding
from tests.whispers import INT4, tiny_whisper


def test_the_blocked_sweep_equals_the_textbook_recurrence():
    generator, format = np.random.default_rng(0), NNCFInt(group_size=50)
    x = generator.normal(size=(600, 150)) @ generator.normal(size=(150, 150))
    w, gram = generator.normal(size=(6, 150)).astype(np.float32), (x.T @ x).astype(np.float32)
    state, latent, rounded = rounding.Problem(gram, np.zeros_like(gram)).solve(format, jnp.asarray(w))

    # Optimal brain quantization: round a column, move the rest along the inverse Hessian, and drop it.
    inverse = np.linalg.inv(gram + 0.01 * np.diag(gram).mean() * np.eye(150))
    moving, expected = w.astype(float), np.zeros_like(w)
    for j in np.argsort(-np.diag(gram)):
        scale = np.asarray(state["scale"])[:, j // 50]
        expected[:, j] = np.clip(np.round(moving[:, j] / scale), -8, 7) * scale.astype(np.float16)
        moving -= np.outer(moving[:, j] - expected[:, j], inverse[j] / inverse[j, j])
        inverse -= np.outer(inverse[:, j], inverse[j] / inverse[j, j])
    np.testing.assert_array_equal(rounded, expected)
    np.testing.assert_array_equal(format.decode(format.encode(latent, state), state), expected)


def test_calibration_lowers_the_error_on_other_recordings(speech):
    original, model = tiny_whisper(), tiny_whisper(INT4)
    x = np.stack(
        [model.features(samebits.data.read_audio(path)) for path in sorted(speech.parent.glob("*.wav"))]
    )
    encode, untouched = nnx.jit(Whisper.encode), slots(model)["encoder.conv1.weight"].value()
    before = relative_l2(encode(model, x[4:]), encode(original, x[4:]))
    samebits.calibrate(model, [x[:1], x[1:4]], only=[path for path in slots(model) if "layers" in path])
    assert relative_l2(encode(model, x[4:]), encode(original, x[4:])) < 0.6 * before
    assert np.array_equal(slots(model)["encoder.conv1.weight"].value(), untouched)


def test_calibration_without_data_is_refused():
    with pytest.raises(samebits.InputError, match="at least one batch"):
        samebits.calibrate(tiny_whisper(INT4), [])
