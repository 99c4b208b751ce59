import numpy as np
import pytest
from flax import nnx

import samebits
from samebits import InputError, Recipe
from samebits.calibration.planning import choice as planning
from samebits.calibration.planning import sensitivity
from samebits.layers.slots import slots
from samebits.quant import ORTInt
from tests import families
from tests.models import parakeets

pytestmark = pytest.mark.slow

LOUD, QUIET = "encode_layers.0.ff_down_proj.weight", "encode_layers.0.att_proj_linear.weight"


@pytest.fixture(scope="module")
def ids(tmp_path_factory):
    path = tmp_path_factory.mktemp("ids") / "ids.npy"
    np.save(path, np.random.default_rng(0).integers(64, size=2048, dtype=np.int32))
    return path


def test_a_plan_meets_the_size_runs_in_the_target_and_beats_the_uniform_recipe(ids, tmp_path, cli):
    model = samebits.create("aria", families.SHAPES["aria"] | {"hidden_size": 64})
    for path, factor in ((LOUD, 50), (QUIET, 0.02), ("lm_head.weight", 10)):
        slots(model)[path].set_latent(slots(model)[path].value() * factor)
    source = samebits.export(model, tmp_path / "float", to="safetensors")
    samebits.quantize(uniform := nnx.clone(model), "onnx-int4")
    size = (samebits.export(uniform, tmp_path / "uniform", to="onnx") / "model.onnx.data").stat().st_size

    flags = "--data", ids, "--to", "onnx", "--sequence-length", 32, "--out", tmp_path / "r.yaml"
    assert cli("plan", source, *flags, "--size", f"{size / 1000}kB")[0] == 0
    samebits.quantize(planned := nnx.clone(model), tmp_path / "r.yaml")
    assert slots(planned)[LOUD].size_in_bits() > slots(planned)[QUIET].size_in_bits()
    out = samebits.export(planned, tmp_path / "planned", to="onnx")
    assert 0.9 * size < (out / "model.onnx.data").stat().st_size <= size
    assert samebits.verify(out, against=planned)
    kl = [samebits.evaluate(m, ids, teacher=model)["kl"] for m in (planned, uniform)]
    assert kl[0] < kl[1] / 2


@pytest.mark.parametrize("to", ["openvino", "coreml", "dmx"])
def test_the_other_targets_take_their_plans(to, whisper_checkpoint, speech, ids, tmp_path):
    model, data = {
        "openvino": lambda: (samebits.load(whisper_checkpoint), speech),
        "coreml": lambda: (parakeets.tiny(num_mel_bins=80), speech),
        "dmx": lambda: (samebits.create("gpt2", families.SHAPES["gpt2"]), ids),
    }[to]()
    with pytest.raises(InputError, match="too few") as refusal:
        samebits.plan(model, data, to=to, size=1)
    constants = 60_000 if to == "coreml" else 12_000  # The Conformer's program has a table of positions.
    size = int(1.3 * int(str(refusal.value).split()[-1].replace(",", ""))) + constants
    plan = samebits.plan(model, data, to=to, size=size, batches=1)
    assert plan.bytes <= size
    samebits.quantize(model, plan.recipe)
    out = tmp_path / ("m.mlpackage" if to == "coreml" else "m")
    assert samebits.verify(samebits.export(model, out, to=to), against=model)


def test_the_estimated_distance_of_each_weight_is_near_the_measured_one(ids):
    model = samebits.create("aria", families.SHAPES["aria"] | {"hidden_size": 64})
    slots(model)["lm_head.weight"].set_latent(slots(model)["lm_head.weight"].value() * 5)
    batches, format = np.split(np.load(ids).reshape(-1, 32), 8), ORTInt(block_size=32)
    paths = [LOUD, QUIET, "lm_head.weight", "tok_embeddings.weight"]
    estimated = sensitivity.distances(model, {path: [format, None] for path in paths}, batches)
    for path in paths:
        samebits.quantize(rounded := nnx.clone(model), Recipe([(path, format)]))
        samebits.calibrate(rounded, batches, guided=True)
        measured = samebits.evaluate(
            rounded, ids, teacher=model, options=samebits.DataOptions(sequence_length=32)
        )
        assert 0.5 < estimated[path][0] / measured["kl"] < 2, path
        assert estimated[path][1] == 0


def test_the_knapsack_is_exact_where_greed_is_not():
    sizes = {"a": [0, 6], "b": [0, 5], "c": [0, 5]}
    assert planning._choose({"a": [7, 0], "b": [5, 0], "c": [5, 0]}, sizes, 10) == {"a": 0, "b": 1, "c": 1}


@pytest.mark.parametrize(
    ("text", "size"), [("300MB", 300e6), ("1.5 GiB", 1.5 * 2**30), (640, 640), ("6.57m", 6.57e6)]
)
def test_sizes(text, size):
    assert planning.parse_size(text) == size


def test_bad_requests_are_refused_before_any_work(ids, tmp_path):
    hybrid = samebits.create("deltanet", families.SHAPES["deltanet"])
    for to, size, message in (("onnx", "big", "as in 300MB"), ("safetensors", "1MB", "no narrow formats")):
        with pytest.raises(InputError, match=message):
            samebits.plan(hybrid, ids, to=to, size=size)
    (tmp_path / "config.yaml").write_text("steps: 3\n")
    with pytest.raises(InputError, match="is not a recipe"):
        planning.check_place(tmp_path / "config.yaml")
    Recipe().write(tmp_path / "config.yaml")
    planning.check_place(tmp_path / "config.yaml")


def test_a_run_plans_for_its_size_once(ids, tmp_path, cli, monkeypatch):
    model = samebits.create("aria", families.SHAPES["aria"] | {"hidden_size": 64})
    source = samebits.export(model, tmp_path / "float", to="safetensors")
    whole = (samebits.export(model, tmp_path / "whole", to="onnx") / "model.onnx.data").stat().st_size
    size = whole - 3 * sum(slot.value().size for slot in slots(model).values())  # A byte for each weight.
    flags = "--data", ids, "--sequence-length", 32, "--calibration-batches", 2, "--out", tmp_path / "run"
    train = "train", source, "--to", "onnx", "--plan-batches", 1, *flags
    assert cli(*train, "--size", size, "--steps", 0)[0] == 0

    monkeypatch.setattr(planning, "plan", lambda *_: pytest.fail("it planned again"))
    assert cli(*train, "--size", size, "--steps", 1)[0] == 0
    out = samebits.export(tmp_path / "run", tmp_path / "out")
    assert 0.9 * size < (out / "model.onnx.data").stat().st_size <= size
    code, _, message = cli(*train, "--size", "1MB", "--steps", 1)
    assert code == 2 and f"size: was {size}, is now '1MB'" in message


def test_a_run_is_exported_to_the_target_that_it_was_trained_for(ids, tmp_path):
    model, run = samebits.create("aria", families.SHAPES["aria"]), tmp_path / "run"
    samebits.finetune(model=model, to="onnx", data=ids, sequence_length=32, steps=0, out=run)
    assert (samebits.export(run, tmp_path / "out") / "model.onnx").is_file()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"to": None}, "--size needs --to"),
        ({"recipe": "onnx-int4"}, "the recipe onnx-int4 is given too"),
        ({"size": "1,5MB"}, "write it as in 300MB"),
        ({"model": "new:gpt2"}, "are random"),
    ],
)
def test_a_size_is_checked_before_the_model_is_loaded(settings, cause, ids, tmp_path):
    usual = {"model": "missing", "to": "onnx", "size": "1MB", "data": ids, "out": tmp_path / "run"}
    with pytest.raises(InputError, match=cause):
        samebits.finetune(**usual | settings)
