"""cuDNN's and splash attention, as far as they go without their devices."""

import functools
import json
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from samebits.layers import fused_attention
from samebits.layers.attention import attend, unpacked_rows
from samebits.layers.mask import Mask
from samebits.layers.placement import step_mesh
from samebits.targets.base import relative_l2
from samebits.train.devices import AXES, AXIS_TYPES
from tests.conftest import ROOT
from tests.layers import kernels_on_a_mesh
from tests.layers.kernels_on_a_mesh import gradients, inputs, packed


def test_bfloat16_is_right_with_whichever_kernel_the_device_has():
    arrays, mask = inputs(2, 64, 4, 2), Mask(causal=True, window=11, segments=packed(2, 64))
    found = jax.jit(attend)(*(x.astype(jnp.bfloat16) for x in arrays), mask)
    assert relative_l2(found, attend(*arrays, mask)) < 0.02


@pytest.mark.parametrize(
    ("time", "keys", "mask"),
    [
        (256, 256, Mask(causal=True)),
        (300, 300, Mask(causal=True, window=70, segments=packed(2, 300))),
        (40, 150, Mask()),
    ],
    ids=["causal", "packed, with a window", "across two lengths"],
)
def test_splash_attention_equals_plain_attention_when_it_is_interpreted(time, keys, mask):
    arrays = inputs(2, time, 4, 2)[0], *inputs(2, keys, 4, 2)[1:]
    found = gradients(functools.partial(fused_attention.splash, interpret=True), arrays, mask)
    for a, b in zip(found, gradients(functools.partial(attend, scale=1), arrays, mask), strict=True):
        assert relative_l2(a, b) < 1e-5


def lowered(platform, time, *, is_packed, window=None, mesh=None):
    arrays = [jax.ShapeDtypeStruct((2, time, heads, 128), jnp.bfloat16) for heads in (8, 2, 2)]

    def loss(q, k, v, segments):
        with unpacked_rows(not is_packed), step_mesh(mesh):
            return attend(q, k, v, Mask(causal=True, window=window, segments=segments)).sum(dtype="f4")

    traced = jax.jit(jax.grad(loss, (0, 1, 2))).trace(*arrays, jax.ShapeDtypeStruct((2, time), "i4"))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_cuda_gets_cudnns_kernel_without_a_mask_at_any_length():
    with kernels_on_a_mesh.as_beside_an_h100():
        text = lowered("cuda", 32_768, is_packed=False, window=4096)
        assert "cudnn" not in lowered("cpu", 256, is_packed=False)
    first, second = re.findall(r"custom_call @__cudnn.*", text)
    assert "32768x2x128xbf16" in first and "Backward" in second and "32768x32768" not in text
    assert "CAUSAL" in first and re.search(r"sliding_window_length\\22: 4096", first)


def test_cudnn_gets_packed_rows_as_long_as_their_mask_is_small():
    with kernels_on_a_mesh.as_beside_an_h100():
        short, long = (lowered("cuda", time, is_packed=True) for time in (2048, 32_768))
    assert "2x1x2048x2048xbf16" in re.search(r"custom_call @__cudnn.*", short)[0]
    assert "__cudnn" not in long and "32768x32768" not in long


@pytest.mark.parametrize(
    "mesh", [None, jax.sharding.AbstractMesh((2, 2), AXES, AXIS_TYPES)], ids=["one", "four"]
)
def test_a_tpu_gets_splash_attention(mesh, monkeypatch):
    monkeypatch.setattr(fused_attention, "_passes_trial", lambda platform, *_: platform == "tpu")
    text = lowered("tpu", 8000, is_packed=True, window=4096, mesh=mesh)
    assert text.count("custom_call @tpu_custom_call") == 3 and not re.search(r"8\d{3}x8\d{3}x", text)


@pytest.mark.parametrize("forgets", [None, "segments", "window"])
def test_a_kernel_that_is_wrong_fails_its_trial(forgets, monkeypatch):
    def kernel(q, k, v, mask):
        kept = {name: getattr(mask, name) for name in ("causal", "segments", "window") if name != forgets}
        return attend(*(x.astype("f4") for x in (q, k, v)), Mask(**kept), scale=1)

    monkeypatch.setitem(fused_attention.KERNELS, "cpu", kernel)
    trial = fused_attention._passes_trial.__wrapped__
    assert trial("cpu", 64, 64, 2, 16, Mask(causal=True, window=33), True) == (forgets is None)


def test_cudnns_kernel_runs_on_every_mesh_and_its_program_can_be_cached():
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", kernels_on_a_mesh.__name__]
    found = json.loads(
        subprocess.run(command, cwd=ROOT, env=settings, stdout=subprocess.PIPE, check=True).stdout
    )
    assert len(found) == len(kernels_on_a_mesh.CASES)
    for case, (error, shard, has_pointer) in zip(kernels_on_a_mesh.CASES, found, strict=True):
        assert error < 0.02 and tuple(shard) == case[-1] and not has_pointer, case
