"""The GPU's and the TPU's division against NumPy's, and every format through them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samebits.quant import divide, division
from samebits.quant.format import same_bits
from tests.platforms import branches_of
from tests.quant.test_contract import FORMATS, weights, width_for

SMALLEST = np.finfo(np.float32).tiny


@pytest.fixture(scope="module")
def pairs():
    generator, count = np.random.default_rng(0), 400_000
    any_bits = generator.integers(1 << 32, size=(2, count), dtype=np.uint32).view(np.float32)
    scales = generator.lognormal(-4, 3, count).astype(np.float32)
    # Quotients at and beside the halves where a code changes, and beside the middle of two floats.
    halves = scales * (generator.integers(-255, 255, count) + 0.5).astype(np.float32)
    middles = (scales * (generator.integers(1 << 23, 1 << 24, count) + 0.5)).astype(np.float32)
    near = [(np.nextafter(a, np.float32(to)), scales) for a in (halves, middles) for to in (-np.inf, np.inf)]
    subnormal = generator.integers(1 << 23, size=count, dtype=np.uint32).view(np.float32)
    powers = np.ldexp(np.float32(1), generator.integers(0, 26, count))  # Only these make exact ties.
    special = np.float32([0, 1e-45, SMALLEST, 1, 3, 3.4028235e38, np.inf, np.nan])
    grid = np.reshape(np.meshgrid(*[np.concatenate([special, -special])] * 2), (2, -1))
    small = [(subnormal, powers), (subnormal, scales), (scales, subnormal), (subnormal, subnormal[::-1])]
    a, b = np.concatenate([any_bits, (halves, scales), (middles, scales), *near, *small, grid], axis=1)
    with np.errstate(all="ignore"):
        return a, b, a / b


def assert_same(found, expected):
    numbers = ~np.isnan(expected)
    assert np.array_equal(np.isnan(found), ~numbers)
    assert same_bits(np.asarray(found)[numbers], expected[numbers])


def test_the_tpus_formula_equals_numpy(pairs):
    a, b, expected = pairs
    assert_same(jax.jit(division.in_integers)(a, b), expected)


def test_the_gpus_formula_equals_numpy(pairs):
    a, b, expected = pairs
    with np.errstate(all="ignore"):
        assert_same(division.in_float64(a, b), expected)
    # XLA flushes subnormals on a CPU, so NumPy has run the formula for those.
    sizes = np.abs(pairs)
    normal = ~((sizes > 0) & (sizes <= SMALLEST)).any(0)
    assert_same(jax.jit(division.in_float64)(a[normal], b[normal]), expected[normal])


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_division_batches_and_every_format_gives_the_cpus_bits(platform):
    def results(format):
        w = weights(width_for(format))
        state = format.fit(jnp.asarray(w))
        return state, jax.jit(lambda w, state: (format.encode(w, state), format.apply(w, state)))(w, state)

    expected, w = list(map(results, FORMATS)), weights(48)
    with branches_of(platform):
        assert same_bits(jax.jit(jax.vmap(divide, (0, None)))(w, w[4]), w / w[4])
        for format, wanted in zip(FORMATS, expected, strict=True):
            assert same_bits(results(format), wanted), format
