"""Quantized matrices in the hybrid's program: `constexpr` ops in place of its float16 constants, and back."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from samebits.errors import InputError, some
from samebits.layers.slots import Slot
from samebits.quant.format import Encoded
from samebits.targets.coreml import compressed
from samebits.targets.coreml.deltanet.graph import HybridFunction
from samebits.targets.coreml.program import Constant, Function, Op, Use
from samebits.targets.layout import Row


def terms_by_tensor(rows: Sequence[Row], by_path: Mapping[str, Slot]) -> dict[str, compressed.Terms]:
    """Returns the `constexpr` ops for each tensor that the model has in integers or palettes."""
    found = {}
    for row in rows:
        parts = [compressed.terms_of(by_path[path].encoded(), by_path[path].shape) for path in row.paths]
        if any(parts) and by_path[row.paths[0]].kind == "vector":
            raise InputError(f"{row.paths[0]}: the program has it in float16; use a `coreml-*` recipe")
        if terms := compressed.stacked(parts, some(row.paths)):
            found[row.theirs] = terms
    return found


def _sources(graphs: Sequence[HybridFunction], name: str) -> Iterator[tuple[Function, Op]]:
    for graph in graphs:
        ops = (graph.function.source(use) for use in graph.tensors[name])
        yield from ((graph.function, op) for op in dict.fromkeys(ops) if op is not None)


def store(graphs: Sequence[HybridFunction], name: str, terms: compressed.Terms) -> None:
    """Makes the ops that give this tensor the `constexpr` of `terms`. Their blobs keep the tensor's place."""
    ((kind, arguments),) = terms.items()
    for function, op in _sources(graphs, name):
        before = [c for key in (*op.inputs, "val") if (c := function.constant(op, key))]
        same = op.kind == kind and op.inputs.keys() == arguments.keys()
        inputs = {}
        for key, x in arguments.items():
            place = function.constant(op, key) if same else before[0]
            constant = Constant(
                x.dtype, x.values.shape, x.values, place.offset if place else None, was_resized=not same
            )
            inputs[key] = (constant,)
        op.kind, op.inputs, op.attributes = kind, dict(sorted(inputs.items())), {}


def expand(graphs: Sequence[HybridFunction], name: str) -> None:
    """Makes the ops that give this tensor plain constants again, without values."""
    for function, op in _sources(graphs, name):
        if op.kind != "const":
            parts = (function.constant(op, key) for key in op.inputs)
            offset = next((c.offset for c in parts if c and c.offset), None)
            op.kind, op.inputs = "const", {}
            op.attributes = {"val": Constant("fp16", op.output.shape, offset=offset)}


def read(graph: HybridFunction, use: Use, row: Row, by_path: Mapping[str, Slot]) -> dict[str, Encoded]:
    """The weights in a tensor, with their codes, or nothing if it is a plain constant."""
    op = graph.function.source(use)
    if op is None or op.kind == "const":
        return {}
    constants = {key: graph.constant(Use(op, key)) for key in op.inputs}
    arrays = {key: compressed.Array(x.dtype, x.array()) for key, x in constants.items()}
    if "offset" in arrays or constants.get("data", Constant("int8", ())).dtype not in ("int4", "int8"):
        raise InputError(f"{row.theirs} has zero points; quantize in coremltools' mode linear_symmetric")
    spans = itertools.pairwise([0, *itertools.accumulate(by_path[path].shape[0] for path in row.paths)])
    return {
        path: compressed.encoded_of(compressed.rows_of(arrays, *span), by_path[path].shape)
        for path, span in zip(row.paths, spans, strict=True)
    }
