"""Rounding a matrix so that its products, not its entries, stay close.

First the matrix moves to the real-valued optimum, which takes up the earlier layers' errors. Then it is
rounded by GPTQ (Frantar et al., 2022): each column takes up what it can of the errors before it. With a
Hessian of the outputs, the rows do the same, a few at a time, as in YAQA (Tseng et al., 2025).
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from samebits.calibration.methods import Problem, Solution, ranges
from samebits.calibration.statistics.hessians import Factored
from samebits.quant.format import Format, State
from samebits.quant.integer import GroupInt

_COLUMNS, _SPAN = 128, 512
"""Columns that are rounded one by one between two products, and the errors that one product passes on."""
_ROW_STEPS, _FREE_ROWS = 32, 1024
"""The steps in which coupled rows are rounded, and how many rows are rounded at once if none are coupled."""
_CHANCE = 12
"""The move to the optimum is a regression, whose share of chance grows with the inputs for each position."""
_LARGEST_GROUP, _MOST_LEVELS = 64, 64
_STRETCHES = tuple(
    (stretch, 0) for stretch in (1, 0.85, 0.88, 0.9, 0.92, 0.94, 0.96, 0.98, 1.02, 1.04, 1.07, 1.1)
)
_WITH_SHIFTS = tuple(itertools.product((1, 0.89, 0.93, 0.965, 1.04), (0, -0.4, -0.2, 0.2, 0.4)))
"""The states that a group tries, as `GroupInt.nearby` takes them, without and with an offset."""

Rounder = Callable[[Array, Array, Array], tuple[Array, Array, Any]]
"""`(own, moved, start) -> (rounded, targets, choice)` for some columns `[columns, rows]` from `start` on."""


def solve(format: Format, problem: Problem) -> Solution:
    """Rounds a matrix with GPTQ, after moving it to make up for the error that earlier layers left."""
    w, inputs = problem.w, problem.inputs
    group = tried_group(format, w.shape)
    factored = inputs.factored(group or 1)
    if problem.drift is not None:
        trust = 1 / (1 + _CHANCE * len(inputs.total) / inputs.positions)
        w = w + trust * factored.solve(problem.drift).reshape(w.shape)
    state = ranges.fit(format, w, inputs.diagonal, factored.costs)
    return rounded_by_columns(format, group, w, state, factored, problem.outputs)


def tried_group(format: Format, shape: tuple[int, ...]) -> int | None:
    """The size of the groups, if each should try several scales while it is rounded."""
    if not isinstance(format, GroupInt) or format.code_range[1] - format.code_range[0] >= _MOST_LEVELS:
        return None
    size = format.inputs_per_group(shape)
    return size if size <= _LARGEST_GROUP and not np.prod(shape[1:]) % size else None


@functools.partial(jax.jit, static_argnums=(0, 1))
def rounded_by_columns(
    format: Format, group: int | None, w: Array, state: State, inputs: Factored, outputs: Factored | None
) -> Solution:
    """Rounds one input column at a time, and spreads each error over the weights that are left.

    The matrix is transposed for this, and both of its axes are put in their Hessians' orders.
    """
    height, matrix = len(w), w.reshape(len(w), -1)
    spare = 0 if group else -matrix.shape[1] % _COLUMNS
    padded = jax.tree.map(lambda x: jnp.pad(x, (0, spare)), inputs)
    if group:
        assert isinstance(format, GroupInt)
        trials = jnp.array(_WITH_SHIFTS if "offset" in format.group_state(state) else _STRETCHES)
        states = jax.vmap(lambda trial: format.nearby(state, *trial))(trials)
        per_group = jax.vmap(format.group_state)(states)

    def columns_of(rows: Array) -> Array:
        return jnp.pad(matrix[rows].T[inputs.order], ((0, spare), (0, 0)))

    def sweep(columns: Array, rows: Array) -> Any:
        if not group:
            return _sweep(
                _in_turn(format.column_rounder(state, w.shape, rows), padded), _COLUMNS, columns, padded
            )
        tried = jax.tree.map(lambda x: x[:, rows].transpose(2, 0, 1), per_group)
        return _sweep(_best_of(format, tried, padded), group, columns, padded)  # type: ignore[arg-type]

    back, results = _by_rows(sweep, columns_of, height, outputs)

    def restored(steps: Array, order: Array) -> Array:
        return steps[:, jnp.argsort(order)].mT.reshape(-1, len(order))[back]

    rounded, targets = (restored(x, inputs.order).reshape(w.shape) for x in results[:2])
    if group:
        chosen = restored(results[2], inputs.order[::group])[None]
        state = jax.tree.map(
            lambda x: jnp.take_along_axis(x, chosen, 0)[0] if x.shape[1:] == chosen.shape[1:] else x[0],
            states,
        )
    return Solution(state, rounded, targets, w)


def _by_rows(
    sweep: Callable[[Array, Array], Any],
    columns_of: Callable[[Array], Array],
    height: int,
    outputs: Factored | None,
) -> tuple[Array, Any]:
    """Sweeps some rows at each step. Returns each row's place among the steps' rows, and their results."""
    if outputs is None:
        steps = -(-height // _FREE_ROWS)
        all_rows = jnp.minimum(jnp.arange(height + -height % steps), height - 1).reshape(steps, -1)
        return jnp.arange(height), lax.map(lambda rows: sweep(columns_of(rows), rows), all_rows)

    # The blocks of the Hessian are independent, so each step takes the next rows of them all.
    blocks, size = outputs.order.shape
    each = -(-size // _ROW_STEPS)
    spare, steps = -size % each, -(-size // each)
    # Rows beyond the matrix repeat its last one, and no other row hears of them.
    numbers = jnp.pad(
        outputs.order + size * jnp.arange(blocks)[:, None],
        ((0, 0), (0, spare)),
        constant_values=blocks * size,
    )
    numbers = numbers.reshape(blocks, steps, each).swapaxes(0, 1).reshape(steps, -1)
    coupling = jnp.pad(outputs.lower, ((0, 0), (0, spare), (0, spare)))

    def step(errors: Array, index: Array) -> tuple[Array, Any]:
        rows = jnp.minimum(numbers[index], height - 1)
        links = lax.dynamic_slice_in_dim(coupling, index * each, each, axis=1).astype(jnp.float32)
        near, own = lax.dynamic_slice_in_dim(links, index * each, each, axis=2), columns_of(rows)
        moves = lax.map(_moves, (near, links, errors))
        results = sweep(own + moves.reshape(len(rows), -1).T, rows)
        new = (own - results[0]).T.reshape(blocks, each, -1)
        return lax.dynamic_update_slice_in_dim(errors, new, index * each, axis=1), results

    width = jax.eval_shape(columns_of, numbers[0]).shape[0]
    results = lax.scan(step, jnp.zeros((blocks, size + spare, width)), jnp.arange(steps))[1]
    return jnp.argsort(numbers.ravel())[:height], results


def _moves(block: tuple[Array, Array, Array]) -> Array:
    near, links, errors = block
    return solve_triangular(near, links, lower=True, unit_diagonal=True) @ errors


def _sweep(rounder: Rounder, size: int, columns: Array, inputs: Factored) -> Any:
    """GPTQ on `columns: [in, rows]`, of which `size` are rounded at a time."""
    count = len(columns) // size
    span = size * max(n for n in range(1, max(_SPAN // size, 1) + 1) if not count % n)

    def block(errors: Array, start: Array) -> tuple[Array, Any]:
        def add_span(index: Array, moved: Array) -> Array:
            weights = lax.dynamic_slice(inputs.lower, (start, index * span), (size, span))
            return moved + weights @ lax.dynamic_slice_in_dim(errors, index * span, span)

        own = lax.dynamic_slice_in_dim(columns, start, size)
        results = rounder(own, lax.fori_loop(0, -(-start // span), add_span, own), start)
        return lax.dynamic_update_slice_in_dim(errors, own - results[0], start, axis=0), results

    rounded, targets, choices = lax.scan(block, jnp.zeros_like(columns), jnp.arange(0, len(columns), size))[1]
    return rounded.reshape(columns.shape), targets.reshape(columns.shape), choices


def _one_by_one(
    round_column: Callable[[Array, Array], Array], own: Array, moved: Array, near: Array
) -> tuple[Array, Array]:
    def column(errors: Array, j: Array) -> tuple[Array, tuple[Array, Array]]:
        target = moved[j] + near[j] @ errors
        rounded = round_column(target, j)
        return errors.at[j].set(own[j] - rounded), (rounded, target)

    return lax.scan(column, jnp.zeros_like(own), jnp.arange(len(own)))[1]


def _in_turn(round_column: Callable[[Array, Array], Array], inputs: Factored) -> Rounder:
    def rounder(own: Array, moved: Array, start: Array) -> tuple[Array, Array, None]:
        near = lax.dynamic_slice(inputs.lower, (start, start), (len(own),) * 2)
        return *_one_by_one(lambda x, j: round_column(x, inputs.order[start + j]), own, moved, near), None

    return rounder


def _best_of(format: GroupInt, tried: State, inputs: Factored) -> Rounder:
    """Rounds a group under each state in `tried: [groups, trials, rows]`, and each row keeps the best.

    A scale that was searched for before the columns moved would no longer fit them.
    """

    def rounder(own: Array, moved: Array, start: Array) -> tuple[Array, Array, Array]:
        (size, rows), trials = own.shape, tried["scale"].shape[1]
        states = jax.tree.map(lambda x: x[inputs.order[start] // size].ravel(), tried)
        near = lax.dynamic_slice(inputs.lower, (start, start), (size, size))
        own, moved = (jnp.tile(x, trials) for x in (own, moved))
        rounded, targets = _one_by_one(lambda x, _: format.rounded(x, states), own, moved, near)
        costs = lax.dynamic_slice_in_dim(inputs.pivots, start, size) @ jnp.square(targets - rounded)
        best = costs.reshape(trials, rows).argmin(0)
        return rounded[:, best * rows + jnp.arange(rows)], targets[:, best * rows + jnp.arange(rows)], best

    return rounder
