"""Traces a program, and writes it as an IR with OpenVINO's own library."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from flax import nnx
from openvino import opset13 as ops

from samebits.graph.nodes import Value
from samebits.graph.tracing import Program, trace
from samebits.graph.weights import Weights
from samebits.targets import record
from samebits.targets.openvino.builder import BEAMS, Lowering
from samebits.targets.openvino.integers import exact
from samebits.targets.openvino.kernels import RULES, as_output
from samebits.targets.openvino.runtime import save


def write(model: nnx.Module, program: Program, described: record.Record, xml: Path) -> None:
    """Traces the program, and writes it as an IR.

    The program's states become the request's own, and `beam_idx` reorders their rows at each call.
    """
    graph = trace(model, program, RULES)
    if described.arguments:
        graph = exact(graph, described.arguments)
    g = Lowering(Weights(model), program.states)
    for name, x in graph.inputs.items():
        if name not in program.states:
            g.parameter(name, x.shape, x.dtype)
    if program.states:
        g.parameter(BEAMS, [-1], np.int32)
    values: dict[Value, Any] = {}
    for node in graph.nodes:
        found = RULES[node.op](g, node, *(values[x] for x in node.inputs), **node.attributes)
        values.update(
            zip(node.outputs, map(as_output, found if isinstance(found, list) else [found]), strict=True)
        )
    outputs = {name: values[x] for name, x in graph.outputs.items()}
    for past, present in program.states.items():
        g.assign(past, outputs.pop(present))
    results = [ops.result(x) for x in outputs.values()]
    for name, result in zip(outputs, results, strict=True):
        result.output(0).set_names({name})
    built = ov.Model(results, g.sinks, list(g.parameters.values()), xml.stem)
    g.name_the_rest(built)
    described = dataclasses.replace(
        described, tensors=tuple(g.tensors.values()), sites=tuple(g.sites.values())
    )
    built.set_rt_info(described.dump(), record.KEY)
    save(built, xml)
