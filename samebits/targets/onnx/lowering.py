"""Traces a program, and writes it as an ONNX file."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from flax import nnx

from samebits.graph.nodes import Graph
from samebits.graph.rounding import next_to_uses
from samebits.graph.tracing import Program, trace
from samebits.targets import record
from samebits.targets.onnx import passes, qdq
from samebits.targets.onnx.builder import Lowering, declare
from samebits.targets.onnx.datafile import DataFile
from samebits.targets.onnx.kernels import RULES


def write(
    model: nnx.Module,
    program: Program,
    described: record.Record,
    path: Path,
    decoder: passes.Decoder | None = None,
) -> None:
    """Traces the program, and writes it as an ONNX file.

    The file lists which tensor holds which weight. A language model, which has a `decoder`, does so only with
    static integers, since ONNX Runtime's quantizer may otherwise replace its tensors.
    """
    graph = traced(model, program, decoder)
    with lowering(model, [graph], path) as g:
        body, inputs = g.body(graph, path.stem), [declare(name, x) for name, x in graph.inputs.items()]
        g.save(
            body, inputs, described if decoder and not qdq.is_used(model) else g.with_tensors(described), path
        )


def traced(model: nnx.Module, program: Program, decoder: passes.Decoder | None = None) -> Graph:
    return next_to_uses(passes.fuse(trace(model, program, {*RULES, "rope"}), decoder))


@contextlib.contextmanager
def lowering(model: nnx.Module, graphs: Sequence[Graph], path: Path) -> Iterator[Lowering]:
    """Yields a `Lowering` whose data file is open beside `path`."""
    with path.with_name(name := f"{path.name}.data").open("wb") as file:
        yield Lowering(model, graphs, DataFile(file, name), RULES)
