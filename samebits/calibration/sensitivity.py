"""How far each weight alone, in each of some formats, would move a model from its float self."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samebits.calibration import rounding
from samebits.calibration.sequential import float_metrics
from samebits.errors import InputError
from samebits.layers.compiled import compiled
from samebits.layers.slots import slots
from samebits.progress import bar
from samebits.quant.format import Format, State, decode, encode
from samebits.tasks.base import DISTANCE, Dataset, Task

_SAMPLED_ROWS = 256


def distances(
    task: Task,
    choices: Mapping[str, Sequence[Format | None]],
    probes: Mapping[str, Format],
    data: Dataset,
    count: int,
) -> dict[str, list[float]]:
    """The distillation loss under each of a weight's `choices`. The task's model and teacher are both float.

    It is measured on `count` batches with the weight calibrated in its format in `probes`. The loss is
    quadratic in the error, so the other formats scale it by their errors on a sample of the rows.
    """
    batches = task.distance_batches(data, count)
    loss = compiled(lambda model, teacher, batch: jnp.stack(task.loss(model, teacher, batch, DISTANCE)))
    by_path, found = slots(task.model), {}

    def measure(path: str, metric: rounding.Metric | None) -> None:
        w, probe = by_path[path].weight.unquantized(), probes[path]
        copy = nnx.clone(task.model)
        slots(copy)[path].set_unquantized(
            rounding.solve(probe, w, metric).rounded if metric else _rounded(probe, w, probe.fit(w))
        )
        total, tokens = sum(np.asarray(loss(copy, task.teacher, batch), float) for batch in batches)  # type: ignore[misc]
        if not np.isfinite(total):
            raise InputError(f"{path}: the model's outputs are not finite with it in {probe}")
        importance = (
            metric.importance if metric else rounding.Importance(*np.ones((2, w[0].size), np.float32))
        )
        errors = {format: _error(format, w, importance) for format in {probe, *choices[path]}}
        found[path] = [
            max(total / tokens, 0) * errors[format] / (errors[probe] or 1) for format in choices[path]
        ]
        show(len(found), "")

    # Calibration needs more positions than a matrix has inputs, and a pass costs it little.
    inputs = list(task.calibration_inputs(data, 4 * count))
    with (
        bar("Measuring each weight's sensitivity", len(choices)) as show,
        jax.default_matmul_precision("highest"),
    ):
        for path, metric in float_metrics(task.model, choices, inputs):
            measure(path, metric)
        for path in choices.keys() - found.keys():
            measure(path, None)
    return {path: found[path] for path in choices}


def _rounded(format: Format, w: Array, state: State) -> Array:
    return decode(format, encode(format, w, state), state)


def _error(format: Format | None, w: Array, importance: rounding.Importance) -> float:
    if format is None:
        return 0.0
    rows = w[np.linspace(0, len(w) - 1, min(len(w), _SAMPLED_ROWS)).astype(int)]
    try:
        format.check(rows.shape)
    except InputError:
        rows = w
    error = np.asarray(_rounded(format, rows, rounding.fit(format, rows, importance)) - rows)
    return float((np.square(error).reshape(len(rows), -1) @ importance.compensated).mean())
