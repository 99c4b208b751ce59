import jax
import numpy as np
import pytest

from samebits.quant import CoreMLInt


def weights(bits):
    """Random rows of many sizes, rows of exact ties, and zero, constant and subnormal ones."""
    rng, most = np.random.default_rng(bits), 2 ** (bits - 1) - 1
    w = rng.standard_normal((1024, 512)) * 10 ** rng.uniform(-3, 1, (1024, 1))
    w[:128] = rng.integers(-2 * most, 2 * most + 1, (128, 512)) / 128
    w[:128, ::16] = most / 64
    w[128], w[129], w[130] = 0, 0.37, -0.37
    w[131:135] = rng.standard_normal((4, 512)) * 10.0 ** -np.arange(4, 8)[:, None]
    return w.astype(np.float32)


@pytest.mark.parametrize("block_size", [None, 16, 32])
@pytest.mark.parametrize("bits", [4, 8])
def test_codes_scales_and_values_are_those_of_coremltools(bits, block_size):
    import coremltools.optimize.coreml as cto
    from coremltools.converters.mil.mil.ops.defs.iOS18 import constexpr_blockwise_shift_scale

    w, format = weights(bits), CoreMLInt(bits=bits, block_size=block_size)
    with np.errstate(all="ignore"):
        theirs = cto._quantization_passes.linear_quantize_weights.blockwise_compress(
            w.astype(np.float16), bits, "LINEAR_SYMMETRIC", True, [1, block_size or 0]
        )
    state = jax.jit(format.fit)(w)
    codes, values = jax.jit(lambda w: (format.encode(w, state), format.apply(w, state)))(w)
    np.testing.assert_array_equal(state["scale"], theirs.scale.astype(np.float32))
    np.testing.assert_array_equal(codes, theirs.data)
    np.testing.assert_array_equal(
        values, constexpr_blockwise_shift_scale.decompress(theirs.data, theirs.scale, theirs.offset)
    )
