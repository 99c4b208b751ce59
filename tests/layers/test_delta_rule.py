import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samebits.layers.delta_rule import causal_convolution, chunked_delta_rule, recurrent_delta_rule
from samebits.targets.base import relative_l2
from tests.platforms import branches_of

NAMES = ("outputs", "final state", "dq", "dk", "dv", "dg", "dbeta", "dstate")


@pytest.fixture(scope="module", params=["cpu", "cuda"], autouse=True)
def platform(request):
    with branches_of(request.param):
        yield


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def make_inputs(time, case="slow decay", seed=0):
    rng = np.random.default_rng(seed)
    q, k = unit(rng.normal(size=(2, 2, time, 2, 16)))
    v, state = rng.normal(size=(2, time, 4, 12)), rng.normal(size=(2, 4, 16, 12))
    g, beta = -rng.uniform(0, 0.1, (2, time, 4)), rng.uniform(0, 1, (2, time, 4))
    if case == "no decay":
        g = 0 * g
    elif case == "decay of -100":
        g = np.full_like(g, -100)
    elif case == "any decay":
        g = g * 1000
    elif case == "strong decay, then weak":
        g = np.where(np.arange(time)[:, None] % 64 < 40, -100, g)
    elif case == "zero keys":
        k = k * (rng.uniform(size=(2, time, 2, 1)) < 0.5)
        k[0] = 0
    elif case == "repeated keys":
        k, g, beta = np.broadcast_to(k[:, :1], k.shape), 0 * g, np.full_like(beta, 0.999)
    elif case == "almost repeated keys":
        k, g, beta = unit(k[:, :1] + 0.05 * k), g / 100, np.ones_like(beta)
    return [np.asarray(x, np.float32) for x in (q, k, v, g, beta, state)]


@functools.partial(jax.jit, static_argnums=0)
def values_and_gradients(rule, inputs, segments=None):
    results, backward = jax.vjp(lambda *inputs: rule(*inputs, segments), *inputs)
    rng = np.random.default_rng(1)
    return (*results, *backward(tuple(rng.standard_normal(x.shape, np.float32) for x in results)))


def assert_equal_rules(inputs, segments=None, chunked=chunked_delta_rule):
    found, expected = (
        values_and_gradients(rule, inputs, segments) for rule in (chunked, recurrent_delta_rule)
    )
    for name, a, b in zip(NAMES, found, expected, strict=True):
        # Float32 rounding over 1,000 steps, and a floor for results that are zero in exact arithmetic.
        assert np.linalg.norm(a - b) <= 2e-5 * np.linalg.norm(b) + 1e-30, name


@pytest.mark.parametrize(
    "case",
    [
        "slow decay",
        "no decay",
        "decay of -100",
        "any decay",
        "strong decay, then weak",
        "zero keys",
        "repeated keys",
        "almost repeated keys",
    ],
)
@pytest.mark.parametrize("time", [1, 63, 64, 65, 1000])
def test_chunked_equals_recurrent_in_values_and_gradients(time, case):
    assert_equal_rules(make_inputs(time, case))


def test_bfloat16_operands_stay_close():
    inputs = make_inputs(2048)
    narrow = [x.astype(jnp.bfloat16) if index < 3 else x for index, x in enumerate(inputs)]

    def rule(*inputs):
        return tuple(x.astype(jnp.float32) for x in chunked_delta_rule(*inputs))

    expected = values_and_gradients(recurrent_delta_rule, [x.astype(np.float32) for x in narrow])
    for name, a, b in zip(NAMES, values_and_gradients(rule, narrow), expected, strict=True):
        assert relative_l2(a, b) < 1e-2, name  # flash-linear-attention allows 5e-3 to 2e-2.


def test_recurrence_is_the_published_equation():
    q, k, v, g, beta, state = make_inputs(9)
    outputs, final = jax.jit(recurrent_delta_rule)(q, k, v, g, beta, state)
    s = state[1, 3].astype(np.float64)
    for t in range(9):
        key, rate = k[1, t, 1], beta[1, t, 3]
        s = np.exp(g[1, t, 3]) * (np.eye(16) - rate * np.outer(key, key)) @ s + rate * np.outer(
            key, v[1, t, 3]
        )
        assert relative_l2(outputs[1, t, 3], q[1, t, 1] @ s) < 1e-6
    assert relative_l2(final[1, 3], s) < 1e-6


@pytest.mark.parametrize("seed", range(8))
def test_packed_and_padded_documents_equal_separate_runs(seed):
    rng = np.random.default_rng(seed)
    *inputs, state = make_inputs(150, seed=seed)
    # Boundaries fall on, beside and between the chunks' own.
    bounds = np.unique([*rng.choice(150, 4), rng.choice([63, 64, 65])]).tolist()
    segments = np.zeros((2, 150), np.int32)
    for number, (start, end) in enumerate(itertools.pairwise(bounds)):
        segments[:, start:end] = 1 + number % 2
    assert_equal_rules([*inputs, state], segments)

    outputs, final = values_and_gradients(chunked_delta_rule, [*inputs, state], segments)[:2]
    for start, end in itertools.pairwise(bounds):
        # The document alone, at the front of a row whose other tokens change nothing.
        alone = [
            np.pad(x[:, start:end], [(0, 0), (0, 150 - end + start), *[(0, 0)] * (x.ndim - 2)])
            for x in inputs
        ]
        expected, last = jax.jit(recurrent_delta_rule)(*alone, state * (start == bounds[0]))
        assert relative_l2(outputs[:, start:end], expected[:, : end - start]) < 1e-5
    assert relative_l2(final, last) < 1e-5


@pytest.mark.parametrize("time", [30, 7 * 68])  # 68 chunks are joined in pairs twice.
def test_a_chunk_may_have_any_size(time):
    segments = 1 + np.arange(time) // np.array([[100], [time]])
    assert_equal_rules(make_inputs(time), segments, functools.partial(chunked_delta_rule, chunk=7))


def test_infinite_decay_forgets_the_state():
    q, k, v, g, beta, state = make_inputs(65)
    g[:, 0] = -np.inf
    found, expected = (
        values_and_gradients(chunked_delta_rule, [q, k, v, g, beta, s]) for s in (state, 0 * state)
    )
    for a, b in zip(found, expected, strict=True):
        assert np.isfinite(a).all() and np.array_equal(a, b)


def test_the_backward_pass_keeps_memory_linear_in_length():
    def kept(time):
        shapes = [(1, time, 4, 128)] * 3 + [(1, time, 4)] * 2
        inputs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        backward = jax.eval_shape(lambda *inputs: jax.vjp(chunked_delta_rule, *inputs)[1], *inputs)
        return sum(x.size for x in jax.tree.leaves(backward))

    assert kept(10_240) <= 10 * kept(1024)
    assert kept(1024) < 1024 * 4 * 128 * 128 / 8  # Far from a state for every token.


def test_convolution_continues_from_earlier_inputs_and_stops_at_documents():
    rng = np.random.default_rng(0)
    x, taps = rng.standard_normal((1, 12, 3), np.float32), rng.standard_normal((3, 4), np.float32)
    convolve = jax.jit(causal_convolution)

    def expected(x):
        return np.stack([np.convolve(x[0, :, c], taps[c, ::-1])[: x.shape[1]] for c in range(3)], -1)[None]

    first, earlier = convolve(x[:, :2], taps)
    assert relative_l2(np.concatenate([first, convolve(x[:, 2:], taps, earlier)[0]], 1), expected(x)) < 1e-6
    segments = np.array([[1] * 5 + [2] + [1] * 6])
    apart = np.concatenate([expected(part) for part in np.split(x, [5, 6], axis=1)], 1)
    assert relative_l2(convolve(x, taps, None, segments)[0], apart) < 1e-6
    # The first document goes on from the earlier inputs.
    assert relative_l2(convolve(x[:, 2:], taps, earlier, segments[:, 2:])[0], apart[:, 2:]) < 1e-6
