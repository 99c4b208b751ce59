"""Ways to round one matrix. A method is pure JAX on a `Problem`, and knows no file or device."""

from typing import NamedTuple

from jax import Array

from samebits.calibration.statistics.hessians import Factored, Hessian
from samebits.quant.format import State


class Problem(NamedTuple):
    """Find the `Q` with the least `||Q x - y||^2`, for a matrix's inputs `x` in the quantized model.

    `y` is the output that would put the model back on the float model's path.
    """

    w: Array
    inputs: Hessian
    """The mean of `x x^T`."""
    drift: Array | None = None
    """The mean of `(y - W x) x^T`."""
    outputs: Factored | None = None
    """A block-diagonal quadratic form in which to measure the outputs' errors."""


class Solution(NamedTuple):
    state: State
    rounded: Array
    targets: Array
    """What each entry had been moved to when it was rounded."""
    optimum: Array
    """The best matrix of real numbers, from which the errors are measured."""
