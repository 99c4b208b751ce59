"""`finetune` with a user's own model, rows, optimizer, loss and callback."""

import json
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import samebits
from samebits import InputError
from samebits.layers.slots import slots
from samebits.storage.saved_model import fingerprint
from samebits.train.optimizer import OptimizerOptions, schedule_of
from tests import families
from tests.conftest import ROOT
from tests.train.own_script import RECIPE, ROWS, Classifier, cross_entropy, train
from tests.whispers import INT4, tiny_whisper

X = np.stack([row["x"] for row in ROWS[:8]])
PAIRS = [(x, x[:2] * 3) for x in X]


class Stop(Exception):
    pass


def stop_at(last):
    def on_step(step, metrics):
        if step == last:
            raise Stop

    return on_step


def record(run):
    return json.loads((run / "run.json").read_text())


def linear():
    return nnx.Linear(16, 2, rngs=nnx.Rngs(0))


def squared_error(model, batch):
    return jnp.square(model(batch[0]) - batch[1]).mean()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    seen, model, out = {}, Classifier(), tmp_path_factory.mktemp("own") / "run"
    before = fingerprint(model)
    trained = train(out, model=model, eval_data=ROWS, eval_every=6, on_step=seen.__setitem__)
    assert fingerprint(model) == before, "the caller's model stays as it is"
    return trained, out, seen


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """In the second epoch, under a path that a glob would misread."""
    with pytest.raises(Stop):
        train(out := tmp_path_factory.mktemp("own") / "[2026] tests" / "run", on_step=stop_at(7))
    return out


def test_a_model_of_ones_own_learns_reports_each_step_and_loads_again(unbroken):
    trained, out, seen = unbroken
    assert list(seen) == list(range(1, 13))
    assert [step for step in seen if "eval_loss" in seen[step]] == [6, 12]
    assert seen[12]["eval_loss"] < 0.8 * record(out)["evaluations"][0]["loss"]
    assert samebits.evaluate(trained, ROWS, loss=cross_entropy)["loss"] == seen[12]["eval_loss"]
    assert trained.dropout.deterministic
    assert np.any(trained.norm.mean[...])
    assert fingerprint(samebits.load(out, into=Classifier(1))) == fingerprint(trained)


def test_a_run_that_stopped_in_its_second_epoch_ends_with_the_same_bits(unbroken, stopped):
    out = shutil.copytree(stopped, stopped.with_name("copy"))
    assert fingerprint(train(out)) == fingerprint(unbroken[0])
    assert record(out)["resumed_at"] == [6]


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 4])
def test_a_killed_script_ends_with_the_same_bits(devices, tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "tests.train.own_script", *map(str, arguments)]
        return subprocess.run(
            command, cwd=ROOT, env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
        ).returncode

    assert [run(tmp_path / "a"), run(tmp_path / "b", 8), run(tmp_path / "b")] == [0, -9, 0]
    assert (record(tmp_path / "b")["resumed_at"], record(tmp_path / "b")["devices"]) == ([6], devices)
    assert len({fingerprint(samebits.load(tmp_path / name, into=Classifier())) for name in "ab"}) == 1


@pytest.mark.parametrize("item", ["model", "optimizer"])
def test_a_flipped_bit_in_any_file_of_a_checkpoint_is_refused(stopped, tmp_path, item):
    out = shutil.copytree(stopped, tmp_path / "run")
    paths = [path for path in (out / "checkpoints/6" / item).rglob("*") if path.is_file()]
    for path in (
        max(paths, key=lambda path: path.stat().st_size),
        *(p for p in paths if p.name == "progress.json"),
    ):
        data = bytearray(whole := path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
        with pytest.raises(InputError, match="is damaged: the checksum of"):
            train(out)
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": optax.lion(1e-2)}, "optimizer: is another one"),
        ({"loss": lambda model, batch: 2 * cross_entropy(model, batch)}, "loss: is another function"),
        ({"data": ROWS[1:]}, "data: '<in memory>' has changed"),
        ({"model": Classifier(1)}, "model: '<in memory>' has changed"),
    ],
)
def test_resuming_with_other_objects_is_refused(stopped, change, message):
    with pytest.raises(InputError, match=message):
        train(stopped, **change)


@pytest.mark.parametrize(
    "optimizer",
    [optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 2), optax.lbfgs(), optax.adafactor(0.1)],
    ids=["every second step", "a line search", "factored"],
)
def test_steps_and_their_average_are_those_of_a_plain_optax_loop(optimizer, tmp_path):
    settings = {"model": linear(), "data": PAIRS, "loss": squared_error, "optimizer": optimizer, "steps": 4}
    settings |= {"ema_decay": 0.5, "save_every": 1, "out": tmp_path / "run"}
    with pytest.raises(Stop):
        samebits.finetune(**settings, on_step=stop_at(3))
    trained = samebits.finetune(**settings)

    graph, params = nnx.split(linear())
    loss = lambda params: squared_error(nnx.merge(graph, params), (X, X[:, :2] * 3))  # noqa: E731
    plain, ema = optax.with_extra_args_support(optimizer), optax.ema(0.5)

    @jax.jit
    def step(params, state, history):
        value, grad = jax.value_and_grad(loss)(params)
        updates, state = plain.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        params = optax.apply_updates(params, updates)
        return params, state, *ema.update(params, history)

    state, history = plain.init(params), ema.init(params)
    for _ in range(4):
        params, state, average, history = step(params, state, history)
    np.testing.assert_allclose(trained.kernel[...], average["kernel"][...], atol=2e-5)
    assert np.abs(trained.kernel[...] - params["kernel"][...]).max() > 1e-3


def test_steps_before_quantize_from_are_in_float_and_the_switch_resumes(tmp_path):
    def losses(name, **more):
        seen = {}
        settings = {"model": linear(), "data": PAIRS, "loss": squared_error, "optimizer": optax.adam(0.05)}
        settings |= {"steps": 5, "save_every": 2, "on_step": lambda step, m: seen.update({step: m["loss"]})}
        return samebits.finetune(**settings | more, out=tmp_path / name), seen

    late = {"recipe": RECIPE, "quantize_from": 2, "calibrate": True}
    (_, in_float), (model, mixed) = losses("float"), losses("late", **late)
    assert [mixed[step] == pytest.approx(in_float[step], rel=1e-6) for step in (1, 2, 3)] == [
        True,
        True,
        False,
    ]
    assert len(np.unique(slots(model)["kernel"].value()[0])) < 16
    with pytest.raises(Stop):
        losses("stopped", **late, on_step=stop_at(3))
    assert fingerprint(losses("stopped", **late)[0]) == fingerprint(model)


@pytest.mark.parametrize(
    ("name", "after"),
    [
        ("constant", np.ones(4)),
        ("linear", np.arange(5, 1, -1) / 6),
        ("cosine", (1 + np.cos(np.arange(1, 5) * np.pi / 6)) / 2),
    ],
)
def test_the_rate_warms_up_and_then_follows_its_schedule(name, after):
    rates = {"learning_rate": 1, "state_learning_rate": 1, "weight_decay": 0, "clip_norm": 1}
    schedule = schedule_of(OptimizerOptions(steps=7, warmup=0.3, schedule=name, **rates))
    assert [float(schedule(count)) for count in range(7)] == pytest.approx([1 / 3, 2 / 3, 1, *after])


def test_a_model_of_ones_own_is_calibrated_and_distilled_without_a_loss(tmp_path):
    model = Classifier()
    model.eval()
    samebits.quantize(rounded := nnx.clone(model), RECIPE)
    trained = train(tmp_path / "run", loss=None, optimizer=None, steps=2, dtype="bfloat16")
    samebits.calibrate(calibrated := nnx.clone(rounded), ROWS, options=samebits.DataOptions())
    errors = [
        samebits.evaluate(m, ROWS, teacher=model)["state_error"] for m in (rounded, trained, calibrated)
    ]
    assert max(errors[1:]) < 0.8 * errors[0]


def test_a_family_takes_a_loss_beside_its_teacher(tmp_path):
    def shrink(model, batch):
        return jnp.square(model(batch["ids"])).mean()

    model, teacher = families.student_and_teacher("gpt2")
    rows, options = np.arange(64).reshape(4, 16), samebits.DataOptions(sequence_length=16)
    seen = []
    samebits.finetune(
        model=model, teacher=teacher, data=rows, loss=shrink, distill=0.25, sequence_length=16, steps=1,
        out=tmp_path / "run", on_step=lambda _, metrics: seen.append(metrics["loss"]),
    )  # fmt: skip
    scores = samebits.evaluate(model, rows, teacher=teacher, options=options, loss=shrink)
    assert scores["loss"] == pytest.approx(float(shrink(model, {"ids": rows})), rel=1e-5)
    assert seen == pytest.approx([0.75 * scores["loss"] + 0.25 * scores["kl"]], rel=1e-4)


@pytest.mark.slow
def test_speech_rows_go_through_every_function(speech, tmp_path):
    rows = [json.loads(line) for line in speech.read_text().splitlines()]
    rows = [row | {"audio": {"bytes": (speech.parent / row["audio"]).read_bytes()}} for row in rows]
    settings = {"model": tiny_whisper(), "recipe": INT4, "optimizer": optax.lion(1e-4), "steps": 2}
    trained, from_files = (
        samebits.finetune(**settings, data=data, out=tmp_path / name)
        for name, data in (("a", rows), ("b", speech))
    )
    assert fingerprint(trained) == fingerprint(from_files)
    assert samebits.evaluate(trained, rows) == samebits.evaluate(trained, speech)
    assert samebits.verify(samebits.export(trained, tmp_path / "ir"), trained, rows)
    assert "Trained" in samebits.report(tmp_path / "a", rows, teacher=tiny_whisper()).read_text()
    assert samebits.report(tmp_path / "a").is_file()
    plans = [samebits.plan(tiny_whisper(), data, to="openvino", size="40kB") for data in (rows, speech)]
    assert plans[0] == plans[1]
    models = tiny_whisper(INT4), tiny_whisper(INT4)
    for model, data in zip(models, (rows, speech), strict=True):
        samebits.calibrate(model, data)
    assert fingerprint(models[0]) == fingerprint(models[1]) != fingerprint(tiny_whisper(INT4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": Classifier}, "model is the class Classifier"),
        ({"data": iter(ROWS)}, "give a path, or rows"),
        ({"data": []}, "has no rows"),
        ({"data": {"train": ROWS}}, "give one split"),
        ({"data": [*ROWS, {"x": X, "label": 0}]}, r"data\[40\].*pad them to one shape"),
        ({"data": [{"x": "text"}]}, "not an array of numbers"),
        ({"optimizer": optax.adam}, "give an optax transformation"),
        ({"optimizer": optax.masked(optax.sgd(1), {"first": True})}, "one dict with keys such as"),
        ({"loss": lambda model: 0}, r"a function of \(model, batch\)"),
        ({"loss": lambda model, batch: model(batch["x"])}, "has to return one float"),
        ({"loss": None, "recipe": "none"}, "has no loss of its own"),
        ({"on_step": 3}, r"a function of \(step, metrics\)"),
        ({"recipe": RECIPE.rules}, "give a preset's name"),
        ({"steps": "many"}, "steps"),
        ({"quantize_from": 13}, "must be at most steps"),
    ],
)
def test_wrong_arguments_are_named_and_leave_no_run(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "run", **change)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train("gs://bucket/run"), "is a URL"),
        (lambda: samebits.evaluate(Classifier(), ROWS), "give loss= or teacher="),
        (lambda: samebits.evaluate(Classifier(), 3), "data is a"),
        (lambda: samebits.evaluate(None, ROWS), "model is a NoneType"),
        (lambda: samebits.evaluate(Classifier(), ROWS, options={"batch_size": 2}), "DataOptions"),
        (lambda: samebits.calibrate("gpt2", ROWS), "model is a str"),
        (lambda: samebits.calibrate(Classifier(), None), "only a language model can write"),
        (lambda: samebits.plan(Classifier(), ROWS, to="onnx", size=10), "built-in families"),
        (lambda: samebits.verify(Classifier()), "give a path"),
        (lambda: samebits.quantize(Classifier(), 4), "give a preset's name"),
        (lambda: samebits.load(Classifier()), "give a hub id or a path"),
        (lambda: samebits.export(Classifier(), "out", to=4), "choose from"),
    ],
)
def test_every_function_names_a_wrong_argument(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        call()
    assert list(tmp_path.iterdir()) == []


def test_printing_a_summary_shows_its_table():
    lines = str(samebits.inspect(Classifier(), recipe=RECIPE)).splitlines()
    assert lines[0].split() == ["weight", "shape", "format", "bits"]
    assert lines[1].split()[:4] == ["first.kernel", "32", "x", "16"]
