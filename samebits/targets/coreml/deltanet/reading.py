"""Reads the hybrid's program into a trainable model."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from samebits import schema
from samebits.errors import InputError
from samebits.layers.apply import adopt
from samebits.layers.slots import slots
from samebits.models.deltanet import DeltaNet, DeltaNetConfig
from samebits.quant.format import Encoded, same_bits
from samebits.quant.half import Float16
from samebits.quant.recipe import Recipe
from samebits.targets.coreml.container import Container
from samebits.targets.coreml.deltanet import compressing, layout, tables
from samebits.targets.coreml.deltanet.graph import HybridFunction, graphs_of
from samebits.targets.coreml.deltanet.scales import recover_eps
from samebits.targets.layout import Layout
from samebits.targets.sizes import declare

_log = logging.getLogger(__name__)

_ROUNDING_ERROR, LARGEST_TABLE_ERROR = 1e-3, 0.25
"""How far rotary tables are from exact ones if they were rounded once, and if their frequencies were too."""


def read(container: Container) -> DeltaNet:
    graphs = graphs_of(container.program)
    check_biases(graphs)
    model = declare(DeltaNet, _read_config(graphs))
    by_path = slots(model)
    stored = {name: _read_tensor(graphs, name) for name in graphs[0].tensors}
    rows = layout.rows(model.config)
    absent = [row for row in rows if layout.is_norm_weight(row) and row.theirs not in stored]
    stored |= {row.theirs: np.ones(by_path[row.paths[0]].shape, np.float16) for row in absent}
    shapes = {path: slot.shape for path, slot in by_path.items() if not slot.is_head}
    tensors = {
        path: Encoded(Float16(), values.view(np.uint16), {})
        for path, values in Layout(rows).read(stored, shapes)
    }
    for row in rows:
        for use in graphs[0].tensors.get(row.theirs, [])[:1]:
            tensors |= compressing.read(graphs[0], use, row, by_path)
    # A norm weight that the program lacks has to stay at ones, unless a matrix can absorb it.
    frozen = {row.paths[0] for row in absent}
    gated = {path for path in by_path if path.endswith("linear_attn.norm.weight")}
    folded = gated <= frozen
    extras = Recipe(
        frozen=sorted(frozen - gated if folded else frozen), folds=["gated_norm"] if folded else []
    )
    adopt(model, tensors, extras)
    return model


def check_biases(graphs: Sequence[HybridFunction]) -> None:
    for graph in graphs:
        for use in graph.biases:
            if (bias := graph.constant(use)).has_values and bias.array().any():
                raise InputError(
                    f"is a program of another architecture: {use.op.name} has a bias, which the hybrid lacks"
                )


def _read_tensor(graphs: Sequence[HybridFunction], name: str) -> np.ndarray:
    (_, first), *others = [(graph, graph.constant(use)) for graph in graphs for use in graph.tensors[name]]
    values = first.array()
    if not np.isfinite(values).all():
        raise InputError(f"{name} has values that are not finite: the weight was outside fp16's range")
    for graph, other in others:
        if (first.offset is None or other.offset != first.offset) and not same_bits(values, other.array()):
            raise InputError(
                f"{name} differs between the functions {graphs[0].function.name} and {graph.function.name}; "
                "they have to be one model"
            )
    if name.endswith("negA") and (values > 0).any():
        raise InputError(f"{name} is positive, so it is not the decay rate -exp(A_log); the file is damaged")
    return values


def rotary_base(graphs: Sequence[HybridFunction]) -> tuple[float, float]:
    """Recovers the rotary base from the longest tables. Returns it with the tables' largest error."""
    longest = max(graphs, key=lambda graph: graph.length)
    cos, sin = (longest.constant(longest.rotary[kind][0]).array() for kind in ("cos", "sin"))
    if cos.shape != sin.shape or cos.shape[1] % 2 or not np.isfinite([cos, sin]).all():
        return math.nan, math.inf
    return tables.rotary_base(cos, sin)


def _read_config(graphs: Sequence[HybridFunction]) -> DeltaNetConfig:
    fields = {**graphs[0].sizes, "rms_norm_eps": recover_eps(graphs[0])}
    if size := fields.pop("rotary_dim", None):
        theta, error = rotary_base(graphs)
        if error > LARGEST_TABLE_ERROR:
            raise InputError(
                "its cos and sin tables fit no rotary base; the file is damaged or of another model"
            )
        if error > _ROUNDING_ERROR:
            _log.warning(
                f"The program's rotary tables are up to {error:.1e} from those of the base {theta:g}."
            )
        factor = size / fields["head_dim"]
        exact = int(fields["head_dim"] * factor) == size
        fields |= {
            "rope_theta": theta,
            "partial_rotary_factor": factor if exact else math.nextafter(factor, 2),
        }
    return schema.build(DeltaNetConfig, fields)
