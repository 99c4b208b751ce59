"""How far each weight alone, in each of some formats, would move a model from its float self.

It comes from calibration's own statistics, so one backward and one forward pass serve all the weights. An
error `e` in row `i` and column `j` costs `e^2 / 2` times the pivots of the two Hessians there.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from samebits.calibration.engine import sequence
from samebits.calibration.methods import Problem, ranges
from samebits.calibration.statistics import noise
from samebits.errors import InputError
from samebits.layers.compiled import compiled
from samebits.layers.slots import slots
from samebits.models.base import LanguageModel, Model
from samebits.progress import part
from samebits.quant.format import Format, decode, encode

_SAMPLED_ROWS = 256
_HEAD_CURVATURE = 0.6
"""About the mean trace of the Fisher information of a language model's logits, which is below 1."""


class _Costs(NamedTuple):
    """A squared error costs the product of its row's and its column's."""

    rows: np.ndarray
    columns: np.ndarray
    alone: np.ndarray
    """The columns' costs if no other column makes up for the error."""


def distances(
    model: Model, choices: Mapping[str, Sequence[Format | None]], batches: Sequence[Any]
) -> dict[str, list[float]]:
    """Estimates the distillation loss that each of a weight's `choices` would cause on the batches."""
    by_path = slots(model)
    found = {path: np.zeros(len(formats)) for path, formats in choices.items()}

    def weight(path: str) -> Array:
        return by_path[path].weight.unquantized()

    def add(path: str, costs: _Costs) -> None:
        w = jax.device_put(weight(path), jax.local_devices()[0])
        found[path] += [_distance(format, w, costs) for format in choices[path]]

    with sequence.opened(model, batches, noise.predict, weight, rough=True, progress=None) as engine:
        products = engine.products(choices)
        with part(0.5):
            engine.measure_curvature(products, tables=choices.keys() - products)
        with part(0.5):
            for path, problem in engine.problems(
                engine.stages(choices), "Measuring each weight's sensitivity"
            ):
                if path in products:
                    add(path, _of_product(problem, np.square(engine.curvature.norms(path)).sum()))
                elif isinstance(model, LanguageModel):
                    add(path, _of_product(problem, _HEAD_CURVATURE * sum(engine.positions(path))))
        for path in choices:
            if (columns := engine.curvature.columns(path)) is not None and columns.any():
                height, columns = by_path[path].shape[0], columns + 0.01 * columns.mean()
                add(path, _Costs(np.full(height, 1 / height), columns, columns))
    units = sum(map(float, map(functools.partial(compiled(noise.distance_units), model), batches)))
    if broken := [path for path, row in found.items() if not np.isfinite(row).all()]:
        raise InputError(f"{broken[0]}: its effect on the model's outputs is not finite")
    return {path: (row / max(units, 1e-30)).tolist() for path, row in found.items()}


def _of_product(problem: Problem, squared_gradients: float) -> _Costs:
    height, inputs = len(problem.w), problem.inputs
    rows = np.full(height, 1 / height) if problem.outputs is None else problem.outputs.costs[:height]
    return _Costs(rows * squared_gradients, inputs.factored().costs, inputs.diagonal)


def _distance(format: Format | None, w: Array, costs: _Costs) -> float:
    if format is None:
        return 0.0
    chosen = np.linspace(0, len(w) - 1, min(len(w), _SAMPLED_ROWS)).astype(int)
    try:
        format.check((len(chosen), *w.shape[1:]))
    except InputError:
        chosen = np.arange(len(w))
    rows = w[chosen]
    state = ranges.fit(format, rows, costs.alone.astype(np.float32), costs.columns.astype(np.float32))
    errors = jnp.square(decode(format, encode(format, rows, state), state) - rows).reshape(len(rows), -1)
    shares = costs.rows[chosen] / max(costs.rows[chosen].sum(), 1e-30)
    return float(shares @ np.asarray(errors) @ costs.columns * costs.rows.sum() / 2)
