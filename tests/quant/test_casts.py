"""d-Matrix's formats, against dmx-compressor's stored results, the package itself, and known cases."""

import json
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from samebits import InputError
from samebits.quant.block import BlockFloat, ScaledBlock
from samebits.quant.cast import Chained
from samebits.quant.format import Format
from samebits.quant.shorthand import parse_format
from samebits.targets.dmx.checking import environment_for
from tests.targets.dmx.vendor import interpreter

SBFP = "SBFP<XP[4,0](CSN)><FP[0|4|4,7](FN)>{16}"
EXACT = [
    *(f"BFP[{p}|8]{{{b}}}({flags})" for p, b, flags in [
        (2, 8, "SN"), (4, 128, "SN"), (8, 128, "SN"), (16, 64, "SN"), (22, 7, "SN"), (4, 16, "_N"),
        (8, 64, "_N"), (6, 32, "SD"), (6, 32, "SU"), (4, 32, "_D"), (24, 1, "SN"), (2, 1, "SN"),
    ]),
    "FP[1|5|10,15](FN)", "FP[1|5|10,15](_N)", "FP[1|4|3,7](_N)", "FP[0|4|4,12](FN)", "FP[1|8|7,127](_N)",
    "FP[1|3|0,2](_N)", "FP[1|8|23,127](_N)",
    "XP[8,0](CSN)", "XP[8,+4](C_N)", "XP[4,-1](__N)", "XP[6,+2](CSU)", "XP[6,+2](C_D)", "XP[24,+10](CSN)",
    SBFP, "SBFP<XP[8,0](CSN)><FP[0|4|4,16](_N)>{32}",
    "MXFP4[E2M1]{32}", "MXFP6[E3M2]{64}", "MXFP8[E4M3]{4}", "MXFP8[E5M2]{32}", "MXINT8{32}", "SAME",
]  # fmt: skip


def cast(name, x, axis=-1):
    return np.asarray(jax.jit(parse_format(name, axis).cast)(np.asarray(x, np.float32)))


def mismatches(found, expected):
    return np.count_nonzero(found.view(np.uint32) != expected.view(np.uint32))


def test_the_reference_vectors(shared):
    vectors = load_file(shared / "reference" / "dmx_vectors.safetensors")
    x = vectors.pop("input")
    assert len(vectors) == 20
    assert {name: mismatches(cast(name, x), y) for name, y in vectors.items()} == dict.fromkeys(vectors, 0)


def hard_values():
    rng = np.random.default_rng(0)
    shape = (128, 300)
    scales = np.exp2(rng.integers(-40, 40, (128, 1)))
    ties = (rng.integers(-256, 256, shape) / 2 * np.exp2(rng.integers(-8, 2, (128, 1)))).astype(np.float32)
    near = (ties.view(np.int32) + rng.integers(-40, 40, shape, np.int32) * (ties != 0)).view(np.float32)
    powers = np.exp2(rng.integers(-40, 40, shape)).astype(np.float32)
    below = (powers.view(np.int32) - rng.integers(0, 40, shape, np.int32)).view(np.float32)
    parts = [rng.normal(size=shape), rng.normal(size=shape) * scales, ties, near, below]
    return np.concatenate(parts).astype(np.float32)


@pytest.mark.slow
def test_dmx_compressor_gives_the_same_bits(tmp_path):
    x = hard_values()
    cases = [(name, -1) for name in EXACT] + [(name, 0) for name in (EXACT[2], EXACT[5], SBFP)]
    save_file({"x": x}, tmp_path / "x.safetensors")
    script = f"""
from dmx.compressor import Format
from safetensors.torch import load_file, save_file
x = load_file("x.safetensors")["x"]
cases = {json.dumps(cases)}
results = [Format.from_shorthand(name).cast(x.clone(), axis).contiguous() for name, axis in cases]
save_file({{str(i): y for i, y in enumerate(results)}}, "y.safetensors")
"""
    python = interpreter()
    subprocess.run([python, "-c", script], cwd=tmp_path, env=environment_for(python, tmp_path), check=True)
    expected = load_file(tmp_path / "y.safetensors")
    counts = {case: mismatches(cast(case[0], x, case[1]), expected[str(i)]) for i, case in enumerate(cases)}
    assert {case: count for case, count in counts.items() if count} == {}


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("BFP[4|8]{4}(SN)", [7.9, -7.9, 2.5, -0.4, 0.3], [7, -7, 2, 0, 0.3125]),
        ("BFP[4|8]{4}(SN)", [4, 0.5 + 2**-22], [4, 0]),  # The first rounding makes it a tie.
        ("BFP[4|8]{4}(_N)", [-7.5, -7.4, 7.5], [-8, -7, 7]),
        ("BFP[4|8]{4}(SU)", [4, -1.5], [5, -1]),
        ("BFP[4|8]{2}(SN)", [-0.0, 0.0], [0, 0]),
        ("BFP[24|8]{1}(SN)", [1 + 2**-23, 2**-148], [1, 2**-148]),
        ("FP[1|5|10,15](FN)", [65520, -np.inf, np.nan, -(2**-15)], [65536, -131008, 131008, 0]),
        ("FP[1|4|3,7](_N)", [1e3, 2**-9, -(2**-10)], [480, 2**-9, 0]),
        ("XP[8,0](CSN)", [-200, -0.3, 2.5, 0.5 + 2**-24], [-127, -0.0, 2, 0]),
        ("XP[8,+4](C_N)", [-200, 200], [-8, 7.9375]),
        (SBFP, [7.1, -3.5], [7, -3]),
        ("MXFP4[E2M1]{2}", [0, 0, 7.9, 0.3], [-0.0, -0.0, 6, 0.5]),
    ],
)
def test_documented_cases(name, x, expected):
    assert not mismatches(cast(name, x), np.array(expected, np.float32))


@pytest.mark.parametrize("peak", [np.inf, np.nan, 2.0**126])
def test_a_block_out_of_range_is_nan_and_spares_the_others(peak):
    np.testing.assert_array_equal(cast("BFP[8|8]{2}(SN)", [peak, 1, 2, 1]), [np.nan, np.nan, 2, 1])


@pytest.mark.parametrize("name", ["BFP[4|8]{8}(SN)", "MXFP4[E2M1]{8}", SBFP])
def test_any_axis_is_the_last_axis_transposed(name):
    x = np.random.default_rng(0).normal(size=(3, 20, 5))
    assert not mismatches(cast(name, x, 1), cast(name, x.swapaxes(1, 2)).swapaxes(1, 2))


@pytest.mark.parametrize(
    "name", ["BFP[4|8]{4}(SN)", "FP[1|4|3,7](FN)", "XP[4,0](CSN)", "MXFP4[E2M1]{4}", SBFP]
)
def test_the_gradient_is_the_identity_even_when_clamped_or_flushed(name):
    x, weights = jnp.array([1e6, 7.9, 1e-9, 0]), jnp.array([1.0, 2, 3, 4])
    gradient = jax.jit(jax.grad(lambda x: parse_format(name).cast(x) @ weights))(x)
    np.testing.assert_array_equal(gradient, weights)


@pytest.mark.parametrize(
    "name", ["BFP[4|8]{2}(SS)", "FP[1|4|1,7](FS)", "XP[4,0](CSS)", "SBFP<XP[4,0](CSS)><FP[0|4|4,7](FS)>{2}"]
)
def test_stochastic_rounding_is_unbiased_and_follows_its_key(name):
    format = parse_format(name)
    x, draw = np.tile(np.float32([7, -2.3]), (20_000, 1)), jax.jit(format.cast)
    first, again, other = (np.asarray(draw(x, jax.random.key(seed)))[:, 1] for seed in (0, 0, 1))
    assert set(first) == {-2, -3}
    assert abs(first.mean() + 2.3) < 0.013  # four standard errors
    assert (first == again).all() and (first != other).any()
    with pytest.raises(InputError, match="pass a key"):
        format.cast(x)


@pytest.mark.parametrize(
    "format",
    [
        *map(
            parse_format, ["BFP[4|8]{8}(SN)", "BFP[4|8]{4,0}(_N)", "MXFP4[E2M1]{8}", SBFP, "FP[1|4|3,7](_N)"]
        ),
        Chained(ScaledBlock(), BlockFloat(block_size=8)),
    ],
    ids=str,
)
def test_a_column_rounds_as_it_does_in_the_matrix(format):
    @jax.jit
    def both(w):
        state = format.fit(w)
        column = lambda i: format.round_column(w[:, i], i, state, w.shape)  # noqa: E731
        return jax.lax.map(column, jnp.arange(20)).T, format.cast(w)

    np.testing.assert_array_equal(*both(np.random.default_rng(0).normal(size=(6, 20)).astype(np.float32)))


def test_sizes_count_a_short_last_block():
    assert parse_format("BFP[4|8]{128}(SN)").size_in_bits((3, 200)) == 600 * 4 + 6 * 8
    assert parse_format(SBFP, 0).size_in_bits((20, 3)) == 60 * 4 + 6 * 8


@pytest.mark.parametrize("name", [*EXACT, "BFP[8|8]{128,-2}(SS)"])
def test_names_and_saved_recipes_give_the_format_back(name):
    format = parse_format(name)
    assert str(format) == name
    assert Format.from_data(json.loads(json.dumps(format.to_data()))) == format


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("INT8", "no known kind"),
        ("SAMEish", "malformed"),
        ("BFP[8|8]{128}", r"write it like BFP\[8\|8\]\{128\}\(SN\)"),
        ("BFP[8|5]{128}(SN)", "malformed"),
        ("BFP[8|8]{0}(SN)", "block_size is 0"),
        ("BFP[23|8]{64}(SN)", "from 2 to 22"),
        ("BFP[8|8]{1}(SU)", "no rounding 'up'"),
        ("FP[1|5|10,15](FD)", "no rounding 'down'"),
        ("FP[1|8|7,15](FN)", "the bias is 15"),
        ("FP[1|8|23,127](FN)", "23 fraction bits"),
        ("XP[25,0](CSN)", "from 1 to 24"),
        ("MXFP8[E2M1]{32}", "not the sum"),
        ("SBFP<XP[4,+1](CSN)><FP[0|4|4,7](FN)>{16}", "symmetric integers"),
        ("SBFP<SAME><FP[0|4|4,7](FN)>{16}", "have to be XP"),
    ],
)
def test_bad_names_are_refused(name, cause):
    with pytest.raises(InputError, match=cause) as error:
        parse_format(name)
    assert name in str(error.value)
