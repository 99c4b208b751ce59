"""Runs that earlier releases stored. Every later one has to open and resume them as they are.

`stored_run` and `stored_scales_run` are of format version 1, and `stored_run_v2` is of version 2.
`stored_chat_runs` and `stored_speech_run` have unfinished runs, each named with its version.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import samebits
from samebits.layers.compiled import compiled
from samebits.storage import saved_model

STORED = Path(__file__).with_name("stored_run")
SCALES = {"learning_rate": 0, "state_learning_rate": 0.03, "clip_norm": 1e9, "steps": 4, "save_every": 2}


def test_the_stored_run_opens_exports_and_resumes(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    expected = json.loads((folder / "expected.json").read_text())
    model = samebits.load(folder / "run")
    logits = compiled(lambda model, ids: model(ids))(model, np.load(folder / "ids.npy")[None, :8])
    np.testing.assert_allclose(logits[0, -1], expected["logits"], atol=1e-5)
    assert samebits.verify(folder / "export", against=folder / "run")

    samebits.finetune(folder / "config.json", steps=8)
    record = json.loads((folder / "run" / "run.json").read_text())
    assert (record["resumed_at"], record["step"]) == ([4], 8)
    assert [point["loss"] for point in record["curve"]] == pytest.approx(expected["losses"], rel=1e-4)


def test_a_run_of_version_2_opens_and_resumes_with_its_average(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    run = shutil.copytree(STORED.with_name("stored_run_v2"), folder / "v2")
    expected, ids = json.loads((run / "expected.json").read_text()), np.load(folder / "ids.npy")[None, :8]
    logits = compiled(lambda model, ids: model(ids)[0, -1])
    np.testing.assert_allclose(logits(samebits.load(run), ids), expected["logits"], atol=1e-5)
    trained = samebits.finetune(folder / "config.json", ema_decay=0.5, out=run)
    record = json.loads((run / "run.json").read_text())
    assert (record["resumed_at"], record["step"]) == ([2], 4)
    assert [point["loss"] for point in record["curve"]] == pytest.approx(expected["losses"], rel=1e-4)
    np.testing.assert_allclose(logits(trained, ids), expected["last_logits"], atol=1e-4)


def test_a_run_of_only_scales_resumes_from_the_moments_of_every_weight(tmp_path):
    """`stored_scales_run` has a learning rate of 0, and stands at step 2 of 4."""
    folder = shutil.copytree(STORED, tmp_path / "stored")
    shutil.copytree(STORED.with_name("stored_scales_run"), folder / "scales")
    samebits.finetune(folder / "config.json", **SCALES, out=folder / "scales")
    record = json.loads((folder / "scales" / "run.json").read_text())
    expected = json.loads((folder / "scales" / "expected.json").read_text())
    assert (record["resumed_at"], record["step"]) == ([2], 4)
    assert [point["loss"] for point in record["curve"]] == pytest.approx(expected["losses"], rel=1e-4)


def test_a_step_zero_that_was_stored_before_guided_rounding_still_gets_it(tmp_path):
    config = shutil.copytree(STORED, tmp_path / "stored") / "config.json"
    settings = {"calibrate": True, "distill": 1, "steps": 1}
    wanted = samebits.finetune(config, **settings, out=tmp_path / "new")
    run = tmp_path / "old"
    unguided = samebits.finetune(config, **settings | {"steps": 0}, guided_rounding=False, out=run)
    shutil.rmtree(checkpoint := run / "checkpoints/0")
    samebits.save(unguided, checkpoint / "model")
    (checkpoint / "progress.json").write_text('{"step": 0}')
    record = json.loads((run / "run.json").read_text())
    del record["stages"], record["first_version"], record["config"]["guided_rounding"]
    (run / "run.json").write_text(json.dumps(record | {"format_version": 1}))
    assert saved_model.fingerprint(samebits.finetune(config, **settings, out=run)) == saved_model.fingerprint(
        wanted
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "distill"),
    [
        ("distilling-v2", {}, 1),
        ("in-float-v2", {"distill": 0, "eval_data": "chats.jsonl", "eval_every": 2}, 0),
        ("pending-v3", {}, 0),
    ],
)
def test_a_run_on_conversations_resumes_as_it_began(name, settings, distill, tmp_path, monkeypatch):
    """Version 2 distilled on them by default, and cut them at 256 tokens."""
    monkeypatch.chdir(shutil.copytree(STORED.with_name("stored_chat_runs"), tmp_path / "stored"))
    with pytest.raises(samebits.InputError, match=f"distill: was {distill}.0, is now 0.5"):
        samebits.finetune("config.json", **settings | {"distill": 0.5}, out=name)
    trained = samebits.finetune("config.json", **settings, out=name)
    record, expected = (json.loads(Path(name, file).read_text()) for file in ("run.json", "expected.json"))
    assert [point["loss"] for point in record["curve"]] == pytest.approx(expected["losses"], rel=1e-3)
    scores = samebits.evaluate(
        trained, "chats.jsonl", teacher="none", options=samebits.DataOptions(sequence_length=256)
    )
    assert scores["loss"] == pytest.approx(expected["last_loss"], rel=1e-4)
    assert saved_model.fingerprint(
        samebits.finetune("config.json", **settings, out=name)
    ) == saved_model.fingerprint(trained)
    if "eval_data" in settings:
        assert saved_model.fingerprint(samebits.load(Path(name, "best"))) == saved_model.fingerprint(trained)


@pytest.mark.slow
def test_a_whisper_run_resumes_on_single_clips_with_their_labels_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED.with_name("stored_speech_run"), tmp_path / "stored"))
    samebits.finetune("config.json", out="run-v2")
    record, expected = (
        json.loads(Path("run-v2", name).read_text()) for name in ("run.json", "expected.json")
    )
    assert len(record["resumed_at"]) == 1
    assert [point["loss"] for point in record["curve"]] == pytest.approx(expected["losses"], rel=1e-4)
