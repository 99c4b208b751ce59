import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import samebits
from samebits.layers.slots import slots
from samebits.models.conformer import Conformer, ConformerConfig, encoder
from samebits.models.conformer.transducer import _log_likelihood
from samebits.targets.base import relative_l2
from tests.models.parakeets import BLANK, FEATURES, LENGTHS, VOCAB, loaded, tiny, upstream, upstream_inputs

TOKENS, COUNTS = np.array([[3, 3, 0, 7], [5, 1, 0, 0]], np.int32), np.array([4, 2], np.int32)
LIMIT = 1e-4


def real(states, lengths):
    return np.concatenate([np.asarray(row)[:length] for row, length in zip(states, lengths, strict=True)])


def assert_same_gradients(gradients, theirs, prefix=""):
    found = {".".join(map(str, path[:-1])): leaf[...] for path, leaf in nnx.to_flat_state(gradients)}
    wanted = {prefix + name: tensor.grad.numpy() for name, tensor in theirs.named_parameters()}
    assert found.keys() == wanted.keys()
    for name, gradient in wanted.items():
        # Softmax ignores a bias on the keys, so both gradients are rounding noise.
        if not name.endswith("k_proj.bias"):
            assert relative_l2(found[name], gradient) < LIMIT, name


@nnx.jit
@functools.partial(nnx.value_and_grad, has_aux=True)
def task_gradient(model):
    states, lengths = model.encode(FEATURES, LENGTHS), model.encoded_lengths(LENGTHS)
    losses, _ = model.task_loss(states, lengths, TOKENS, COUNTS)
    return losses.sum(), (losses, states)


def test_the_defaults_are_the_released_encoder():
    weights = [slot.weight for slot in slots(Conformer(ConformerConfig())).values()]
    assert sum(np.prod(weight.shape) for weight in weights if weight.trainable) == 608_879_616


@pytest.mark.parametrize("queries_at_once", [256, 4])
def test_ctc_states_loss_gradients_and_text_match_transformers(tmp_path, monkeypatch, queries_at_once):
    import torch

    monkeypatch.setattr(encoder, "_QUERIES_AT_ONCE", queries_at_once)
    jax.clear_caches()
    theirs = upstream("CTC")
    model, lengths = loaded(theirs, tmp_path), [9, 6]
    states = theirs.encoder(**upstream_inputs()).last_hidden_state
    scores = theirs.ctc_head(states).log_softmax(-1).transpose(0, 1)
    wanted = torch.nn.functional.ctc_loss(
        scores, torch.tensor(TOKENS), lengths, COUNTS.tolist(), BLANK, "none"
    )
    wanted.sum().backward()
    (_, (losses, found)), gradients = task_gradient(model)
    assert model.encoded_lengths(LENGTHS).tolist() == lengths
    assert relative_l2(real(found, lengths), real(states.detach(), lengths)) < LIMIT
    np.testing.assert_allclose(losses, wanted.detach(), rtol=1e-5)
    assert_same_gradients(gradients, theirs)
    frames = theirs.generate(**upstream_inputs()).tolist()
    text = [[token for token, _ in itertools.groupby(row) if token != BLANK] for row in frames]
    assert model.greedy(found, np.array(lengths)) == text
    assert all(text)


def test_tdt_loss_gradients_and_text_match_transformers(tmp_path):
    import torch
    from transformers.loss.loss_tdt import tdt_loss

    theirs = upstream(
        "TDT", num_hidden_layers=1, attention_bias=False, convolution_bias=False, scale_input=False
    )
    model, tokens = loaded(theirs, tmp_path), torch.tensor(TOKENS).long()
    logits = theirs(
        **upstream_inputs(), decoder_input_ids=torch.nn.functional.pad(tokens, (1, 0), value=BLANK)
    ).logits
    sizes = torch.tensor([9, 6]), torch.tensor(COUNTS).long()
    wanted = tdt_loss(
        logits[..., :VOCAB], logits[..., VOCAB:], tokens, *sizes, BLANK, [0, 1, 2, 3, 4], 0, "none"
    )
    wanted.sum().backward()
    (_, (losses, states)), gradients = task_gradient(model)
    np.testing.assert_allclose(losses, wanted.detach(), rtol=1e-5)
    assert_same_gradients(gradients, theirs)

    band, mask = nnx.jit(Conformer.logits)(model, states, np.array([9, 6]), TOKENS, COUNTS)
    parts = torch.cat([part.log_softmax(-1) for part in logits.split([VOCAB, 5], -1)], -1).detach().numpy()
    assert mask.sum((1, 2)).tolist() == [9 * 5, 6 * 3]
    np.testing.assert_allclose(np.asarray(band)[mask], parts[np.asarray(mask)], atol=1e-4)


@pytest.mark.parametrize("head", ["TDT", "RNNT"])
def test_transducers_decode_as_transformers_does(tmp_path, head):
    import torch

    theirs = upstream(head, num_hidden_layers=1)
    with torch.no_grad():
        theirs.decoder.decoder_projector.weight.mul_(8)
        theirs.joint.head.weight.sub_(theirs.joint.head.weight.mean(1, keepdim=True))
        theirs.joint.head.weight[BLANK].abs_().mul_(0.5)
        if head == "TDT":  # transformers has no limit on the tokens of one frame, so it must not get stuck.
            theirs.joint.head.weight[VOCAB].mul_(0.3)
    # A random encoder says the same at every frame, so both heads get states that vary.
    states = np.random.default_rng(0).normal(0, 2, (2, 9, 24)).astype(np.float32)
    model, wanted = loaded(theirs, tmp_path), []
    durations = list(range(VOCAB, VOCAB + 5)) if head == "TDT" else None
    for row, length, heard in zip(FEATURES, LENGTHS, (states[:1], states[1:, :6]), strict=True):
        with theirs.encoder_projector.register_forward_pre_hook(lambda *_, heard=heard: torch.tensor(heard)):
            result = theirs.generate(
                torch.tensor(row[None, :length]),
                decoder_start_token_id=BLANK,
                suppress_tokens=durations,
                max_new_tokens=99,
            )
        wanted.append([token for token in result.sequences[0].tolist() if token != BLANK])
    assert model.greedy(states, np.array([9, 6])) == wanted
    assert len(set(wanted[0] + wanted[1])) > 2


@pytest.mark.parametrize("skips", [((1,), (0,)), ((0, 1, 3), (0, 1, 3)), ((1, 2), (1, 2))])
def test_the_transducer_sum_equals_a_walk_over_every_path(skips):
    generator = np.random.default_rng(0)
    blanks, labels = (generator.uniform(0.1, 0.9, (7, 4, len(kind))) for kind in skips)

    def paths(frame, node, length, count):
        if frame >= length:
            return 0
        total = 0
        for weight, skip in zip(blanks[frame, node], skips[0], strict=True):
            if skip:
                ends = (frame + skip, node) == (length, count)
                total += weight * (1 if ends else paths(frame + skip, node, length, count))
        for weight, skip in zip(labels[frame, node], skips[1], strict=True):
            total += weight * paths(frame + skip, node + 1, length, count) if node < count else 0
        return total

    found = jax.jit(functools.partial(_log_likelihood, *skips, jnp.log(blanks), jnp.log(labels)))
    for sizes in [(7, 3), (5, 2), (2, 3), (1, 0), (4, 0)]:
        assert np.exp(found(*sizes)) == pytest.approx(paths(0, 0, *sizes), rel=1e-5)


def test_a_transcript_that_cannot_fit_scores_nothing():
    model = tiny(head="ctc")
    assert model.min_frames([3, 3, 0, 7]) == 5
    states = np.ones((2, 5, 24), np.float32)
    losses, counts = nnx.jit(Conformer.task_loss)(
        model, states, np.array([5, 4]), TOKENS[[0, 0]], COUNTS[[0, 0]]
    )
    assert counts.tolist() == [4, 0]
    assert losses[0] > 0 == losses[1]


def test_other_subsamplers_and_activations_match_transformers(tmp_path):
    sizes = {"subsampling_factor": 4, "subsampling_conv_kernel_size": 5, "num_attention_heads": 3}
    theirs = upstream(num_hidden_layers=1, hidden_act="gelu", subsampler_hidden_act="silu", **sizes)
    wanted = theirs(**upstream_inputs()).last_hidden_state.detach()
    found = loaded(theirs, tmp_path).encode(FEATURES, LENGTHS)
    assert relative_l2(real(found, [18, 11]), real(wanted, [18, 11])) < LIMIT


@pytest.mark.parametrize("training", [False, True])
def test_padding_changes_neither_frames_nor_statistics(tmp_path, training):
    import torch

    theirs = upstream(num_hidden_layers=1)
    model, clip = loaded(theirs, tmp_path), FEATURES[1:, :43]
    model.set_options(language=None, task=None, train_batch_norm=training)
    model.train()
    wanted = theirs.train(training)(torch.tensor(clip)).last_hidden_state.detach()
    noisy = np.full((2, 70, 16), np.nan, np.float32)
    noisy[0, :43] = clip
    found = nnx.jit(Conformer.encode)(model, noisy, np.array([43, 0]))
    assert relative_l2(found[:1, :6], wanted) < LIMIT
    for name in ("running_mean", "running_var"):
        ours = slots(model)[f"encoder.layers.0.conv.norm.{name}"].value()
        np.testing.assert_allclose(ours, getattr(theirs.layers[0].conv.norm, name), rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_attention_keeps_memory_linear_in_length():
    model = tiny(head="ctc")

    def scratch(frames):
        gradient = jax.jit(nnx.grad(lambda model, x: model.encode(x, np.int32([frames]))[..., 0].sum()))
        lowered = gradient.lower(model, jax.ShapeDtypeStruct((1, frames, 16), jnp.float32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(65_536) < 8.5 * scratch(8192)


@pytest.mark.slow
def test_recomputing_layers_changes_no_gradient(monkeypatch):
    model = tiny(head="ctc")

    def run():
        traced = jax.jit(nnx.grad(lambda model: model.encode(FEATURES, LENGTHS)[..., 0].sum())).trace(model)
        return "remat" in str(traced.jaxpr) or "checkpoint" in str(traced.jaxpr), traced.lower().compile()(
            model
        )

    recomputes, plain = run()
    assert not recomputes
    monkeypatch.setattr(encoder, "_KEPT_VALUES", 0)
    recomputes, again = run()
    assert recomputes
    model.set_attributes(recompute=False)
    assert not run()[0]
    for a, b in zip(jax.tree.leaves(plain), jax.tree.leaves(again), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("mels", [80, 128])
def test_features_match_transformers(mels):
    import transformers

    time = np.arange(9_999) / 16_000
    audio = (0.3 * np.sin(3000 * time**2) + np.random.default_rng(0).normal(0, 0.01, len(time))).astype("f4")
    wanted = transformers.ParakeetFeatureExtractor(feature_size=mels)(
        audio, sampling_rate=16_000, return_tensors="pt"
    )
    found = tiny(num_mel_bins=mels).features(audio)
    assert len(found) == wanted.attention_mask.sum()
    assert relative_l2(found, wanted.input_features[0, : len(found)]) < LIMIT
    padded = tiny(num_mel_bins=mels, window=100).features(audio)
    np.testing.assert_array_equal(padded, np.pad(found, ((0, 100 - len(found)), (0, 0))))


def test_a_bare_encoder_borrows_a_frozen_head():
    model, donor = tiny(), tiny(head="tdt", decoder_hidden_size=8)
    with pytest.raises(samebits.InputError, match="--head-from"):
        model.greedy(np.zeros((1, 2, 24)), np.array([2]))
    with pytest.raises(samebits.InputError, match=r"width 16.*width 24"):
        model.take_head(tiny(head="ctc", hidden_size=16))
    model.take_head(donor)
    assert model.config == donor.config
    assert model.head_sha256() == donor.head_sha256()
    assert not model.head_has_changed()
    assert {path[0] for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))} == {"encoder"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_attention_heads": 5}, "multiple of the 5"),
        ({"conv_kernel_size": 4}, "must be odd"),
        ({"subsampling_factor": 6}, "subsampling_factor is 6"),
        ({"blank_token_id": 12}, "blank id is 12"),
        ({"durations": [0]}, "durations"),
        ({"num_hidden_layers": 0}, "above zero"),
    ],
)
def test_a_bad_config_is_refused(change, message):
    with pytest.raises(samebits.InputError, match=message):
        tiny(**change)
