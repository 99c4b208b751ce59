import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samebits.layers import attention, long_attention
from samebits.layers.attention import Causal, attend


def inputs(time):
    generator = np.random.default_rng(0)
    return [generator.normal(size=(2, time, heads, 8)).astype(np.float32) for heads in (4, 2, 2)]


def assert_equals_jaxs_own(time, causal):
    q, k, v = inputs(time)
    mask = Causal(np.arange(time) // np.array([[5], [time]])) if causal else None
    dense = mask.dense(time)[:, None] if causal else None
    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda *x, f=f: (f(*x) * q).sum(), (0, 1, 2)))(q, k, v)
        for f in (lambda *x: attend(*x, mask), lambda *x: jax.nn.dot_product_attention(*x, mask=dense))
    )
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert np.linalg.norm(a - b) < 1e-5 * np.linalg.norm(b)


@pytest.mark.parametrize(("time", "causal"), [(9, True), (1031, True), (1031, False)])
def test_values_and_gradients_equal_jaxs_own(time, causal):
    assert_equals_jaxs_own(time, causal)


def test_the_accelerators_blocks_give_the_same(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arrays, cpu, default: default(*arrays))
    monkeypatch.setattr(long_attention, "_ACCELERATOR_SCORES", 1 << 21)
    assert_equals_jaxs_own(731, causal=True)


def test_memory_is_linear_in_length():
    def scratch(time):
        gradient = jax.jit(jax.grad(lambda *x: attend(*x, Causal()).sum(), (0, 1, 2)))
        return gradient.lower(*inputs(time)).compile().memory_analysis().temp_size_in_bytes

    assert scratch(16_384) < 8 * scratch(2048)


def test_bfloat16_is_right_whether_or_not_cudnn_works(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    arrays = inputs(64)
    found = jax.jit(lambda *x: attend(*x, Causal()))(*(x.astype(jnp.bfloat16) for x in arrays))
    assert attention._cudnn_works.cache_info().currsize
    expected = attend(*arrays, Causal())
    assert np.linalg.norm(found.astype(np.float32) - expected) < 0.02 * np.linalg.norm(expected)
