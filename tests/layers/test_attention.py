import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused

from samebits.layers import cudnn, long_attention
from samebits.layers.attention import Causal, attend, most_documents
from samebits.targets.base import relative_l2
from tests.platforms import branches_of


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
    monkeypatch.setattr(long_attention, "_ACCELERATOR_SCORES", 1 << 21)
    with branches_of("cuda"):
        assert_equals_jaxs_own(731, causal=True)


def test_memory_is_linear_in_length():
    def scratch(time):
        gradient = jax.jit(jax.grad(lambda *x: attend(*x, Causal()).sum(), (0, 1, 2)))
        return gradient.lower(*inputs(time)).compile().memory_analysis().temp_size_in_bytes

    assert scratch(16_384) < 8 * scratch(2048)


PACKED = np.int32([[1] * 20 + [2] * 30 + [3] * 14, [1] * 64, [1] * 9 + [2] * 20 + [3] * 5 + [0] * 30])


def test_bfloat16_is_right_with_whichever_kernel_the_device_has():
    arrays, mask = inputs(64), Causal(PACKED[::2])
    with most_documents(3):
        found = jax.jit(lambda *x: attend(*x, mask))(*(x.astype(jnp.bfloat16) for x in arrays))
    real = mask.segments > 0
    assert relative_l2(found[real], attend(*arrays, mask)[real]) < 0.02


@pytest.mark.parametrize("packed", [False, True])
def test_cuda_gets_cudnns_kernel_without_a_mask_at_any_length(packed, monkeypatch):
    monkeypatch.setattr(cudnn, "_passes_trial", lambda *_: True)
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(fused, "is_cuda_compute_capability_equal", lambda version: version == "9.0")
    monkeypatch.setattr(fused, "check_compute_capability", lambda _: True)
    arrays = [jax.ShapeDtypeStruct((2, 16_384, heads, 128), jnp.bfloat16) for heads in (8, 2, 2)]

    def loss(q, k, v, segments):
        with most_documents(5):
            return attend(q, k, v, Causal(segments if packed else None)).sum(dtype="f4")

    traced = jax.jit(jax.grad(loss, (0, 1, 2))).trace(*arrays, jax.ShapeDtypeStruct((2, 16_384), "i4"))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    calls = re.findall(r"custom_call @(__cudnn\S+?)\(.*", text)
    assert len(calls) == 2 and calls[1].endswith("Backward")
    assert "CAUSAL" in text and "16384x16384" not in text
    assert packed or "16384x2x128xbf16" in re.search(r"custom_call @__cudnn.*", text)[0]
    assert "cudnn" not in traced.lower(lowering_platforms=("cpu",)).as_text()


def test_packed_rows_are_described_as_cudnn_wants_them():
    lengths, offsets = cudnn.spans(PACKED, 3)
    assert lengths.tolist() == [[20, 30, 14], [64, -1, -1], [9, 20, 35]]
    assert offsets.tolist() == [[0, 20, 50, -1], [0, -1, -1, -1], [0, 9, 29, -1]]


def test_a_kernel_that_is_wrong_fails_its_trial(monkeypatch):
    def kernel(q, k, v, segments, documents):
        return attend(q, k, v, Causal(segments if knows_documents else None), scale=1)

    monkeypatch.setattr(cudnn, "attend", kernel)
    monkeypatch.setattr(cudnn, "is_usable", lambda *_: False)
    monkeypatch.setattr(jax, "local_devices", lambda backend: jax.devices())
    for knows_documents in (True, False):
        assert cudnn._passes_trial.__wrapped__(64, 64, 2, 16, 3) == knows_documents
