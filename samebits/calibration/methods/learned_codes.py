"""Improves a rounded matrix by changing all its codes, scales and tables together.

GPTQ decides each code once, and at 2 or 3 bits its later columns lack the range to make up for the earlier
ones. This method starts from its result and runs ADMM (Boyd et al., 2011) on the same cost,
`tr(G E H E^T)` for the error `E` and the Hessians `H` of the inputs and `G` of the outputs. It keeps a
real-valued matrix, which lowers the cost, and a rounded one, which follows it. The pull between the two
grows until the codes stop changing.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samebits.calibration.methods import Problem, Solution
from samebits.calibration.statistics.hessians import Spectrum, spectrum
from samebits.layers.products import rough_products
from samebits.quant.format import Codes, Format, Shape, State

MOST_BITS = 3
"""Wider codes gain too little for the time."""
_FIRST_PULL, _LAST_PULL = 0.5, 1.2
"""The first is relative to the geometric mean of the cost's eigenvalues, and the last to their mean."""
_STEPS = 4
"""A round is so many steps on the codes, and then one on the state."""
_FEWEST_ROUNDS, _MOST_ROUNDS = 8, 25
_CPU_OPERATIONS = 1e14
"""What a CPU spends on all of a model's matrices together: about ten minutes of one core."""
_STATE_RATE = 0.25
"""The share of its least-squares move that the state takes. At 1, it oscillates against the codes."""


class _Cost(NamedTuple):
    optimum: Array
    outputs: Spectrum | None
    inputs: Spectrum

    @property
    def sizes(self) -> Array:
        """What each entry is multiplied by, so that the Hessians' diagonals become 1."""
        rows = jnp.ones(1) if self.outputs is None else self.outputs.sizes.ravel()[: len(self.optimum)]
        return rows[:, None] * self.inputs.sizes

    def filtered(self, errors: Array, gain: Any) -> Array:
        """Multiplies the part of `errors` along each eigenvector of the cost by `gain(eigenvalue)`."""
        inputs, outputs = self.inputs, self.outputs
        parts = _product(errors, inputs.vectors)
        if outputs is None:
            return _product(parts * gain(inputs.values), inputs.transposed)
        blocks = jnp.pad(parts, ((0, outputs.values.size - len(parts)), (0, 0)))
        found = []
        for n, block in enumerate(jnp.split(blocks, len(outputs.values))):
            block = _product(outputs.transposed[n], block) * gain(outputs.values[n, :, None] * inputs.values)
            found.append(_product(outputs.vectors[n], block))
        return _product(jnp.concatenate(found)[: len(errors)], inputs.transposed)

    def of(self, rounded: Array) -> Array:
        errors = (rounded.reshape(self.optimum.shape) - self.optimum) * self.sizes
        return (errors * self.filtered(errors, lambda values: values)).sum()


def _product(a: Array, b: Array) -> Array:
    dtype = jnp.bfloat16 if rough_products.value else jnp.float32
    a, b = lax.optimization_barrier((a.astype(dtype), b.astype(dtype)))
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def suits(format: Format | None) -> bool:
    return format is not None and format.code_bits is not None and format.code_bits <= MOST_BITS


def rounds_for(shapes: Mapping[str, Shape], *, on_accelerator: bool) -> dict[str, int]:
    """How many rounds each matrix gets. If a CPU cannot afford a few for all, the largest get none."""
    if on_accelerator:
        return dict.fromkeys(shapes, _MOST_ROUNDS)

    def operations(path: str) -> int:
        rows, columns = shapes[path][0], math.prod(shapes[path][1:])
        # Only a table has so many rows, and it has no Hessian of outputs.
        return 4 * _STEPS * rows * columns * (columns + rows * (rows <= 8 * columns))

    paths = sorted(shapes, key=operations)
    totals = list(itertools.accumulate(map(operations, paths)))
    if not (count := bisect.bisect(totals, _CPU_OPERATIONS / _FEWEST_ROUNDS)):
        return {}
    return dict.fromkeys(paths[:count], min(int(_CPU_OPERATIONS / totals[count - 1]), _MOST_ROUNDS))


def improve(format: Format, problem: Problem, start: Solution, rounds: int = _MOST_ROUNDS) -> Solution:
    """The learned solution, or `start` if that is no worse."""
    outputs = problem.outputs and spectrum(problem.outputs.matrix())
    cost = _Cost(start.optimum.reshape(len(problem.w), -1), outputs, spectrum(problem.inputs.damped()))
    usual = math.prod(np.exp(np.log(np.maximum(x.values, 1e-4)).mean()) for x in cost[1:] if x is not None)
    pulls = np.geomspace(_FIRST_PULL * usual, _LAST_PULL, rounds * _STEPS, dtype=np.float32).reshape(
        rounds, -1
    )
    state, rounded, targets, moves = start.state, start.rounded, start.rounded, rounds * 9 // 10
    for number, own in enumerate(pulls):
        rounded, targets, codes = _steps(format, cost, state, rounded, targets, own, own[1] / own[0])
        if number < moves:
            state = _moved(format, state, codes, cost.sizes, _STATE_RATE * (targets - rounded))
        if number + 1 == moves:
            state = _as_stored(format, state)
    before, after = (_cost_of(cost, x) for x in (start.rounded, rounded))
    return Solution(state, rounded, targets, start.optimum) if after < before else start


_cost_of = jax.jit(_Cost.of)


@functools.partial(jax.jit, static_argnums=0)
def _steps(
    format: Format, cost: _Cost, state: State, rounded: Array, targets: Array, pulls: Array, growth: Array
) -> tuple[Array, Array, Codes]:
    """`rounded` is the rounding of `targets`, and their difference is ADMM's scaled multiplier."""
    sizes = cost.sizes

    def step(now: tuple[Array, Array], pull: Array) -> tuple[tuple[Array, Array], None]:
        rounded, targets = (x.reshape(cost.optimum.shape) for x in now)
        owed = (targets - rounded) / growth
        errors = cost.filtered((rounded - owed - cost.optimum) * sizes, lambda x: pull / (x + pull)) / sizes
        targets = (cost.optimum + errors + owed).reshape(now[1].shape)
        return (format.apply(targets, state), targets), None

    rounded, targets = lax.scan(step, (rounded, targets), pulls)[0]
    return rounded, targets, format.encode(targets, state)


@functools.partial(jax.jit, static_argnums=0)
def _moved(format: Format, state: State, codes: Codes, sizes: Array, wanted: Array) -> State:
    """Moves each scale, offset or table entry by the least-squares fit of its weights' `wanted` moves."""
    structure: Any
    leaves, structure = jax.tree.flatten(state)
    weights = jnp.broadcast_to(jnp.square(sizes), (len(wanted), sizes.shape[-1])).reshape(wanted.shape)

    def moved(index: int) -> Array:
        def value(leaf: Array) -> Array:
            return format.decode(codes, structure.unflatten([*leaves[:index], leaf, *leaves[index + 1 :]]))

        slopes = jax.jvp(value, (leaves[index],), (jnp.ones_like(leaves[index]),))[1]
        (gradient,), (curvature,) = map(
            jax.vjp(value, leaves[index])[1], (weights * wanted, weights * slopes)
        )
        return leaves[index] + jnp.where(curvature > 0, gradient / curvature, 0)

    units = structure.flatten_up_to(format.learning_units(state))
    return structure.unflatten([leaves[n] if unit is None else moved(n) for n, unit in enumerate(units)])


@functools.partial(jax.jit, static_argnums=0)
def _as_stored(format: Format, state: State) -> State:
    """So that codes are chosen under the very scales that they are decoded with."""
    stored: dict[Any, Any] = dict(jax.tree.leaves_with_path(format.stored(state)))
    return jax.tree.map_with_path(lambda path, x: jnp.asarray(stored.get(path, x), x.dtype), state)
