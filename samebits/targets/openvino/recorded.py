"""Reading the graphs that say which constant holds which weight. This needs no OpenVINO."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from samebits.errors import InputError, at
from samebits.quant.format import Encoded
from samebits.targets import record
from samebits.targets.openvino.bindings import Binding
from samebits.targets.openvino.ir import Ir, Layer


def record_of(ir: Ir) -> record.Record | None:
    with at(ir.xml):
        return record.Record.parse(ir.metadata[record.KEY]) if record.KEY in ir.metadata else None


def contents(files: Sequence[Path]) -> record.Contents | None:
    graphs = [Ir(xml) for xml in files]
    records = [found for ir in graphs if (found := record_of(ir))]
    if len(records) < len(graphs):
        return None
    tensors: dict[str, Encoded] = {}
    for ir, described in zip(graphs, records, strict=True):
        constants = {constant.name: constant for constant in ir.constants}
        tensors |= {tensor.path: _read(ir, constants, tensor) for tensor in described.tensors}
    return record.Contents(records[-1], tensors)


def _read(ir: Ir, constants: Mapping[str, Layer], tensor: record.Tensor) -> Encoded:
    parts = {part: constants.get(name) for part, name in tensor.parts.items()}
    values = parts.get("codes")
    if values is not None and None not in parts.values() and values.size == math.prod(tensor.shape):
        found = Binding(values, tensor.shape, parts.get("scale"), parts.get("zero_point")).read(ir)
        if found.format == tensor.format:
            return found
    raise InputError(f"{ir.xml}: does not hold {tensor.path} as it says; give the graph as samebits wrote it")
