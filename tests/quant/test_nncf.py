import jax
import jax.numpy as jnp
import numpy as np
import pytest

import samebits
from samebits import InputError
from samebits.quant import NNCFInt
from samebits.targets.recipes import resolve

MODES = [
    (4, True, 128),
    (4, False, 128),
    (4, True, None),
    (4, False, None),
    (8, True, None),
    (8, False, None),
]


def hard_weights(bits):
    """1,310,720 values. Each kind has whole rows, so that it is also whole groups at any group size."""
    generator, shape = np.random.default_rng(bits), (1024, 256)
    normal = generator.normal(0, 0.05, shape).astype(np.float32)
    half = 2 ** (bits - 1)
    ties = (generator.integers(-half, half - 1, shape) + 0.5) * generator.uniform(1e-3, 1e-1, (1024, 1))
    ties[:, ::128] = -np.abs(ties).max(1, keepdims=True) * half / (half - 0.5)
    edges = normal * np.float32(10.0) ** generator.integers(-12, 2, (1024, 1))
    edges[0:8], edges[8:16], edges[16:24], edges[24:32] = 0.0, -0.0, 0.3, -0.3
    edges[32:64], edges[64:96] = np.abs(edges[32:64]), -np.abs(edges[64:96])
    edges[96:128, ::128], edges[96:128, 1::128] = 50, -50
    edges[128:136] = normal[:8] * np.float32(1e-38)
    exact_ties = (generator.integers(-half, half - 1, (256, 256)) + 0.5) / 64
    exact_ties[:, ::128], exact_ties[:, 1::128] = -half / 64, (half - 1) / 64
    ties[:256] = exact_ties
    grids = [(normal[::-1] * 1.7).astype(dtype) for dtype in (np.float16, jnp.bfloat16)]
    return np.concatenate([x.astype(np.float32) for x in (normal, *grids, ties, edges)])


def compress_with_nncf(w, bits, symmetric, group_size):
    import nncf
    import openvino as ov
    import openvino.opset13 as ops

    x = ops.parameter([-1, w.shape[1]], np.float32)
    model = ov.Model([ops.matmul(x, ops.constant(w, name="w"), False, True)], [x])
    mode = nncf.CompressWeightsMode(f"int{bits}_{'sym' if symmetric else 'asym'}")
    options = {"group_size": group_size or -1, "ratio": 1.0, "all_layers": True} if bits == 4 else {}
    compressed = nncf.compress_weights(model, mode=mode, **options)
    constants = {
        op.get_friendly_name(): op for op in compressed.get_ops() if op.get_type_name() == "Constant"
    }
    return {
        name: op.get_data(dtype=np.float32).reshape(len(w), -1)
        for name, op in constants.items()
        if name[0] == "w"
    }


@pytest.mark.parametrize(("bits", "symmetric", "group_size"), MODES)
def test_codes_scales_and_zero_points_equal_nncf_under_jit_and_grad(bits, symmetric, group_size):
    format, w = NNCFInt(bits=bits, symmetric=symmetric, group_size=group_size), hard_weights(bits)
    theirs = compress_with_nncf(w, bits, symmetric, group_size)
    repeat = group_size or w.shape[1]
    zero = 0 if symmetric else theirs["w/zero_point"].repeat(repeat, 1)
    expected = (theirs["w"] - zero) * theirs["w/scale"].repeat(repeat, 1)

    def run(w):
        state = format.fit(jax.lax.stop_gradient(w))
        value = format.apply(w, state)
        return jnp.square(value).sum(), (format.encode(w, state), format.stored(state), value)

    for _, (codes, state, value) in (jax.jit(run)(w), jax.jit(jax.value_and_grad(run, has_aux=True))(w)[0]):
        np.testing.assert_array_equal(codes, theirs["w"])
        np.testing.assert_array_equal(state["scale"], theirs["w/scale"])
        np.testing.assert_array_equal(value, expected)
        if not symmetric:
            np.testing.assert_array_equal(state["zero_point"], theirs["w/zero_point"])


@pytest.mark.parametrize("symmetric", [True, False])
def test_gradients_equal_pytorchs_learnable_fake_quantizer(symmetric):
    import torch

    format, generator = NNCFInt(symmetric=symmetric), np.random.default_rng(0)
    w, cotangent = generator.normal(size=(2, 8, 64)).astype(np.float32)
    # Narrow scales on the float16 grid, so that some codes clip and both sides use the same scale.
    state = {"scale": generator.uniform(0.1, 0.3, (8, 1)).astype(np.float16).astype(np.float32)}
    zero = np.zeros((8, 1)) if symmetric else state.setdefault("zero_point", np.full((8, 1), 6, np.uint8))
    loss = lambda w, scale: (format.apply(w, {**state, "scale": scale}) * cotangent).sum()  # noqa: E731
    ours = jax.jit(jax.grad(loss, (0, 1)))(w, state["scale"])

    leaves = [
        torch.tensor(x, dtype=torch.float32, requires_grad=True)
        for x in (w, state["scale"][:, 0], zero[:, 0])
    ]
    torch._fake_quantize_learnable_per_channel_affine(*leaves, 0, *format.code_range, 1.0).backward(
        torch.tensor(cotangent)
    )
    assert (leaves[0].grad == 0).any()
    np.testing.assert_array_equal(ours[0], leaves[0].grad)
    np.testing.assert_allclose(
        ours[1][:, 0], leaves[1].grad, rtol=1e-4
    )  # Sums of 64 terms, in another order.


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((4, 100), "100 inputs do not divide into groups of 32"),
        ((4, 32, 3), "per channel"),
        ((32,), "matrices"),
    ],
)
def test_shapes_that_nncf_cannot_store_are_refused(shape, message):
    with pytest.raises(InputError, match=message):
        NNCFInt(group_size=32).check(shape)


def test_the_int4_preset_narrows_its_groups_where_128_does_not_divide():
    sizes = {"vocab_size": 8, "hidden_size": 192, "intermediate_size": 128, "num_hidden_layers": 1}
    model = samebits.create("llama", sizes | {"num_attention_heads": 3, "head_dim": 32})
    formats = {rule.match.split(".")[-2]: rule.format for rule in resolve("openvino-int4", model).rules}
    assert [formats[name].group_size for name in ("down_proj", "embed_tokens", "o_proj")] == [128, 64, 32]
