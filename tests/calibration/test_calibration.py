import functools
import json
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import samebits
from samebits.calibration import curvature, rounding, sequential, statistics
from samebits.calibration.passes import Tracer
from samebits.calibration.saved import Saved
from samebits.layers.slots import slots
from samebits.models.whisper import Whisper
from samebits.quant import BlockFloat, Float16, NNCFInt, ORTInt, Outliers, Palette, Recipe, Sliced
from samebits.quant.format import same_bits
from samebits.targets.base import relative_l2
from samebits.tasks.speech.arrays import encode
from samebits.tasks.speech.task import SpeechTask
from tests import families
from tests.families import SHAPES
from tests.models.parakeets import tiny
from tests.whispers import INT4, tiny_whisper

pytestmark = pytest.mark.slow


def test_the_blocked_sweep_equals_the_textbook_recurrence():
    generator, format = np.random.default_rng(0), NNCFInt(group_size=50)
    x = generator.normal(size=(600, 150)) @ generator.normal(size=(150, 150))
    w, gram = generator.normal(size=(6, 150)).astype(np.float32), (x.T @ x).astype(np.float32)
    solution = rounding.solve(format, jnp.asarray(w), rounding.input_metric(jnp.asarray(gram), np.inf))
    state, rounded, latent = solution.state, solution.rounded, rounding.latent_values(solution)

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
    inputs = rounding.input_metric(x.T @ x, np.inf)
    (state, one_sided, _), (_, two_sided, _) = (
        rounding.solve(format, w, inputs, None, outputs)
        for outputs in (None, rounding.output_metric(g.T @ g, np.inf))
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


@pytest.mark.parametrize(("heights", "group_bytes"), [((3,), 1 << 28), ((700, 50), 1 << 28), ((3,), 1)])
def test_the_statistics_are_the_weighted_sums(heights, group_bytes, monkeypatch):
    monkeypatch.setattr(statistics, "_GROUP_BYTES", group_bytes)
    generator = np.random.default_rng(0)
    x, wanted = generator.normal(size=(2, 650, 1030)).astype(np.float32)
    weights = generator.uniform(-0.2, 1, 650).clip(0).astype(np.float32)
    matrices = [generator.normal(size=(height, 1030)).astype(np.float32) for height in heights]
    batches = ([y[:50], y[50:].reshape(2, 300, -1)] for y in (x, wanted))
    found = statistics.of_inputs(*batches, weights, matrices)
    assert relative_l2(found.gram, x.T @ (x * weights[:, None])) < 1e-5
    for drift, w in zip(found.drifts, matrices, strict=True):
        assert relative_l2(drift, w @ (wanted - x).T @ (x * weights[:, None])) < 1e-5
    assert found.positions == pytest.approx(weights.sum() ** 2 / np.square(weights).sum(), rel=1e-4)


def test_a_matrix_moves_to_the_least_squares_solution_before_it_is_rounded():
    generator = np.random.default_rng(0)
    x, w = generator.normal(size=(200, 12)).astype("f4"), generator.normal(size=(5, 12)).astype("f4")
    wanted = (x @ (np.eye(12) + generator.normal(size=(12, 12)) / 5)).astype("f4")
    sums = statistics.of_inputs([x], [wanted], None, [w])
    found = rounding.solve(Float16(), w, rounding.input_metric(sums.gram, np.inf), sums.drifts[0]).rounded
    assert relative_l2(found, np.linalg.lstsq(x, wanted @ w.T)[0].T) < 0.01 < relative_l2(found, w) / 30


def test_few_positions_do_not_make_rounding_worse_than_without_data():
    generator, format = np.random.default_rng(0), Palette(3)
    x, w = generator.normal(size=(40, 128)).astype("f4"), generator.normal(size=(64, 128)).astype("f4")
    plain, trusting, shrunk = (
        np.square(q - w).sum()  # The inputs are white, so this is the error on all other data.
        for q in (
            format.apply(w, format.fit(w)),
            *(rounding.solve(format, w, rounding.input_metric(x.T @ x, n)).rounded for n in (np.inf, 40)),
        )
    )
    assert shrunk < 1.25 * plain < trusting


def test_the_noise_has_the_fisher_information_as_its_covariance():
    logits = jnp.array([2.0, 0.0, -1.0, 0.5])
    noise = curvature.logit_noise(jnp.tile(logits, (40_000, 1)), jax.random.key(0))
    hessian = jax.hessian(jax.nn.logsumexp)(logits)
    np.testing.assert_allclose(noise.T @ noise / len(noise), hessian, atol=3e-3)


def test_curvature_is_made_of_the_gradients_of_a_matrixs_outputs(tmp_path, monkeypatch):
    """A bias has the sum of its layer's output gradients, and here each batch is one position."""
    model, path = (
        samebits.create("gpt2", families.SHAPES["gpt2"] | {"n_embd": 4}),
        "transformer.h.0.mlp.c_proj",
    )
    slopes = jnp.array([1.0, -2.0, 0.5, 3.0])
    loss = lambda model, ids, key=None: jnp.sin(model.hidden(ids) * slopes).sum()  # noqa: E731
    monkeypatch.setattr(curvature, "_random_projection", loss)
    monkeypatch.setattr(curvature, "GROUP_BYTES", 1)
    batches, gradient = list(np.arange(8, dtype=np.int32).reshape(8, 1, 1)), nnx.jit(nnx.grad(loss))
    g = np.stack([gradient(model, ids).transformer.h[0].mlp.c_proj.bias.latent[...] for ids in batches])
    measured = curvature.Curvature(saved := Saved(tmp_path))
    measured.measure(Tracer(model, batches, {}), {}.get, {f"{path}.weight"})
    sizes = np.linalg.norm(g, axis=1)
    np.testing.assert_allclose(measured.positions([f"{path}.weight"]), sizes / sizes.mean() + 0.05, rtol=1e-4)
    assert relative_l2(saved.read(f"outputs-{path}.weight")["total"], g.T @ (g / sizes[:, None])) < 1e-4


def aria(layers=2):
    model = samebits.create("aria", families.SHAPES["aria"] | {"num_hidden_layers": layers})
    samebits.quantize(model, Recipe([("encode_layers", ORTInt(bits=2, block_size=16))]))
    return model


IDS = list(np.random.default_rng(0).integers(64, size=(3, 2, 24), dtype=np.int32))


def variables(model):
    return jax.tree.leaves(nnx.state(model))


def test_a_deeper_model_compiles_nothing_more():
    def compilations(model):
        events = []
        listener = lambda event, *_, **__: events.append(event)  # noqa: E731
        jax.monitoring.register_event_duration_secs_listener(listener)
        samebits.calibrate(model, IDS, guided=True)
        jax.monitoring.unregister_event_duration_listener(listener)
        return sum(event.endswith("backend_compile_duration") for event in events)

    compilations(aria(3))
    assert 0 < compilations(aria(6)) <= compilations(aria(3))


def test_calibration_resumes_from_any_save_with_the_same_bits(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sequential, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(curvature, "GROUP_BYTES", 1)
    caplog.set_level(logging.INFO, "samebits")
    samebits.calibrate(unbroken := aria(), IDS, guided=True)
    write, budget = Saved.write, [0]

    def failing(self, name, arrays):
        budget[0] -= 1
        if budget[0] < 0:
            raise KeyboardInterrupt
        write(self, name, arrays)

    monkeypatch.setattr(Saved, "write", failing)
    interruptions = 0
    while interruptions < 9:
        budget[0] = 13  # Between a matrix's two files, between groups, and inside stages.
        try:
            samebits.calibrate(model := aria(), IDS, guided=True, progress=tmp_path)
            break
        except KeyboardInterrupt:
            interruptions += 1
    assert 3 <= interruptions < 9
    assert "Resuming calibration at stage" in caplog.text
    assert same_bits(variables(model), variables(unbroken))

    budget[0] = 0  # Finished work is only read, and other data's is not.
    samebits.calibrate(model := aria(), IDS, guided=True, progress=tmp_path)
    assert same_bits(variables(model), variables(unbroken))
    with pytest.raises(KeyboardInterrupt):
        samebits.calibrate(aria(), IDS[:2], guided=True, progress=tmp_path)


def test_what_is_approximated_is_said(monkeypatch, caplog):
    monkeypatch.setattr(curvature, "_MOST_OUTPUTS", 64)
    samebits.calibrate(aria(), IDS[:1], guided=True)
    assert "not the outputs of matrices with over 64 outputs: encode_layers.0.mixed_qkv" in caplog.text
    assert "under two positions of data for each output: encode_layers.0." in caplog.text
    assert "more inputs than the data has positions" in caplog.text


def test_only_takes_patterns_and_refuses_what_matches_nothing():
    model = aria()
    assert list(sequential.roundable(model, ["*.1.att_proj_linear"])) == [
        "encode_layers.1.att_proj_linear.weight"
    ]
    with pytest.raises(samebits.InputError, match=r"'encode_layers.7' matches no weight"):
        samebits.calibrate(model, IDS, only=["encode_layers.0", "encode_layers.7"])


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
    places = {"model": "float", "recipe": "r.yaml", "data": "train.npy", "eval_data": "other.npy"}
    settings = {key: tmp_path / name for key, name in places.items()} | {"steps": 0, "sequence_length": 32}

    def distance(guided):
        samebits.finetune(**settings, guided_rounding=guided, out=(run := tmp_path / str(guided)))
        assert not (run / "calibration").exists()
        return json.loads((run / "run.json").read_text())["evaluations"][0]["kl"]

    assert distance(True) < 0.75 * distance(False)


def test_the_backward_pass_holds_only_the_input_of_each_further_layer():
    def peak(model):
        gradients = functools.partial(curvature._output_gradients, sequential.roundable(model))
        (program,) = Tracer(model, IDS, {}).programs(gradients, [(IDS[0], np.uint32(0))])
        curvature._cut_at_layers(program)
        return program.peak_bytes

    assert peak(aria(6)) - peak(aria(3)) == 3 * 4 * IDS[0].size * families.SHAPES["aria"]["hidden_size"]


def test_a_transducer_is_guided_through_its_own_transcripts_of_packed_clips(speech):
    teacher = tiny(head="tdt", decoder_hidden_size=8, max_symbols_per_step=2)
    samebits.quantize(model := nnx.clone(teacher), Recipe([("*.linear2", Palette(2))]))
    task = SpeechTask(model, teacher, samebits.DataOptions(batch_size=4))
    batches = list(task.calibration_inputs(task.read(speech), 2, guided=True))
    assert [batch["lengths"].tolist() for batch in batches] == [[225] * 4]  # Six clips of 150 frames.
    assert batches[0]["counts"].tolist() == list(map(len, teacher.greedy(*encode(teacher, batches[0]))))
    wanted, before = (encode(m, batches[0])[0] for m in (teacher, model))
    samebits.calibrate(model, batches, guided=True)
    assert relative_l2(encode(model, batches[0])[0], wanted) < 0.8 * relative_l2(before, wanted)


@pytest.mark.parametrize(("bits", "corrected"), [(2, False), (3, True)])
def test_a_coarse_conformers_matrix_does_not_take_up_earlier_errors(bits, corrected):
    batches = [np.random.default_rng(0).normal(size=(2, 200, 16)).astype(np.float32)]
    path, values = "encoder.layers.0.feed_forward2.linear1.weight", []
    for quantized in ([path], [path, "encoder.layers.0.feed_forward1.linear1.weight"]):
        model = samebits.create("conformer", SHAPES["conformer"])
        samebits.quantize(model, Recipe([(name, Palette(bits)) for name in quantized]))
        samebits.calibrate(model, batches)
        values.append(slots(model)[path].value())
    assert np.array_equal(*values) != corrected
