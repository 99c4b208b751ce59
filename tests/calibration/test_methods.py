"""Statistics, and the rounding of one matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samebits.calibration.engine.results import latent_values
from samebits.calibration.methods import Problem, gptq
from samebits.calibration.statistics import noise, sums
from samebits.calibration.statistics.hessians import INPUT_DAMPING, OUTPUT_DAMPING, Hessian
from samebits.quant import (
    IQ4_NL,
    Q4_0,
    Q4_K,
    Q6_K,
    BlockFloat,
    Float16,
    MLXInt,
    NNCFInt,
    ORTInt,
    Outliers,
    Palette,
    Sliced,
)
from samebits.targets.base import relative_l2


def of_inputs(x, positions=np.inf):
    return Hessian(jnp.asarray(x.T @ x, jnp.float32), positions, INPUT_DAMPING)


def of_outputs(*blocks):
    return Hessian(jnp.stack([g.T @ g for g in blocks]), np.inf, OUTPUT_DAMPING).factored()


def test_the_blocked_sweep_equals_the_textbook_recurrence():
    generator, format = np.random.default_rng(0), NNCFInt(group_size=75)
    x = generator.normal(size=(600, 150)) @ generator.normal(size=(150, 150))
    w, gram = generator.normal(size=(6, 150)).astype(np.float32), (x.T @ x).astype(np.float32)
    solution = gptq.solve(format, Problem(jnp.asarray(w), of_inputs(x)))
    state, rounded, latent = solution.state, solution.rounded, latent_values(solution)

    # Optimal brain quantization: round a column, move the rest along the inverse Hessian, and drop it.
    inverse = np.linalg.inv(gram + 0.01 * np.diag(gram).mean() * np.eye(150))
    moving, expected = w.astype(float), np.zeros_like(w)
    for j in np.argsort(-np.diag(gram)):
        scale = np.asarray(state["scale"])[:, j // 75]
        expected[:, j] = np.clip(np.round(moving[:, j] / scale), -8, 7) * scale.astype(np.float16)
        moving -= np.outer(moving[:, j] - expected[:, j], inverse[j] / inverse[j, j])
        inverse -= np.outer(inverse[:, j], inverse[j] / inverse[j, j])
    np.testing.assert_array_equal(rounded, expected)
    np.testing.assert_array_equal(format.decode(format.encode(latent, state), state), expected)


def correlated(generator, rows, width):
    """Samples whose directions and whose coordinates both have very different sizes."""
    mixed = (
        generator.normal(size=(rows, width)) / np.arange(1, width + 1) @ generator.normal(size=(width, width))
    )
    return (mixed * generator.lognormal(size=width)).astype(np.float32)


@pytest.mark.parametrize(
    "format",
    [ORTInt(block_size=16), BlockFloat(bits=4, block_size=16), Sliced(Outliers(Palette(3)), 2)],
    ids=str,
)
@pytest.mark.slow
def test_each_kind_of_format_gains_from_the_inputs_and_then_from_the_outputs(format):
    generator = np.random.default_rng(0)
    x, g = correlated(generator, 500, 32), correlated(generator, 500, 32)
    w = jnp.asarray(generator.normal(size=(32, 32)), jnp.float32)
    inputs = of_inputs(x)
    (_, one_sided, *_), (state, two_sided, *_) = (
        gptq.solve(format, Problem(w, inputs, None, outputs)) for outputs in (None, of_outputs(g))
    )
    errors = [
        np.square(g @ (q - w) @ x.T).sum() for q in (format.apply(w, format.fit(w)), one_sided, two_sided)
    ]
    assert errors[1] < errors[0] / 2
    assert errors[2] < errors[1] / 1.5
    np.testing.assert_array_equal(format.apply(jnp.asarray(two_sided), state), two_sided)


def test_the_blocks_of_a_tall_matrix_are_rounded_as_each_would_be_alone():
    generator, format = np.random.default_rng(0), NNCFInt(group_size=32)
    inputs, w = of_inputs(correlated(generator, 500, 32)), jnp.asarray(generator.normal(size=(41, 32)), "f4")
    g = [correlated(generator, 500, 21) for _ in range(2)]
    g[1][:, 20] = 0  # The second block has a row to spare.
    both = of_outputs(*g)
    whole = gptq.solve(format, Problem(w, inputs, None, both)).rounded
    for index, rows in enumerate((w[:21], w[21:])):
        own = jax.tree.map(lambda x, index=index: x[index : index + 1], both)
        alone = gptq.solve(format, Problem(rows, inputs, None, own)).rounded
        np.testing.assert_array_equal(whole[21 * index :][:21], alone)
    assert not np.array_equal(whole, gptq.solve(format, Problem(w, inputs)).rounded)
    assert [sums.output_blocks(*case) for case in ((4096, 10**6), (28_672, 10**6), (100, 60))] == [1, 7, 4]


@pytest.mark.parametrize(
    "format", [Q4_0(), IQ4_NL(), Q4_K(), Q6_K(), MLXInt(), ORTInt(block_size=32)], ids=str
)
@pytest.mark.slow
def test_groups_that_try_scales_gain_and_keep_values_that_their_state_holds(format):
    generator = np.random.default_rng(0)
    x, w = correlated(generator, 2000, 256), jnp.asarray(generator.normal(size=(48, 256)), jnp.float32)
    x += generator.normal(size=x.shape) * x.std() / 4
    state, rounded, *_ = gptq.solve(format, Problem(w, inputs := of_inputs(x)))
    np.testing.assert_array_equal(format.decode(format.encode(rounded, state), state), rounded)
    factored = inputs.factored(format.inputs_per_group(w.shape))
    searched = gptq.ranges.fit(format, w, inputs.diagonal, factored.costs)
    fixed = gptq.rounded_by_columns(format, None, w, searched, factored, None).rounded
    assert np.square((rounded - w) @ x.T).sum() < 0.97 * np.square((fixed - w) @ x.T).sum()


def test_a_weighted_palette_is_scikit_learns_weighted_k_means():
    from sklearn.cluster import KMeans

    generator = np.random.default_rng(0)
    w = (generator.normal(size=(64, 8)) * np.arange(1, 9)).astype(np.float16).astype(np.float32)
    importance = 0.3 ** np.arange(8)
    best = KMeans(4, n_init=20, random_state=0).fit(w.reshape(-1, 1), sample_weight=np.tile(importance, 64))
    format = Palette(2)
    weighted, plain = (
        (np.square(format.apply(w, state) - w) @ importance).sum()
        for state in (format.fit_weighted(w, importance), format.fit(w))
    )
    assert weighted < 1.01 * best.inertia_ < plain / 1.5


def test_the_statistics_are_the_weighted_sums():
    generator, device = np.random.default_rng(0), jax.devices()[0]
    x, wanted = generator.normal(size=(2, 2650, 1030)).astype(np.float32)
    r, r_wanted = generator.normal(size=(2, 2650, 7)).astype(np.float32)
    weights = generator.uniform(-0.2, 1, (2650, 1)).clip(0).astype(np.float32)
    inputs, outputs = sums.Sum(sums.of_inputs), sums.Sum(sums.of_outputs(2))
    for rows in (slice(50), slice(50, 2100), slice(2100, None)):
        inputs.add(
            device, weights[rows], (x[rows].reshape(2, -1, 1030), r[rows]), (wanted[rows], r_wanted[rows])
        )
        outputs.add(device, r[rows])
    (found,), weighted = inputs.total(device), x * weights
    assert relative_l2(sums.symmetric(found.panels), x.T @ weighted) < 1e-5
    assert relative_l2(found.others[0], (wanted - x).T @ weighted) < 1e-5
    assert relative_l2(found.others[1], (r_wanted - r).T @ weighted) < 1e-5
    whole = np.pad(r.T @ (r / np.linalg.norm(r, axis=1, keepdims=True)), (0, 1))
    blocks = [sums.symmetric(block.panels) for block in outputs.total(device)]
    assert relative_l2(blocks, [whole[:4, :4], whole[4:, 4:]]) < 1e-5
    assert sums.effective_count(weights) == pytest.approx(
        weights.sum() ** 2 / np.square(weights).sum(), rel=1e-4
    )


def test_a_matrix_moves_to_the_least_squares_solution_before_it_is_rounded():
    generator = np.random.default_rng(0)
    x, w = generator.normal(size=(200, 12)).astype("f4"), generator.normal(size=(5, 12)).astype("f4")
    wanted = (x @ (np.eye(12) + generator.normal(size=(12, 12)) / 5)).astype("f4")
    found = gptq.solve(Float16(), Problem(w, of_inputs(x), w @ (wanted - x).T @ x)).rounded
    assert relative_l2(found, np.linalg.lstsq(x, wanted @ w.T)[0].T) < 0.01 < relative_l2(found, w) / 30


def test_few_positions_do_not_make_rounding_worse_than_without_data():
    generator, format = np.random.default_rng(0), Palette(3)
    x, w = generator.normal(size=(40, 128)).astype("f4"), generator.normal(size=(64, 128)).astype("f4")
    plain, trusting, shrunk = (
        np.square(q - w).sum()  # The inputs are white, so this is the error on all other data.
        for q in (
            format.apply(w, format.fit(w)),
            *(gptq.solve(format, Problem(w, of_inputs(x, n))).rounded for n in (np.inf, 40)),
        )
    )
    assert shrunk < 1.25 * plain < trusting


def test_the_noise_has_the_fisher_information_as_its_covariance():
    logits = jnp.array([2.0, 0.0, -1.0, 0.5])
    drawn = noise.logit_noise(jnp.tile(logits, (40_000, 1)), jax.random.key(0))
    hessian = jax.hessian(jax.nn.logsumexp)(logits)
    np.testing.assert_allclose(drawn.T @ drawn / len(drawn), hessian, atol=3e-3)
