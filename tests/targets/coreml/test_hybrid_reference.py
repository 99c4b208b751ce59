"""The reference program at full size, filled from a random transformers model without any of our code."""

import lzma
import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import samebits
from samebits import InputError
from samebits.layers.slots import slots
from samebits.models.deltanet import DeltaNetConfig
from samebits.targets.coreml.container import Container
from samebits.targets.coreml.evaluator import Evaluator
from tests.targets.coreml.mil_programs import BLOB, apple_read, apple_write, blobs_in, contents

IDS = np.random.default_rng(0).integers(16_000, size=(3, 96), dtype=np.int32)
FUNCTIONS = [f"{kind}{length}" for kind in "nt" for length in (16, 32, 64, 96)]
OPTIONS = samebits.DataOptions(sequence_length=96, batch_size=1)
LEARNED = {
    "n1_w1": ["input_layernorm"],
    "n2_w1": ["post_attention_layernorm"],
    "qn_w1": ["self_attn.q_norm"],
    "kn_w1": ["self_attn.k_norm"],
    "qkvzba_weight": [f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a")],
    "out_weight": ["linear_attn.out_proj"],
    "qkv_weight": [f"self_attn.{part}_proj" for part in "qkv"],
    "o_weight": ["self_attn.o_proj"],
    "gate_up_weight": ["mlp.gate_proj", "mlp.up_proj"],
    "down_weight": ["mlp.down_proj"],
}


def random_qwen():
    """With weights that fp16 holds, and a slow decay: a fast one hides mistakes at the ends of chunks."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(
        vocab_size=16_000,
        hidden_size=640,
        intermediate_size=2560,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=64,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    )
    model = transformers.Qwen3_5ForCausalLM(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_((0.5 + 2 * torch.rand(4)).half().float().log())
        elif name.endswith("dt_bias"):
            weight.copy_((torch.rand(4) - 5).half())
        elif weight.ndim == 1 and "linear_attn" not in name:
            weight.copy_((1 + 0.1 * torch.randn(weight.shape)).half().float() - 1)
        else:
            weight.copy_((weight * (5 if "conv1d" in name else 1)).half())
    return model


def blob_values(name, shape, weights, taps):
    if layer := re.fullmatch(r"layers_(\d)_(.*)", name):
        parts = [weights[f"layers.{layer[1]}.{part}.weight"] for part in LEARNED[layer[2]]]
        return np.concatenate(parts) + name.endswith("_w1")
    if name.endswith("_bias_0") or name == "zpad":
        return np.zeros(shape)
    if name.startswith("var_"):
        return next(taps)
    if name in ("emb", "norm_w1"):
        return weights["embed_tokens.weight"] if name == "emb" else 1 + weights["norm.weight"]
    row, column = np.indices(shape)
    angles = row * 1e7 ** (-(column % 8) / 8)
    if shape == (1, 16) and name != "pos":
        return np.ones(shape)
    return {
        "transpose_0": (row % 16 < column) & (column <= row // 16),
        "transpose_1": column > row,
        "tril_incl": column <= row,
        "tril_strict": column < row,
        "cum_tail": column < row,
        "neg_tril_strict": -1.0 * (column < row),
        "eye": column == row,
        "cos": np.cos(angles),
        "sin": np.sin(angles),
        "causal_add": np.where(column > row, -1e4, 0),
        "pos": column,
    }[name]


@pytest.fixture(scope="module")
def text(shared):
    return shared / "reference/deltanet-lm.mil.xz"


@pytest.fixture(scope="module")
def deployed(text, tmp_path_factory):
    """An `.mlmodelc`, and transformers' log-probabilities for it."""
    import torch

    qwen, source = random_qwen(), lzma.decompress(text.read_bytes()).decode()
    weights = {name: weight.numpy() for name, weight in qwen.model.named_parameters()}
    filters = [weight for name, weight in weights.items() if "conv1d" in name]
    taps = (weight[:, 0, tap] for weight in filters for tap in (3, 2, 1, 0))
    names = {int(at): name for name, _, _, at in re.findall(rf"(\w+) = const\(\).*val = {BLOB}", source)}
    places = dict(sorted(blobs_in(source).items()))
    tensors = [
        (
            dtype,
            blob_values(names[at].removesuffix("_to_fp16"), shape, weights, taps).astype(
                dtype.replace("fp", "float")
            ),
        )
        for at, (dtype, shape) in places.items()
    ]
    folder = tmp_path_factory.mktemp("reference") / "lm.mlmodelc"
    assert apple_write(folder / "weights/weight.bin", tensors) == list(places)

    def inline(match):
        prefix = f"layers.{match[2]}.linear_attn."
        values = weights[prefix + "dt_bias"] if match[3] == "dt_bias" else -np.exp(weights[prefix + "A_log"])
        return match[1] + ", ".join(re.sub(r"\.?0*p", "p", x.hex()) for x in values.astype("f2").tolist())

    source, count = re.subn(r'(layers_(\d)_(dt_bias|negA)_to_fp16"\), val = [^(]*\(\[)[^\]]*', inline, source)
    assert count == 8 * 6 * 2
    (folder / "model.mil").write_bytes(source.encode())
    (folder / "coremldata.bin").write_bytes(b"description")
    return folder, qwen(input_ids=torch.as_tensor(IDS[:1])).logits.log_softmax(-1).numpy()


@pytest.fixture(scope="module")
def loaded(deployed):
    return samebits.load(deployed[0])


@nnx.jit
def log_probabilities(model, ids):
    return jax.nn.log_softmax(model(ids))


def test_the_import_is_the_transformers_model(loaded, deployed):
    assert loaded.config == DeltaNetConfig(rope_theta=1e7)
    np.testing.assert_allclose(log_probabilities(loaded, IDS)[:1], deployed[1], atol=1e-4)


def test_import_then_export_gives_the_same_text_and_weights(loaded, deployed, text, tmp_path):
    original = contents(deployed[0])
    assert contents(samebits.export(loaded, tmp_path / "a.mlmodelc", "coreml", like=deployed[0])) == original
    del original["coremldata.bin"]
    assert contents(samebits.export(loaded, tmp_path / "b.mlmodelc", "coreml", like=text)) == original


def test_all_functions_give_the_trained_models_log_probabilities(loaded, text, tmp_path):
    model = nnx.clone(loaded)
    moving = nnx.All(nnx.Param, lambda path, variable: variable.ndim != 2)
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=moving)

    @nnx.jit
    def step(model, optimizer, ids):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(ids)[:, :-1], ids[:, 1:]).mean()

        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, moving))(model))

    for row in IDS:
        step(model, optimizer, row[None, :24])
    for name in ("dt_bias", "A_log", "out_proj.weight"):  # The matrix moves only by the gated norm in it.
        before, after = (slots(m)[f"layers.2.linear_attn.{name}"].value() for m in (loaded, model))
        assert np.linalg.norm(after - before) > 0.005 * np.linalg.norm(before)

    out = samebits.export(model, tmp_path / "lm.mlmodelc", "coreml", like=text)
    expected, evaluator = np.asarray(log_probabilities(model, IDS)), Evaluator(Container(out).program)
    scores, errors = np.take_along_axis(expected[:, :-1], IDS[:, 1:, None], -1)[..., 0], {}
    for name in FUNCTIONS:
        length = int(name[1:])
        inputs = (
            {"ids": IDS[:1, :length], "last": [length - 1]} if name[0] == "n" else {"ids": IDS[:, :length]}
        )
        wanted = expected[:1, length - 1] if name[0] == "n" else scores[:, : length - 1]
        errors[name] = float(np.abs(evaluator.run(name, inputs)["lp"] - wanted).max())
    print(errors)
    assert max(errors.values()) < 2e-3

    places = blobs_in((out / "model.mil").read_text())
    assert len(places) == 110
    for offset, (dtype, shape) in places.items():
        assert apple_read(out / "weights/weight.bin", dtype, offset).size == np.prod(shape)


def test_data_rescales_even_a_layer_that_has_no_multiplier(loaded, deployed, tmp_path):
    model = nnx.clone(loaded)
    slot = slots(model)["layers.1.mlp.down_proj.weight"]
    slot.set_latent(slot.value() * 4096)
    out = samebits.export(model, tmp_path / "lm.mlmodelc", "coreml", like=deployed[0], data=[{"ids": IDS}])
    assert len(re.findall(r"_scaled = mul", (out / "model.mil").read_text())) == 2 * len(FUNCTIONS)
    checks = {check.name: check.passed for check in samebits.verify(out, model, options=OPTIONS).checks}
    assert all(checks[name] for name in ("tensors", "fp16 range", *(f"{f}, float32" for f in FUNCTIONS)))


def test_the_conformers_program_is_refused(loaded, shared, tmp_path):
    with pytest.raises(InputError, match=r"fastconformer\.mil\.xz: is a program of another architecture"):
        samebits.export(
            loaded, tmp_path / "lm.mlmodelc", "coreml", like=shared / "reference/fastconformer.mil.xz"
        )
