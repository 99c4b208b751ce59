"""Reading the graphs that say which tensor holds which weight."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from samebits.errors import InputError, at
from samebits.quant.format import Encoded
from samebits.quant.ort import ORTActivations, ORTInt
from samebits.quant.recipe import Recipe, Rule
from samebits.quant.static import ChannelInt
from samebits.targets import record
from samebits.targets.onnx import nbits, qdq
from samebits.targets.onnx.graph import OnnxFile, attribute
from samebits.targets.onnx.presets import input_site
from samebits.targets.onnx.qdq_import import Quantized
from samebits.targets.onnx.stored import HALF_TYPES
from samebits.targets.static_import import channel_weight


def record_of(graph: OnnxFile) -> record.Record | None:
    """The graph's record of its tensors. It is None for another writer's graph, and most language models."""
    text = graph.metadata.get(record.KEY, "")
    if '"tensors"' not in text:
        return None
    with at(graph.path):
        return record.Record.parse(text)


def contents(graphs: Sequence[OnnxFile]) -> record.Contents | None:
    records = [found for graph in graphs if (found := record_of(graph))]
    if len(records) < len(graphs):
        return None
    tensors, static, roundings = {}, {}, []
    for graph, described in zip(graphs, records, strict=True):
        quantized = None if described.is_static else Quantized(graph)
        for tensor in described.tensors:
            with at(f"{graph.path}: {tensor.path}"):
                tensors[tensor.path] = _read(graph if quantized is None else quantized.plain, tensor)
        for site in described.sites:
            with at(f"{graph.path}: {site.path}"):
                static[site.path] = _read_site(graph, site)
        if quantized is not None:
            roundings.append(
                quantized.restore(tensors, {x.path: x.parts["codes"] for x in described.tensors})
            )
    return record.Contents(
        records[-1], tensors, Recipe(activations=activation_rules(graphs)), static, roundings
    )


def activation_rules(graphs: Sequence[OnnxFile]) -> list[Rule]:
    """Returns a rule for the input site of each product at accuracy level 4."""
    rules: list[Rule] = []
    for graph in graphs:
        rounding = {node.input[1] for node in graph.all_nodes if attribute(node, "accuracy_level") == 4}
        rules += [
            Rule(input_site(tensor.path), ORTActivations(block_size=tensor.format.block_size))
            for tensor in (record_of(graph) or record.Record()).tensors
            if isinstance(tensor.format, ORTInt) and tensor.parts["codes"] in rounding
        ]
    return list(dict.fromkeys(rules))


def _arrays(graph: OnnxFile, tensor: record.Tensor) -> Any:
    if missing := [name for name in tensor.parts.values() if name not in graph.constants]:
        raise InputError(f"has lost its tensor {missing[0]}; give the graph as samebits wrote it")
    return {part: graph.values(graph.constants[name], name) for part, name in tensor.parts.items()}


def _read_site(graph: OnnxFile, site: record.Tensor) -> Encoded:
    found = qdq.site_from(_arrays(graph, site))
    if found.format != site.format or not qdq.rounds_with(graph, site.parts):
        raise InputError(f"is not rounded as {site.format}; give the graph as samebits wrote it")
    return found


def _read(graph: OnnxFile, tensor: record.Tensor) -> Encoded:
    arrays = _arrays(graph, tensor)
    if isinstance(tensor.format, ORTInt):
        matrix = nbits.from_arrays(arrays, tensor.format, tensor.shape[:2])
        return Encoded(tensor.format, matrix.codes.reshape(tensor.shape), matrix.state)
    values = arrays["codes"].T if tensor.transposed else arrays["codes"]
    if isinstance(tensor.format, ChannelInt):
        return channel_weight(
            values.astype(np.int16) - tensor.format.stored_zero, arrays["scale"], tensor.shape, tensor.format
        )
    if values.dtype != HALF_TYPES.get(tensor.format, np.float32):
        raise InputError(
            f"is {values.dtype}, not {tensor.format or 'float32'}; give the graph as samebits wrote it"
        )
    return record.floats(tensor, values)
