import json

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import samebits
from samebits.layers.basic import Linear
from samebits.layers.slots import initialize, slots
from samebits.models.whisper import Whisper
from samebits.quant import BlockFloat, NNCFInt, ORTInt, Outliers, Palette, Recipe, Sliced
from samebits.targets.base import relative_l2
from samebits.train import curvature, rounding
from tests import families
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


def correlated(generator, rows, width):
    """Samples whose directions and whose coordinates both have very different sizes."""
    mixed = (
        generator.normal(size=(rows, width)) / np.arange(1, width + 1) @ generator.normal(size=(width, width))
    )
    return (mixed * generator.lognormal(size=width)).astype(np.float32)


@pytest.mark.parametrize(
    "format",
    [ORTInt(block_size=16), BlockFloat(bits=4, block_size=16), Sliced(Outliers(Palette(3)), 2)],
    ids=str,
)
def test_each_kind_of_format_gains_from_the_inputs_and_then_from_the_outputs(format):
    generator = np.random.default_rng(0)
    x, g = correlated(generator, 500, 32), correlated(generator, 500, 32)
    w = jnp.asarray(generator.normal(size=(32, 32)), jnp.float32)
    problem = rounding.Problem(x.T @ x, np.zeros((32, 32), np.float32))
    (state, _, one_sided), (_, _, two_sided) = (
        problem.solve(format, w, outputs) for outputs in (None, g.T @ g)
    )
    errors = [
        np.square(g @ (q - w) @ x.T).sum() for q in (format.apply(w, format.fit(w)), one_sided, two_sided)
    ]
    assert errors[1] < errors[0] / 2
    assert errors[2] < errors[1] / 1.5
    np.testing.assert_array_equal(format.apply(jnp.asarray(two_sided), state), two_sided)


def test_a_weighted_palette_is_scikit_learns_weighted_k_means():
    from sklearn.cluster import KMeans

    generator = np.random.default_rng(0)
    w = (generator.normal(size=(64, 8)) * np.arange(1, 9)).astype(np.float16).astype(np.float32)
    importance = 0.3 ** np.arange(8)
    best = KMeans(4, n_init=20, random_state=0).fit(w.reshape(-1, 1), sample_weight=np.tile(importance, 64))
    format = Palette(2)
    weighted, plain = (
        (np.square(format.apply(w, state) - w) @ importance).sum()
        for state in (format.fit_weighted(w, importance), format.fit(w))
    )
    assert weighted < 1.01 * best.inertia_ < plain / 1.5


def test_curvature_is_made_of_the_gradients_of_a_matrixs_outputs():
    model = nnx.Sequential(Linear(4, 3))
    initialize(model, 0)
    x, slopes = np.random.default_rng(0).normal(size=(2, 5, 4)).astype(np.float32)
    slopes = slopes[:, :3]
    loss = lambda model, slopes, x: (model(x) * slopes).sum()  # noqa: E731
    (found,) = curvature.measure(model, slots(model), loss, slopes, [x]).values()
    sizes = np.linalg.norm(slopes, axis=1)
    np.testing.assert_allclose(found.positions[0], sizes / sizes.mean() + 0.05, rtol=1e-5)
    np.testing.assert_allclose(found.outputs, slopes.T @ (slopes / sizes[:, None]), rtol=1e-4)


def test_guided_rounding_improves_on_calibration_on_other_text(tmp_path):
    teacher = samebits.create("aria", families.SHAPES["aria"])
    generator = np.random.default_rng(0)
    # A head that reads only a few directions, so that most of the matrices' outputs do not matter.
    slots(teacher)["lm_head.weight"].set_latent(
        generator.normal(size=(64, 3)) @ generator.normal(size=(3, 32)) / 9
    )
    samebits.export(teacher, tmp_path / "float", to="safetensors")
    Recipe([("encode_layers", ORTInt(bits=2, block_size=16))]).write(tmp_path / "r.yaml")
    for name in ("train", "other"):
        np.save(tmp_path / f"{name}.npy", generator.integers(64, size=2048, dtype=np.int32))
    places = {
        "model": "float",
        "recipe": "r.yaml",
        "data": "train.npy",
        "eval_data": "other.npy",
        "out": "run",
    }
    still = {"steps": 1, "learning_rate": 0, "state_learning_rate": 0, "sequence_length": 32}
    samebits.finetune(**{key: tmp_path / name for key, name in places.items()}, **still)
    calibrated, guided = (
        entry["kl"] for entry in json.loads((tmp_path / "run/run.json").read_text())["evaluations"]
    )
    assert guided < 0.75 * calibrated
