import dataclasses
import shutil

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import samebits
from samebits import InputError
from samebits.files import sha256
from samebits.layers.slots import slots
from samebits.quant.ort import ORTGatherInt, ORTInt
from samebits.targets.base import relative_l2
from tests.targets.onnx import tiny, traced, vendor

pytestmark = pytest.mark.slow


def values_of(model):
    return {path: slot.value() for path, slot in slots(model).items()}


def assert_same_values(found, expected):
    assert values_of(found).keys() == values_of(expected).keys()
    for path, values in values_of(found).items():
        np.testing.assert_array_equal(values, slots(expected)[path].value(), path)


def assert_verifies(folder, model, *, cached=True):
    checks = {check.name: check.passed for check in samebits.verify(folder, model).checks}
    assert (checks["tensors"], checks["prompt"], checks["cached steps"]) == (True, True, cached or None)


@pytest.fixture(scope="module")
def source():
    return tiny.model("aria", rope_theta=20_000.0, max_seq_len=8192)


@pytest.fixture(scope="module")
def float_graph(source, tmp_path_factory):
    return traced.export_aria(
        source.config, tmp_path_factory.mktemp("float") / "float.onnx", values_of(source)
    )


@pytest.fixture(scope="module")
def deployed(float_graph):
    return vendor.quantize_file(float_graph, float_graph.parent / "deployed")


def test_a_traced_graph_loads_with_the_codes_that_we_would_give(source, float_graph, deployed):
    assert any(name.startswith("onnx::MatMul_") for name in vendor.tensors(deployed / "model.onnx"))
    assert_same_values(samebits.load(float_graph), source)
    model, expected = samebits.load(deployed), samebits.load(float_graph)
    samebits.quantize(expected, "onnx-int4")
    assert model.config == source.config
    assert_same_values(model, expected)
    assert relative_l2(vendor.run_in_steps(deployed / "model.onnx", tiny.PIECES), tiny.logits(model)) < 1e-5


def test_import_then_export_gives_the_vendors_files(deployed, tmp_path):
    out = samebits.export(samebits.load(deployed), tmp_path / "out", to="onnx", like=deployed)
    for name in ("model.onnx", "model.onnx.data"):
        assert sha256(out / name) == sha256(deployed / name)


def test_a_trained_model_goes_back_into_the_graph_alone_or_into_a_fused_one(deployed, tmp_path):
    model = samebits.load(deployed)
    tiny.nudge(model)
    shutil.copy(deployed / "model.onnx", tmp_path / "alone.onnx")
    for name, like in (("like", tmp_path / "alone.onnx"), ("fused", None)):
        out = samebits.export(model, tmp_path / name, to="onnx", like=like)
        assert relative_l2(vendor.run_in_steps(out / "model.onnx", tiny.PIECES), tiny.logits(model)) < 1e-5
    assert onnx.load(tmp_path / "like/model.onnx").graph.node == onnx.load(deployed / "model.onnx").graph.node
    assert_verifies(tmp_path / "like", model)


def test_norms_that_the_exporter_stored_once_come_apart(source, tmp_path):
    like = vendor.quantize_file(traced.export_aria(source.config, tmp_path / "fresh.onnx"), tmp_path / "like")
    assert sum("norm" in name for name in vendor.tensors(like / "model.onnx")) == 2
    model = samebits.load(like)
    out = samebits.export(model, tmp_path / "same", to="onnx", like=like)
    assert sha256(out / "model.onnx") == sha256(like / "model.onnx")
    tiny.nudge(model)
    assert_verifies(samebits.export(model, tmp_path / "out", to="onnx", like=like), model)


def test_a_graph_lends_its_formats_as_a_recipe(source, float_graph, tmp_path):
    options = {"block_size": 32, "symmetric": True}
    like = vendor.quantize_file(float_graph, tmp_path / "like", ops=("MatMul", "Gather"), **options)
    model = samebits.load(float_graph)
    with pytest.raises(InputError, match=r"naming the \.onnx file as --recipe"):
        samebits.export(model, tmp_path / "out", to="onnx", like=like)
    samebits.quantize(model, like / "model.onnx")
    formats = [slots(model)[path].format for path in ("tok_embeddings.weight", "lm_head.weight")]
    assert formats == [ORTGatherInt(**options), ORTInt(**options)]
    out = samebits.export(model, tmp_path / "out", to="onnx", like=like)
    assert vendor.tensors(out / "model.onnx") == vendor.tensors(like / "model.onnx")


def test_a_float16_graph_keeps_its_types(source, tmp_path):
    single = samebits.export(source, tmp_path / "single", to="onnx") / "model.onnx"
    half = convert_float_to_float16(onnx.load(single), disable_shape_infer=True, op_block_list=[])
    onnx.save(half, tmp_path / "half.onnx")
    like = vendor.quantize_file(tmp_path / "half.onnx", tmp_path / "like")
    model = samebits.load(like)
    assert slots(model)["lm_head.weight"].format == ORTInt(scale_dtype="float16")
    out = samebits.export(model, tmp_path / "same", to="onnx", like=like)
    assert sha256(out / "model.onnx.data") == sha256(like / "model.onnx.data")
    tiny.nudge(model)
    assert_verifies(samebits.export(model, tmp_path / "out", to="onnx", like=like), model)


@pytest.mark.parametrize("opset", [14, 17])
def test_a_gpt2_traced_from_transformers(opset, tmp_path):
    from transformers import GPT2LMHeadModel

    source = tiny.model("gpt2")
    checkpoint = samebits.export(source, tmp_path / "checkpoint", to="safetensors")
    upstream = GPT2LMHeadModel.from_pretrained(checkpoint, attn_implementation="eager")
    graph = traced.export_gpt2(upstream, tmp_path / "float.onnx", opset)
    with pytest.raises(InputError, match=r"does not show its number of heads; put its config\.json"):
        samebits.load(graph)
    shutil.copy(checkpoint / "config.json", tmp_path)
    model = samebits.load(graph)
    assert dataclasses.replace(model.config, n_inner=None) == source.config
    assert_same_values(model, source)

    like = vendor.quantize_file(graph, tmp_path / "like")
    shutil.copy(checkpoint / "config.json", like)
    model = samebits.load(like)
    assert slots(model)["lm_head.weight"].is_head and slots(model)["lm_head.weight"].format == ORTInt()
    tiny.nudge(model)
    assert_verifies(samebits.export(model, tmp_path / "out", to="onnx", like=like), model, cached=False)
