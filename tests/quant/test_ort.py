import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx import numpy_helper

from samebits.errors import InputError
from samebits.quant.format import Encoded
from samebits.quant.ort import ORTActivations, ORTGatherInt, ORTInt
from samebits.targets.base import relative_l2
from samebits.targets.onnx import nbits
from tests.targets.onnx import vendor

BLOCKS = (16, 32, 64, 128, 256)
DTYPES = ("float32", "float16")


@functools.cache
def weights(bits, width=1024):
    """`[1056, width]`: random, on the float16 and bfloat16 grids, exact halves, and blocks of every kind."""
    rng = np.random.default_rng(bits)
    w = (rng.standard_normal((1056, width)) * 10 ** rng.uniform(-3, 0, (1056, 1))).astype(np.float32)
    w[256:512] = w[256:512].astype(np.float16)
    w[512:768] = w[512:768].astype(jnp.bfloat16)
    # Each block spans a whole number of steps, with the values between them on the half steps.
    half = 2 ** (bits - 1)
    halves = rng.integers(-2 * half, 2 * half - 1, (256, width)) / 2
    halves[:, 0::16], halves[:, 1::16] = -half, half - 1
    w[768:1024] = halves * np.where(np.arange(256) % 2, 2.0**-6, rng.uniform(0.01, 0.1, 256))[:, None]
    w[1024], w[1025], w[1026], w[1027] = 0.0, -0.0, 0.37, -0.37
    w[1028], w[1029] = np.abs(w[0]), -np.abs(w[1])
    w[1030] = np.where(np.arange(width) % 2, 0.25, -0.25)
    w[1031:1040] = rng.standard_normal((9, width)) * 10.0 ** -np.arange(4, 13)[:, None]
    return w


def assert_equals_vendor(format, op, w):
    @jax.jit
    def quantize(w):
        state = format.fit(w)
        return format.encode(w, state), state, format.apply(w, state)

    codes, state, trained = jax.tree.map(np.asarray, quantize(w))
    options = {"bits": format.bits, "block_size": format.block_size, "symmetric": format.symmetric}
    with np.errstate(all="ignore"):
        model = vendor.quantize_one(op, w.astype(format.scale_dtype), **options)
    by_name = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    theirs = [by_name[name] for name in model.graph.node[0].input if name != "x"]
    ours = nbits.to_arrays(Encoded(format, codes, state), four_bit_types=op == "Gather")
    for (part, found), expected in zip(ours.items(), theirs, strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), part
        assert np.count_nonzero(found.view(np.uint8) != expected.view(np.uint8)) == 0, part
    read = nbits.from_arrays(dict(zip(ours, theirs, strict=True)), format, w.shape)
    np.testing.assert_array_equal(read.codes, codes)
    return model, trained


def matmul_formats():
    """All sixty. The fast tests take each rule set once, with the block sizes in turn."""
    for number, (bits, symmetric, dtype) in enumerate(itertools.product((2, 4, 8), (False, True), DTYPES)):
        for block in BLOCKS:
            format = ORTInt(bits=bits, block_size=block, symmetric=symmetric, scale_dtype=dtype)
            marks = () if block == BLOCKS[number % 5] else pytest.mark.slow
            yield pytest.param(format, id=str(format), marks=marks)


@pytest.mark.parametrize("format", list(matmul_formats()))
def test_a_million_codes_equal_those_of_onnx_runtime(format):
    assert_equals_vendor(format, "MatMul", weights(format.bits))


@pytest.mark.parametrize(
    ("block", "symmetric", "dtype"),
    [(32, False, "float32"), (128, True, "float32"), (64, False, "float16"), (16, True, "float16")],
)
def test_a_million_embedding_codes_equal_those_of_onnx_runtime(block, symmetric, dtype):
    format = ORTGatherInt(block_size=block, symmetric=symmetric, scale_dtype=dtype)
    model, trained = assert_equals_vendor(format, "Gather", weights(4, 1001))
    (rows,) = vendor.session(model).run(None, {"x": np.arange(len(trained))})
    np.testing.assert_array_equal(rows, trained.astype(dtype))


@pytest.mark.parametrize(
    ("bits", "width", "symmetric"),
    [
        (4, 201, False),
        (4, 65, True),
        (4, 33, False),
        (2, 129, False),
        (4, 1, False),
        (2, 70, False),
        (2, 67, True),
        (2, 3, False),
        (8, 75, False),
    ],
)
def test_rows_that_the_block_does_not_divide(bits, width, symmetric):
    format = ORTInt(bits=bits, block_size=32, symmetric=symmetric)
    w = weights(bits)[::33, :width].copy()
    model, trained = assert_equals_vendor(format, "MatMul", w)
    (product,) = vendor.session(model).run(None, {"x": np.eye(width, dtype=np.float32)})
    np.testing.assert_array_equal(product.T, trained)
    stored = sum(8 * len(tensor.raw_data) for tensor in model.graph.initializer)
    assert format.size_in_bits(w.shape) == stored


@pytest.mark.parametrize(
    ("bits", "block", "width"), [(4, 64, 512), (4, 32, 200), (8, 128, 256), (2, 32, 256)]
)
def test_int8_activations_are_those_of_accuracy_level_4(bits, block, width):
    rng = np.random.default_rng(0)
    w, x = rng.standard_normal((48, width), np.float32), rng.standard_normal((3, 11, width), np.float32)
    x[0, 0] = 0
    model = vendor.quantize_one("MatMul", w, bits=bits, block_size=block, accuracy_level=4)
    (expected,) = vendor.session(model).run(None, {"x": x.reshape(-1, width)})
    matrix, site = ORTInt(bits=bits, block_size=block), ORTActivations(block_size=block)
    decoded, rounded = jax.jit(lambda w, x: (matrix.apply(w, matrix.fit(w)), site.apply(x, site.fit(x))))(
        w, x
    )
    decoded = np.asarray(decoded).T
    assert relative_l2(np.reshape(rounded, (-1, width)) @ decoded, expected) < 1e-6
    assert relative_l2(x.reshape(-1, width) @ decoded, expected) > 1e-3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ORTInt(bits=3), "bits is 3; ORTInt takes 2, 4, 8"),
        (lambda: ORTInt(block_size=48), "block_size is 48"),
        (lambda: ORTInt(scale_dtype="bfloat16"), "scale_dtype is 'bfloat16'"),
        (lambda: ORTGatherInt(bits=8), "bits is 8; ORTGatherInt takes 4"),
        (lambda: ORTActivations(block_size=8), "block_size is 8"),
        (lambda: ORTInt().check((8, 8, 3)), "quantizes matrices"),
    ],
)
def test_settings_that_onnx_runtime_lacks_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
