"""llama.cpp's formats against the `gguf` package. tests/targets/test_gguf.py has llama.cpp itself."""

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samebits import InputError
from samebits.quant import Q4_1, Q4_K, ggml
from samebits.quant.format import Encoded, encode, same_bits
from samebits.targets.gguf import blocks


def hard_weights(rows=64):
    """With ties, equal extremes of both signs, zeros, and scales that are subnormal in float16."""
    generator = np.random.default_rng(0)
    w = generator.standard_t(5, (rows, 256)).astype(np.float32) * 0.05
    w[0], w[1], w[2] = 0, 0.3, w[2] * 1e-4
    w[3], w[4] = generator.integers(-16, 17, 256) / 16, generator.integers(-254, 255, 256) / 256
    w[5:20] = w[5:20].astype(jnp.bfloat16)
    return w


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_plain_rounding_gives_the_vendors_bytes(name):
    format, w = ggml.TYPES[name], hard_weights(4096)
    state = format.fit(w)
    ours = blocks.pack(format, Encoded(format, *jax.device_get((encode(format, w, state), state))))
    np.testing.assert_array_equal(ours, gguf.quantize(w, gguf.GGMLQuantizationType[name]))


@pytest.mark.parametrize("name", ggml.TYPES)
def test_any_bytes_decode_as_the_vendors_do_and_are_packed_again(name):
    format, kind = ggml.TYPES[name], gguf.GGMLQuantizationType[name]
    assert gguf.GGML_QUANT_SIZES[kind] == (format.block_size(()), format.block_bytes)
    data = np.random.default_rng(0).integers(256, size=(512, 2 * format.block_bytes), dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        data = data[np.isfinite(gguf.dequantize(data, kind)).all(-1)]
    encoded = blocks.unpack(format, data)
    assert same_bits(encoded.decode(), gguf.dequantize(data, kind))
    assert same_bits(blocks.pack(format, encoded), data)
    assert format.size_in_bits(encoded.codes.shape) == 8 * data.size


@pytest.mark.parametrize("name", ["Q4_0", "IQ4_NL", "Q4_K"])
def test_a_weighted_fit_favours_the_columns_that_matter(name):
    format, w, importance = ggml.TYPES[name], hard_weights(), np.resize(np.float32([100, 1, 1, 1]), 256)
    plain, weighted = (
        (np.square(format.apply(w, state) - w) @ importance).sum()
        for state in (format.fit(w), format.fit_weighted(w, importance))
    )
    assert weighted < 0.8 * plain


def test_an_offset_learns_only_from_clipped_weights():
    w, state = jnp.linspace(-1, 19, 32)[None], {"scale": jnp.ones((1, 1)), "offset": jnp.zeros((1, 1))}
    gradient = jax.grad(lambda state: Q4_1().apply(w, state).sum())(state)
    assert gradient["offset"].item() == ((w < -0.5) | (w >= 15.5)).sum() == 7


def test_rows_have_to_be_whole_blocks():
    with pytest.raises(InputError, match=r"Q4_K takes .* whole blocks of 256, not shape \[4, 576\]"):
        Q4_K().check((4, 576))
