import numpy as np
import pytest

from samebits import InputError
from samebits.targets.layout import Layout, Row

OURS = {
    "q": np.arange(6.0).reshape(2, 3) + 1,
    "k": np.arange(3.0).reshape(1, 3) + 10,
    "b": np.array([7.0, 8.0]),
}
SHAPES = {path: x.shape for path, x in OURS.items()}
ROWS = [
    Row("qk", ("q", "k"), lambda q, k: np.concatenate([q, k]).T),
    Row("b0", "b", lambda b: b[:1]),
    Row("b1", "b", lambda b: np.pad(b[1:], 1)),
]
THEIRS = {
    "qk": np.array([[1.0, 4, 10], [2, 5, 11], [3, 6, 12]]),
    "b0": np.array([7.0]),
    "b1": np.array([0.0, 8, 0]),
}


def test_one_table_serves_both_directions():
    np.testing.assert_equal(dict(Layout(ROWS).write(OURS.get)), THEIRS)
    np.testing.assert_equal(
        dict(Layout(ROWS, ignored=("x.*",)).read({**THEIRS, "x.y": np.ones(1)}, SHAPES)), OURS
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": np.ones(1)}, "unknown tensor extra"),
        ({"b0": None}, "b0 is missing"),
        ({"qk": np.ones((3, 4))}, r"qk has shape \[3, 4\], where the model needs \[3, 3\]"),
        ({"b1": np.ones(3)}, "b1 has values where the model has only zeros"),
        ({"tied": np.ones(1)}, "tied differs from b0"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(change, message):
    tensors = {name: x for name, x in (THEIRS | change).items() if x is not None}
    with pytest.raises(InputError, match=message):
        dict(Layout(ROWS, copies={"tied": "b0"}).read(tensors, SHAPES))


def test_a_table_has_to_fill_each_element_exactly_once():
    with pytest.raises(InputError, match="no values for b"):
        dict(Layout(ROWS[:2], ignored=("b1",)).read(THEIRS, SHAPES))
    with pytest.raises(AssertionError, match="twice"):
        dict(Layout([*ROWS[:2], Row("b1", "b", lambda b: np.pad(b[:1], 1))]).read(THEIRS, SHAPES))
