"""The KL between two Conformers' distributions over transcripts."""

import collections
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from samebits.layers.compiled import compiled
from samebits.layers.slots import slots
from samebits.models.base import Draws
from samebits.models.conformer import ctc, transducer
from samebits.tasks import losses
from tests.models.parakeets import tiny

HEADS = {
    "ctc": {},
    "tdt": {"head": "tdt", "decoder_hidden_size": 8},
    "rnnt": {"head": "rnnt", "decoder_hidden_size": 8},
}
transcript_kl = compiled(lambda models, *arrays: losses.transcript_kl(*models, *arrays))


def over_transcripts(logits):
    """Every alignment's probability, added up by its transcript. The last class is the blank."""
    p, found = np.asarray(jax.nn.softmax(logits), float), collections.Counter()
    for path in itertools.product(range(p.shape[1]), repeat=len(p)):
        said = tuple(x for x, _ in itertools.groupby(path) if x != p.shape[1] - 1)
        found[said] += p[np.arange(len(p)), path].prod()
    return found


def test_ctcs_draws_give_the_kl_that_a_sum_over_every_alignment_gives():
    teacher, student = np.random.default_rng(0).normal(0, 1.5, (2, 1, 6, 3)).astype(np.float32)
    p, q = (over_transcripts(x[0, :5]) for x in (teacher, student))

    def estimate(key):
        lengths = jnp.array([5])
        draws = ctc.draw(teacher, lengths, 2, key)
        own, other = (
            jax.vmap(lambda d, x=x: ctc.loss(x, lengths, d.tokens, d.counts, 2))(draws)
            for x in (teacher, student)
        )
        return (other - own).mean()

    found = jax.jit(jax.vmap(estimate))(jax.random.split(jax.random.key(0), 200)).mean()
    # The standard error of 12,800 draws is about 1% of it.
    assert found == pytest.approx(sum(p[y] * np.log(p[y] / q[y]) for y in p), rel=0.04)


def test_a_token_that_comes_a_frame_late_costs_nothing_and_another_token_does():
    model = tiny(head="ctc")
    slots(model)["ctc_head.weight"].set_latent(np.eye(12, 24)[..., None])
    wanted, late, wrong = (
        20 * jax.nn.one_hot(jnp.array([path]), 24)
        for path in ([11, 3, 11, 11, 5, 11], [11, 11, 3, 11, 11, 5], [11, 3, 11, 11, 6, 11])
    )
    (kl, tokens), (other, _) = (
        transcript_kl((model, model), wanted, x, np.array([6])) for x in (late, wrong)
    )
    assert abs(kl) < 1e-4 and tokens == 2 and other > 15


@pytest.mark.parametrize("head", ["tdt", "rnnt"])
def test_a_transducers_drawn_losses_are_the_probabilities_of_its_draws(head):
    model = tiny(**HEADS[head], vocab_size=3, max_symbols_per_step=10)
    states, lengths = np.random.default_rng(0).normal(0, 2, (1, 5, 24)).astype(np.float32), jnp.array([4])
    # Four frames leave room for three tokens.
    every = [y for n in range(4) for y in itertools.product(range(2), repeat=n)]
    tokens = jnp.array([[[*y, *[0] * (4 - len(y))]] for y in every])
    listed = Draws(tokens, jnp.array([[len(y)] for y in every]), jnp.zeros_like(tokens))

    @compiled
    def both(model):
        keys = jax.random.split(jax.random.key(0), 1000)
        return model.drawn_losses(states, lengths, listed), jax.vmap(
            lambda k: model.draw(states, lengths, k)
        )(keys)

    found, draws = both(model)
    rows = zip(draws.tokens.reshape(-1, 4).tolist(), draws.counts.ravel().tolist(), strict=True)
    seen = collections.Counter(tuple(row[:count]) for row, count in rows)
    assert np.exp(-found).sum() == pytest.approx(1, abs=1e-5)
    # Four standard errors of 8,000 draws.
    np.testing.assert_allclose([seen[y] / 8000 for y in every], np.exp(-found[:, 0]), atol=0.022)


def test_a_long_draw_is_summed_over_exactly_the_paths_in_its_band(monkeypatch):
    monkeypatch.setattr(transducer, "BAND", 3)
    model, lengths = tiny(**HEADS["tdt"]), jnp.array([14])
    states = np.random.default_rng(0).normal(0, 4, (1, 14, 24)).astype(np.float32)
    tokens, starts = (
        np.array([[3, 1, 4, 1, 5, 9, 2, 0, 0, 0]]),
        np.array([[0, 2, 3, 6, 8, 9, 12, 14, 14, 14]]),
    )
    drawn = Draws(tokens[None], np.array([[7]]), starts[None])
    found = compiled(lambda m: m.drawn_losses(states, lengths, drawn))(model)
    lattice = compiled(lambda m: m.joint(m.encoder_projector(states)[0, :, None], m.decoder.prefixes(tokens)))
    classes, durations = (np.exp(np.asarray(x, float)) for x in lattice(model))

    @functools.cache
    def paths(frame, node):
        if frame >= 14:
            return node == 7
        if node > 7 or not 0 <= node - np.clip((starts < frame).sum() - 1, 0, 8) < 3:
            return 0
        blank, label = classes[frame, node, -1], classes[frame, node, tokens[0, node]]
        return sum(
            share * (blank * paths(frame + max(skip, 1), node) + label * paths(frame + skip, node + 1))
            for skip, share in enumerate(durations[frame, node])
        )

    assert found.item() == pytest.approx(-np.log(paths(0, 0)), rel=1e-5)


@pytest.mark.parametrize("head", HEADS)
def test_the_kl_is_zero_from_itself_ignores_padding_and_has_a_gradient_that_lowers_it(head):
    model, lengths = tiny(**{"head": "ctc", **HEADS[head]}), np.array([9, 6, 0])
    wanted, noise = np.random.default_rng(0).normal(0, 3, (2, 3, 9, 24)).astype(np.float32)

    def kl(states, wanted=wanted, lengths=lengths):
        return losses.transcript_kl(nnx.clone(model), nnx.clone(model), wanted, states, lengths)[0]

    both = jax.jit(lambda x: (kl(x), jax.grad(lambda x: kl(x).sum())(x)))
    assert np.abs(both(wanted)[0]).max() < 1e-5
    before, gradient = both(moved := wanted + noise)
    assert before[2] == 0 and not gradient[1, 6:].any()
    assert 0 < both(moved - gradient)[0].sum() < before.sum()
    np.testing.assert_allclose(
        jax.jit(kl)(moved[1:2, :6], wanted[1:2, :6], lengths[1:2]), before[1:2], rtol=1e-4
    )
