"""`stored_run` was written by format version 1. Every later version has to open and resume it as it is."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import samebits
from samebits.layers.compiled import compiled

STORED = Path(__file__).with_name("stored_run")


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
