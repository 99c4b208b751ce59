"""Runs JAX's own code around cuDNN's attention on simulated devices, with a stand-in for the kernel alone."""

import contextlib
import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.interpreters import mlir

from samebits.layers import fused_attention
from samebits.layers.attention import attend
from samebits.layers.mask import Mask
from samebits.layers.placement import step_mesh
from samebits.targets.base import relative_l2
from samebits.train import devices
from tests.platforms import branches_of

TIME = 16
CASES = [
    (4, 8, 2, True, (1, 8, 2)),
    (2, 8, 2, False, (1, 4, 1)),
    (1, 8, 2, False, (1, 2, 1)),
    (1, 8, 2, True, (1, 2, 1)),
    (3, 8, 2, True, (3, 2, 1)),
    (3, 9, 3, False, (3, 9, 3)),
    (6, 6, 3, True, (3, 3, 3)),
]
"""Rows, heads, key heads and whether documents are packed; and the three sizes on each of four devices."""


def inputs(batch, time, heads, kv_heads):
    generator = np.random.default_rng(0)
    return [generator.normal(0, 0.5, (batch, time, n, 16)).astype("f4") for n in (heads, kv_heads, kv_heads)]


def packed(batch, time):
    return np.int32(np.arange(time) * np.arange(3, batch + 3)[:, None] // time)


def gradient_of(function):
    return jax.jit(jax.grad(lambda arrays, mask: jnp.square(function(*arrays, mask).astype("f4")).sum()))


def gradients(function, arrays, mask):
    return gradient_of(function)(arrays, mask)


@contextlib.contextmanager
def as_beside_an_h100():
    with (
        mock.patch.object(fused_attention, "_passes_trial", lambda platform, *_: platform == "cuda"),
        mock.patch.object(fused, "check_cudnn_version", lambda: 91000),
        mock.patch.object(fused, "is_cuda_compute_capability_equal", lambda version: version == "9.0"),
        mock.patch.object(fused, "check_compute_capability", lambda _: True),
    ):
        yield


def stand_in(seen):
    """Gives cuDNN's two primitives a lowering for the CPU. `seen` gets the sizes of each call."""

    def plain(q, k, v, bias, settings):
        seen.append((len(q), q.shape[2], k.shape[2]))
        is_causal, has_bias = settings["mask_type"] == fused.MaskType.CAUSAL, settings["variadic_args"][0]
        return jax.nn.dot_product_attention(q, k, v, bias if has_bias else None, scale=1, is_causal=is_causal)

    def forward(q, k, v, bias, *_, **settings):
        return plain(q, k, v, bias, settings), jnp.zeros((len(q), q.shape[2], q.shape[1]), "f4")

    def backward(q, k, v, bias, *rest, **settings):
        found = jax.vjp(lambda *x: plain(*x, settings), q, k, v, bias)[1](rest[-1])
        return found[: 3 + settings["variadic_args"][1]]

    for primitive, rule in (
        (fused._dot_product_attention_fwd_p, forward),
        (fused._dot_product_attention_bwd_p, backward),
    ):
        mlir.register_lowering(primitive, mlir.lower_fun(rule), platform="cpu")


def observe(batch, heads, kv_heads, is_packed, seen):
    mesh, arrays = devices.mesh_of(jax.devices(), batch), inputs(batch, TIME, heads, kv_heads)
    mask = Mask(causal=True, segments=packed(batch, TIME) if is_packed else None)

    def on_the_mesh(*arguments):
        with step_mesh(mesh):
            return attend(*arguments)

    # As the products of sharded weights leave them, the arrays are split along their last axis.
    split = jax.NamedSharding(mesh, jax.P(None, None, None, devices.AXES))
    narrow = jax.device_put([x.astype(jnp.bfloat16) for x in arrays], split)
    lowered = gradient_of(on_the_mesh).lower(narrow, mask)
    found, expected = lowered.compile()(narrow, mask), gradients(attend, arrays, mask)
    return max(map(relative_l2, found, expected)), seen[-1], "CustomSPMDPartitioning" in lowered.as_text()


if __name__ == "__main__":
    stand_in(sizes := [])
    with as_beside_an_h100(), branches_of("cuda"):
        print(json.dumps([observe(*case[:-1], sizes) for case in CASES]))
