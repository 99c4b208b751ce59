import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samebits import InputError
from samebits.quant import Format, NNCFInt, kmeans
from samebits.quant.format import decode, encode
from samebits.quant.outliers import Outliers
from samebits.quant.palette import Palette
from samebits.quant.pruned import PrunedFloat16
from samebits.quant.sliced import Sliced
from samebits.targets.coreml.protobuf import coremltools
from tests.platforms import branches_of

W = np.random.default_rng(0).standard_t(4, (12, 50)).astype(np.float32)


def rounded(format, w, state):
    return np.asarray(decode(format, encode(format, w, state), state))


@pytest.mark.parametrize("size", [2_304, 131_072])
@pytest.mark.parametrize("clusters", [2, 16, 256])
@pytest.mark.parametrize("freedom", [2.5, 1000])
def test_the_fit_is_within_two_percent_of_coremltools_optimal_clustering(size, clusters, freedom):
    w = (0.02 * np.random.default_rng(0).standard_t(freedom, size)).astype(np.float16)
    values, counts = np.unique(w, return_counts=True)
    best = coremltools()._deps._kmeans1d.cluster(values, clusters, weights=counts).centroids

    def error(centres):
        return counts @ np.square(values.astype(float)[:, None] - np.float16(centres)).min(1)

    assert error(kmeans.centres(w.astype(np.float32), clusters)) <= 1.02 * error(best)


def test_a_huge_value_does_not_blur_the_small_ones():
    w = np.concatenate([[-6e4, 6e4], np.repeat([1e-5, 1.1e-5, 3e-5, 3.1e-5], 50)]).astype(np.float32)
    np.testing.assert_allclose(kmeans.centres(w, 4), [-6e4, 1.05e-5, 3.05e-5, 6e4], rtol=1e-2)


@pytest.mark.parametrize(("bits", "group_size"), [(1, None), (3, 4), (6, 1), (8, None)])
def test_each_weight_takes_the_nearest_entry_of_a_shuffled_table_with_repeats(bits, group_size):
    format, generator = Palette(bits, group_size), np.random.default_rng(bits)
    table = generator.normal(size=format.abstract_state(W.shape)["table"].shape).astype(np.float32)
    table[:, 2:4] = table[:, :1]
    entries = np.repeat(table.astype(np.float16), len(W) // len(table), axis=0).astype(float)
    nearest = np.take_along_axis(entries, np.abs(W[..., None] - entries[:, None]).argmin(-1), axis=1)
    np.testing.assert_array_equal(rounded(format, W, {"table": table}), nearest)


def test_ties_go_down_and_both_zeros_keep_their_entries():
    state, w = {"table": np.float32([[2, 0.0, -0.0, 1]])}, np.float32([[1.5, 0.5, -0.0, 0.0]])
    assert encode(Palette(2), w, state).tolist() == [[3, 1, 2, 1]]


def test_few_distinct_values_are_kept_exactly():
    w = np.float16(W).astype(np.float32)[:, :20]
    np.testing.assert_array_equal(rounded(Palette(8), w, Palette(8).fit(w)), w)


def test_no_array_is_as_large_as_weights_times_entries():
    format, w = Outliers(Palette(8)), jax.ShapeDtypeStruct((256, 256), jnp.float32)
    gradient = jax.grad(lambda w, state: jnp.square(format.apply(w, state)).sum(), (0, 1), allow_int=True)
    memory = jax.jit(gradient).lower(w, format.abstract_state(w.shape)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 32 * w.size


def test_an_entry_gets_the_gradients_of_its_weights_but_not_of_outliers():
    format, pull = Outliers(Palette(2), fraction=0.1), np.cos(W)
    state = format.fit(W)
    gradient = jax.grad(lambda w, state: (format.apply(w, state) * pull).sum(), (0, 1), allow_int=True)
    for_w, for_state = jax.jit(gradient)(W, state)
    inliers = np.abs(W) < np.sort(np.abs(W).ravel())[-60]
    wanted = np.bincount(np.asarray(encode(format, W, state)["dense"])[inliers], pull[inliers])
    np.testing.assert_array_equal(for_w, pull)
    np.testing.assert_allclose(for_state["dense"]["table"][0], wanted, rtol=1e-5)


@pytest.mark.parametrize(
    ("size", "fraction", "count"),
    [(2_304, 0.01, 24), (131_072, 0.01, 1_311), (100, 0.07, 7), (3, 0.01, 1), (5, 1, 5)],
)
def test_a_fit_picks_the_ceiling_even_among_ties(size, fraction, count):
    w = np.random.default_rng(0).integers(-3, 4, (1, size)).astype(np.float32)
    positions = np.asarray(Outliers(Palette(2), fraction).fit(w)["positions"])
    wanted = np.sort(np.argsort(-np.abs(w[0]), kind="stable")[:count])
    np.testing.assert_array_equal(positions[positions < size], wanted)


def test_an_outlier_is_the_sum_of_both_parts():
    format = Outliers(Palette(1))
    state = {"dense": {"table": np.float32([[0.25, -1]])}, "positions": format.padded([1], (1, 3))}
    state["beneath"] = np.full(len(state["positions"]), -1, np.float32)
    codes = encode(format, np.float32([[0.3, 7, -2]]), state)
    assert codes["dense"].tolist() == [[0, 1, 1]]
    assert np.asarray(codes["sparse"]).view(np.float16)[0] == 8
    assert decode(format, codes, state).tolist() == [[0.25, 7, -1]]


@pytest.mark.parametrize(
    "format",
    [
        Sliced(Outliers(Palette(3, group_size=2), 0.05), 3),
        Outliers(NNCFInt(group_size=25)),
        PrunedFloat16((3, 77)),
    ],
    ids=str,
)
def test_training_calibration_and_export_see_the_same_values(format):
    state = format.fit(W)
    wanted = rounded(format, W, state)
    columns = jax.jit(
        jax.vmap(lambda column, index: format.round_column(column, index, state, W.shape), (1, 0), 1)
    )
    np.testing.assert_array_equal(jax.jit(format.apply)(W, state), wanted)
    np.testing.assert_array_equal(columns(W, np.arange(W.shape[1])), wanted)
    np.testing.assert_array_equal(rounded(format, wanted, state), wanted)
    np.testing.assert_array_equal(jax.jit(lambda w: format.apply(w, format.fit(w)))(W), wanted)
    assert Format.from_data(format.to_data()) == format


def test_slices_are_independent_tensors():
    inner = Outliers(Palette(2))
    parts = [rounded(inner, part, inner.fit(part)) for part in np.split(W, 2)]
    np.testing.assert_array_equal(
        rounded(Sliced(inner, 2), W, Sliced(inner, 2).fit(W)), np.concatenate(parts)
    )


def test_the_size_is_that_of_the_reference_blobs():
    assert Outliers(Palette(8)).size_in_bits((4096, 1024)) == 8 * (4_194_304 + 512 + 524_288 + 2 * 41_944)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Palette(5), "1, 2, 3, 4, 6 or 8"),
        (lambda: Palette(4, group_size=5).check(W.shape), "12 output channels do not divide"),
        (lambda: Sliced(Palette(4), 5).check(W.shape), "into 5 slices"),
        (lambda: Sliced(Palette(4, group_size=4), 2).check(W.shape), "each of its 2 slices: 6 output"),
        (lambda: Outliers(Palette(4), fraction=0), "above 0"),
        (lambda: PrunedFloat16((600,)).check(W.shape), "position 600"),
    ],
)
def test_impossible_settings_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize("bits", [6, 8])
@pytest.mark.parametrize("spread", [1, 1e3, 0], ids=["even", "with outliers", "all equal"])
def test_a_large_matrix_gets_the_codes_of_its_small_parts(bits, spread):
    """Only a large one begins its search from a grid."""
    generator = np.random.default_rng(0)
    table = generator.normal(size=1 << bits) * bool(spread)
    table[:4] = -0.0, 0.0, spread, -spread
    state = {"table": np.float32(np.float16(table))[None]}
    entries = np.sort(state["table"][0])
    middles = (entries[1:] + entries[:-1]) / 2
    hard = [entries, middles, np.nextafter(middles, np.inf), np.float32([np.inf, -np.inf, 1e30, -1e30])]
    w = np.concatenate([*hard, generator.normal(size=1 << 16)], dtype="f4")[: 1 << 16].reshape(2, -1)
    parts = [Palette(bits).encode(row[None], state) for row in w]
    assert np.array_equal(Palette(bits).encode(w, state), np.concatenate(parts))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_an_entrys_gradient_is_the_sum_over_its_weights(platform):
    generator, format = np.random.default_rng(0), Palette(3, group_size=2)
    codes, weights = generator.integers(8, size=(4, 50), dtype=np.uint8), generator.normal(size=(4, 50))
    with branches_of(platform):
        found = jax.grad(lambda t: (format.decode(codes, {"table": t}) * weights).sum())(jnp.ones((2, 8)))
    expected = [
        np.bincount(c, w, 8) for c, w in zip(codes.reshape(2, -1), weights.reshape(2, -1), strict=True)
    ]
    np.testing.assert_allclose(found, expected, atol=1e-5)
