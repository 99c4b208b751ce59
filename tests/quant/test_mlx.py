import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samebits import InputError
from samebits.quant import MXFP4, NVFP4, MLXInt
from samebits.quant.format import Encoded, encode, same_bits
from samebits.targets.mlx import tensors
from tests.quant.test_ggml import hard_weights


@pytest.mark.parametrize(
    ("bits", "size", "dtype"),
    [
        (2, 32, "bfloat16"),
        (3, 64, "float16"),
        (4, 64, "bfloat16"),
        (4, 128, "float32"),
        (5, 64, "float32"),
        (6, 128, "float16"),
        (8, 64, "bfloat16"),
    ],
)
def test_codes_scales_and_values_are_those_of_mlx(bits, size, dtype):
    import mlx.core as mx

    format = MLXInt(bits=bits, group_size=size, dtype=dtype)
    w = hard_weights(2048).astype(jnp.dtype(dtype)).astype(np.float32)
    state = format.fit(w)
    encoded = Encoded(format, *jax.device_get((encode(format, w, state), state)))
    ours = dict(tensors.write("llama", "lm_head.weight", encoded))
    with mx.stream(mx.cpu):
        codes, *rest = mx.quantize(mx.array(w).astype(getattr(mx, dtype)), size, bits)
        scales, biases = (x.astype(mx.float32) for x in rest)
        values = np.array(mx.dequantize(codes, scales, biases, size, bits))
    assert same_bits(ours["lm_head.weight"], np.array(codes))
    assert same_bits(ours["lm_head.scales"].astype(np.float32), np.array(scales))
    assert same_bits(ours["lm_head.biases"].astype(np.float32), np.array(biases))
    assert same_bits(encoded.decode(), values)
    assert same_bits(jax.jit(format.apply)(w, state), values)
    assert format.size_in_bits(w.shape) == 8 * sum(x.nbytes for x in ours.values())


@pytest.mark.parametrize("format", [MXFP4(), NVFP4()], ids=str)
def test_four_bit_floats_are_those_of_mlx(format):
    import mlx.core as mx

    generator = np.random.default_rng(0)
    sizes = 2.0 ** generator.integers(-14, 13, (256, 1))
    ties = generator.integers(-24, 25, (256, 256)) / 4 * sizes
    ties[:, ::16] = 6 * sizes * generator.choice([1, 1 + 2.0**-23, 17 / 16, 19 / 16], (256, 1))
    w = np.vstack([ties, generator.normal(size=(256, 256)) * sizes, np.zeros((1, 256))]).astype(np.float32)
    state = format.fit(w)
    encoded = Encoded(format, *jax.device_get((encode(format, w, state), state)))
    ours, mode = dict(tensors.write("llama", "lm_head.weight", encoded)), str(format).lower()
    with mx.stream(mx.cpu):
        codes, scales = mx.quantize(mx.array(w), mode=mode)
        values = np.array(mx.dequantize(codes, scales, mode=mode, dtype=mx.float32))
    assert same_bits(ours["lm_head.scales"], np.array(scales))
    assert same_bits(ours["lm_head.weight"], np.array(codes))
    assert same_bits(jax.jit(format.apply)(w, state), values)
    assert format.size_in_bits(w.shape) == 8 * sum(x.nbytes for x in ours.values())


def test_a_width_that_mlx_lacks_is_refused():
    with pytest.raises(InputError, match="bits is 7; MLX takes 2, 3, 4, 5, 6, 8"):
        MLXInt(bits=7)
