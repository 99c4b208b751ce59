"""Blocks, memory, devices and resuming."""

import collections
import json
import logging
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import samebits
from benchmarks import calibration_writes
from samebits.calibration import sequential
from samebits.calibration.engine import room, sequence, streams
from samebits.calibration.engine.saved import Saved
from samebits.calibration.statistics.noise import predict
from samebits.layers.apply import tune_scales
from samebits.layers.placement import sharded_weights
from samebits.layers.slots import slots
from samebits.quant import ORTInt, Recipe
from samebits.quant.format import same_bits
from samebits.targets.base import relative_l2
from samebits.train.devices import mesh_of_this_host
from tests import families
from tests.calibration.test_calibration import IDS, aria
from tests.train.test_devices import launch

pytestmark = pytest.mark.slow


def variables(model):
    return jax.tree.leaves(nnx.state(model))


@pytest.fixture(scope="module")
def unbroken():
    samebits.calibrate(model := aria(), IDS, guided=True)
    return variables(model)


def limit_to(monkeypatch, *limits):
    monkeypatch.setattr(room.Limits, "here", lambda _: room.Limits(*limits))


@pytest.mark.parametrize("family", ["deltanet", "gpt2"])
def test_a_block_is_half_a_layer_and_knows_its_residual_stream(family):
    model = families.student_and_teacher(family, repeats=2)[0]
    (program,) = streams.trace(model, IDS[:1], predict, {})
    added = [path.split(".")[-2] for path, *_ in program.stages if program.residual(path) is not None]
    assert (
        added
        == {"gpt2": ["c_proj"] * 4, "deltanet": ["out_proj", "down_proj", "o_proj", "down_proj"] * 2}[family]
    )
    assert len(program.blocks) == len(added) + 1
    stream = 4 * IDS[0].size * {"gpt2": 64, "deltanet": 32}[family]
    assert {program.bytes_of(program.pieces[block[-1]].kept) for block in program.blocks[:-1]} == {stream + 4}


def test_curvature_is_made_of_the_gradients_of_a_matrixs_outputs(monkeypatch):
    """A bias has the sum of its layer's output gradients, and here each batch is one position."""
    model = samebits.create("gpt2", families.SHAPES["gpt2"] | {"n_embd": 4, "n_layer": 4})
    slopes, path = jnp.array([1.0, -2.0, 0.5, 3.0]), "transformer.h.0.mlp.c_proj.weight"
    loss = lambda model, ids, *_: jnp.sin(model.hidden(ids) * slopes).sum()  # noqa: E731
    monkeypatch.setattr(streams, "random_projection", loss)
    limit_to(monkeypatch, 0)
    batches, gradient = list(np.arange(8, dtype=np.int32).reshape(8, 1, 1)), nnx.jit(nnx.grad(loss))
    g = np.stack([gradient(model, ids).transformer.h[0].mlp.c_proj.bias.latent[...] for ids in batches])
    weights = lambda path: sequential.current_value(slots(model)[path])  # noqa: E731
    with sequence.opened(model, batches, predict, weights, rough=False, progress=None) as engine:
        engine.measure_curvature([path])
        positions, (order, lower, pivots) = engine.curvature.positions([path]), engine.curvature.outputs(path)
    sizes = np.linalg.norm(g, axis=1)
    np.testing.assert_allclose(positions, sizes / sizes.mean() + 0.05, rtol=1e-4)
    expected = (g.T @ (g / sizes[:, None]) / sizes.sum())[order[0]][:, order[0]]
    lower = np.float32(lower[0])  # It is stored as float16, and only the diagonal has a ridge.
    assert relative_l2(np.tril(lower.T * pivots[0] @ lower, -1), np.tril(expected, -1)) < 2e-3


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


@pytest.mark.parametrize("limits", [(0, 0), (7000, 20_000)], ids=["the disk", "the host"])
def test_where_the_activations_wait_changes_no_bit(limits, unbroken, monkeypatch, tmp_path):
    limit_to(monkeypatch, *limits)
    samebits.calibrate(model := aria(), IDS, guided=True, progress=tmp_path)
    assert same_bits(variables(model), unbroken)
    assert not list(tmp_path.glob("*/scratch"))


def peaks(work):
    """The most bytes that each device holds at any of the moments at which calibration stores something."""
    found, usual = collections.Counter(), (room.Room.hold, Saved.write)

    def watched(function):
        def call(*arguments):
            shards = (shard for x in jax.live_arrays() if x.nbytes > 256 for shard in x.addressable_shards)
            buffers = {(s.device.id, s.data.unsafe_buffer_pointer()): s.data.nbytes for s in shards}
            now = collections.Counter()
            for (device, _), size in buffers.items():
                now[device] += size
            found.update(now - found)
            return function(*arguments)

        return call

    room.Room.hold, Saved.write = map(watched, usual)
    try:
        work()
    finally:
        room.Room.hold, Saved.write = usual
    return list(found.values())


def in_own_process(function, devices, tmp_path):
    """Other tests' arrays would be counted too."""
    launch(["-m", "tests.calibration.test_engine", function.__name__, tmp_path / "found"], 1, devices)
    return json.loads((tmp_path / "found").read_text())


def added_memory():
    room.Limits.here = lambda _: room.Limits(530_000)
    found = []
    for layers, count in ((2, 6), (5, 6), (2, 24)):
        model, batches = aria(layers), list(np.zeros((count, 32, 32), np.int32))
        (peak,) = peaks(lambda: samebits.calibrate(model, batches, guided=True))  # noqa: B023
        found.append(peak - sum(x.nbytes for x in variables(model)))
    return found


def test_neither_depth_nor_data_adds_to_the_memory(tmp_path):
    usual, deeper, longer = in_own_process(added_memory, 1, tmp_path)
    assert max(deeper, longer) < 1.1 * usual


def error_and_memory():
    with sharded_weights(mesh_of_this_host()):
        model = samebits.create("aria", families.SHAPES["aria"] | {"num_hidden_layers": 6})
        *batches, other = np.random.default_rng(0).integers(64, size=(17, 8, 32), dtype=np.int32)
        wanted = np.asarray((forward := nnx.jit(lambda model: model(other)))(model))
        samebits.quantize(model, Recipe([("encode_layers", ORTInt(block_size=16))]))
        plain = relative_l2(forward(model), wanted)
        held = peaks(lambda: samebits.calibrate(model, batches, guided=True))
    return relative_l2(forward(model), wanted) / plain, held


def test_four_devices_give_codes_as_good_and_each_holds_about_a_quarter(tmp_path):
    (alone, (whole,)), (shared, parts) = (in_own_process(error_and_memory, n, tmp_path) for n in (1, 4))
    print(alone, shared, np.divide(parts, whole))
    assert shared < 1.05 * alone < 0.9
    assert len(parts) == 4
    assert max(parts) < 0.33 * whole


def test_calibration_resumes_from_any_save_with_the_same_bits(unbroken, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "samebits")
    write, budget = Saved.write, [0]

    def failing(self, name, arrays):
        budget[0] -= 1
        if budget[0] < 0:
            raise KeyboardInterrupt
        write(self, name, arrays)

    monkeypatch.setattr(Saved, "write", failing)
    interruptions, untouched = 0, variables(aria())
    while interruptions < 9:
        budget[0] = 9  # Inside blocks and stages, and between them.
        try:
            samebits.calibrate(model := aria(), IDS, guided=True, progress=tmp_path)
            break
        except KeyboardInterrupt:
            interruptions += 1
            assert same_bits(variables(model), untouched)
    assert 3 <= interruptions < 9
    assert "Resuming calibration at stage" in caplog.text
    assert same_bits(variables(model), unbroken)

    budget[0] = 0  # Finished work is only read, and other data's is not.
    samebits.calibrate(model := aria(), IDS, guided=True, progress=tmp_path)
    assert same_bits(variables(model), unbroken)
    with pytest.raises(KeyboardInterrupt):
        samebits.calibrate(aria(), IDS[:2], guided=True, progress=tmp_path)


def test_each_statistic_is_written_once_and_the_benchmark_counts_the_bytes(monkeypatch):
    write, written = Saved.write, []

    def counting(self, name, arrays):
        written.append((name, sum(np.asarray(x).nbytes for x in arrays.values())))
        write(self, name, arrays)

    monkeypatch.setattr(Saved, "write", counting)
    tune_scales(model := aria(), ())
    samebits.calibrate(model, IDS, guided=True)
    assert {name for name, count in collections.Counter(n for n, _ in written).items() if count > 1} == {
        "curvature"
    }
    counted = calibration_writes.written(model, streams.trace(model, IDS, predict, {}))
    assert sum(size for _, size in written) == pytest.approx(sum(counted.values()), rel=0.01)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(globals()[sys.argv[1]]()))
