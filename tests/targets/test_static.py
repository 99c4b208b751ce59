"""Static activations in each target: written, verified, read back, and imported from vendors."""

import dataclasses
import logging
import shutil

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy._core._multiarray_umath import __cpu_features__
from onnx import numpy_helper

import samebits
from benchmarks import static_peers
from samebits import InputError, Recipe, Rule
from samebits.calibration import sequential
from samebits.layers.apply import recipe_of
from samebits.layers.slots import site_states, slots, static_sites
from samebits.layers.variables import variables
from samebits.models.base import Origin
from samebits.quant import ChannelInt, StaticInt
from samebits.targets.onnx import names
from samebits.targets.onnx.graph import OnnxFile
from samebits.targets.onnx.session import Session
from samebits.tasks.setup import sample_inputs
from tests import flax_models
from tests.targets.test_pairs import MODELS
from tests.whispers import tiny_whisper

pytestmark = pytest.mark.slow

X = flax_models.inputs(8)
LANGUAGE = ("aria", "deltanet", "gpt2", "llama")


def in_float(name, **sizes):
    """Every weight is random, biases and norms too, so that no two tensors can be mixed up unnoticed."""
    if name not in MODELS:
        return flax_models.MODELS[name](0)
    model, generator = samebits.create(MODELS[name][0], MODELS[name][1] | sizes), np.random.default_rng(0)
    for variable in variables(model).values():
        noise = generator.normal(0, 0.05, variable.shape).astype("f4")
        variable.set_value(jax.device_put(variable[...] + noise))
    model.origin = Origin()
    return model


def batches_for(model):
    if not hasattr(model, "family"):
        return [X[:4], X[4:]]
    found = sample_inputs(model, None, samebits.DataOptions(), 2)
    return [batch.get("ids", batch.get("features")) for batch in found]


def calibrated(name, recipe, *more, **sizes):
    samebits.quantize(model := in_float(name, **sizes), recipe)
    if more:
        whole = recipe_of(model)
        samebits.quantize(model, dataclasses.replace(whole, activations=(*more, *whole.activations)))
    sequential.calibrate(model, batches_for(model), ranges_only=True)
    return model


def exported(model, out, **options):
    if recipe_of(model).target == "coreml":
        out = out.with_suffix(".mlpackage")
        options |= {"lengths": [19]} if getattr(model, "modality", "") == "language" else {}
        options |= {"window": 64} if getattr(model, "family", "") == "conformer" else {}
    return samebits.export(model, out, **options, **{} if hasattr(model, "family") else {"example": X})


def verified(out, model):
    checks = samebits.verify(out, against=model).checks
    assert all(check.passed is not False for check in checks), checks
    assert any("rounded activations" in check.name and check.passed for check in checks), checks
    return {check.name: check for check in checks}


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        *((name, "onnx-w8a8") for name in ("ctc", "deltanet", "gpt2", "aria", "scan", "lstm", "transposed")),
        *((name, "onnx-w4a8") for name in ("whisper", "llama")),
        *((name, "openvino-w8a8") for name in ("whisper", "tdt", "llama", "attention")),
        *((name, "coreml-w8a8") for name in ("whisper", "ctc", "llama", "scan")),
    ],
)
def test_a_preset_verifies_and_reads_back_as_the_same_bytes(name, recipe, tmp_path):
    model = calibrated(name, recipe)
    checks = verified(out := exported(model, tmp_path / "a"), model)
    assert "scales and zero points" in checks["tensors"].detail
    if not recipe.startswith("coreml"):
        assert checks["integer kernels"].passed
    read = samebits.load(out, into=None if name in MODELS else flax_models.MODELS[name](1))
    again = exported(read, tmp_path / f"b{out.suffix}")
    weights = [path.relative_to(out) for path in out.rglob("*") if path.suffix in (".bin", ".data")]
    assert weights
    assert [name for name in weights if (out / name).read_bytes() != (again / name).read_bytes()] == []


def test_onnxruntime_genai_generates_what_the_model_does(tmp_path):
    import onnxruntime_genai as genai

    model = calibrated("llama", "onnx-w8a8")
    verified(out := exported(model, tmp_path / "a", to="onnx-genai"), model)
    generator = genai.Generator(loaded := genai.Model(str(out)), genai.GeneratorParams(loaded))
    generator.append_tokens(ids := np.int32([[5, 9, 2, 40]]))
    np.testing.assert_allclose(generator.get_output("logits")[0, -1], model(ids)[0, -1], atol=0.02)


def test_the_residual_stream_may_have_16_bits(tmp_path):
    model = calibrated("whisper", "onnx-w8a8", Rule("encoder.*.residual", StaticInt(bits=16)))
    verified(out := exported(model, tmp_path / "a"), model)
    zero_point = OnnxFile(out / "encoder_model.onnx").constants["encoder.layers.0.residual.1_zero_point"]
    assert zero_point.data_type == onnx.TensorProto.UINT16


def test_a_conformers_large_first_layer_stays_within_float16(tmp_path):
    samebits.quantize(model := in_float("ctc", scale_input=True), Recipe())
    bias = slots(model)["encoder.subsampling.linear.bias"]
    bias.set_unquantized(bias.value() + 20_000 * (np.arange(32) == 3))  # Times the root of the width.
    samebits.quantize(model, "coreml-w8a8")
    sequential.calibrate(model, batches_for(model), ranges_only=True)
    assert verified(exported(model, tmp_path / "a"), model)["fp16 range"].passed


def test_verify_sees_another_scale_and_a_pair_that_is_gone_or_cannot_fuse(tmp_path, monkeypatch):
    model = calibrated("attention", "onnx-w8a8")
    out = exported(model, tmp_path / "a")

    def failures(change):
        path = shutil.copytree(out, tmp_path / change.__name__) / "model.onnx"
        change((proto := onnx.load(path, load_external_data=False)).graph)
        path.write_bytes(proto.SerializeToString())
        return [x.name for x in samebits.verify(path.parent, against=model).checks[1:] if x.passed is False]

    def other_scale(graph):
        scale = next(x for x in graph.initializer if x.name == "head.input_scale")
        larger = np.nextafter(numpy_helper.to_array(scale), np.float32(9))
        scale.CopyFrom(numpy_helper.from_array(larger, scale.name))

    def bypassed(graph):
        makers = {node.output[0]: node for node in graph.node}
        for node in graph.node:
            if node.op_type == "MatMul" and makers[node.input[0]].op_type == "DequantizeLinear":
                node.input[0] = makers[makers[node.input[0]].input[0]].input[0]

    assert failures(other_scale) == ["tensors"]
    assert [name.endswith("with rounded activations") for name in failures(bypassed)] == [True]
    options = onnxruntime.SessionOptions

    def without_fusions():
        (found := options()).graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return found

    monkeypatch.setattr(onnxruntime, "SessionOptions", without_fusions)
    assert [x.name for x in samebits.verify(out, against=model).checks if x.passed is False] == [
        "integer kernels"
    ]


def test_what_cannot_ship_is_refused(tmp_path):
    samebits.quantize(model := in_float("whisper"), "onnx-w8a8")
    with pytest.raises(InputError, match="has no range yet"):
        samebits.export(model, tmp_path / "a")
    sequential.calibrate(model, batches_for(model), ranges_only=True)
    with pytest.raises(InputError, match="is rounded as onnx does it"):
        samebits.export(model, tmp_path / "a", "openvino")
    with pytest.raises(InputError, match="leave out --like"):
        samebits.export(
            model, tmp_path / "a", like=samebits.export(in_float("whisper"), tmp_path / "b", "onnx")
        )
    assert not (tmp_path / "a").exists()


def feeds_for(model, graph):
    batches = batches_for(model)
    if model.family == "whisper":
        return [{"input_features": x.swapaxes(1, 2).copy()} for x in batches]
    if model.family == "conformer":
        return [
            {"audio_signal": x.swapaxes(1, 2).copy(), "length": np.full(len(x), x.shape[1])} for x in batches
        ]
    ids = [x[:1].astype(np.int64) for x in batches]
    if graph.suffix == ".xml":
        rest = {"position_ids": np.arange(ids[0].shape[1])[None], "beam_idx": np.zeros(1, np.int32)}
        return [{"input_ids": x, "attention_mask": np.ones_like(x), **rest} for x in ids]
    length, empty = ids[0].shape[1], Session(OnnxFile(graph), 24).new_cache().states
    rest = {names.LAST_INDEX: np.int32([length - 1]), names.TOTAL_LENGTH: np.array(length, np.int32)}
    return [{names.TOKENS: x, **rest, **empty} for x in ids]


def quantized_by_vendor(name, to, folder, **settings):
    model = in_float(name)
    source = samebits.export(model, folder / "float", to)
    graph = next(
        path
        for path in sorted(source.iterdir())
        if path.suffix in (".onnx", ".xml") and "dec" not in path.name
    )
    shutil.copytree(source, out := folder / "vendor")
    for path in out.glob(f"{graph.stem}.*"):
        path.unlink()
    (out / "samebits.json").unlink()
    if name == "gpt2":  # The quantizer passes by any tensor whose type it cannot infer.
        proto = onnx.load(graph)
        norms = (x.output[0] for x in proto.graph.node if x.op_type in ("SkipLayerNormalization", "Gelu"))
        proto.graph.value_info.extend(
            onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None) for x in norms
        )
        onnx.save(proto, graph)
    quantizer = static_peers.onnx_runtime if to == "onnx" else static_peers.nncf
    quantizer(graph, out, feeds_for(model, graph), **settings)
    return out


@pytest.mark.parametrize(
    ("name", "to"),
    [
        ("whisper", "onnx"),
        ("ctc", "onnx"),
        ("gpt2", "onnx"),
        ("llama", "onnx"),
        ("whisper", "openvino"),
        ("ctc", "openvino"),
        ("llama", "openvino"),
    ],
)
def test_a_vendors_static_model_loads_with_its_scales(name, to, tmp_path, caplog):
    settings = {"method": "MinMax"} if to == "onnx" else {"alpha": 0.5}
    out = quantized_by_vendor(name, to, tmp_path, bits=7, **settings)
    with caplog.at_level(logging.WARNING):
        model = samebits.load(out)
    assert len(static_sites(model)) >= 4
    assert sum(isinstance(slot.format, ChannelInt) for slot in slots(model).values()) >= 4
    # Both tools round more of a Conformer's attention than the model has sites for.
    assert ("has no site" in caplog.text) == (name == "ctc"), caplog.text
    if (name, to) == ("llama", "openvino") and not __cpu_features__["AVX512VNNI"]:
        # NNCF leaves all 8 bits to the tied table, whose sums may saturate here. Nothing else may fail.
        for path, against in ((out, None), (exported(model, tmp_path / "ours"), model)):
            checks = samebits.verify(path, against=against).checks
            assert sum(check.passed is True for check in checks) >= 3, checks
            assert all("sums saturate" in check.detail for check in checks if check.passed is False), checks
        return
    if name != "ctc":
        verified(out, None)
    verified(exported(model, tmp_path / "ours"), model)


def test_a_run_goes_on_from_a_vendors_scales(tmp_path, speech):
    out = quantized_by_vendor("whisper", "onnx", tmp_path, bits=7, method="MinMax")
    before = site_states(model := samebits.load(out))
    theirs = OnnxFile(out / names.ENCODER)
    product = next(
        node
        for node in theirs.nodes
        if node.name.startswith("encoder.layers.0.fc2.weight") and node.op_type == "MatMul"
    )
    scale = numpy_helper.to_array(theirs.constants[theirs.producers[product.input[0]].input[1]])
    assert before["encoder.layers.0.fc2.input"].state["scale"] == scale
    teacher = in_float("whisper")
    teacher.assets = model.assets = tiny_whisper().assets
    trained = samebits.finetune(model=model, teacher=teacher, data=speech, out=tmp_path / "run", steps=3)
    ratios = [x.state["scale"] / before[path].state["scale"] for path, x in site_states(trained).items()]
    assert 0 < np.abs(np.log(ratios)).max() < 0.02
    verified(samebits.export(tmp_path / "run", tmp_path / "ours"), trained)


def test_quantize_takes_a_static_preset(cli, whisper_checkpoint, speech, tmp_path):
    status, printed, errors = cli(
        "quantize",
        whisper_checkpoint,
        "--recipe",
        "openvino-w8a8",
        "--data",
        speech,
        "--out",
        tmp_path / "ir",
    )
    assert status == 0, errors
    assert "integer kernels" in printed
