import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import samebits
from samebits import InputError
from samebits.cli.demo import SPEECH
from samebits.data import read_audio
from samebits.layers.slots import slots
from samebits.models.whisper import Whisper, WhisperConfig
from samebits.targets.base import relative_l2
from tests.whispers import INT4, SIZES, features, tiny_whisper

TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 2}


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.WhisperConfig(**SIZES, **TOKENS, begin_suppress_tokens=None)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    folder = tmp_path_factory.mktemp("upstream")
    model.save_pretrained(folder)
    return model, folder


def compare_with_transformers(theirs, ours, x, ids):
    """The largest relative L2 error of the states, the logits and each parameter's gradient."""
    import torch

    result = theirs(torch.tensor(x).transpose(1, 2), decoder_input_ids=torch.tensor(ids[:, :-1]))
    # In float32, PyTorch's sum over 51,865 strided classes is too coarse for confident predictions.
    torch.nn.functional.cross_entropy(
        result.logits.double().transpose(1, 2), torch.tensor(ids[:, 1:])
    ).backward()

    def loss(model):
        states = model.encode(x)
        logits = model.decode(states, ids[:, :-1])
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), ids[:, 1:, None], -1)
        return -picked.mean(), (states, logits)

    gradients, (states, logits) = nnx.jit(nnx.grad(loss, has_aux=True))(ours)
    errors = {
        "states": relative_l2(states, result.encoder_last_hidden_state.detach()),
        "logits": relative_l2(logits, result.logits.detach()),
    }
    for path, gradient in nnx.to_flat_state(gradients):
        name = ".".join(map(str, path[:-1]))
        errors[name] = relative_l2(gradient[...], theirs.model.get_parameter(name).grad)
    assert len(errors) == 2 + len(list(theirs.parameters())) - 1  # The encoder's positions are fixed.
    return errors


def test_outputs_and_gradients_equal_transformers(upstream):
    ours = samebits.load(upstream[1])
    errors = compare_with_transformers(
        upstream[0], ours, features(ours), np.random.default_rng(0).integers(1, 40, (2, 9))
    )
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


def test_cached_greedy_decoding_equals_decoding_without_a_cache():
    model = tiny_whisper(samebits.Recipe([("*", samebits.quant.NNCFInt(bits=8))]), seed=3)
    for slot in slots(model).values():  # Large weights, so that the next token depends on the earlier ones.
        if slot.path.startswith("decoder") and slot.kind == "linear":
            slot.set_latent(8 * slot.value())
    samebits.quantize(model, "none")
    states = nnx.jit(Whisper.encode)(model, features(model))
    rows = model.greedy(states, None)
    assert len(set(rows[0])) > 3
    padded = np.array([row + [0] * (24 - len(row)) for row in rows])
    best = np.asarray(nnx.jit(Whisper.decode)(model, states, padded)).argmax(-1)
    for row, choices in zip(rows, best, strict=True):
        assert row[1:] == choices[: len(row) - 1].tolist()


@pytest.mark.parametrize("mels", [80, 128])
def test_features_equal_transformers(mels):
    import transformers

    audio = read_audio(SPEECH / "test-00.opus")
    expected = transformers.WhisperFeatureExtractor(mels)(audio, sampling_rate=16_000).input_features[0].T
    found = Whisper(WhisperConfig(num_mel_bins=mels, encoder_layers=1, decoder_layers=0)).features(audio)
    np.testing.assert_allclose(found, expected, atol=1e-4)  # Theirs is a float32 FFT.


def test_a_safetensors_export_runs_in_transformers_with_the_decoded_weights(upstream, tmp_path):
    import torch
    import transformers

    model = samebits.load(upstream[1])
    samebits.quantize(model, INT4)
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(
        samebits.export(model, tmp_path / "out", "safetensors")
    )
    assert np.array_equal(
        theirs.model.encoder.layers[1].fc1.weight.detach(), model.encoder.layers[1].fc1.weight()
    )
    x = features(model)
    states = theirs.model.encoder(torch.tensor(x).transpose(1, 2)).last_hidden_state.detach()
    assert relative_l2(nnx.jit(Whisper.encode)(model, x), states) < 1e-5
    assert samebits.verify(tmp_path / "out", against=model)


def test_large_v3_has_its_published_size_and_traces():
    sizes = {"d_model": 1280, "num_mel_bins": 128, "vocab_size": 51866}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 32, f"{part}_attention_heads": 20, f"{part}_ffn_dim": 5120}
    model = Whisper(WhisperConfig(**sizes))
    assert samebits.inspect(model).parameters == 1_543_490_560
    graph, variables = nnx.split(model.encoder)
    x = jax.ShapeDtypeStruct((1, 3000, 128), jnp.float32)
    assert jax.eval_shape(lambda v, x: nnx.merge(graph, v)(x), variables, x).shape == (1, 1500, 1280)


def test_features_of_the_wrong_shape_are_refused():
    with pytest.raises(InputError, match=r"\[batch, 200, 80\], not \[1, 80, 200\]"):
        tiny_whisper().encode(np.zeros((1, 80, 200), np.float32))


@pytest.mark.slow
def test_whisper_tiny_equals_transformers_in_outputs_gradients_and_transcripts():
    import torch
    import transformers

    theirs = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    ours = samebits.load("openai/whisper-tiny")
    x = ours.features(read_audio(SPEECH / "test-00.opus"))[None]
    states = nnx.jit(Whisper.encode)(ours, x)
    for language, task in (("de", "translate"), ("en", "transcribe")):
        ours.set_options(language=language, task=task, train_batch_norm=False)
        (tokens,) = ours.greedy(states, None)
        expected = theirs.generate(torch.tensor(x).transpose(1, 2), language=language, task=task)[0].tolist()
        assert tokens[4:-1] == expected
    assert ours.detokenize(tokens).startswith("The lighthouse keeper")
    assert ours.tokenize(ours.detokenize(tokens)) == tokens
    errors = compare_with_transformers(theirs, ours, x, np.array([tokens]))
    print("states", errors["states"], "logits", errors["logits"], "worst", max(errors.values()))
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
    with pytest.raises(InputError, match="no language 'eng'; did you mean 'en'"):
        ours.set_options(language="eng", task=None, train_batch_norm=False)
