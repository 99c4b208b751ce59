"""`StaticInt` and `ChannelInt` against the vendors' own operators, and the gradients of a range."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from samebits import InputError
from samebits.quant import ChannelInt, StaticInt
from samebits.quant.format import encode, same_bits
from samebits.targets.onnx import qdq
from samebits.targets.openvino import fake_quantize
from samebits.targets.openvino.runtime import EXACT_SETTINGS


def cases(format, count):
    """States, each with values at every tie and on both sides of it, and with some out of range."""
    generator = np.random.default_rng(0)
    for number in range(count):
        low, high = np.float32(generator.lognormal(0, 2, 2) * [-(number % 4 > 0), 1])
        state = jax.tree.map(np.asarray, format.covering(low, high))
        state["scale"] = np.float32(0.125) if number == 1 else state["scale"]
        codes = np.linspace(format.code_range[0] - 3, format.code_range[1] + 3, 262).round()
        ties = np.float32((codes + 0.5 - state["zero_point"]) * state["scale"])
        near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        yield state, np.concatenate([ties, *near, np.float32(generator.uniform(2 * low, 2 * high, 1000))])


def rounded(format, x, state):
    codes = jax.jit(format.encode)(x, state)
    value = np.asarray(jax.jit(format.apply)(x, state))
    assert same_bits(value, np.asarray(format.decode(codes, state)))
    return np.asarray(codes), value


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [4, 8, 16])
def test_it_equals_quantize_linear(bits, symmetric):
    format = StaticInt(bits=bits, symmetric=symmetric)
    for state, x in cases(format, 8):
        grid = [numpy_helper.from_array(y, name) for name, y in qdq.site_arrays(format, state).items()]
        nodes = [
            helper.make_node("QuantizeLinear", ["x", "scale", "zero_point"], ["q"]),
            helper.make_node("DequantizeLinear", ["q", "scale", "zero_point"], ["y"]),
        ]
        ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [None])] for name in "xy")
        graph = helper.make_graph(nodes, "pair", *ends, grid)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
        (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
        assert same_bits(rounded(format, x, state)[1], expected)


@pytest.mark.parametrize("symmetric", [False, True])
def test_it_equals_fake_quantize(symmetric):
    import openvino as ov
    from openvino import opset13 as ops

    format = StaticInt(runtime="openvino", symmetric=symmetric)
    for state, x in cases(format, 24):
        ends = list(fake_quantize.site_arrays(format, state).values())
        given = ops.parameter([1, 1, len(x)], np.float32)
        graph = ov.Model([ops.fake_quantize(given, *ends, *ends, 256)], [given])
        expected = ov.Core().compile_model(graph, "CPU", EXACT_SETTINGS)(x[None, None])[0].ravel()
        np.testing.assert_array_equal(rounded(format, x, state)[1], expected)


@pytest.mark.parametrize("symmetric", [False, True])
def test_it_equals_core_mls_quantize(symmetric):
    from coremltools import target
    from coremltools.converters.mil import Builder as mb
    from coremltools.converters.mil.mil import Function

    format = StaticInt(runtime="coreml", symmetric=symmetric)
    for state, x in cases(format, 8):
        grid = {
            "scale": np.float16(state["scale"]),
            "zero_point": format.code_dtype.type(state["zero_point"]),
        }
        with Function({}, opset_version=target.iOS18):
            codes = mb.quantize(input=np.float16(x), output_dtype=format.code_dtype.name, **grid)
            expected = mb.dequantize(input=codes, **grid).op.materialized_val_inference()
        ours = rounded(format, x, state)
        np.testing.assert_array_equal(ours[0], codes.val)
        np.testing.assert_array_equal(ours[1], expected)


@pytest.mark.parametrize("format", [ChannelInt(), ChannelInt(reduce_range=True), ChannelInt(bits=4)], ids=str)
def test_weights_equal_onnx_runtimes_quantizer(format):
    from onnxruntime.quantization.quant_utils import quantize_data

    w = np.random.default_rng(0).normal(size=(6, 200)).astype(np.float32)
    kind = TensorProto.INT8 if format.bits == 8 else TensorProto.INT4
    state = format.fit(jnp.asarray(w))
    for row, codes, scale in zip(w, np.asarray(encode(format, w, state)), state["scale"], strict=True):
        zero_point, their_scale, theirs = quantize_data(row, kind, True, format.reduce_range)
        assert zero_point == 0 and their_scale == scale
        np.testing.assert_array_equal(codes, theirs.astype(np.int8))


def test_the_gradients_are_those_of_pytorchs_learnable_fake_quantizer():
    import torch

    x, weights = np.random.default_rng(0).normal(0, 2, (2, 500)).astype(np.float32)
    state = {"scale": np.float32(0.25), "zero_point": np.float32(5)}
    theirs = [torch.tensor(np.atleast_1d(y), requires_grad=True) for y in (x, *state.values())]
    (torch._fake_quantize_learnable_per_tensor_affine(*theirs, 0, 15, 1.0) @ torch.tensor(weights)).backward()
    of_x, of_state = jax.grad(lambda x, state: StaticInt(bits=4).apply(x, state) @ weights, (0, 1))(x, state)
    for ours, wanted in zip((of_x, *of_state.values()), theirs, strict=True):
        np.testing.assert_allclose(ours, wanted.grad.squeeze(), rtol=1e-4)  # Sums in another order.


def test_a_width_that_the_runtime_lacks_is_refused():
    with pytest.raises(InputError, match="coreml rounds activations to 8"):
        StaticInt(bits=16, runtime="coreml")
