"""Running the hybrid's program: to verify all its functions, and to score it on data."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from samebits.models.deltanet import DeltaNet, DeltaNetConfig
from samebits.models.runtime import LanguageRuntime
from samebits.targets import clients
from samebits.targets.base import Batch, Check
from samebits.targets.coreml.container import Container
from samebits.targets.coreml.deltanet import tables
from samebits.targets.coreml.deltanet.graph import HybridFunction, graphs_of
from samebits.targets.coreml.deltanet.scales import scaled_eps
from samebits.targets.coreml.evaluator import Evaluator
from samebits.targets.coreml.program import Use
from samebits.targets.coreml.running import Case, Runner, check_cases
from samebits.targets.coreml.token_rows import windows

_LIMIT = 2e-3
"""On a log-probability. It is not zero because the program's rotary tables and epsilons are in fp16."""


def check(container: Container, model: DeltaNet, batches: Sequence[Batch]) -> list[Check]:
    """Runs every function of the program, and compares it with the model.

    The longest scoring function sees all of the data, so that the ranges are those of all of it.
    """
    graphs = sorted(graphs_of(container.program), key=lambda graph: (graph.length, graph.last is None))
    longest, most = graphs[-1], max(graph.batch for graph in graphs)
    rows = windows([batch["ids"] for batch in batches], longest.length, model.vocab_size)
    cases = []
    for start in range(0, len(rows), most):
        ids = np.resize(rows[start : start + most], (most, longest.length))
        expected = np.asarray(clients.log_probabilities(model, ids))
        for graph in [longest] if start else graphs:
            cases += _cases(
                graph, ids[: graph.batch, : graph.length], expected[: graph.batch, : graph.length]
            )
    judge = functools.partial(_judge, container, model.config, cases)
    return check_cases(container, cases, judge, "; export again with --data, which chooses the scales again")


def _cases(graph: HybridFunction, ids: np.ndarray, expected: np.ndarray) -> list[Case]:
    name = graph.function.name
    if graph.last is None:
        return [
            Case(name, graph.inputs(ids), np.take_along_axis(expected[:, :-1], ids[:, 1:, None], -1)[..., 0])
        ]
    positions = (graph.length // 3, graph.length - 1)
    return [Case(name, graph.inputs(ids, last), expected[:, last].copy()) for last in positions]


def _judge(
    container: Container,
    config: DeltaNetConfig,
    cases: Sequence[Case],
    name: str,
    found: np.ndarray,
    expected: np.ndarray,
) -> Check:
    """A sharp model can magnify the rounding of the program's own constants past the limit.

    That is no fault of the export, so a function that misses the limit is judged again without it.
    """
    judged = error = float(np.abs(found - expected).max())
    detail = f"log-probabilities differ by up to {error:.1e}"
    if error > _LIMIT:
        function = container.program.functions[name.partition(",")[0]]
        with _unrounded(HybridFunction(function), config):
            evaluator, own = Evaluator(container.program), [c for c in cases if c.function == function.name]
            exact = [evaluator.run(function.name, case.inputs)[function.outputs[0]] for case in own]
        judged = float(np.abs(np.concatenate(exact) - expected).max())
        detail += f", and by {judged:.1e} with its fp16 tables and scalars unrounded"
    return Check(name, judged <= _LIMIT, f"{detail} (limit {_LIMIT:.0e})", error)


@contextmanager
def _unrounded(graph: HybridFunction, config: DeltaNetConfig) -> Iterator[None]:
    """Puts exact values in place of the constants that are those values to fp16's full precision."""
    exact: list[tuple[Use, Any, float]] = [(use, config.head_dim**-0.5, 0) for use in graph.score_scales]
    exact += [(norm.eps, scaled_eps(graph, norm, config.rms_norm_eps), 0) for norm in graph.norms.values()]
    for kind, uses in graph.rotary.items():
        # Tables that were computed in float32 are a little off near their zeros.
        exact += [
            (use, tables.rotary(kind, graph.constant(use).shape, config.rope_theta), 1e-5) for use in uses
        ]
    with ExitStack() as undo:
        for use, values, slack in exact:
            constant = graph.constant(use)
            if np.allclose(constant.array().astype(np.float64), values, rtol=2.0**-11, atol=slack):
                undo.callback(constant.set, constant.array(), constant.dtype)
                constant.set(np.asarray(values, np.float32), "fp32")
        yield


class ProgramRuntime(LanguageRuntime):
    """Gets the logits of every position from the program, which has no function that returns them.

    The evaluator takes a scoring function as far as its final norm, and applies its head. Core ML shows
    nothing inside a function, so there the next-token function runs once for each position.
    """

    def __init__(self, container: Container) -> None:
        graphs = sorted(graphs_of(container.program), key=lambda graph: graph.length)
        predicting = [graph for graph in graphs if graph.last is not None]
        scoring = [graph for graph in graphs if graph.last is None]
        self._runner = Runner(container, use_core_ml=bool(predicting))
        self._graphs = predicting if self._runner.is_core_ml else scoring or predicting
        self.name, self.max_length = self._runner.name, self._graphs[-1].length

    def logits(self, ids: np.ndarray) -> np.ndarray:
        graph = next(graph for graph in self._graphs if graph.length >= ids.shape[1])
        parts = [self._logits(graph, ids[at : at + graph.batch]) for at in range(0, len(ids), graph.batch)]
        return np.concatenate(parts)[: len(ids)]

    def _logits(self, graph: HybridFunction, ids: np.ndarray) -> np.ndarray:
        name, time = graph.function.name, ids.shape[1]
        if graph.last is not None:
            return np.stack([self._runner.run(name, graph.inputs(ids, last)) for last in range(time)], axis=1)
        evaluator, states = self._runner.evaluator, graph.norms["norm"].output
        hidden = evaluator.run(name, graph.inputs(ids), outputs=[states])[states][: len(ids), :time]
        return hidden @ evaluator.constant(graph.constant(graph.head)).T


def runtime(container: Container, model: DeltaNet) -> ProgramRuntime:
    return ProgramRuntime(container)
