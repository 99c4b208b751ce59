import json
import os
import shutil
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import samebits
from samebits.layers.placement import sharding_of
from samebits.layers.slots import slots
from samebits.quant import ORTInt
from tests import families
from tests.conftest import ROOT
from tests.train import sharded_steps

LAYOUTS = {"four devices": (1, 4), "two processes": (2, 1)}


def launch(arguments, processes, devices):
    """Runs Python in some processes on loopback, each with some simulated devices."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    if processes > 1:
        settings |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": str(processes)}
        settings |= {"JAX_COORDINATOR_BIND_ADDRESS": address}
    command = [sys.executable, *map(str, arguments)]
    running = [
        subprocess.Popen(command, cwd=ROOT, env=settings | {"JAX_PROCESS_ID": str(n)})
        for n in range(processes)
    ]
    try:
        assert [process.wait(900) for process in running] == [0] * processes
    finally:
        for process in running:
            process.kill()


@pytest.fixture(scope="module")
def alone():
    return {family: sharded_steps.observe(family, None) for family in families.SHAPES}


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "devices"), LAYOUTS.values(), ids=LAYOUTS)
def test_every_family_trains_as_on_one_device(alone, processes, devices, tmp_path):
    launch(["-m", "tests.train.sharded_steps", tmp_path / "seen.npz"], processes, devices)
    seen = np.load(tmp_path / "seen.npz")
    for family, expected in alone.items():
        errors = {
            key: np.linalg.norm(seen[f"{family}/{key}"] - expected[key]) / np.linalg.norm(expected[key])
            for key in ("first", "gradient", "last")
        }
        share = seen[f"{family}/bytes"] / expected["bytes"]
        print(family, errors, share)
        assert max(errors["first"], errors["gradient"]) < 1e-5, family
        assert errors["last"] < 0.01, family
        assert expected["last"] < expected["first"], family
        assert share * processes * devices < 1.05, family


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "devices"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_run_on_several_devices_resumes_on_one(processes, devices, tmp_path):
    samebits.export(samebits.create("gpt2", families.SHAPES["gpt2"]), tmp_path / "float", to="safetensors")
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(64, size=1024, dtype=np.int32))
    settings = {
        "model": "float",
        "recipe": "onnx-int4",
        "data": "ids.npy",
        "eval_data": "ids.npy",
        "steps": 4,
    }
    (config := tmp_path / "c.json").write_text(json.dumps(settings | {"calibration_batches": 2, "warmup": 0}))
    launch(["-m", "samebits", "train", "--config", config, "--out", tmp_path / "run"], processes, devices)
    assert json.loads((tmp_path / "run/run.json").read_text())["devices"] == processes * devices

    shutil.copytree(tmp_path / "run", tmp_path / "several")
    launch(
        ["-m", "samebits", "train", "--config", config, "--out", tmp_path / "several", "--steps", 8],
        processes,
        devices,
    )
    before, several = (slots(samebits.load(tmp_path / name)) for name in ("run", "several"))
    one = slots(samebits.finetune(config, out=tmp_path / "run", steps=8))
    assert json.loads((tmp_path / "run/run.json").read_text())["resumed_at"] == [4]
    path = "transformer.h.0.ln_2.weight"
    moves = [after[path].value() - before[path].value() for after in (one, several)]
    assert np.linalg.norm(moves[0] - moves[1]) < 0.01 * np.linalg.norm(moves[1])


RESUMING = """
import contextlib, os, signal, sys
import samebits
from samebits.train import stepper

def refuse(_):
    raise AssertionError("it compiles again")

if is_resumed := sys.argv[2] == "resumed":
    stepper._in_another_thread = refuse
with contextlib.suppress(*() if is_resumed else (samebits.RunError,)):
    samebits.finetune(
        model="new:gpt2", data=sys.argv[1] + ".npy", out=sys.argv[1], steps=20, batch_size=2,
        architecture={"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 8},
        on_step=lambda step, _: step == 1 and os.kill(os.getpid(), signal.SIGTERM),
    )
"""


@pytest.mark.slow
def test_no_process_of_a_resumed_run_compiles_its_step_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    np.save(tmp_path / "run.npy", np.arange(256) % 16)
    for start, kept in ("new", 2), ("resumed", 0):
        launch(["-c", RESUMING, run := tmp_path / "run", start], 2, 1)
        assert json.loads((run / "run.json").read_text())["finished"] == (not kept)
        assert len(list(tmp_path.glob("samebits/steps-*/*"))) == kept


@pytest.mark.parametrize(
    ("shape", "shard"), [((8, 96), (2, 96)), ((7, 256), (7, 64)), ((7, 128), (7, 128))], ids=str
)
def test_no_group_is_cut_by_sharding(shape, shard):
    mesh = jax.sharding.AbstractMesh((4, 1), ("batch", "spare"))
    assert sharding_of(shape, mesh, ORTInt(block_size=64)).shard_shape(shape) == shard
