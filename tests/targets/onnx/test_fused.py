import shutil

import jax
import numpy as np
import onnx
import pytest

import samebits
from samebits import InputError, Recipe, Rule
from samebits.files import sha256
from samebits.layers.slots import slots
from samebits.quant import BFloat16, Float16, NNCFInt
from samebits.quant.ort import ORTActivations, ORTGatherInt, ORTInt
from samebits.quant.recipe import ALL_KINDS
from samebits.targets.base import relative_l2
from tests.targets.onnx import tiny, vendor

pytestmark = pytest.mark.slow

LIMIT = 1e-5


def files_of(folder):
    return [sha256(folder / name) for name in ("model.onnx", "model.onnx.data")]


def assert_runs_like(model, folder):
    expected = tiny.logits(model)
    for pieces in ([tiny.IDS], tiny.PIECES):
        assert relative_l2(vendor.run_in_steps(folder / "model.onnx", pieces), expected) < LIMIT


@pytest.fixture(scope="module", params=list(tiny.CONFIGS))
def trained(request, tmp_path_factory):
    model = tiny.model(request.param, "onnx-int4")
    tiny.train(model)
    return model, samebits.export(model, tmp_path_factory.mktemp("onnx") / "out", to="onnx")


def test_onnx_runtime_gives_the_training_logits_for_a_prompt_and_for_cached_steps(trained):
    model, folder = trained
    onnx.checker.check_model(folder / "model.onnx")
    assert_runs_like(model, folder)


def test_import_then_export_gives_the_same_files(trained, tmp_path):
    _, folder = trained
    again = samebits.load(folder / "model.onnx")
    assert files_of(samebits.export(again, tmp_path / "new", to="onnx")) == files_of(folder)
    assert files_of(samebits.export(again, tmp_path / "like", to="onnx", like=folder)) == files_of(folder)


def test_like_needs_only_the_graph(trained, tmp_path):
    model, folder = trained
    other = samebits.export(tiny.model(model.family, "onnx-int4", seed=1), tmp_path / "other", to="onnx")
    (other / "model.onnx.data").unlink()
    assert files_of(samebits.export(model, tmp_path / "out", to="onnx", like=other)) == files_of(folder)


def test_verify_runs_onnx_runtime_and_fails_for_other_weights(trained):
    model, folder = trained
    checks = {check.name: check for check in samebits.verify(folder, model).checks}
    assert all(checks[name].passed for name in ("files", "tensors", "prompt", "cached steps"))
    other = samebits.load(folder)
    tiny.nudge(other)
    checks = {check.name: check.passed for check in samebits.verify(folder, other).checks}
    assert checks == {"files": True, "tensors": False, "prompt": False, "cached steps": False}


def test_the_data_file_holds_each_weight_once(trained):
    model, folder = trained
    weights = sum(slot.size_in_bits() for slot in slots(model).values()) // 8
    tables = 64 * model.config.head_dim * 4 if model.family in ("aria", "llama") else 0
    stored = onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer
    assert sum(int(e.value) for t in stored for e in t.external_data if e.key == "length") == weights + tables
    assert slots(model)["lm_head.weight"].is_alias == (model.family != "aria")


def test_a_head_that_has_the_bits_of_its_table_is_not_stored_again(tmp_path):
    out = samebits.export(
        tiny.model("gpt2", Recipe({"*.wpe": None, "*": ORTInt()})), tmp_path / "a", to="onnx"
    )
    assert files_of(out) == files_of(
        samebits.export(tiny.model("gpt2", "onnx-int4"), tmp_path / "b", to="onnx")
    )


def test_aria_keeps_the_deployed_names_and_recipe(tmp_path):
    samebits.export(tiny.model("aria", "onnx-int4"), tmp_path / "out", to="onnx")
    graph = onnx.load(tmp_path / "out/model.onnx").graph
    caches = [f"{kind}_{layer}" for layer in range(2) for kind in ("key", "value")]
    lengths = ["seqlens_k", "total_sequence_length"]
    assert [value.name for value in graph.input] == ["tokens", *(f"past_{c}" for c in caches), *lengths]
    assert [value.name for value in graph.output] == ["logits", *(f"present_{c}" for c in caches)]
    products = [node for node in graph.node if node.op_type == "MatMulNBits"]
    assert len(products) == 11
    for node in products:
        attributes = {entry.name: entry.i for entry in node.attribute if entry.name not in ("K", "N")}
        assert (attributes, len(node.input)) == ({"bits": 4, "block_size": 64}, 4)


@pytest.mark.parametrize("family", list(tiny.CONFIGS))
def test_a_float_graph_through_the_vendors_quantizer_has_our_bytes(family, tmp_path):
    model = tiny.model(family, **({} if family == "aria" else {"tie_word_embeddings": False}))
    samebits.export(model, tmp_path / "float", to="onnx")
    theirs = vendor.quantize_file(tmp_path / "float/model.onnx", tmp_path / "theirs")
    samebits.quantize(model, "onnx-int4")
    samebits.export(model, tmp_path / "ours", to="onnx")
    assert vendor.tensors(tmp_path / "ours/model.onnx") == vendor.tensors(theirs / "model.onnx")
    samebits.export(samebits.load(theirs), tmp_path / "again", to="onnx")
    assert files_of(tmp_path / "again")[1] == files_of(tmp_path / "ours")[1]


def tied(table, format):
    return Recipe(
        [("lm_head", None), (table, format), Rule("*", format, kinds=("linear",))], tied_head="shared"
    )


VARIANTS = {
    "aria, heads of 12, short blocks": (
        "aria",
        Recipe({"tok_embeddings": ORTGatherInt(block_size=16), "*": ORTInt(bits=2, block_size=16)}),
        {"hidden_size": 36, "num_attention_heads": 3, "intermediate_size": 50},
    ),
    "aria, heads of 8, conditioned": (
        "aria",
        Recipe({"tok_embeddings": ORTGatherInt(symmetric=True, scale_dtype="float16"), "*": BFloat16()}),
        {"hidden_size": 16, "embedding_size": 8, "rope_theta": 100.0},
    ),
    "gpt2, odd blocks in a tied table": (
        "gpt2",
        tied("transformer.wte", ORTInt(block_size=16, scale_dtype="float16")),
        {"n_embd": 42, "activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True},
    ),
    "gpt2, a table and a head in two formats": (
        "gpt2",
        Recipe({"transformer.w?e": ORTGatherInt(), "*": ORTInt(bits=8, symmetric=True)}),
        {"activation_function": "relu"},
    ),
    "gpt2, float16": ("gpt2", Recipe([("lm_head", None), Rule("*", Float16(), kinds=ALL_KINDS)]), {}),
    "hybrid, 2 bits, biases, heads of 12": (
        "deltanet",
        tied("embed_tokens", ORTInt(bits=2, block_size=16)),
        {"hidden_size": 48, "head_dim": 12, "partial_rotary_factor": 0.5, "attention_bias": True},
    ),
    "hybrid without attention, folded": (
        "deltanet",
        Recipe({"layers.*": ORTInt(bits=8)}, folds=["gated_norm"]),
        {"layer_types": ["linear_attention"] * 2, "linear_num_key_heads": 4, "linear_conv_kernel_dim": 2},
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_other_shapes_and_formats(name, tmp_path):
    family, recipe, changes = VARIANTS[name]
    model = tiny.model(family, recipe, **changes)
    tiny.nudge(model)
    folder = samebits.export(model, tmp_path / "out", to="onnx")
    assert_runs_like(model, folder)
    again = samebits.load(folder)
    for path, slot in slots(again).items():
        np.testing.assert_array_equal(slot.value(), slots(model)[path].value(), path)
    assert files_of(samebits.export(again, tmp_path / "new", to="onnx"))[1] == files_of(folder)[1]
    assert files_of(samebits.export(model, tmp_path / "like", to="onnx", like=folder)) == files_of(folder)


def test_accuracy_level_4_goes_into_the_graph_and_comes_back(tmp_path):
    model = tiny.model("gpt2", "onnx-int4-level4")
    folder = samebits.export(model, tmp_path / "out", to="onnx")
    found = vendor.run_in_steps(folder / "model.onnx", [tiny.IDS])
    # A float's last bit can move a code, and all after it; the first tokens have met few such chances.
    assert min(map(relative_l2, found, tiny.logits(model))) < LIMIT
    checks = {check.name: check.passed for check in samebits.verify(folder).checks}
    assert checks["prompt"] and checks["cached steps"] and checks["prompt with int8 activations"] is None
    assert files_of(samebits.export(samebits.load(folder), tmp_path / "new", to="onnx")) == files_of(folder)
    samebits.quantize(model, "onnx-int4")
    assert min(map(relative_l2, found, tiny.logits(model))) > 100 * LIMIT
    with pytest.raises(InputError, match="accuracy levels round other activations"):
        samebits.export(model, tmp_path / "like", to="onnx", like=folder)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (
            Recipe({"*.c_fc": NNCFInt()}),
            "h.0.mlp.c_fc.weight: the onnx target cannot hold it as int4_sym",
        ),
        (
            Recipe({"*": ORTInt()}, {"*.ln_1.input": ORTActivations()}),
            "ln_1.input: ONNX Runtime cannot round",
        ),
        (Recipe({"*": ORTInt()}, {"*.c_fc.input": ORTActivations(block_size=32)}), "with its block size"),
    ],
)
def test_what_onnx_runtime_cannot_compute_is_refused(recipe, message, tmp_path):
    with pytest.raises(InputError, match=message):
        samebits.export(tiny.model("gpt2", recipe), tmp_path / "out", to="onnx")
    assert not list(tmp_path.iterdir())


def test_a_weight_that_is_not_finite_is_refused(tmp_path):
    model = tiny.model("aria", "onnx-int4")
    model.lm_head.weight.latent[...] = jax.device_put(np.full((96, 128), np.nan, np.float32))
    with pytest.raises(InputError, match=r"lm_head\.weight: the weight is not finite"):
        samebits.export(model, tmp_path / "out", to="onnx")


@pytest.fixture(scope="module")
def aria(tmp_path_factory):
    model = tiny.model("aria", "onnx-int4")
    return model, samebits.export(model, tmp_path_factory.mktemp("aria") / "out", to="onnx")


@pytest.mark.parametrize(
    ("family", "recipe", "changes", "message"),
    [
        ("aria", "none", {}, "is 4-bit asymmetric, blocks of 64 here and float32 in the model"),
        ("aria", "onnx-int8", {}, "here and 8-bit asymmetric"),
        (
            "aria",
            "onnx-int4",
            {"vocab_size": 128},
            r"has shape \[96, 128\] here and \[128, 128\] in the model",
        ),
        ("aria", "onnx-int4", {"num_hidden_layers": 1}, "has encode_layers.1.att_proj_linear.weight"),
        ("aria", "onnx-int4", {"num_attention_heads": 4}, "num_attention_heads is 2 here and 4 in the model"),
        ("aria", "onnx-int4", {"rope_theta": 1e4}, "rope_theta is 500000.0 here"),
        ("gpt2", "onnx-int4", {}, "this aria graph"),
    ],
)
def test_like_refuses_another_model(aria, family, recipe, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        samebits.export(tiny.model(family, recipe, **changes), tmp_path / "out", to="onnx", like=aria[1])


def test_a_fused_graph_is_read_without_names_or_metadata(tmp_path):
    model = tiny.model("aria", "onnx-int4", rope_theta=25_000.0, layer_norm_eps=1e-6)
    proto = onnx.load(samebits.export(model, tmp_path / "out", to="onnx") / "model.onnx")
    del proto.metadata_props[:]
    for node in proto.graph.node:
        node.name = ""
    onnx.save(proto, tmp_path / "bare.onnx")
    again = samebits.load(tmp_path / "bare.onnx")
    assert again.config == model.config
    assert files_of(samebits.export(again, tmp_path / "new", to="onnx")) == files_of(tmp_path / "out")


@pytest.fixture
def copy(aria, tmp_path):
    shutil.copytree(aria[1], tmp_path / "copy", ignore=shutil.ignore_patterns("samebits.json"))
    return tmp_path / "copy"


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.onnx.data", None, "no such file; model.onnx keeps"),
        ("model.onnx.data", lambda data: data[:-1], "is truncated before the end of lm_head"),
        ("model.onnx.data", lambda data: POINTER, "is a Git LFS pointer"),
        ("model.onnx.data", lambda data: b"", "the file is empty"),
        ("model.onnx", lambda data: data[: len(data) // 2], "is truncated or is not an ONNX model"),
        ("model.onnx", lambda data: b"<html>Not found</html>", "is a web page"),
        ("model.onnx", lambda data: data.replace(b".data", b".\xffata"), "is damaged"),
        (
            "model.onnx",
            lambda data: data.replace(b"49152", b"49151"),
            "the offset or length of tok_embeddings",
        ),
        ("model.onnx", lambda data: POINTER, "is a Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_named(copy, name, change, message):
    if change is None:
        (copy / name).unlink()
    else:
        (copy / name).write_bytes(change((copy / name).read_bytes()))
    with pytest.raises(InputError, match=f"{name}: {message}"):
        samebits.load(copy)


@pytest.mark.parametrize(
    "location", ["../outside.data", "{tmp}/outside.data", "..\\outside.data", "link.data"]
)
def test_a_path_that_leaves_the_folder_is_named(aria, copy, tmp_path, location):
    location = location.format(tmp=tmp_path)
    shutil.copy(copy / "model.onnx.data", tmp_path / "outside.data")
    (copy / "link.data").symlink_to(tmp_path / "outside.data")
    proto = onnx.load(copy / "model.onnx", load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location
    (copy / "model.onnx").write_bytes(proto.SerializeToString())
    for use in (
        samebits.load,
        samebits.verify,
        lambda p: samebits.export(aria[0], tmp_path / "o", "onnx", p),
    ):
        with pytest.raises(InputError, match="its folder") as raised:
            use(copy)
        assert repr(location) in str(raised.value)


def test_another_kind_of_graph_is_refused(tmp_path):
    onnx.save(vendor.quantize_one("MatMul", np.ones((16, 64), np.float32)), tmp_path / "one.onnx")
    with pytest.raises(
        InputError, match=r"one\.onnx: with 0 embeddings.* 1 matrix products, this is not Aria"
    ):
        samebits.load(tmp_path / "one.onnx")
