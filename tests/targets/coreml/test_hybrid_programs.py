import re
import shutil
import sys
import types

import jax
import numpy as np
import pytest
from flax import nnx

import samebits
from samebits import InputError, Recipe, Rule
from samebits.layers.slots import slots
from samebits.quant.half import Float16
from samebits.quant.recipe import ALL_KINDS
from samebits.targets.coreml import TARGET, running
from samebits.targets.coreml.container import Container
from samebits.targets.coreml.deltanet import tables
from samebits.targets.coreml.evaluator import Evaluator
from tests.targets.coreml.mil_programs import compiled, contents, reload_with_coremltools

pytestmark = pytest.mark.slow

SHAPE = {
    "vocab_size": 60,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "partial_rotary_factor": 0.5,
    "rope_theta": 1e7,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
IDS = np.random.default_rng(0).integers(60, size=(3, 50), dtype=np.int32)
DATA = [{"ids": IDS}]
OPTIONS = samebits.DataOptions(sequence_length=50, batch_size=3)


def hybrid(seed=0, recipe="coreml-fp16", factors=None, **changes):
    """Every vector is off its special start. The decay starts slow, so the state crosses chunks."""
    model = samebits.create("deltanet", SHAPE | changes, seed=seed)
    generator = np.random.default_rng(seed)
    for path, slot in slots(model).items():
        if not slot.is_head:
            values = np.asarray(slot.weight.latent[...]) * (factors or {}).get(path, 1)
            slot.set_latent(values + (values.ndim == 1) * 0.2 * generator.standard_normal(values.shape))
    samebits.quantize(model, recipe)
    return model


def export(model, out, **options):
    return samebits.export(model, out, to="coreml", **options)


def checks(path, model=None):
    return {check.name: check for check in samebits.verify(path, model, options=OPTIONS).checks}


def failures(path, model=None):
    return {name: check.detail for name, check in checks(path, model).items() if check.passed is False}


@pytest.fixture(scope="module")
def model():
    return hybrid()


@pytest.fixture(scope="module")
def expected(model):
    return np.asarray(nnx.jit(lambda model: jax.nn.log_softmax(model(IDS)))(model))


@pytest.fixture(scope="module")
def package(model, tmp_path_factory):
    return export(model, tmp_path_factory.mktemp("hybrid") / "lm.mlpackage", lengths=[50, 7], data=DATA)


@pytest.fixture(scope="module")
def folder(package):
    return compiled(package, package.with_suffix(".mlmodelc"))


@pytest.fixture(params=["package", "folder"])
def like(request):
    return request.getfixturevalue(request.param)


def test_a_new_package_computes_the_model_and_holds_its_weights_once(package, model):
    found = checks(package, model)
    judged = {name: check.passed for name, check in found.items() if check.passed is not None}
    functions = [f"{name}, float32" for name in ("n7", "t7", "n50", "t50")]
    assert judged == dict.fromkeys(["files", "tensors", *functions, "fp16 range"], True)
    assert 1e-5 < found["t50, fp16 rounding"].error < 1e-2
    assert "evaluator; Core ML did not run" in found["runtime"].detail
    constants = [(op.name, c.offset) for op, c in Container(package).program.constants()]
    offsets = [offset for name, offset in constants if name == "layers_1_down_weight"]
    assert len(offsets) == 4 and len(set(offsets)) == 1


def test_coremltools_own_ops_give_the_same_scores(package, expected):
    """Each op of the reloaded package is issued again in float32, and the Builder infers its result."""
    import coremltools as ct
    from coremltools.converters.mil.mil import Builder, Function

    def plain(var):
        if isinstance(var, list | tuple):
            return [plain(item) for item in var]
        value = values.get(var.name, var.val)
        if isinstance(value, np.bool_):
            return bool(value)
        return value.astype(np.float32) if getattr(value, "dtype", None) == np.float16 else value

    values = {"ids": IDS}
    with Function({}, opset_version=ct.target.iOS18):
        for op in reload_with_coremltools(package).functions["t50"].operations:
            if op.op_type != "const":
                arguments = {key: plain(var) for key, var in op.inputs.items()}
                result = getattr(Builder, op.op_type.replace("silu", "sigmoid"))(**arguments).val
                values[op.outputs[0].name] = result * arguments["x"] if op.op_type == "silu" else result
    ours = Evaluator(Container(package).program).run("t50", {"ids": IDS})["lp"]
    np.testing.assert_allclose(ours, values["lp"], atol=1e-5)
    scores = np.take_along_axis(expected[:, :-1], IDS[:, 1:, None], -1)[..., 0]
    np.testing.assert_allclose(values["lp"], scores, atol=2e-3)


def test_an_unusual_config_is_written_and_recovered(tmp_path):
    unusual = hybrid(
        tie_word_embeddings=False,
        attention_bias=True,
        layer_types=["full_attention", "linear_attention"],
        num_key_value_heads=4,
        partial_rotary_factor=1.0,
        rope_theta=5e5,
        linear_num_key_heads=1,
        linear_num_value_heads=1,
        linear_conv_kernel_dim=1,
        rms_norm_eps=1e-5,
        vocab_size=66_000,
    )
    out = export(unusual, tmp_path / "lm.mlpackage", lengths=[18])
    assert samebits.load(out).config == unusual.config
    assert not failures(out, unusual)


@pytest.mark.parametrize("kind", ["linear_attention", "full_attention"])
def test_one_kind_of_layer_is_enough(kind, tmp_path):
    model = hybrid(num_hidden_layers=1, layer_types=[kind])
    assert not failures(export(model, tmp_path / "lm.mlpackage", lengths=[2]), model)


def test_import_then_export_gives_the_same_bytes(like, model, tmp_path):
    loaded = samebits.load(like)
    assert loaded.config == model.config
    assert contents(export(loaded, tmp_path / like.name, like=like)) == contents(like)


def test_the_graph_without_its_weights_is_enough(like, model, tmp_path):
    bare = shutil.copytree(like, tmp_path / "bare" / like.name, ignore=shutil.ignore_patterns("weight.bin"))
    assert contents(export(model, tmp_path / like.name, like=bare)) == contents(like)


def test_a_compiled_program_needs_no_coremltools(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "coremltools", None)
    assert not failures(export(samebits.load(folder), tmp_path / folder.name, like=folder, data=DATA))
    with pytest.raises(InputError, match=r"pip install 'samebits\[coreml\]'"):
        export(samebits.load(folder), tmp_path / "new.mlpackage")


def test_data_changes_no_scale_that_is_safe(folder, model, tmp_path):
    assert contents(export(model, tmp_path / folder.name, like=folder, data=DATA)) == contents(folder)


def test_like_takes_other_weights_epsilon_and_rotary_base(like, tmp_path, caplog):
    other = hybrid(seed=1, rope_theta=100.0, rms_norm_eps=1e-3)
    out = export(other, tmp_path / like.name, like=like)
    assert "rotary tables were written again" in caplog.text
    assert samebits.load(out).config == other.config
    assert not failures(out, other)


def test_verify_finds_another_model_and_a_wrong_table(folder, package, model, tmp_path):
    assert {"tensors", "n7, float32", "t50, float32"} <= failures(package, hybrid(seed=1)).keys()
    container = Container(folder)
    for op, constant in container.program.constants():
        if op.name == "later_sums":
            constant.set(constant.array().T.copy())
    (out := tmp_path / folder.name).mkdir()
    container.save(out)
    assert failures(out, model).keys() == {"n50, float32", "t50, float32"}


def test_verify_tells_the_rounding_of_tables_from_a_fault(folder, tmp_path):
    sharp = hybrid(factors={"layers.1.self_attn.o_proj.weight": 100, "embed_tokens.weight": 30})
    found = checks(export(sharp, tmp_path / folder.name, like=folder, data=DATA), sharp)["t50, float32"]
    assert found.passed and found.error > 2e-3 and "unrounded" in found.detail


@pytest.mark.parametrize(
    "factors", [{"layers.0.mlp.down_proj.weight": 3e4}, {"layers.0.linear_attn.in_proj_qkv.weight": 300}]
)
def test_export_mends_scales_that_new_weights_break(folder, model, tmp_path, factors, caplog):
    large = hybrid(factors=factors)
    like = export(large, tmp_path / "large.mlmodelc", like=folder)
    assert not failures(like, large)
    kept = export(model, tmp_path / "kept.mlmodelc", like=like)
    scalars = [re.findall(r"val = fp16\(.*\)", (path / "model.mil").read_text()) for path in (like, kept)]
    assert scalars[0] == scalars[1]
    assert re.search(r"rsqrt \w+ in \w+ underflows.*--data", failures(kept, model)["fp16 range"])
    assert not failures(export(model, tmp_path / "small.mlmodelc", like=like, data=DATA), model)
    assert caplog.text.count("Changed scales") == 2


def test_export_refuses_when_no_scale_helps(folder, tmp_path):
    model = hybrid(factors={f"layers.1.mlp.{name}_proj.weight": 1e3 for name in ("gate", "up")})
    with pytest.raises(samebits.InputError, match=r"no scale keeps these ops.*mul \w+ in t50 overflows"):
        export(model, tmp_path / folder.name, like=folder, data=DATA)


def test_evaluation_runs_the_written_program(package, model, tmp_path):
    np.save(tmp_path / "ids.npy", IDS.ravel()[:137])
    direct, exported = (samebits.evaluate(m, tmp_path / "ids.npy", options=OPTIONS) for m in (model, package))
    assert exported["perplexity"] == pytest.approx(direct["perplexity"], rel=1e-4)
    assert "not Core ML" in exported["runtime"]


def test_on_macos_core_ml_runs_the_functions(like, model, expected, monkeypatch):
    """A stand-in for Apple's runtime shows what is asked of it, and that its answers are the ones judged."""
    opened, evaluator = set(), Evaluator(Container(like).program)

    def open_model(path, function_name):
        opened.add((path, function_name))
        sign = -1 if function_name == "t7" else 1
        return types.SimpleNamespace(predict=lambda x: {"lp": sign * evaluator.run(function_name, x)["lp"]})

    kind = "MLModel" if like.suffix == ".mlpackage" else "CompiledMLModel"
    monkeypatch.setattr(running.coremltools().models, kind, open_model)
    monkeypatch.setattr(running, "_on_macos", lambda: True)
    assert failures(like, model).keys() == {"t7, Core ML"}
    assert opened == {(str(like), name) for name in ("n7", "t7", "n50", "t50")}
    runtime = TARGET.runtime(like, model)
    assert runtime.name == "Core ML"
    np.testing.assert_allclose(runtime.logits(IDS[:2, :5]), expected[:2, :5], atol=2e-3)


def test_a_constant_that_a_converter_merged_is_taken_apart(folder, model, tmp_path):
    merged = shutil.copytree(folder, tmp_path / "merged.mlmodelc")
    text = (merged / "model.mil").read_text()
    (merged / "model.mil").write_text(text.replace("y = layers_1_n2_w1", "y = layers_0_n1_w1"))
    assert "layers.1.post_attention_layernorm" in failures(merged, model)["tensors"]
    assert not failures(export(model, tmp_path / folder.name, like=merged), model)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (
            lambda: hybrid(recipe="none"),
            {},
            "embed_tokens.weight: has values that fp16 cannot hold.*coreml-fp16",
        ),
        (
            lambda: hybrid(factors={"layers.1.mlp.up_proj.weight": 1e6}),
            {},
            r"layers.1.mlp.up_proj.weight: .* range",
        ),
        (
            lambda: hybrid(factors={"layers.0.linear_attn.A_log": 20}),
            {},
            r"layers.0.linear_attn.A_log: .* range",
        ),
        (
            lambda: hybrid(recipe=Recipe([Rule("*", Float16(), kinds=ALL_KINDS)])),
            {},
            "layers.0.linear_attn.norm.weight: the program has no place for it.*folds it",
        ),
        (lambda: hybrid(intermediate_size=40), {}, "another architecture: its intermediate_size is 48"),
        (lambda: hybrid(tie_word_embeddings=False), {}, "its tie_word_embeddings is True"),
        (lambda: hybrid(recipe="onnx-int4"), {}, "the coreml target cannot hold it as"),
        (hybrid, {"lengths": [8]}, "--like keeps its own"),
        (hybrid, {"window": 8}, "--window is for a new program"),
        (hybrid, {"like": None}, "name it lm.mlpackage"),
        (hybrid, {"data": [{"ids": IDS + 1}]}, "the token 60"),
    ],
)
def test_a_bad_export_is_refused_and_leaves_nothing(folder, tmp_path, make, options, message):
    with pytest.raises(InputError, match=message):
        export(make(), tmp_path / "lm.mlmodelc", **{"like": folder} | options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("lengths", [[], [1, 16], [10**6]])
def test_bad_lengths_are_refused(model, tmp_path, lengths):
    with pytest.raises(InputError, match="give token counts from 2"):
        export(model, tmp_path / "lm.mlpackage", lengths=lengths)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (" = silu", " = gelu", "another architecture.* has a gelu op"),
        (" = rsqrt", " = exp", "another architecture"),
        (r"(layers_0_dt_bias.*\(\[)[^,]*", r"\g<1>0x1p+3", "layers_0_dt_bias differs between the functions"),
        (r"(layers_0_dt_bias.*\(\[)[^,]*", r"\1inf", "layers_0_dt_bias has values that are not finite"),
        ("bias = zeros_32", "bias = layers_0_n1_w1", "has a bias, which the hybrid lacks"),
    ],
)
def test_an_altered_program_is_refused(folder, tmp_path, old, new, message):
    altered = shutil.copytree(folder, tmp_path / folder.name)
    (altered / "model.mil").write_text(re.sub(old, new, (folder / "model.mil").read_text(), count=1))
    with pytest.raises(InputError, match=message):
        samebits.load(altered)


def test_a_program_without_weights_does_not_load(folder, tmp_path):
    with pytest.raises(InputError, match=r"weight\.bin: no such file.*--like"):
        samebits.load(shutil.copy(folder / "model.mil", tmp_path))


@pytest.mark.parametrize("theta", [100.0, 1e4, 5e5, 1e6, 1e7, 2.5e7])
@pytest.mark.parametrize("shape", [(96, 16), (16, 4), (2, 64)])
def test_the_rotary_base_is_recovered_from_float32_tables(theta, shape):
    frequencies = 1 / np.float32(theta) ** (np.arange(0, shape[1], 2, dtype=np.float32) / shape[1])
    angles = np.tile(np.outer(np.arange(shape[0], dtype=np.float32), frequencies), 2)
    assert tables.rotary_base(np.cos(angles).astype("f2"), np.sin(angles).astype("f2"))[0] == theta
