import json
import lzma

import numpy as np
import pytest

import samebits
from samebits import InputError
from samebits.targets.coreml.building import built, shared_const
from samebits.targets.coreml.container import Container
from samebits.targets.coreml.evaluator import Evaluator
from samebits.targets.coreml.program import Var
from tests.targets.coreml.mil_programs import apple_read, compiled, contents, reload_with_coremltools

WEIGHT = np.arange(128, dtype=np.float16).reshape(16, 8) / 2**14
X = {"x": np.ones((2, 8), np.float32)}


def body(mb, x):
    """Two constants that coremltools' passes would merge, ones that they would delete, and sparse values."""
    from coremltools.converters.mil.mil import types

    close = WEIGHT.copy()
    close[-1, -1] = np.nextafter(close[-1, -1], np.float16(1))
    sparse = mb.constexpr_sparse_to_dense(
        mask=np.zeros((16, 8), types.np_uint1_dtype), nonzero_data=np.zeros(0, np.float16), name="sparse"
    )
    weights = (shared_const(mb, "w", WEIGHT), shared_const(mb, "close", close), sparse, sparse)
    bias = shared_const(mb, "bias", np.zeros(16, np.float16))
    parts = [mb.linear(x=x, weight=w, bias=bias, name=f"part_{n}") for n, w in enumerate(weights)]
    return mb.mul(x=mb.concat(values=parts, axis=1), y=shared_const(mb, "ones", np.ones(64, "f2")), name="y")


def build(out):
    out.mkdir()
    with built({name: ([Var("x", "fp16", (2, 8))], body) for name in ("a", "b")}) as container:
        container.save(out)
    return out


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return build(tmp_path_factory.mktemp("built") / "m.mlpackage")


@pytest.fixture
def folder(package, tmp_path):
    return compiled(package, tmp_path / "m.mlmodelc")


@pytest.fixture(params=["package", "folder"])
def model(request):
    return request.getfixturevalue(request.param)


def saved(container, tmp_path):
    out = tmp_path / f"out{container.suffix}"
    out.mkdir()
    container.save(out)
    return Container(out)


def constant(container, function, name, parameter="val"):
    function = container.program.functions[function]
    return function.constant(function.producer(name), parameter)


def test_a_built_package_is_repeatable_and_keeps_its_constants(package, tmp_path):
    assert contents(build(tmp_path / "again.mlpackage")) == contents(package)
    container = Container(package)
    offsets = {f: [constant(container, f, name).offset for name in ("w", "close", "ones")] for f in "ab"}
    assert offsets["a"] == offsets["b"] and len(set(offsets["a"])) == 3
    np.testing.assert_array_equal(
        reload_with_coremltools(package).functions["b"].find_ops("w")[0].val.val, WEIGHT
    )


def test_opening_a_package_in_coremltools_changes_no_file(tmp_path):
    package = build(tmp_path / "m.mlpackage")
    before = contents(package)
    reload_with_coremltools(package)
    assert contents(package) == before


def test_saving_without_edits_gives_the_same_files(model, tmp_path):
    assert contents(saved(Container(model), tmp_path).path) == contents(model)


def test_a_blob_is_shared_only_while_its_values_agree(model, tmp_path):
    container = Container(model)
    before = {name: constant(container, "a", name).offset for name in ("w", "close", "ones")}
    constant(container, "b", "w").set(lambda: WEIGHT * 2)
    for function in "ab":
        constant(container, function, "close").set(WEIGHT * 3)
    after = saved(container, tmp_path)
    assert {name: constant(after, "a", name).offset for name in before} == before
    assert constant(after, "b", "close").offset == before["close"]
    assert constant(after, "b", "w").offset > max(before.values())
    weights = after.file.parent / "weights/weight.bin"
    for function, name, factor in (("a", "w", 1), ("b", "w", 2), ("b", "close", 3)):
        found = apple_read(weights, "fp16", constant(after, function, name).offset)
        np.testing.assert_array_equal(found, WEIGHT.ravel() * factor)


@pytest.mark.parametrize("count", [3, 12])
def test_one_reader_of_a_shared_op_gets_other_outliers(model, tmp_path, count):
    container = Container(model)
    function = container.program.functions["a"]
    own = function.unshare(function.producer("part_3"), "weight")
    function.constant(own, "mask").set((np.arange(128) < count).astype(np.uint8).reshape(16, 8))
    function.constant(own, "nonzero_data").set(lambda: np.full(count, 0.5, np.float16))
    after = saved(container, tmp_path)
    y = Evaluator(after.program).run("a", X)["y"][0]
    assert (y[32:48].sum(), y[48:].sum()) == (0, count / 2)
    assert (constant(after, "a", own.name, "nonzero_data").offset is None) == (count < 10)
    if after.is_package:
        reloaded = reload_with_coremltools(after.path).functions["a"].find_ops(own.name, own.kind)[0]
        assert reloaded.materialized_val_inference().sum() == count / 2


def test_compressed_text_alone_needs_every_blob(folder, tmp_path):
    path = tmp_path / "model.mil.xz"
    path.write_bytes(lzma.compress((folder / "model.mil").read_bytes()))
    with pytest.raises(InputError, match="is not a tensor of this model"):
        saved(Container(path), tmp_path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weights/weight.bin", lambda data: data[:-1], r"weight\.bin: is truncated.* ends at"),
        ("weights/weight.bin", lambda data: b"", r"weight\.bin: the file is empty"),
        ("weights/weight.bin", lambda data: b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        ("weights/weight.bin", lambda data: bytes(len(data)), "not a Core ML weight file"),
        ("model.mil", lambda data: data[: len(data) // 2], r"model\.mil: "),
        ("model.mil", lambda data: lzma.compress(data)[:-20], r"model\.mil: is truncated"),
        ("model.mil", lambda data: b"\x89PNG\xff", "not the text of an ML Program"),
        ("model.mil", lambda data: data, "m.mlmodelc: is a program of another architecture"),
    ],
)
def test_a_bad_compiled_model_is_named(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        samebits.load(folder)


def test_a_bad_package_is_named(package, tmp_path):
    copy = saved(Container(package), tmp_path)
    copy.file.write_bytes(copy.file.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"model\.mlmodel: .*truncated"):
        samebits.load(copy.path)
    manifest = {"rootModelIdentifier": "a", "itemInfoEntries": {"a": {"path": "../../model.mlmodel"}}}
    (copy.path / "Manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="leaves its folder"):
        samebits.load(copy.path)
