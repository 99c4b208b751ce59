"""The powers of two that keep each norm's squares inside fp16's range."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from samebits.errors import InputError, some
from samebits.targets.coreml.deltanet.graph import HybridFunction, Norm
from samebits.targets.coreml.evaluator import Evaluator
from samebits.targets.coreml.program import Constant, Function, MILProgram, Op, Use, const_op
from samebits.targets.coreml.ranges import OVERFLOW, RangeWatch

_FLOOR, _CEILING = 2.0**-14, OVERFLOW / 2
"""A scale stays while the measured values lie between these. The first is fp16's smallest normal number."""
_AIM = 4096.0
"""A new scale puts the largest square below this, so activations may grow fourfold on other text."""
_SMALLEST_EPS = 2.0**-24


@dataclasses.dataclass
class _Range:
    """What one norm sees under its present scale."""

    square: float = 0.0
    carried: float = 0.0
    smallest_total: float = math.inf


def _scale(graph: HybridFunction, norm: Norm) -> float:
    return norm.fixed * graph.number(norm.multiplier)


def recover_eps(graph: HybridFunction) -> float:
    """The roundest `rms_norm_eps` that agrees with the largest scaled one, which fp16 holds best."""
    norm = max((n for n in graph.norms.values() if n.true_eps is None), key=lambda n: graph.number(n.eps))
    stored, factor = graph.number(norm.eps), _scale(graph, norm) ** 2
    candidates = [float(f"{stored / factor:.{digits}e}") for digits in range(4)]
    close = (eps for eps in candidates if abs(eps * factor - stored) <= max(1e-3 * stored, _SMALLEST_EPS / 2))
    return next(close, candidates[-1])


def _set_number(graph: HybridFunction, use: Use, value: float) -> None:
    if isinstance(use.argument, str):
        graph.function.unshare(*use)
    graph.constant(use).set(np.array(value, np.float16))


def scaled_eps(graph: HybridFunction, norm: Norm, eps: float) -> float:
    """What the norm's constant stands for, given the config's `eps`."""
    return (norm.true_eps or eps) * _scale(graph, norm) ** 2


def set_eps(graph: HybridFunction, norm: Norm, eps: float) -> None:
    _set_number(graph, norm.eps, max(scaled_eps(graph, norm, eps), _SMALLEST_EPS))


def _insert_multiplier(function: Function, norm: Norm) -> Use:
    """coremltools leaves no op where the scale was 1."""
    source = function.vars[norm.source]
    factor = const_op(function.free_name(f"{source.name}_scale"), Constant("fp16", (), np.ones((), "f2")))
    function.insert(factor, before=norm.square)
    name = function.free_name(f"{source.name}_scaled")
    op = Op("mul", name, (source._replace(name=name),), {"x": (source.name,), "y": (factor.name,)})
    function.insert(op, before=norm.square)
    for reader in (norm.square, norm.product):
        for parameter in [key for key, arguments in reader.inputs.items() if arguments == (source.name,)]:
            function.rewire(reader, parameter, name)
    return Use(op, "y")


def _measure(
    program: MILProgram, graph: HybridFunction, calls: Sequence[Mapping[str, np.ndarray]]
) -> tuple[dict[str, _Range], RangeWatch]:
    """In float32, where one pass sees past any overflow."""
    ranges, watch = {name: _Range() for name in graph.norms}, RangeWatch()
    squares = {op: ranges[name] for name, norm in graph.norms.items() for op in (norm.square, norm.total)}
    totals = {norm.total: ranges[name] for name, norm in graph.norms.items()}
    carriers = {op: ranges[name] for name, norm in graph.norms.items() for op in norm.carriers}

    def observe(function: Function, op: Op, result: np.ndarray) -> None:
        watch(function, op, result)
        if seen := squares.get(op):
            seen.square = max(seen.square, float(result.max()))
        if seen := totals.get(op):
            seen.smallest_total = min(
                seen.smallest_total, float(result.min(where=result > 0, initial=np.inf))
            )
        if seen := carriers.get(op):
            seen.carried = max(seen.carried, float(np.abs(result).max()))

    evaluator = Evaluator(program)
    for inputs in calls:
        evaluator.run(graph.function.name, inputs, observe=observe)
    return ranges, watch


def _choose_shift(seen: _Range, multiplier: float, eps: float, afresh: bool) -> int:
    """The power of two by which to change the scale. `eps` is the true one under the present scale."""

    def fits(shift: int, limit: float) -> bool:
        return max((seen.square + eps) * 4.0**shift, seen.carried * 2.0**shift) <= limit

    def is_precise(shift: int) -> bool:
        return (seen.smallest_total + eps) * 4.0**shift >= _FLOOR

    if not afresh and fits(0, _CEILING) and is_precise(0):
        return 0
    # From the largest down, those that leave the multiplier a normal fp16 number.
    shifts = [shift for shift in range(40, -40, -1) if _FLOOR <= multiplier * 2.0**shift < _CEILING]
    safe = [shift for shift in shifts if fits(shift, _CEILING)]
    if not safe:
        return 0
    roomy = next((shift for shift in safe if fits(shift, _AIM)), safe[-1])
    return next((shift for shift in reversed(safe) if shift >= roomy and is_precise(shift)), safe[0])


def choose_scales(
    program: MILProgram,
    graphs: Sequence[HybridFunction],
    measured: HybridFunction,
    calls: Sequence[Mapping[str, np.ndarray]],
    eps: float,
    *,
    afresh: bool,
    are_real: bool,
) -> list[str]:
    """Runs `measured` on the calls, and changes in all functions the scales that need it, or all `afresh`.

    Unless the calls `are_real`, a program's own scales are doubted only if something overflows.
    Returns notes for the user.
    """
    ranges, watch = _measure(program, measured, calls)
    if not (afresh or are_real or watch.overflows):
        return []
    changes = []
    for name, seen in ranges.items():
        norm = measured.norms[name]
        before = measured.number(norm.multiplier)
        shift = _choose_shift(seen, before, scaled_eps(measured, norm, eps), afresh)
        if not shift and not afresh:
            continue
        changes.append(f"{name} from {before:g} to {before * 2.0**shift:g}")
        for graph in graphs:
            own = graph.norms[name]
            own.multiplier = own.multiplier or _insert_multiplier(graph.function, own)
            _set_number(graph, own.multiplier, before * 2.0**shift)
            set_eps(graph, own, eps)
    notes = (
        [f"Changed scales to stay inside fp16's range: {some(changes)}."] if changes and not afresh else []
    )
    if changes and watch.faults():
        _, watch = _measure(program, measured, calls)
    # Random tokens give rows that are smaller than any text's, so their underflows prove nothing.
    if (faults := watch.faults()) and (are_real or watch.overflows):
        raise InputError(
            f"no scale keeps these ops inside fp16's range: {some(faults, separator='; ')}. "
            "Export an earlier checkpoint, or to a target that computes in float32"
        )
    return notes
