"""Users' own models: JAX's operations in each runtime, and refusals that name the line."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import samebits
from samebits import InputError
from samebits.targets.openvino.runtime import Compiled
from tests.decoders import decoder

X = np.random.default_rng(0).normal(size=(2, 6, 8)).astype(np.float32)
RECIPES = {"openvino": "openvino-int8", "onnx": "onnx-int8", "coreml": "coreml-int8"}


class Then(nnx.Module):
    def __init__(self, function):
        self.linear, self.function = nnx.Linear(8, 8, rngs=nnx.Rngs(0)), function

    def __call__(self, x):
        return self.function(self.linear(x))


def exported(function, to, folder):
    samebits.quantize(model := Then(function), RECIPES[to])
    return model, samebits.export(model, folder / f"out{'.mlpackage' * (to == 'coreml')}", example=X)


def glue(x):
    best, steps = x.argmax(-1), jnp.arange(-3, 5)
    return {
        "activations": nnx.silu(x) + nnx.elu(x) + nnx.leaky_relu(x) + nnx.softplus(x) + jnp.tanh(x),
        "waves": jnp.sin(x) * jnp.cos(x) + jax.scipy.special.erf(x) + jnp.log1p(x**2) + jnp.abs(x) ** 1.5,
        "rounding": jnp.round(3 * x) + jnp.floor(x) - jnp.ceil(x) + jnp.sign(x) + jnp.clip(x, -0.5, 0.5),
        "integers": (best[..., None] - 4) // 3 + (best[..., None] + steps) % 3,
        "logic": jnp.where((x > 0) & ~(x >= 1) | (x < -1), x, -x) + (x > 1).any(-1, keepdims=True),
        "reductions": x.max(1) - x.min(1) + x.var(1) + x.prod(1) + jax.nn.logsumexp(x, 1) + x.argmin(1),
        "sums": x.cumsum(1) + lax.cumsum(x, 2, reverse=True),
        "moves": jnp.roll(x, 2, 1)[:, ::-1] + jnp.tile(x[:, :3], (1, 2, 1)) + jnp.repeat(x[:, ::2], 2, 1),
        "pads": jnp.pad(x, ((0, 0), (1, 2), (0, 1)), constant_values=2)
        + jnp.pad(x, ((0, 0), (2, 1), (1, 0)), "edge"),
        "picks": jnp.take_along_axis(x, best[..., None], -1)
        + x[:, [5, 0, 0, 2, 1, 3]]
        + nnx.one_hot(best, 8),
        "window": lax.dynamic_slice_in_dim(x, best[0, 0], 3, axis=2),
        "products": jnp.einsum("bti,bsi->bts", x, x) @ nnx.softmax(x, axis=1) + jnp.tril(x),
        "pools": nnx.avg_pool(x, (3,), (2,), "SAME") + nnx.max_pool(x, (2,), (2,)),
        "loop": lax.scan(lambda total, row: (total / 2 + row, total), x[:, 0], x.swapaxes(0, 1))[0],
        "token": jnp.concatenate([jnp.tile(x[:1, :1], (x.shape[0], 1, 1)), x], 1),
        "largest": lax.top_k(x, 3)[0] + lax.top_k(jnp.floor(x), 3)[1],
        "set": x.at[:, 1:3].set(0).at[:, 4, ::2].set(x[:, 0, :4]) + x.at[:, best[0, :2] + 3].mul(2),
        "add": x.at[jnp.arange(x.shape[0])[:, None], best % 3].add(x) + x.at[:, jnp.array([5, 6])].max(0.5),
        "update": lax.dynamic_update_slice_in_dim(x, -x[..., :3], best[0, 0], axis=2),
        "floors": (4 * x) // 1.5,
        "gaps": lax.pad(x, 1.0, [(0, 0, 0), (-1, 2, 1), (1, -2, 0)]),
        "parts": jnp.stack(jnp.split(x, 2, -1)[::-1], 1),
    }


@pytest.mark.parametrize("to", RECIPES)
def test_jax_operations_give_the_same_in_the_runtime(to, tmp_path):
    model, out = exported(glue, to, tmp_path)
    judged = [check for check in samebits.verify(out, against=model).checks if check.passed is not None]
    assert len(judged) >= 3 and all(check.passed for check in judged), judged
    model.function = lambda x: glue(x) | {"sums": x.cumsum(1)}
    assert not samebits.verify(out, against=model)


@pytest.mark.parametrize("to", RECIPES)
def test_an_unknown_operation_is_refused_with_its_line(to, tmp_path):
    def sorts(x):
        return jnp.sort(x)

    line = sorts.__code__.co_firstlineno + 1
    with pytest.raises(InputError, match=rf"test_own_models\.py:{line}.*the operation sort cannot be"):
        exported(sorts, to, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_the_documented_call_runs_another_batch_size(tmp_path):
    import onnxruntime

    model, out = exported(nnx.relu, "onnx", tmp_path)
    batch = np.concatenate([X, X[:1] + 1])
    (found,) = onnxruntime.InferenceSession(out / "model.onnx").run(["output"], {"x": batch})
    np.testing.assert_allclose(found, model(batch), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give example="),
        ({"example": "x"}, "example has to be an array"),
        ({"example": X[..., :5]}, "cannot be called with"),
        ({"example": (X, X)}, "cannot be called with"),
        ({"example": X, "to": "openvino"}, "linear.kernel: the openvino target cannot hold it as"),
        ({"example": X, "to": "dmx"}, "takes gpt2 models, not Then"),
    ],
)
def test_a_wrong_request_is_named(options, message, tmp_path):
    samebits.quantize(model := Then(nnx.relu), "onnx-int4")
    with pytest.raises(InputError, match=message):
        samebits.export(model, tmp_path / "out", **options)


@pytest.mark.parametrize(
    "function", [lambda x: x if x.sum() > 0 else -x, lambda x: x[x > 0], lambda x: np.tanh(x)]
)
def test_python_that_needs_the_values_is_refused_with_its_line(function, tmp_path):
    with pytest.raises(InputError, match=r"test_own_models\.py:\d+"):
        exported(function, "onnx", tmp_path)


class Hashed(nnx.Module):
    def __init__(self, function):
        self.table, self.function = nnx.Embed(97, 8, rngs=nnx.Rngs(0)), function

    def __call__(self, ids):
        return self.function(ids), self.table(ids % 97)


def test_integers_above_float32s_range_are_exact_in_openvino(tmp_path):
    def arithmetic(ids):
        a, b = ids[:, 1:] * 31 + ids[:, :-1] * 1009, 2 * (ids[:, :-1] % 1000) * ids[:, 1:] + 1
        return a % 97, a // 7, a // b, a % b, a == a + 1, a < a + 1, a >= b, -a, abs(a), a % (2**30 + 1)

    ids = np.random.default_rng(0).integers(-(2**31) + 1, 2**31, (64, 40)).astype(np.int32)
    samebits.quantize(model := Hashed(arithmetic), "openvino-int8")
    out = samebits.export(model, tmp_path / "out", example=np.zeros((1, 40), np.int32))
    found = Compiled(out / "openvino_model.xml")({"ids": ids})
    for number, expected in enumerate(arithmetic(jnp.asarray(ids))):
        np.testing.assert_array_equal(found[f"output_0_{number}"], expected, str(number))


def test_a_sum_that_openvino_would_round_is_refused(tmp_path):
    model, ids = Hashed(lambda ids: (ids * 1009).sum(1)), np.arange(8, dtype=np.int32)[None]
    assert samebits.verify(samebits.export(model, tmp_path / "small", example=ids), against=model)
    with pytest.raises(InputError, match=r"test_own_models\.py:\d+.*reduce of integers in float32"):
        samebits.export(model, tmp_path / "large", example=ids * 1000)


def test_verify_runs_the_examples_range_and_an_example_that_is_given(tmp_path):
    model, ids = Hashed(lambda ids: ids * 1.0), np.array([[0, 40, 90]], np.int32)
    out = samebits.export(model, tmp_path / "out", to="onnx", example=ids)
    assert samebits.verify(out, against=model, example=ids + 100)
    model.function = lambda ids: jnp.minimum(ids, 90) * 1.0
    assert samebits.verify(out, against=model) and not samebits.verify(out, against=model, example=ids + 100)
    model.function = lambda ids: jnp.minimum(ids, 1) * 1.0
    assert not samebits.verify(out, against=model)


class Images(nnx.Module):
    def __init__(self):
        self.conv, self.norm = nnx.Conv(3, 8, (3, 3), rngs=nnx.Rngs(0)), nnx.LayerNorm(8, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(8, 4, rngs=nnx.Rngs(0))

    def __call__(self, image):
        return self.head(self.norm(self.conv(image / 127.5 - 1)).mean((1, 2)))


@pytest.mark.parametrize("to", RECIPES)
def test_a_model_of_uint8_images_passes(to, tmp_path):
    samebits.quantize(model := Images(), RECIPES[to])
    image = np.random.default_rng(0).integers(256, size=(1, 8, 8, 3), dtype=np.uint8)
    out = samebits.export(model, tmp_path / f"out{'.mlpackage' * (to == 'coreml')}", example=image)
    assert (result := samebits.verify(out, against=model)), result


@pytest.mark.parametrize("to", RECIPES)
def test_a_format_that_the_target_lacks_is_written_decoded_on_request(to, tmp_path):
    model, out = nnx.Linear(32, 8, rngs=nnx.Rngs(0)), tmp_path / f"out{'.mlpackage' * (to == 'coreml')}"
    samebits.quantize(model, samebits.Recipe([("*", samebits.quant.MXFP4())]))
    with pytest.raises(InputError, match="MXFP4"):
        samebits.export(model, out, to, example=np.ones((1, 32)))
    samebits.export(model, out, to, example=np.ones((1, 32)), decoded=True)
    assert samebits.verify(out, against=model)
    assert samebits.inspect(model).weights[0].format == samebits.quant.MXFP4()
    assert np.array_equal(
        samebits.load(out, into=nnx.Linear(32, 8, rngs=nnx.Rngs(1))).kernel[...], model.kernel[...]
    )


@pytest.mark.slow
@pytest.mark.parametrize("to", ["onnx", "openvino"])
def test_a_built_in_family_is_written_decoded_too(to, tmp_path):
    model = decoder("llama", "mlx-nvfp4")
    assert samebits.verify(samebits.export(model, tmp_path / "out", to, decoded=True), against=model)
