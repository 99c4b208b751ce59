"""What a run chooses for itself: its rates, its steps, and when the quantizer comes on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import samebits
from samebits import TrainConfig
from samebits.layers.slots import slots
from samebits.storage.saved_model import fingerprint
from samebits.train import arguments, job
from tests import families


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    model = samebits.create("aria", families.SHAPES["aria"] | {"hidden_size": 64})
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(64, size=2048, dtype=np.int32))
    source = samebits.export(model, folder / "float", to="safetensors")
    return {"model": source, "data": folder / "ids.npy", "sequence_length": 32, "calibration_batches": 2}


@pytest.fixture
def chosen(usual, tmp_path):
    def choose(config=None, **settings):
        parsed = arguments.parse(config, usual | {"out": tmp_path / "run"} | settings, None, None)
        return job.prepare(*parsed)

    return choose


def test_distillation_takes_steps_by_default_only_where_they_gain(chosen):
    assert chosen(recipe="onnx-int4").config.steps == 0
    assert chosen(recipe="onnx-int2").config.steps == 200
    assert chosen(recipe="onnx-int4-level4").config.steps == 200
    for given in ({"steps": 200}, {"learning_rate": 3e-5}, {"distill": 0.5}, {"calibrate": False}):
        assert chosen(recipe="onnx-int4", **given).config.steps == 200


def test_the_default_rates_grow_as_formats_narrow_and_given_ones_stay(chosen):
    wide, narrow = (chosen(recipe=f"onnx-int{bits}").config for bits in (8, 2))
    assert (wide.learning_rate, wide.state_learning_rate) == (3e-5, 3e-4)
    assert 5e-4 < narrow.learning_rate < 2e-3 and 5e-3 < narrow.state_learning_rate < 2e-2
    given = chosen(TrainConfig(learning_rate=3e-5), recipe="onnx-int2").config
    assert (given.learning_rate, given.state_learning_rate) == (3e-5, narrow.state_learning_rate)


def test_the_command_line_leaves_the_same_settings_open(usual, cli, tmp_path):
    flags = "--data", usual["data"], "--sequence-length", 32, "--calibration-batches", 1
    assert cli("train", usual["model"], "--recipe", "onnx-int4", *flags, "--out", tmp_path)[0] == 0
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["step"], record["finished"], record["calibrated"]) == (0, True, True)


def test_fine_tuning_is_in_float_where_rounding_afterwards_is_enough(chosen):
    usual = {"recipe": "onnx-int4", "distill": 0, "steps": 10}
    late = chosen(**usual)
    assert (late.config.quantize_from, late.config.learning_rate, late.guided) == (10, 3e-5, True)
    for given in (
        {"quantize_from": 0},
        {"calibrate": False},
        {"state": "learned"},
        {"learning_rate": 0},
        *({"recipe": name} for name in ("none", "onnx-int2", "onnx-int4-level4")),
    ):
        assert chosen(**usual | given).config.quantize_from == 0, given


@pytest.mark.slow
def test_a_fine_tuning_run_resumes_in_float_and_keeps_its_choices(usual, tmp_path):
    def stop(step, _):
        if step == 2:
            raise KeyboardInterrupt

    settings = usual | {"recipe": "onnx-int4", "distill": 0, "steps": 4, "save_every": 1}
    whole = samebits.finetune(**settings, out=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        samebits.finetune(**settings, on_step=stop, out=tmp_path / "run")
    with pytest.raises(samebits.InputError, match="in float until step 4"):
        samebits.finetune(**settings | {"steps": 3}, out=tmp_path / "run")
    assert fingerprint(samebits.finetune(**settings, out=tmp_path / "run")) == fingerprint(whole)
    samebits.finetune(**settings | {"steps": 6}, out=tmp_path / "run")
    assert json.loads((tmp_path / "run" / "run.json").read_text())["config"]["quantize_from"] == 4
    assert samebits.verify(samebits.export(tmp_path / "run", tmp_path / "out"), against=tmp_path / "run")


@pytest.mark.slow
def test_fine_tuning_into_four_bits_is_float_steps_and_then_guided_rounding(usual, tmp_path):
    settings = usual | {"distill": 0, "steps": 3, "learning_rate": 1e-2}
    ours = samebits.finetune(**settings, recipe="onnx-int4", out=tmp_path / "run")
    in_float = samebits.finetune(**settings, out=tmp_path / "float")
    wanted = samebits.finetune(**usual | {"model": in_float}, recipe="onnx-int4", out=tmp_path / "later")
    for model in (ours, samebits.load(tmp_path / "run")):
        for path, slot in slots(model).items():
            np.testing.assert_array_equal(slot.value(), slots(wanted)[path].value(), path)


def test_a_run_that_began_under_other_defaults_keeps_those(chosen, tmp_path):
    shutil.copytree(Path(__file__).with_name("stored_run") / "run", tmp_path / "run")
    assert chosen(recipe="onnx-int4", distill=0).config.quantize_from == 0
    assert chosen(recipe="onnx-int4").config.steps == 200
    assert chosen(recipe="onnx-int2").config.state_learning_rate == 3e-4
