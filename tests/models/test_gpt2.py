import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import samebits
from samebits.layers.slots import sites, slots
from samebits.models.gpt2 import GPT2, GPT2Config
from samebits.quant import Float16

TINY = {"vocab_size": 50, "n_positions": 24, "n_embd": 32, "n_layer": 2, "n_head": 2}
IDS = np.random.default_rng(0).integers(0, 50, (2, 12), np.int32)

forward = nnx.jit(lambda model, *inputs: model(*inputs))
extend = nnx.jit(lambda model, ids, cache: model.extend(ids, cache))


def upstream(folder, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**TINY, **changes)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return upstream_logits(folder, IDS)


def upstream_logits(source, ids):
    import torch
    import transformers

    model = transformers.GPT2LMHeadModel.from_pretrained(source, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.tensor(ids).long()).logits.numpy()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"activation_function": "gelu", "n_inner": 40, "tie_word_embeddings": False},
        {"activation_function": "relu", "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
    ],
)
def test_logits_match_transformers_in_both_directions(tmp_path, changes):
    expected = upstream(tmp_path / "theirs", **changes)
    model = samebits.load(tmp_path / "theirs")
    np.testing.assert_allclose(forward(model, IDS), expected, atol=1e-5)
    samebits.export(model, tmp_path / "ours", to="safetensors")
    np.testing.assert_array_equal(upstream_logits(tmp_path / "ours", IDS), expected)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda t: {n.removeprefix("transformer."): x for n, x in t.items()} | {"h.0.attn.bias": np.tri(24)},
        lambda t: t | {"lm_head.weight": t["transformer.wte.weight"]},
        lambda t: {n.replace("transformer.wte", "lm_head"): x for n, x in t.items()},
    ],
    ids=["no prefix, with masks", "head repeated", "table under the head's name"],
)
def test_other_spellings_of_a_checkpoint_load(tmp_path, rewrite):
    expected = upstream(tmp_path)
    save_file(rewrite(load_file(tmp_path / "model.safetensors")), tmp_path / "model.safetensors")
    np.testing.assert_allclose(forward(samebits.load(tmp_path), IDS), expected, atol=1e-5)


def test_cross_attention_is_refused(tmp_path):
    samebits.export(samebits.create("gpt2", TINY), tmp_path, to="safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"add_cross_attention": True}))
    with pytest.raises(samebits.InputError, match="add_cross_attention"):
        samebits.load(tmp_path)


@pytest.fixture(params=["fused attention", "attention through sites"])
def model(request):
    model = samebits.create("gpt2", TINY)
    if request.param == "attention through sites":
        samebits.quantize(model, samebits.Recipe(activations={"*.attn.matmul.multiplier": Float16()}))
    return model


def test_cached_decoding_gives_the_full_pass(model):
    first, cache = extend(model, IDS[:, :10], model.new_cache(2, 16))
    second, cache = extend(model, IDS[:, 10:11], cache)
    third, _ = extend(model, IDS[:, 11:], cache)
    np.testing.assert_allclose(jnp.concatenate([first, second, third], 1), forward(model, IDS), atol=1e-5)


def test_packed_documents_do_not_see_each_other(model):
    packed = np.concatenate([IDS[0], IDS[1], np.zeros(30, np.int32)])[None]
    logits = forward(model, packed, np.repeat([1, 2, 0], [12, 12, 30])[None])
    assert np.isfinite(logits).all()
    np.testing.assert_allclose(logits[0, :24].reshape(2, 12, -1), forward(model, IDS), atol=1e-5)


def test_every_site_is_on_the_path():
    model, seen = samebits.create("gpt2", TINY), []

    class Recorder:
        def __init__(self, path):
            self.fit = lambda x: seen.append(path)
            self.apply = lambda x, state: x

    for path, site in sites(model).items():
        site.format = Recorder(path)
    jax.eval_shape(lambda ids: model(ids), IDS)
    assert sorted(seen) == sorted(sites(model))


def test_too_many_tokens_are_refused():
    with pytest.raises(samebits.InputError, match=r"25 tokens .* 24 positions"):
        samebits.create("gpt2", TINY)(np.zeros((1, 25), np.int32))


@pytest.mark.parametrize(
    ("width", "layers", "heads", "parameters"),
    [(768, 12, 12, 124_439_808), (1024, 24, 16, 354_823_168), (1600, 48, 25, 1_557_611_200)],
)
def test_published_sizes(width, layers, heads, parameters):
    model = GPT2(GPT2Config(n_embd=width, n_layer=layers, n_head=heads))
    assert sum(np.prod(slot.shape) for slot in slots(model).values() if not slot.is_head) == parameters


@pytest.mark.slow
def test_distilgpt2_matches_transformers():
    model = samebits.load("distilbert/distilgpt2")
    text = "The tower is 324 metres tall, about the same height as an 81-storey building."
    ids = np.array([model.assets.tokenizer.encode(text).ids], np.int32)
    found, expected = forward(model, ids), upstream_logits("distilbert/distilgpt2", ids)
    # The bound is relative, and it is for the smallest logits too. They reach -115, and there transformers'
    # own float32 result is 8e-5 from its float64 one.
    np.testing.assert_allclose(found, expected, rtol=1e-5)
