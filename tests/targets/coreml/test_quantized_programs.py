"""Integers and palettes in the hybrid's own program, and traced packages in coremltools."""

import numpy as np
import pytest

import samebits
from samebits.layers.slots import slots
from samebits.targets.coreml import target
from tests.targets.coreml.mil_programs import compiled, contents, reload_with_coremltools
from tests.targets.coreml.test_hybrid_programs import DATA, export, failures, hybrid
from tests.targets.test_pairs import EXAMPLE, tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    out = tmp_path_factory.mktemp("hybrid") / "lm.mlpackage"
    return export(hybrid(hidden_size=64), out, lengths=[7], data=DATA)


@pytest.mark.parametrize(
    ("recipe", "suffix"),
    [("coreml-int4", ".mlpackage"), ("coreml-int8", ".mlmodelc"), ("coreml-palette4", ".mlmodelc")],
)
def test_a_float16_program_takes_codes_and_gives_them_back(recipe, suffix, package, tmp_path):
    like = package if suffix == ".mlpackage" else compiled(package, tmp_path / "like.mlmodelc")
    model = hybrid(1, recipe, hidden_size=64)
    out = export(model, tmp_path / f"a{suffix}", like=like)
    assert not failures(out, model)
    sizes = [next(folder.rglob("weight.bin")).stat().st_size for folder in (out, like)]
    assert sizes[0] < 0.75 * sizes[1]
    again = samebits.load(out)
    assert [slot.format for slot in slots(again).values()] == [slot.format for slot in slots(model).values()]
    assert contents(export(again, tmp_path / f"b{suffix}", like=out)) == contents(out)
    assert not failures(export(half := hybrid(2, hidden_size=64), tmp_path / f"c{suffix}", like=out), half)
    if suffix == ".mlpackage":
        reload_with_coremltools(out)


def test_a_program_that_coremltools_quantized_has_the_codes_of_our_recipe(package, tmp_path):
    import coremltools as ct
    import coremltools.optimize.coreml as cto
    from coremltools.converters.mil.mil.passes.pass_registry import PASS_REGISTRY

    program = reload_with_coremltools(package)
    config = cto.OptimizationConfig(cto.OpLinearQuantizerConfig(weight_threshold=0))
    quantizer = type(PASS_REGISTRY["compression::linear_quantize_weights"])(config)
    quantizer.apply(program)
    assert ct.target.iOS18 == program.functions["n7"].opset_version
    (op,) = (
        op
        for op in program.functions["n7"].operations
        if op.name.startswith("layers_1_down_weight") and op.op_type != "const"
    )
    model = samebits.load(package)
    samebits.quantize(model, "coreml-int8")
    np.testing.assert_array_equal(slots(model)["layers.1.mlp.down_proj.weight"].encoded().codes, op.data.val)


@pytest.mark.parametrize("name", ["deltanet", "whisper", "own"])
def test_coremltools_checks_every_op_of_a_traced_package(name, tmp_path):
    options = {"deltanet": {"lengths": [5]}, "whisper": {}, "own": {"example": EXAMPLE}}[name]
    program = reload_with_coremltools(export(tiny(name, "coreml"), tmp_path / "a.mlpackage", **options))
    program.validate(check_essential_scope=False)
    kinds = {op.op_type for function in program.functions.values() for op in function.operations}
    assert "constexpr_blockwise_shift_scale" in kinds
    assert ("coreml_update_state" in kinds or "write_state" in kinds) == (name == "deltanet")
    if name == "deltanet":
        writes = [op for op in program.functions["decode"].operations if op.op_type == "coreml_update_state"]
        shapes = {op.state.name: op.value.shape for op in writes}
        assert shapes["conv_0"] == (1, 3, 64)
        assert "transpose" not in {op.value.op.op_type for op in writes}


def test_weights_past_the_neural_engines_limit_get_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(target, "_NEURAL_ENGINE_BYTES", 100)
    export(tiny("own", "coreml"), tmp_path / "a.mlpackage", example=EXAMPLE)
    assert "the Neural Engine takes 1 GB" in caplog.text
