import jax
import numpy as np
import pytest

from samebits.layers import long_attention
from samebits.layers.attention import attend
from samebits.layers.mask import Mask
from samebits.layers.placement import step_on_one_cpu
from tests.platforms import branches_of


def inputs(time):
    generator = np.random.default_rng(0)
    return [generator.normal(size=(2, time, heads, 8)).astype(np.float32) for heads in (4, 2, 2)]


def assert_equals_jaxs_own(time, causal, packed=False, window=None):
    q, k, v = inputs(time)
    segments = np.arange(time) // np.array([[5], [time]]) if packed else None
    mask = Mask(causal=causal, window=window, segments=segments)
    settings = {
        "mask": (segments[:, :, None] == segments[:, None])[:, None] if packed else None,
        "is_causal": causal,
        "local_window_size": window and (window - 1, 0),
    }
    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda *x, f=f: (f(*x) * q).sum(), (0, 1, 2)))(q, k, v)
        for f in (lambda *x: attend(*x, mask), lambda *x: jax.nn.dot_product_attention(*x, **settings))
    )
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert np.linalg.norm(a - b) < 1e-5 * np.linalg.norm(b)


@pytest.mark.parametrize(
    "case", [(9, True, True, 3), (1031, True, True), (1031, True, False, 3), (1031, False)], ids=str
)
def test_values_and_gradients_equal_jaxs_own(case):
    assert_equals_jaxs_own(*case)


@pytest.mark.parametrize("case", [(731, True, True, 100), (731, False)], ids=str)
def test_the_accelerators_blocks_give_the_same(case):
    with branches_of("cuda"), long_attention.scores_at_once(1 << 21):
        assert_equals_jaxs_own(*case)


def test_a_cpus_step_skips_the_keys_above_the_diagonal_and_gives_the_same():
    with step_on_one_cpu(True):
        assert_equals_jaxs_own(391, causal=True, packed=True, window=200)


def test_memory_is_linear_in_length():
    def scratch(time):
        gradient = jax.jit(jax.grad(lambda *x: attend(*x, Mask(causal=True)).sum(), (0, 1, 2)))
        return gradient.lower(*inputs(time)).compile().memory_analysis().temp_size_in_bytes

    assert scratch(16_384) < 8 * scratch(2048)
