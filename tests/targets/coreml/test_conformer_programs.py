from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import samebits
from samebits import InputError, Recipe, Rule
from samebits.layers.slots import slots
from samebits.quant import Float16, NNCFInt
from samebits.quant.outliers import Outliers
from samebits.quant.palette import Palette
from samebits.quant.recipe import ALL_KINDS
from samebits.targets.base import relative_l2
from samebits.targets.coreml import TARGET
from samebits.targets.coreml.conformer import graph
from samebits.targets.coreml.container import Container
from samebits.targets.coreml.evaluator import Evaluator
from samebits.targets.coreml.protobuf import coremltools
from samebits.tasks.speech.arrays import encode
from tests.models.parakeets import FEATURES, shake, tiny

pytestmark = pytest.mark.slow

WEIGHTS = Path("Data/com.apple.CoreML/weights/weight.bin")
HALF = Rule("encoder", Float16(), kinds=ALL_KINDS)


def export(model, out, like=None):
    return samebits.export(
        model, out, "coreml", like, **{} if like else {"window": 70, "contract": "unmasked"}
    )


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "samebits.json")
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def assert_verifies(path, model):
    result = samebits.verify(path, against=model)
    assert result.passed, result.checks
    assert [check.name for check in result.checks if check.passed][:3] == [
        "files",
        "tensors",
        "main, float32",
    ]


def ops(path):
    return Container(path).program.functions["main"].ops


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    model = tiny("coreml-palette8")
    return model, export(model, tmp_path_factory.mktemp("shipped") / "encoder.mlpackage")


def test_a_new_program_computes_the_model_and_reads_back_to_the_same_bytes(shipped, tmp_path):
    model, path = shipped
    assert_verifies(path, model)
    again = samebits.load(path)
    assert {p: s.format for p, s in slots(again).items()} == {p: s.format for p, s in slots(model).items()}
    assert contents(export(again, tmp_path / "new.mlpackage")) == contents(path)
    samebits.quantize(again, "coreml-palette8")
    assert contents(export(again, tmp_path / "like.mlpackage", path)) == contents(path)


def test_a_trained_narrower_model_fills_the_same_ops_and_coremltools_decodes_it(shipped, tmp_path):
    model = samebits.load(shipped[1])
    samebits.quantize(model, "coreml-palette4")
    shake(model, 0.1)
    out = export(model, tmp_path / "four.mlpackage", shipped[1])
    assert_verifies(out, model)
    assert [(op.kind, op.outputs) for op in ops(out)] == [(op.kind, op.outputs) for op in ops(shipped[1])]

    ct = coremltools()
    package = ct.models.MLModel(str(out), skip_model_load=True)
    program = ct.converters.mil.frontend.milproto.load.load(package.get_spec(), 9, package.weights_dir)
    decoded = {
        op.name: op for op in program.functions["main"].operations if op.op_type.startswith("constexpr")
    }
    names = [f"layers_0_self_attn_linear_k_1_{n}_conv_weight_to_fp16_" for n in ("dense", "sparse")]
    dense, sparse = decoded[names[0] + "palettized"], decoded[names[1] + "sparsified"]
    assert dense.lut.shape == (1, 1, 1, 1, 16, 1)
    assert np.any(np.diff(dense.lut.val.ravel()) < 0), "training should have made some entries cross"
    theirs = np.float32(dense.materialized_val_inference()) + np.float32(sparse.materialized_val_inference())
    np.testing.assert_array_equal(
        theirs[..., 0, 0], slots(model)["encoder.layers.0.self_attn.k_proj.weight"].value()[12:]
    )


def test_biases_scaling_groups_and_mixed_formats_are_written(tmp_path):
    rules = [
        ("*.linear1", Outliers(Palette(3, group_size=8), fraction=0.05)),
        ("*.q_proj", Palette(2, group_size=8)),
        ("*.k_proj", Outliers(Palette(1))),
        ("*.depthwise_conv", Palette(2)),
    ]
    sizes = {"attention_bias": True, "convolution_bias": True, "scale_input": True, "subsampling_factor": 2}
    model = tiny(Recipe([*rules, HALF]), hidden_act="relu", **sizes)
    out = export(model, tmp_path / "mixed.mlpackage")
    assert_verifies(out, model)
    assert slots(samebits.load(out))["encoder.layers.0.feed_forward1.linear1.weight"].format == rules[0][1]


def test_a_float16_layer_fits_a_program_that_has_a_table_for_it(shipped, tmp_path):
    model = tiny(Recipe([("encoder.subsampling.linear.bias", Palette(8)), HALF]))
    out = export(model, tmp_path / "half.mlpackage", shipped[1])
    assert [op.kind for op in ops(out)] == [op.kind for op in ops(shipped[1])]
    for path, slot in slots(samebits.load(out)).items():
        np.testing.assert_array_equal(slot.value(), slots(model)[path].value())


def test_merged_constants_stay_merged_until_they_differ(shipped, tmp_path):
    container = Container(shipped[1])
    function = container.program.functions["main"]
    first, second = [op for op in function.ops if op.kind == "layer_norm"][:2]
    norm = next(op for op in function.ops if op.kind == "batch_norm")
    function.rewire(second, "gamma", first.inputs["gamma"][0])
    function.rewire(norm, "gamma", norm.inputs["variance"][0])
    container.save(merged := tmp_path / "merged.mlpackage")
    model = samebits.load(merged)
    assert contents(export(model, tmp_path / "same.mlpackage", merged)) == contents(merged)
    shake(model)
    assert_verifies(export(model, tmp_path / "apart.mlpackage", merged), model)


def test_the_runtime_pads_a_short_clip_as_the_app_does(shipped):
    model, path = shipped
    runtime = TARGET.runtime(path, model)
    found = runtime.encode(FEATURES + 1, np.array([70, 43]))
    padded = np.where(FEATURES == 0, 0, FEATURES + 1)
    assert runtime.window == 70
    assert relative_l2(found, model.encode(padded)) < 1e-3


def test_a_loaded_program_hears_its_padding_and_verify_reports_that(shipped):
    model, path = shipped
    runtime, loaded = TARGET.runtime(path, model), samebits.load(path)
    features = np.concatenate([FEATURES[:1], FEATURES[1:] + 1], axis=1)
    states, lengths = encode(loaded, {"features": features, "lengths": np.array([70 + 43])})
    pieces = runtime.encode(features.reshape(2, 70, -1), np.array([70, 43]))
    assert lengths.tolist() == [9 + 6]
    assert relative_l2(states[0, :15], np.concatenate(pieces)[:15]) < 1e-3
    (reported,) = (check for check in samebits.verify(path, model).checks if check.name == "padding")
    assert reported.passed is None and reported.error > 0.01


@pytest.mark.parametrize(("setting", "frames"), [("like", 70), ("contract", 404), (None, None)])
def test_a_run_hears_the_padding_of_the_program_that_it_is_for(shipped, setting, frames, tmp_path):
    given = {"like": {"like": shipped[1]}, "contract": {"contract": "unmasked"}, None: {}}[setting]
    rows = [{"audio": {"array": np.random.default_rng(0).normal(0, 0.1, 4000), "sampling_rate": 16_000}}]
    settings = {"recipe": "coreml-palette8", "steps": 0, "calibrate": False, "out": tmp_path / "run"}
    samebits.finetune(model=tiny("none"), data=rows, **settings, **given)
    assert samebits.load(tmp_path / "run").padded_to == frames
    assert samebits.load(samebits.export(tmp_path / "run", tmp_path / "a.mlpackage")).padded_to == frames


@pytest.mark.parametrize("to", ["coreml", "onnx"])
def test_a_loaded_program_goes_to_a_graph_that_masks(shipped, to, tmp_path):
    model, options = (
        samebits.load(shipped[1]),
        {"contract": "fluidaudio", "window": 70} if to == "coreml" else {},
    )
    if to == "onnx":
        samebits.quantize(model, "none")
    out = samebits.export(model, tmp_path / "out", to, **options)
    assert samebits.verify(out, model) and samebits.load(out).padded_to is None


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    model = tiny("coreml-palette3", convolution_bias=True)
    out = tmp_path_factory.mktemp("masked") / "encoder.mlpackage"
    return model, samebits.export(model, out)


def test_the_default_program_has_fluidaudios_names_types_and_shapes(masked):
    ct = coremltools()
    description = ct.models.MLModel(str(masked[1]), skip_model_load=True).get_spec().description
    kinds = ct.proto.FeatureTypes_pb2.ArrayFeatureType
    arrays = {port.name: port.type.multiArrayType for port in (*description.input, *description.output)}
    assert {name: (array.dataType, list(array.shape)) for name, array in arrays.items()} == {
        "mel": (kinds.FLOAT32, [1, 16, 1501]),
        "mel_length": (kinds.INT32, [1]),
        "encoder": (kinds.FLOAT32, [1, 24, 188]),
        "encoder_length": (kinds.INT32, [1]),
    }


@pytest.mark.parametrize("length", [9, 16, 17, 43, 1500, 1501])
def test_a_masked_program_gives_the_states_of_the_clip_alone(masked, length):
    model, path = masked
    features = np.random.default_rng(0).normal(size=(1, 1501, 16)).astype(np.float32)
    found = Evaluator(Container(path).program).run("main", {"mel": features.mT, "mel_length": [length]})
    wanted = encode(model, {"features": features, "lengths": np.array([length])})[0][:, : -(-length // 8)]
    assert found["encoder_length"].tolist() == [wanted.shape[1]]
    assert relative_l2(found["encoder"].mT[:, : wanted.shape[1]], wanted) < 1e-3


def test_the_default_program_scores_as_the_model_on_a_short_clip(masked):
    clip = {"array": np.random.default_rng(0).normal(0, 0.1, 24_000), "sampling_rate": 16_000}
    assert samebits.evaluate(masked[1], [{"audio": clip}], teacher=masked[0])["state_error"] < 1e-3


def test_a_masked_program_verifies_reads_back_and_fails_without_a_mask(masked, tmp_path):
    model, path = masked
    assert_verifies(path, model)
    assert contents(export(samebits.load(path), tmp_path / "like.mlpackage", path)) == contents(path)
    container = Container(path)
    function = container.program.functions["main"]
    softmax = next(op for op in function.ops if op.kind == "softmax")
    function.rewire(softmax, "x", function.producer(softmax.inputs["x"][0]).inputs["a"][0])
    container.save(tmp_path / "deaf.mlpackage")
    assert not samebits.verify(tmp_path / "deaf.mlpackage", against=model)
    with pytest.raises(InputError, match="--like keeps its own"):
        samebits.export(model, tmp_path / "no", "coreml", path, contract="fluidaudio")
    with pytest.raises(InputError, match="trained to hear its padding"):
        export(tiny("coreml-palette3", convolution_bias=True, window=70), tmp_path / "no", path)


def test_a_scaled_input_beyond_float16_fits_and_programs_without_headroom_still_load(tmp_path, monkeypatch):
    model = tiny(scale_input=True, num_hidden_layers=2)
    slots(model)["encoder.subsampling.linear.bias"].set_latent(np.linspace(-3e4, 3e4, 24))
    samebits.quantize(model, "coreml-fp16")
    assert_verifies(export(model, tmp_path / "new.mlpackage"), model)
    monkeypatch.setattr(graph, "HEADROOM", 1)  # As the first release wrote it.
    checks = samebits.verify(export(model, tmp_path / "old.mlpackage"), against=model).checks
    assert [check.name for check in checks if check.passed is False] == ["fp16 range"]


def test_a_trained_head_is_never_dropped(shipped, tmp_path):
    model = tiny("coreml-palette8", head="ctc")
    assert not samebits.load(export(model, tmp_path / "bare.mlpackage", shipped[1])).has_head
    shake(model)
    with pytest.raises(InputError, match=r"head has been trained.*without --like"):
        export(model, tmp_path / "refused.mlpackage", shipped[1])
    whole = export(model, tmp_path / "whole.mlpackage")
    again = samebits.load(whole)
    assert again.head_sha256() == model.head_sha256()
    assert contents(export(again, tmp_path / "again.mlpackage", whole)) == contents(whole)
    assert not samebits.load(export(shipped[0], tmp_path / "stripped.mlpackage", whole)).has_head


def test_presets_freeze_the_head_of_a_checkpoint(tmp_path):
    model = samebits.load(samebits.export(tiny(head="ctc"), tmp_path / "checkpoint", "safetensors"))
    samebits.quantize(model, "coreml-fp16")
    assert {path[0] for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))} == {"encoder"}
    assert_verifies(export(model, tmp_path / "half.mlpackage"), model)


def test_presets_go_by_kind_on_other_models():
    model = nnx.Sequential(
        nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.Conv(8, 8, 3, feature_group_count=8, rngs=nnx.Rngs(0))
    )
    samebits.quantize(model, "coreml-palette6")
    assert [slot.format for slot in slots(model).values()] == [Outliers(Palette(6)), Float16()]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (tiny, "is float32.*--recipe"),
        (lambda: tiny("coreml-fp16"), r"subsampling.linear.bias: --like has only a table"),
        (
            lambda: tiny(Recipe([("encoder.subsampling.linear", NNCFInt(bits=8))])),
            "the coreml target cannot hold it as int8",
        ),
        (
            lambda: tiny(conv_kernel_size=3, scale_input=True),
            "conv_kernel_size is 5 there and 3.*scale_input",
        ),
    ],
)
def test_a_model_that_does_not_fit_is_refused(shipped, tmp_path, make, message):
    with pytest.raises(InputError, match=message):
        export(make(), tmp_path / "out.mlpackage", shipped[1])
    assert not (tmp_path / "out.mlpackage").exists()


def test_a_ruined_weight_is_not_hidden_by_its_palette(shipped, tmp_path):
    model = nnx.clone(shipped[0])
    slot = slots(model)["encoder.subsampling.linear.bias"]
    slot.set_latent(np.full(slot.shape, np.nan))
    with pytest.raises(InputError, match=r"linear.bias: the weight is not finite"):
        export(model, tmp_path / "out.mlpackage", shipped[1])


def damage_mask(function):
    op = next(op for op in function.ops if op.kind == "constexpr_sparse_to_dense")
    function.constant(op, "mask").set(np.ones(op.output.shape, np.uint8))


def make_causal(function):
    op = [op for op in function.ops if op.kind == "pad"][-1]
    function.constant(op, "pad").set(np.int32([0, 0, 0, 0, 4, 0, 0, 0]))


def join_channels(function):
    op = next(op for op in function.ops if "depthwise_conv_sparse" in op.name)
    mask = function.constant(op, "mask")
    mask.set(np.roll(mask.array(), 1, axis=0))


def swap_activation(function):
    next(op for op in function.ops if op.kind == "silu").kind = "sigmoid"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (damage_mask, "layers.0.weight: its mask has 54 set bits, but there are 1 values"),
        (make_causal, "equal padding on both sides"),
        (join_channels, "120 of its values join different channels"),
        (swap_activation, "comes from sigmoid, not silu or relu"),
    ],
)
def test_a_program_that_is_not_this_encoder_is_refused(shipped, tmp_path, edit, message):
    container = Container(shipped[1])
    edit(container.program.functions["main"])
    container.save(tmp_path / "bad.mlpackage")
    with pytest.raises(InputError, match=message):
        samebits.load(tmp_path / "bad.mlpackage")


def test_a_deployed_encoder_trains_by_distillation_or_with_a_borrowed_head(shipped, tmp_path):
    data = Path(samebits.__file__).parent / "synthetic_speech/train.jsonl"
    settings = {"data": data, "max_examples": 2, "steps": 3}
    with pytest.raises(InputError, match="nothing to learn"):
        samebits.finetune(model=shipped[1], out=tmp_path / "idle", **settings)

    narrowed = samebits.finetune(
        model=shipped[1], recipe="coreml-palette4", out=tmp_path / "narrow", **settings
    )
    rounded = samebits.load(shipped[1])
    samebits.quantize(rounded, "coreml-palette4")
    options = samebits.DataOptions(max_examples=2)
    before, after = (
        samebits.evaluate(m, data, teacher=shipped[1], options=options) for m in (rounded, narrowed)
    )
    assert after["state_error"] < before["state_error"]

    donor = tiny(head="tdt", decoder_hidden_size=8, vocab_size=40)
    donor.assets = donor.assets.updated(
        {"tokenizer.json": donor.new_tokenizer(["abcdefghijklmnopqrstuvwxyz"])}
    )
    lender = str(samebits.export(donor, tmp_path / "donor", "safetensors"))
    settings["normalize_text"] = True  # The lender's tokenizer has no punctuation.
    tuned = samebits.finetune(
        model=shipped[1], head_from=lender, learning_rate=3e-3, out=tmp_path / "tuned", **settings
    )
    assert tuned.head_sha256() == donor.head_sha256()
    out = export(samebits.load(tmp_path / "tuned"), tmp_path / "tuned.mlpackage", shipped[1])
    assert contents(out)[WEIGHTS] != contents(shipped[1])[WEIGHTS]
    scores = samebits.evaluate(
        out, data, options=samebits.DataOptions(max_examples=2, head_from=lender, normalize_text=True)
    )
    assert "evaluator" in scores["runtime"] or scores["runtime"] == "Core ML"
    assert scores["wer"] > 0
    assert scores["loss"] > 0
