import json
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
from samebits import InputError, RunError, TrainConfig
from samebits.layers.slots import slots
from samebits.storage import run_folder, saved_model
from samebits.tasks.speech.task import SpeechTask
from samebits.train.stepper import make_stepper
from tests.conftest import ROOT
from tests.whispers import INT4, write_wav


@pytest.fixture(scope="module")
def settings(whisper_checkpoint, speech, tmp_path_factory):
    INT4.write(recipe := tmp_path_factory.mktemp("recipe") / "int4.yaml")
    return {
        "model": str(whisper_checkpoint),
        "recipe": str(recipe),
        "data": str(speech),
        "distill": 0.5,
        "augment": True,
        "calibrate": False,
        "learning_rate": 1e-3,
        "steps": 12,
        "save_every": 2,
    }


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    samebits.finetune(
        **settings,
        eval_data=settings["data"],
        eval_every=6,
        out=(out := tmp_path_factory.mktemp("run") / "run"),
    )
    return out


def record(run):
    return json.loads((run / "run.json").read_text())


def test_a_run_learns_logs_and_keeps_its_best_step(run, whisper_checkpoint):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    data = record(run)
    assert (data["step"], data["finished"], data["devices"], data["resumed_at"]) == (12, True, 1, [])
    scores = {entry["step"]: entry["loss"] + entry["kl"] for entry in data["evaluations"]}
    assert list(scores) == [0, 6, 12]
    assert data["best_step"] == min(scores, key=scores.get) == 12
    assert saved_model.fingerprint(samebits.load(run / "best")) == saved_model.fingerprint(samebits.load(run))
    events = EventAccumulator(str(run / "logs")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 13))
    assert [event.step for event in events.Scalars("eval/wer")] == [6, 12]
    rounded = samebits.load(whisper_checkpoint)
    samebits.quantize(rounded, INT4)
    before, after = (
        np.concatenate([s.encoded().codes.ravel() for s in slots(model).values() if s.format])
        for model in (rounded, samebits.load(run))
    )
    assert data["curve"][-1]["changed_codes"] == pytest.approx(np.mean(before != after), rel=0.1)

    trained, start = samebits.load(run), samebits.load(whisper_checkpoint)
    assert not trained.head_has_changed()
    assert not np.array_equal(trained.encoder.layer_norm.bias(), start.encoder.layer_norm.bias())
    assert trained.encoder.layers[0].fc1.weight.quantizer.offsets["0"][...].any()


def test_a_trained_run_is_what_openvino_runs(run, speech, tmp_path, cli):
    assert cli("export", run, "--to", "openvino", "--out", tmp_path / "ir")[0] == 0
    assert cli("verify", tmp_path / "ir", "--against", run, "--data", speech)[0] == 0
    in_jax, in_openvino = (
        json.loads(cli("eval", model, "--data", speech, "--json")[1]) for model in (run, tmp_path / "ir")
    )
    assert in_openvino["runtime"].startswith("OpenVINO")
    assert in_openvino["wer"] == in_jax["wer"]
    assert in_openvino["kl"] == pytest.approx(in_jax["kl"], rel=1e-3)


INTERRUPTED = """
import os, signal, sys
from samebits.cli import main
from samebits.train.loop import StepLoop
from samebits.storage import saved_model

where, step, name, config = sys.argv[1:]
record_step, describe = StepLoop._record_step, saved_model.describe_checkpoint

def signalling(trainer, *arguments):
    if trainer.progress.step == int(step):
        trainer.store.last_checkpoint()
        send = lambda: os.kill(os.getpid(), signal.Signals[name])
        if where == "in the save":
            saved_model.describe_checkpoint = lambda *arguments: (describe(*arguments), send())
        else:
            send()
    return record_step(trainer, *arguments)

StepLoop._record_step = signalling
sys.exit(main(["train", "--config", config]))
"""


@pytest.mark.slow
def test_runs_that_are_killed_and_stopped_end_with_the_same_bits(run, settings, tmp_path):
    """Six examples in twos: step 5 is in the second epoch. The second kill comes in the middle of a save."""
    out = tmp_path / "run"
    (tmp_path / "c.json").write_text(json.dumps({**settings, "out": "run"}))
    for where, step, name, status in (
        ("after the step", 5, "SIGKILL", -9),
        ("in the save", 8, "SIGKILL", -9),
        ("after the step", 8, "SIGTERM", 1),  # Step 9 is then the one to finish.
    ):
        command = [sys.executable, "-c", INTERRUPTED, where, str(step), name, tmp_path / "c.json"]
        assert subprocess.run(command, cwd=ROOT).returncode == status
        assert bool(list(out.glob("checkpoints/*tmp*"))) == (where == "in the save")
    samebits.finetune(tmp_path / "c.json")
    assert record(out)["resumed_at"] == [4, 6, 9]
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["12"]
    assert saved_model.fingerprint(samebits.load(out)) == saved_model.fingerprint(samebits.load(run))
    exports = [
        samebits.export(source, tmp_path / name, to="openvino") for source, name in ((out, "a"), (run, "b"))
    ]
    assert len({(export / "openvino_encoder_model.bin").read_bytes() for export in exports}) == 1
    assert record(out)["curve"] == record(run)["curve"]


def test_calibration_that_is_stopped_goes_on_and_ends_with_the_same_bits(settings, tmp_path, stop_at_matrix):
    settings = settings | {"calibrate": True, "steps": 0}
    unbroken = samebits.finetune(**settings, out=tmp_path / "unbroken")
    solved = stop_at_matrix(7)
    with pytest.raises(KeyboardInterrupt):
        samebits.finetune(**settings, out=tmp_path / "run")
    assert saved_model.fingerprint(
        samebits.finetune(**settings, out=tmp_path / "run")
    ) == saved_model.fingerprint(unbroken)
    assert len(solved) == 14 + 1, "each matrix is rounded once"
    assert not (tmp_path / "run" / "calibration").exists()


def test_a_finished_run_is_left_alone_and_other_settings_are_refused(run, settings, speech, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    same = {**settings, "eval_data": speech, "out": copy}
    moved = shutil.copytree(speech.parent, tmp_path / "moved")
    samebits.finetune(**same | {"data": moved})
    assert record(copy)["resumed_at"] == []
    write_wav(moved / "0.wav", np.full(8000, 0.1))
    with pytest.raises(
        InputError,
        match=r"(?s)seed: was 0, is now 1.*recipe: was .*, is now 'none'.*data: .*moved' has changed",
    ):
        samebits.finetune(**same | {"data": moved, "seed": 1, "recipe": "none"})
    with run_folder.locked(copy), pytest.raises(InputError, match="another process"):
        samebits.finetune(**same)


def test_a_streak_of_bad_steps_stops_the_run_with_its_last_good_checkpoint(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(
        SpeechTask,
        "loss",
        staticmethod(lambda model, *_: (model.encoder.layer_norm.bias().sum() * jnp.nan, 1)),
    )
    with pytest.raises(RunError, match=r"10 steps in a row were not finite.*keeps step 0"):
        samebits.finetune(**settings | {"distill": 0}, out=tmp_path / "run")
    assert np.isfinite(samebits.load(tmp_path / "run").encoder.layer_norm.bias()).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": "nowhere"}, "nowhere: no such file"),
        ({"recipe": "none", "distill": 1}, "nothing to learn"),
        ({"freeze": ["encoder"]}, "nothing to train"),
        ({"learning_rat": 1}, "did you mean 'learning_rate'"),
        ({"steps": -1}, "zero or more"),
        ({"sequence_length": 8}, "means nothing for a speech model"),
    ],
)
def test_bad_settings_leave_no_run(settings, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        samebits.finetune(**settings | change, out=tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


def test_a_long_recording_is_split_for_distillation_but_never_cut_against_its_text(
    whisper_checkpoint, tmp_path
):
    write_wav(tmp_path / "long.wav", np.random.default_rng(0).normal(0, 0.1, 80_000))
    model = samebits.load(whisper_checkpoint)
    task = SpeechTask(model, model, samebits.DataOptions())
    with pytest.raises(InputError, match="has no transcripts"):
        task.read(tmp_path, need_labels=True)
    (tmp_path / "metadata.csv").write_text("path,text\nlong.wav,a ferry\n")
    assert [clip.stop for clip in task.read(tmp_path).examples] == [26_666, 53_333, 80_000]
    with pytest.raises(InputError, match=r"line 2: is 5\.0 s long"):
        task.read(tmp_path, need_labels=True)


def squared_error(model, teacher, batch):
    return (jnp.square(model(batch["x"]) - 1).sum(1) * batch["counts"]).sum(), batch["counts"].sum()


def test_accumulated_steps_equal_optax_on_the_joined_batch_and_skip_what_is_not_finite():
    config = TrainConfig(steps=5, learning_rate=0.1, weight_decay=0.1, warmup=0.2, clip_norm=0.5)
    ours, theirs = (nnx.Linear(3, 2, rngs=nnx.Rngs(0)) for _ in range(2))
    stepper = make_stepper(ours, None, squared_error, config)
    schedule = optax.warmup_cosine_decay_schedule(0, 0.1, 2, 7)
    adamw = optax.adamw(
        lambda n: schedule(n + 1), weight_decay=0.1, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
    )
    optimizer = nnx.Optimizer(theirs, optax.chain(optax.clip_by_global_norm(0.5), adamw), wrt=nnx.Param)
    whole = {
        "x": np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32),
        "counts": np.float32([1, 2, 5, 9]),
    }
    halves = [{key: value[part] for key, value in whole.items()} for part in (slice(2), slice(2, 4))]
    for step in range(5):
        assert not stepper(step, [{**halves[0], "x": halves[0]["x"] * np.inf}]).applied
        assert stepper(step, halves).applied
        optimizer.update(theirs, nnx.grad(lambda m: jnp.divide(*squared_error(m, None, whole)))(theirs))
    stepper.sync()
    np.testing.assert_allclose(ours.kernel[...], theirs.kernel[...], rtol=1e-4)
    np.testing.assert_allclose(ours.bias[...], theirs.bias[...], rtol=1e-4)
