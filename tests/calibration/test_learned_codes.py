"""Codes, scales and tables that are improved together after GPTQ."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from samebits.calibration.engine.results import latent_values
from samebits.calibration.methods import Problem, gptq, learned_codes
from samebits.calibration.statistics.hessians import INPUT_DAMPING, OUTPUT_DAMPING, Hessian
from samebits.quant import Q2_K, Q3_K, Q4_K, BlockFloat, MLXInt, ORTInt, Outliers, Palette, Sliced


def problem(rows, columns, blocks=1):
    """With the cost of a rounded matrix, written out in NumPy."""
    generator = np.random.default_rng(0)

    def gram(width):
        x = generator.normal(size=(4 * width, width)) / np.arange(1, width + 1) ** 0.5
        x = x @ generator.normal(size=(width, width)) * generator.lognormal(0, 0.3, width)
        return (x.T @ x / len(x)).astype(np.float32)

    w, h = generator.normal(size=(rows, columns)).astype(np.float32), gram(columns)
    g = np.stack([gram(-(-rows // blocks)) for _ in range(blocks)]) if blocks else None
    outputs = None if g is None else Hessian(jnp.asarray(g), np.inf, OUTPUT_DAMPING).factored()

    def cost(rounded):
        errors = np.asarray(rounded, float) - w
        if g is None:
            return (errors @ h * errors).sum()
        errors = np.pad(errors, ((0, -rows % blocks), (0, 0))).reshape(blocks, -1, columns)
        return (g @ errors @ h * errors).sum()

    return Problem(jnp.asarray(w), Hessian(jnp.asarray(h), np.inf, INPUT_DAMPING), None, outputs), cost


@pytest.mark.parametrize(
    ("format", "rows", "blocks"),
    [
        (Q2_K(), 64, 1),
        (Palette(2, 16), 64, 1),
        pytest.param(Q3_K(), 63, 2, marks=pytest.mark.slow),
        pytest.param(MLXInt(bits=3), 64, 1, marks=pytest.mark.slow),
        pytest.param(ORTInt(bits=2, block_size=32), 64, 0, marks=pytest.mark.slow),
        pytest.param(Sliced(Outliers(Palette(2)), 2), 64, 1, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_kind_of_format_gains_on_gptq_and_keeps_values_that_its_state_holds(format, rows, blocks):
    given, cost = problem(rows, 256, blocks)
    start = gptq.solve(format, given)
    found = learned_codes.improve(format, given, start)
    assert cost(found.rounded) < 0.92 * cost(start.rounded)
    for values in (found.rounded, latent_values(found)):
        np.testing.assert_array_equal(
            format.decode(format.encode(values, found.state), found.state), found.rounded
        )


def test_a_start_that_cannot_be_bettered_is_kept():
    given, _ = problem(8, 32)
    format = Palette(2)
    given = given._replace(w=format.apply(given.w, format.fit(given.w)))
    start = gptq.solve(format, given)
    assert learned_codes.improve(format, given, start) is start


def test_only_narrow_codes_are_learned():
    narrow = [Q2_K(), Q3_K(), MLXInt(bits=3), Sliced(Outliers(Palette(3)), 2)]
    assert all(map(learned_codes.suits, narrow))
    assert not any(map(learned_codes.suits, [None, Q4_K(), Outliers(Palette(4)), BlockFloat(bits=4)]))


def test_a_cpu_leaves_out_the_largest_matrices_of_a_large_model():
    def rounds(width, on_accelerator=False):
        kinds = {"attention": (width, width), "up": (4 * width, width), "down": (width, 4 * width)}
        shapes = {(kind, n): kinds[kind] for kind, n in itertools.product(kinds, range(48))}
        return learned_codes.rounds_for(shapes, on_accelerator=on_accelerator)

    assert list(rounds(256).values()) == list(rounds(1024, True).values()) == [25] * 144
    assert 48 < len(large := rounds(1024)) < 144 and set(large.values()) == {8}
    assert all(("attention", n) in large for n in range(48))
