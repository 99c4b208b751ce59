"""Every kind of Flax layer in a user's own model, from quantizing to the runtime."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import samebits
from samebits import InputError, Recipe, Rule
from samebits.quant import BFloat16, NNCFInt, ORTInt, Palette
from samebits.targets.base import relative_l2
from tests.api.test_report import Page
from tests.flax_models import MODELS, WIDTH, Block, Net, called, inputs, linear, same_everywhere, stack

X = inputs(4)
INT4 = Recipe([("*", NNCFInt(bits=4))])
STORED = Path(__file__).parent / "stored_attention"


def loss(model, batch):
    return optax.squared_error(model(batch["x"]), batch["x"][..., :8]).mean()


@pytest.mark.parametrize("name", MODELS)
def test_every_kernel_is_quantized_and_every_parameter_counted(name):
    model = MODELS[name](0)
    count = sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
    assert samebits.inspect(model).parameters == count
    expected = MODELS[name](0)(X)
    samebits.quantize(model, "none")
    np.testing.assert_allclose(model(X), expected, atol=1e-5)
    samebits.quantize(model, Recipe([("*", NNCFInt(bits=8))]))
    summary = samebits.inspect(model)
    assert summary.parameters == count
    assert all(bool(x.format == NNCFInt(bits=8)) == x.path.endswith("kernel") for x in summary.weights)
    assert 1e-4 < relative_l2(model(X), expected) < 3e-2


def test_each_output_channel_of_each_layer_has_its_own_scale():
    model, plain = MODELS["scan"](0), MODELS["scan"](0)
    samebits.quantize(model, INT4)
    for name, outputs in (("query", (1, 2)), ("out", (2,))):
        ours, theirs = (getattr(x.layer.attention, name).kernel[...] for x in (model, plain))
        for found, kernel in zip(ours, theirs, strict=True):
            rows, wanted = (
                np.moveaxis(x, outputs, range(len(outputs))).reshape(WIDTH, -1) for x in (kernel, found)
            )
            np.testing.assert_array_equal(NNCFInt().apply(rows, NNCFInt().fit(rows)), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("to", ["onnx", "openvino", "coreml"])
@pytest.mark.parametrize("name", MODELS)
def test_it_runs_in_the_runtime_and_comes_back(name, to, tmp_path):
    samebits.quantize(model := MODELS[name](0), f"{to}-int8")
    out = samebits.export(model, tmp_path / f"out{'.mlpackage' * (to == 'coreml')}", example=X)
    assert (result := samebits.verify(out, against=model)), result
    assert np.array_equal(samebits.load(out, into=MODELS[name](1))(X), model(X))


def test_a_stack_runs_in_onnx_runtimes_own_kernel_with_rounded_inputs(tmp_path):
    import onnx
    import onnxruntime

    samebits.quantize(model := MODELS["scan"](0), "onnx-int4")
    weights_alone = model(X)
    samebits.quantize(model, "onnx-int4-level4")
    out = samebits.export(model, tmp_path / "out", example=X)
    products = [node for node in onnx.load(out / "model.onnx").graph.node if node.op_type == "MatMulNBits"]
    assert [onnx.helper.get_node_attr_value(node, "accuracy_level") for node in products] == [4] * 16
    (found,) = onnxruntime.InferenceSession(out / "model.onnx").run(None, {"x": X})
    # A code that flips at a tie would move its whole example.
    assert min(map(relative_l2, found, model(X))) < 1e-5 < 1e-3 < relative_l2(found, weights_alone)
    assert samebits.verify(out, against=model)
    samebits.quantize(experts := MODELS["experts"](0), "onnx-int4-level4")
    with pytest.raises(InputError, match="cannot round its inputs"):
        samebits.export(experts, tmp_path / "experts", example=X)


def test_a_float_model_that_was_never_quantized_comes_back_from_its_export(tmp_path):
    out = samebits.export(model := MODELS["attention"](0), tmp_path / "out", "onnx", example=X)
    assert samebits.verify(out, against=model) and isinstance(model.head.kernel, nnx.Param)
    assert np.array_equal(samebits.load(out, into=MODELS["attention"](1))(X), model(X))


def test_sites_round_a_layers_input_and_output_until_the_recipe_changes():
    model, plain = linear(nnx.Rngs(0)), linear(nnx.Rngs(0))
    samebits.quantize(model, Recipe(activations=[("*", BFloat16())]))
    rounded = lambda x: jnp.asarray(x).astype(jnp.bfloat16).astype(jnp.float32)  # noqa: E731
    assert np.array_equal(model(X), rounded(plain(rounded(X))))
    samebits.quantize(model, "none")
    assert np.array_equal(model(X), plain(X)) and type(model) is nnx.Linear


@pytest.mark.slow
@pytest.mark.parametrize(("name", "guided"), [("attention", False), ("einsum", True), ("scan", True)])
def test_calibration_reaches_the_layer(name, guided):
    model, plain, unseen = MODELS[name](0), MODELS[name](0), inputs(32, seed=1)
    samebits.quantize(model, Recipe([("layer", NNCFInt(bits=4))]))
    before = relative_l2(model(unseen), plain(unseen))
    samebits.calibrate(model, [inputs(128)], guided=guided)
    assert relative_l2(model(unseen), plain(unseen)) < 0.6 * before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gru", "ensemble", "transposed", "weight norm"])
def test_calibration_does_no_harm_where_it_cannot_see_a_product(name):
    model, plain, unseen = MODELS[name](0), MODELS[name](0), inputs(32, seed=1)
    samebits.quantize(model, INT4)
    before = relative_l2(model(unseen), plain(unseen))
    samebits.calibrate(model, [inputs(128)], guided=True)
    assert relative_l2(model(unseen), plain(unseen)) < before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "format"),
    [("scan", ORTInt(block_size=16)), ("ensemble", Palette(bits=4)), ("weight norm", NNCFInt())],
)
def test_a_run_learns_loads_and_has_a_report(name, format, tmp_path):
    model, rows, run = MODELS[name](0), [{"x": x} for x in inputs(32)], tmp_path / "run"
    settings = {"recipe": Recipe([("*", format)]), "optimizer": optax.adam(3e-3), "calibrate": True}
    trained = samebits.finetune(model=model, data=rows, loss=loss, out=run, steps=40, **settings)
    assert np.array_equal(samebits.load(run, into=MODELS[name](1))(X), trained(X))
    unseen = [{"x": x} for x in inputs(8, seed=1)]
    page = Page(samebits.report(run, unseen, model=model, loss=loss))
    assert list(page.scores) == ["float", "rounded", "calibrated", "trained"]
    assert page.scores["trained"]["own_loss"] == pytest.approx(
        float(loss(trained, {"x": inputs(8, seed=1)})), rel=1e-4
    )
    assert page.scores["trained"]["own_loss"] < 0.5 * page.scores["float"]["own_loss"]
    with pytest.raises(InputError, match="report with model="):
        samebits.report(run)


def test_a_recipe_that_cannot_reach_a_kernel_is_refused():
    model = Net(called, nnx.SpectralNorm(linear(nnx.Rngs(0)), rngs=nnx.Rngs(0)))
    with pytest.raises(InputError, match=r"layer_instance\.kernel is rewritten at each call"):
        samebits.quantize(model, INT4)
    samebits.quantize(model, Recipe([("head", NNCFInt())]))
    assert np.isfinite(model(X)).all()
    with pytest.raises(InputError, match="stacked layers cannot be rounded stochastically"):
        samebits.quantize(stack(Block, 0), Recipe([Rule("*", samebits.quant.parse_format("XP[8,+4](CSS)"))]))


def test_what_version_2_stored_with_float_attention_opens_and_resumes(tmp_path):
    expected = np.load(STORED / "outputs.npy")
    for name in ("run", "export"):
        model = samebits.load(STORED / name, into=MODELS["attention"](1))
        np.testing.assert_allclose(model(X), expected, atol=1e-5)
    samebits.save(model, tmp_path / "saved")
    out = samebits.export(
        model := samebits.load(tmp_path / "saved", into=MODELS["attention"](2)), tmp_path / "out", example=X
    )
    assert samebits.verify(out, against=model) and samebits.verify(STORED / "export", against=model)
    samebits.quantize(model, "onnx-int4")
    assert sum(x.format is not None for x in samebits.inspect(model).weights) == 5

    run, rows = (
        shutil.copytree(STORED / "run", tmp_path / "run"),
        [{"x": x} for x in np.arange(8 * 6 * WIDTH).reshape(8, 6, -1) % 7 / 4],
    )
    resumed = samebits.finetune(
        model=same_everywhere(MODELS["attention"](0)),
        recipe="onnx-int4",
        data=rows,
        loss=loss,
        out=run,
        steps=3,
    )
    assert 0 < relative_l2(resumed(X), expected) < 0.1
