import math

import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import samebits
from samebits.layers.slots import slots
from samebits.models.deltanet import DeltaNet, DeltaNetConfig
from samebits.quant import Float16
from samebits.targets.base import relative_l2
from samebits.tasks.base import Objective
from samebits.tasks.language.task import LanguageTask
from tests.models import qwen_checkpoints as qwen

IDS = np.random.default_rng(0).integers(96, size=(2, 70))

forward = nnx.jit(lambda model, ids, segments=None: model(ids, segments))
extend = nnx.jit(lambda model, ids, cache: model.extend(ids, cache))


@nnx.jit
@nnx.value_and_grad
def loss_and_gradients(model, ids):
    batch = {"ids": ids, "segments": np.ones(ids.shape, np.int32), "scored": np.ones(ids.shape, bool)}
    total, count = LanguageTask.loss(model, None, batch, Objective(distill=0))
    return total / count


def loaded(upstream, folder):
    upstream.save_pretrained(folder)
    return samebits.load(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return loaded(qwen.qwen3_5(tie_word_embeddings=True), tmp_path_factory.mktemp("qwen"))


def assert_matches(model, upstream, ids):
    error = relative_l2(forward(model, ids), qwen.logits_of(upstream, ids))
    upstream(input_ids=torch.as_tensor(ids), labels=torch.as_tensor(ids)).loss.backward()
    gradients = {
        ".".join(map(str, path[:-1])): value[...]
        for path, value in nnx.to_flat_state(loss_and_gradients(model, ids)[1])
    }
    expected = {name.removeprefix("model."): p.grad.numpy() for name, p in upstream.named_parameters()}
    assert gradients.keys() == expected.keys()
    errors = {name: relative_l2(gradients[name], expected[name]) for name in expected}
    print(f"relative L2 error: logits {error:.1e}, worst gradient {max(errors.values()):.1e}")
    assert error < 1e-4
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True},
        pytest.param(
            {
                "attention_bias": True,
                "layer_types": ["full_attention", "linear_attention"],
                "num_key_value_heads": 1,
                "linear_num_value_heads": 2,
                "linear_conv_kernel_dim": 2,
                "rms_norm_eps": 1e-3,
                "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 1.0},
            },
            marks=pytest.mark.slow,
        ),
    ],
    ids=["tied", "untied, with other settings"],
)
def test_logits_and_every_gradient_match_transformers(changes, tmp_path):
    upstream = qwen.qwen3_5(**changes)
    assert_matches(loaded(upstream, tmp_path), upstream, IDS)


@pytest.mark.slow
def test_the_reference_shape_matches_transformers(tmp_path):
    samebits.export(model := samebits.load("new:deltanet"), tmp_path / "out", to="safetensors")
    upstream = qwen.transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_matches(model, upstream, np.random.default_rng(0).integers(16_000, size=(1, 96)))


def test_twenty_adamw_steps_give_pytorchs_losses(tmp_path):
    upstream = qwen.qwen3_5(tie_word_embeddings=True)
    model = loaded(upstream, tmp_path)
    theirs = torch.optim.AdamW(upstream.parameters(), lr=3e-3, weight_decay=0.1)
    ours = nnx.Optimizer(model, optax.adamw(3e-3, weight_decay=0.1), wrt=nnx.Param)
    update = nnx.jit(lambda optimizer, model, gradients: optimizer.update(model, gradients))
    found, expected = [], []
    for ids in np.random.default_rng(1).zipf(1.5, size=(20, *IDS.shape)) % 96:
        loss, gradients = loss_and_gradients(model, ids)
        update(ours, model, gradients)
        found.append(float(loss))
        loss = upstream(input_ids=torch.as_tensor(ids), labels=torch.as_tensor(ids)).loss
        theirs.zero_grad()
        loss.backward()
        theirs.step()
        expected.append(loss.item())
    assert expected[-1] < expected[0] - 1
    print(f"largest difference of the losses: {np.abs(np.subtract(found, expected)).max():.1e}")
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)


def test_packed_and_left_padded_documents_equal_separate_runs(model):
    segments = np.array([[1] * 30 + [2] + [3] * 35 + [0] * 4, [0] * 5 + [1] * 65])
    packed = forward(model, IDS, segments)
    for row, start, end in [(0, 0, 30), (0, 30, 31), (0, 31, 66), (1, 5, 70)]:
        alone = forward(model, np.roll(IDS, -start, axis=1))[row, : end - start]
        assert relative_l2(packed[row, start:end], alone) < 1e-5


def test_prefill_and_decoding_equal_the_full_pass(model):
    cache, parts = model.new_cache(2, 80), []
    for ids in np.split(IDS, [1, 2, 67, 68, 69], axis=1):
        logits, cache = extend(model, ids, cache)
        parts.append(logits)
    assert relative_l2(np.concatenate(parts, axis=1), forward(model, IDS)) < 1e-5


def test_folding_the_gated_norm_changes_no_logit(model):
    folded = nnx.clone(model)
    samebits.quantize(folded, samebits.Recipe(folds=["gated_norm"]))
    assert (slots(folded)["layers.0.linear_attn.norm.weight"].value() == 1).all()
    assert relative_l2(forward(folded, IDS), forward(model, IDS)) < 1e-5


def test_formats_round_the_numbers_that_programs_store(model):
    rate, norm = "layers.0.linear_attn.A_log", "norm.weight"
    before, rounded = slots(model), nnx.clone(model)
    samebits.quantize(rounded, samebits.Recipe([(rate, Float16()), (norm, Float16())]))
    after = slots(rounded)
    assert np.array_equal(after[rate].value(), (-np.exp(before[rate].checkpoint_value())).astype(np.float16))
    assert np.array_equal(after[norm].value(), (1 + before[norm].checkpoint_value()).astype(np.float16))


def test_a_stored_float32_rate_is_read_back_bit_for_bit():
    slot = slots(DeltaNet(DeltaNetConfig(linear_num_value_heads=20_000)))["layers.0.linear_attn.A_log"]
    slot.set_latent(np.random.default_rng(0).uniform(-12, 6, slot.shape))
    rates = slot.value()
    slot.set_unquantized(rates)
    assert np.array_equal(slot.value(), rates)


def test_the_default_config_is_the_reference_shape():
    model = DeltaNet(DeltaNetConfig())
    assert sum(math.prod(slot.shape) for slot in slots(model).values() if not slot.is_head) == 59_786_928
    assert [n for n, layer in enumerate(model.layers) if layer.self_attn is not None] == [3, 7]
    assert nnx.eval_shape(lambda model: model(IDS), model).shape == (2, 70, 16_000)


def test_a_new_model_starts_near_uniform_with_long_memories():
    model = samebits.create("deltanet", qwen.SHAPE)
    assert abs(loss_and_gradients(model, IDS)[0] - math.log(96)) < 0.5
    mixer = model.layers[0].linear_attn
    assert np.exp(mixer.A_log() * jax.nn.softplus(mixer.dt_bias())).max() > 0.9


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["full_attention"]}, "1 entries, but num_hidden_layers is 8"),
        ({"layer_types": ["sliding_attention"] * 8}, "'sliding_attention' is not allowed"),
        ({"num_key_value_heads": 3}, "num_attention_heads is 8; it must be a multiple"),
        ({"linear_num_key_heads": 3}, "linear_num_value_heads is 4; it must be a multiple"),
        ({"head_dim": 12}, "rotates 3 of a head's 12"),
        ({"hidden_size": 0}, "hidden_size is 0"),
    ],
)
def test_an_impossible_config_is_named(changes, message):
    with pytest.raises(samebits.InputError, match=message):
        samebits.create("deltanet", changes)
