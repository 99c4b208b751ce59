"""Choosing a mixed-precision recipe that a target can run, within a size."""

import dataclasses
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import nnx
from scipy import optimize, sparse

from samebits.calibration.planning import sensitivity
from samebits.errors import InputError, RunError
from samebits.layers.apply import apply_recipe
from samebits.layers.slots import Slot, slots
from samebits.models.base import Model
from samebits.quant.format import Format
from samebits.quant.recipe import Recipe, assign, rules_for
from samebits.targets.base import ExportOptions, Target
from samebits.tasks.base import Dataset, Task
from samebits.tasks.options import DataOptions
from samebits.tasks.setup import task_for

Formats = dict[str, Format | None]

_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_ATTEMPTS = 8


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `samebits.plan` returns."""

    recipe: Recipe
    bytes: int
    """Of the export's weight file. For d-Matrix, whose files hold floats, of the weights on the device."""
    distance: float
    """The sum of the weights' own distances from the float model: an estimate of the KL after calibration."""


class _Offer(NamedTuple):
    """What a target lets a plan choose from."""

    base: Recipe
    usual: Formats
    choices: dict[str, list[Format | None]]
    sizes: dict[str, list[int]]
    fixed: int
    """The bytes of the weights without a choice."""
    least: int


def check_size(model: Model, target: Target, limit: int) -> _Offer:
    """Refuses a limit that even the target's narrowest formats exceed."""
    apply_recipe(model := nnx.clone(model), Recipe())
    base, offered = target.plan_choices(model)
    by_path, head = slots(model), model.head_paths()
    rules = assign(base.rules, {path: slot.kind for path, slot in by_path.items()})
    usual: Formats = {path: rules[path].format if path in rules else None for path in by_path}
    choices = {path: _fitting(formats, by_path[path].shape) for path, formats in offered.items()}
    sizes = {path: [_size(by_path[path], format) for format in formats] for path, formats in choices.items()}
    fixed = sum(
        _size(by_path[path], usual[path]) for path in by_path if path not in choices and path not in head
    )
    if limit < (least := fixed + sum(map(min, sizes.values()))):
        raise _too_small(limit, least, target.name)
    return _Offer(base, usual, choices, sizes, fixed, least)


def plan(
    model: Model,
    read: Callable[[Task], Dataset],
    target: Target,
    limit: int,
    batches: int,
    options: DataOptions,
) -> Plan:
    """See `samebits.plan`. `read` gives the data."""
    target.adopt_tokenization(model := nnx.clone(model))
    target.check_request(model, ExportOptions())
    apply_recipe(model, Recipe())
    task, to = task_for(model, nnx.clone(model), options), target.name
    base, usual, choices, sizes, fixed, least = check_size(model, target, limit)
    # The statistics need more positions than a matrix has inputs.
    inputs = list(task.calibration_inputs(read(task), 4 * batches, guided=True))
    distances = sensitivity.distances(model, choices, inputs)
    room = limit - fixed
    for _ in range(_ATTEMPTS):
        chosen = _choose(distances, sizes, max(room, least - fixed))
        formats = usual | {path: choices[path][index] for path, index in chosen.items()}
        recipe = dataclasses.replace(base, rules=tuple(rules_for(formats)))
        counted = fixed + sum(sizes[path][index] for path, index in chosen.items())
        stored = _stored_bytes(model, recipe, target) or counted
        if stored <= limit:
            return Plan(recipe, stored, sum(distances[path][index] for path, index in chosen.items()))
        if counted == least:
            raise _too_small(limit, stored, to)
        room = counted - fixed - (stored - limit)  # A file also has padding, and constants of the graph.
    raise RunError(f"no recipe was found within {limit:,} bytes; try a slightly different --size")


def check_place(out: Path) -> None:
    """Refuses a place that cannot be written, or that holds anything but a recipe."""
    if not out.parent.is_dir():
        raise InputError(f"{out.parent}: no such folder; choose another --out")
    try:
        if out.exists():
            Recipe.read(out)
    except InputError:
        raise InputError(f"{out}: exists and is not a recipe; choose another --out") from None


def _too_small(limit: int, least: int, to: str) -> InputError:
    return InputError(f"{limit:,} bytes are too few; in {to}'s narrowest formats the model takes {least:,}")


def parse_size(size: int | str) -> int:
    """The bytes that a size such as `"300MB"` stands for."""
    found = re.fullmatch(r"(\d+(?:\.\d*)?) ?((?:[kmg]i?)?)b?", str(size).strip().lower())
    if found is None:
        raise InputError(f"the size is {size!r}; write it as in 300MB, 1.5GiB or 6500000")
    return round(float(found[1]) * _UNITS[found[2]])


def _fitting(formats: Sequence[Format | None], shape: tuple[int, ...]) -> list[Format | None]:
    def fits(format: Format | None) -> bool:
        try:
            return format is None or format.check(shape) is None  # type: ignore[func-returns-value]
        except InputError:
            return False

    return list(filter(fits, formats))


def _size(slot: Slot, format: Format | None) -> int:
    return -(-(slot.size_in_bits() if format is None else format.size_in_bits(slot.shape)) // 8)


def _choose(
    distances: Mapping[str, list[float]], sizes: Mapping[str, list[int]], room: int
) -> dict[str, int]:
    """The multiple-choice knapsack: one format for each weight, with the least distance in all."""
    cost, size = (
        np.concatenate([table[path] for path in sizes], dtype=float) for table in (distances, sizes)
    )
    counts = list(map(len, sizes.values()))
    one_each = sparse.block_diag([sparse.coo_array(np.ones((1, count))) for count in counts])
    unit = np.median(cost[cost > 0]) if cost.any() else 1
    result = optimize.milp(
        cost / unit + 1e-6 * size / size.mean(),  # Of two formats that are equally good, the smaller.
        integrality=np.ones(len(cost)),
        bounds=optimize.Bounds(0, 1),
        constraints=[optimize.LinearConstraint(one_each, 1, 1), optimize.LinearConstraint(size, 0, room)],
        options={"mip_rel_gap": 1e-3},
    )
    return dict(
        zip(sizes, (int(x.argmax()) for x in np.split(result.x, np.cumsum(counts)[:-1])), strict=True)
    )


def _stored_bytes(model: Model, recipe: Recipe, target: Target) -> int | None:
    """Exports the model, which also shows that the target takes the recipe."""
    apply_recipe(copy := nnx.clone(model), recipe)
    with tempfile.TemporaryDirectory() as scratch:
        (out := Path(scratch) / f"model{target.suffix}").mkdir()
        return target.planned_bytes(copy, out)
