import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.quant import divide, packing, round_fp16, straight_through
from samebits.quant.format import same_bits


def test_division_is_correctly_rounded_by_a_broadcast_divisor_or_a_constant():
    a = np.random.default_rng(0).normal(size=(4, 256, 256)).astype(np.float32)
    b = a[0, :, :1] + 5
    assert same_bits(jax.jit(divide)(a, b), a / b)
    assert same_bits(jax.jit(jax.vmap(divide, (0, None)))(a, b), a / b)
    assert same_bits(jax.jit(lambda a: divide(a, 15.0))(a), a / np.float32(15))


def test_fp16_rounding_equals_numpy_at_every_value_and_midpoint():
    grid = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    middles = (grid[:-1] + grid[1:]) / 2
    x = np.concatenate(
        [grid, middles, np.nextafter(middles, np.float32(0)), np.nextafter(middles, np.float32(9e9))]
    )
    x = np.concatenate([x, -x])
    assert same_bits(jax.jit(round_fp16)(x), x.astype(np.float16).astype(np.float32))
    assert jax.grad(lambda x: round_fp16(x) * 1e-12)(1.0) == np.float32(1e-12)


def test_straight_through_leaves_signed_zeros_and_infinities_alone():
    value = np.float32([-0.0, np.inf, 1])
    out, tangent = jax.jvp(
        lambda x: straight_through(jnp.asarray(value), 2 * x), (jnp.ones(3),), (jnp.ones(3),)
    )
    assert same_bits(out, value)
    assert tangent.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("values", "bits", "expected"),
    [
        (range(-8, 8), 4, "98badcfe10325476"),
        ([1, 2, 3], 4, "2103"),
        ([1, 0, 1, 1, 0, 0, 0, 0, 1, 1, 0], 1, "0d03"),
    ],
)
def test_packing_gives_the_vendors_bytes(values, bits, expected):
    assert packing.pack(np.array(values), bits).tobytes().hex() == expected


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 8), st.lists(st.integers(0, 255), max_size=40))
def test_packing_is_one_little_endian_number(bits, values):
    values = [value % 2**bits for value in values]
    packed = packing.pack(np.array(values, np.uint8), bits)
    number = sum(value << index * bits for index, value in enumerate(values))
    assert packed.tobytes() == number.to_bytes(packing.packed_size(len(values), bits), "little")
    assert packing.unpack(packed, bits, len(values)).tolist() == values
    signed = [value - 2**bits * (value >> bits - 1) for value in values]
    assert packing.unpack(packed, bits, len(values), signed=True).tolist() == signed
