import json

import mido
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import samebits
from samebits import InputError, Recipe, generate
from samebits.data import midi
from samebits.layers.dequantized import dequantized
from samebits.layers.slots import slots
from samebits.models.assets import Assets
from samebits.quant import NNCFInt
from samebits.tasks.language import decoding as generation
from tests.data.text_samples import VOCAB, tokenizer_files, turns
from tests.models import qwen_checkpoints as qwen

PROMPT = [5, 17, 200, 3, 99, 41, 8]


@pytest.fixture(scope="module")
def upstream():
    return qwen.qwen3_5(vocab_size=VOCAB, max_position_embeddings=40)


@pytest.fixture(scope="module")
def model(upstream, tmp_path_factory):
    upstream.save_pretrained(folder := tmp_path_factory.mktemp("qwen"))
    return samebits.load(folder)


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    """Prompts take several pieces, and few shapes are compiled."""
    monkeypatch.setattr(generation, "_PIECE", 2)
    monkeypatch.setattr(generation, "_CAPACITY_STEP", 40)


def upstream_greedy(upstream, ids, count, **options):
    result = upstream.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, **options)
    return result[0, len(ids) :].tolist()


def test_greedy_ids_equal_transformers_and_end_before_a_stop_token(model, upstream):
    expected = upstream_greedy(upstream, PROMPT, 20)
    assert len(set(expected)) > 5
    assert generate(model, PROMPT, max_tokens=20) == expected
    assert generate(model, np.array(PROMPT), max_tokens=20, top_k=1) == expected
    before = expected[: expected.index(expected[9])]
    assert generate(model, PROMPT, max_tokens=20, stop=[expected[9]]) == before
    ending = nnx.clone(model)
    ending.assets = Assets({"generation_config.json": json.dumps({"eos_token_id": [expected[9]]}).encode()})
    assert generate(ending, PROMPT, max_tokens=20) == before


def test_generation_stops_at_the_last_position_and_says_so(model, caplog):
    assert len(generate(model, PROMPT, max_tokens=10**9)) == 40 - len(PROMPT)
    assert "the model's limit of 40" in caplog.text


def test_the_seed_decides_a_sample(model):
    first, again, other = (
        generate(model, PROMPT, max_tokens=12, temperature=1, seed=seed) for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize("seed", range(20))
def test_sampling_draws_from_transformers_distribution(seed):
    rng = np.random.default_rng(seed)
    logits = 3 * rng.standard_normal(50, np.float32)
    temperature, top_k, top_p = rng.uniform(0.2, 2), int(rng.integers(1, 70)), rng.uniform(0.05, 1)
    scores = torch.tensor(logits)[None]
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    found = generation.Sampling(temperature=temperature, top_k=top_k, top_p=top_p).probabilities(logits)
    np.testing.assert_allclose(found, scores.softmax(-1)[0], rtol=1e-4, atol=1e-30)


def test_text_and_chat_equal_transformers(model, upstream, tmp_path):
    Assets(tokenizer_files()).write(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    padding = {"suppress_tokens": list(range(len(tokenizer), VOCAB))}

    def expected(ids, ends):
        return tokenizer.decode(upstream_greedy(upstream, ids, 8, eos_token_id=ends, **padding), True)

    assert generate(model, "the cat", max_tokens=8, tokenizer=tmp_path) == expected(
        tokenizer("the cat").input_ids, [0]
    )
    assert generate(model, "", max_tokens=8, tokenizer=tmp_path) == expected([0], [0])
    answer = expected(
        tokenizer.apply_chat_template(turns("a"), add_generation_prompt=True)["input_ids"], [0, 2]
    )
    assert answer and generate(model, "a", max_tokens=8, tokenizer=tmp_path, chat=True) == answer
    assert generate(model, turns("a"), max_tokens=8, tokenizer=tmp_path) == answer
    assert "tokenizer.json" not in model.assets


def test_a_dequantized_model_computes_what_the_quantized_one_does():
    model = samebits.create(
        "gpt2", {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    )
    samebits.quantize(model, Recipe([("lm_head", NNCFInt(group_size=16)), ("*.wte", NNCFInt(group_size=8))]))
    forward = nnx.jit(lambda model: model(np.arange(8)[None]))
    np.testing.assert_allclose(forward(dequantized(model)), forward(model), atol=1e-6)
    assert slots(model)["lm_head.weight"].format == NNCFInt(group_size=16)


def test_aria_continues_a_piece_longer_than_its_context(tmp_path):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = samebits.create("aria", shape | {"max_seq_len": 40})
    piece = [0, *(i for n in range(30) for i in (510 + 13 * n, 17_227 + 10 * n, 16_731)), 1]
    midi.write_midi(piece, prompt := tmp_path / "prompt.mid")
    out = generate(model, str(prompt), max_tokens=12, temperature=1, out=tmp_path / "new" / "out.mid")
    notes = [message for message in mido.MidiFile(out) if message.type == "note_on" and message.velocity]
    assert len(notes) == 34 and {message.note for message in notes} >= set(range(36, 66))
    for place, message in [(None, "needs a place"), (prompt, "is the prompt")]:
        with pytest.raises(InputError, match=message):
            generate(model, prompt, out=place)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("text", {}, "--tokenizer"),
        ([], {}, "the prompt has 0 tokens"),
        ([1] * 40, {}, "the prompt has 40 tokens; the model takes from 1 to 39"),
        ([1, VOCAB], {}, f"the id {VOCAB} is not one"),
        ([[1, 2]], {}, "one list of token ids"),
        ([[1, 2], [3]], {}, "one list of token ids"),
        ([1.5], {}, "one list of token ids"),
        (7, {}, "one list of token ids"),
        ([1], {"chat": True}, "text or messages"),
        ([1], {"out": "a.mid"}, "`out` is for a MIDI prompt"),
        ([1], {"max_tokens": 0}, "max_tokens is 0"),
        ([1], {"temperature": -1}, "temperature is -1"),
        ([1], {"top_k": 0}, "top_k is 0"),
        ([1], {"top_p": 1.5}, "top_p is 1.5"),
    ],
)
def test_a_bad_request_is_named(model, prompt, options, message):
    with pytest.raises(InputError, match=message):
        generate(model, prompt, **options)


def test_sampled_text_follows_the_upstream_models_distribution(model, upstream, tmp_path):
    ids = np.load(samebits.sample(model, tmp_path / "ids.npy", sequences=70, length=12))
    assert ids.shape == (70, 12)
    assert len(np.unique(ids, axis=0)) == 70
    logs = torch.tensor(qwen.logits_of(upstream, ids)[:, :-1]).log_softmax(-1).numpy()
    surprise = -np.take_along_axis(logs, ids[:, 1:, None], -1)[..., 0]
    gaps = surprise + (np.exp(logs) * logs).sum(-1)
    error = gaps.std() / np.sqrt(gaps.size)
    assert abs(gaps.mean()) < 3 * error < (-logs.mean() - surprise.mean()) / 3
    with pytest.raises(InputError, match=r"has to be a new \.npy file"):
        samebits.sample(model, tmp_path / "ids.npy", length=12)
