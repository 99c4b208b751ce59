"""Writes a hybrid into the user's program, or into a new one."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from samebits.errors import InputError, at
from samebits.layers.apply import check_finite
from samebits.layers.slots import Slot, slots
from samebits.models.deltanet import DeltaNet, DeltaNetConfig
from samebits.quant import CoreMLInt, Palette
from samebits.quant.format import same_bits
from samebits.quant.half import Float16
from samebits.targets.base import Batch, ExportOptions, Written
from samebits.targets.coreml.blobs import numpy_dtype
from samebits.targets.coreml.building import built
from samebits.targets.coreml.container import Container
from samebits.targets.coreml.deltanet import builder, compressing, layout, reading, scales, tables
from samebits.targets.coreml.deltanet.graph import HybridFunction, graphs_of
from samebits.targets.coreml.program import Use
from samebits.targets.coreml.token_rows import CANDIDATES, checked_lengths, windows
from samebits.targets.layout import Layout

_REMEDY = "use the recipe coreml-fp16 (--recipe coreml-fp16)"


def write(model: DeltaNet, like: Container | None, out: Path, options: ExportOptions) -> Written:
    notes = _write_new(model, out, options) if like is None else _write_like(model, like, out, options)
    return Written(notes=tuple(notes))


def _write_like(model: DeltaNet, like: Container, out: Path, options: ExportOptions) -> list[str]:
    config = model.config
    with at(like.path):
        graphs = graphs_of(like.program)
        _check_sizes(graphs[0], config)
        reading.check_biases(graphs)
    tensors = _tensors(model)
    _check_placed(config, tensors, graphs[0])
    notes = _fill_tables(like, graphs, config)
    quantized = compressing.terms_by_tensor(layout.rows(config), slots(model))
    for name in graphs[0].tensors:
        if name in quantized:
            compressing.store(graphs, name, quantized[name])
            continue
        compressing.expand(graphs, name)
        for graph in graphs:
            _assign(graph, graph.tensors[name], tensors[name])
    if not math.isclose(scales.recover_eps(graphs[0]), config.rms_norm_eps, rel_tol=2e-3):
        for graph in graphs:
            for norm in graph.norms.values():
                scales.set_eps(graph, norm, config.rms_norm_eps)
    notes += _choose_scales(like, graphs, config, options.batches, afresh=False)
    return [*notes, *like.save(out)]


def _write_new(model: DeltaNet, out: Path, options: ExportOptions) -> list[str]:
    config = model.config
    lengths = checked_lengths(options.lengths, model.max_positions)
    tensors, notes = _tensors(model), []
    if options.batches is None:
        notes.append("The fp16 scales were chosen on random tokens; --data chooses them on real text.")
    with built(builder.functions(config, tensors, lengths)) as container:
        graphs = graphs_of(container.program)
        _check_placed(config, tensors, graphs[0])
        notes += _choose_scales(container, graphs, config, options.batches, afresh=True)
        return [*notes, *container.save(out)]


def _half(slot: Slot) -> np.ndarray:
    values = check_finite(slot, slot.value())
    if not isinstance(slot.format, Float16 | CoreMLInt | Palette | None):
        raise InputError(
            f"{slot.path}: this program cannot hold it as {slot.format}; use a `coreml-*` recipe"
        )
    with np.errstate(over="ignore"):
        half = values.astype(np.float16)
    if not np.isfinite(half).all():
        raise InputError(f"{slot.path}: the weight reaches {np.abs(values).max():.6g}, outside fp16's range")
    if (half != values).any():
        raise InputError(
            f"{slot.path}: has values that fp16 cannot hold, and export rounds nothing; {_REMEDY}"
        )
    return half


def _tensors(model: DeltaNet) -> dict[str, np.ndarray]:
    by_path = slots(model)
    halves = {path: _half(slot) for path, slot in by_path.items() if not slot.is_alias}
    for path in halves:
        if by_path[path].is_head and not same_bits(halves[path], halves["embed_tokens.weight"]):
            raise InputError(
                f"{path}: differs from the table, whose values the program uses for it; {_REMEDY}"
            )
    return dict(Layout(layout.rows(model.config)).write(halves.__getitem__))


def _check_sizes(graph: HybridFunction, config: DeltaNetConfig) -> None:
    for field, size in graph.sizes.items():
        if size != getattr(config, field):
            raise InputError(
                f"is a program of another architecture: its {field} is {size}, and the model's is "
                f"{getattr(config, field)}; leave out --like to build a new one"
            )


def _check_placed(config: DeltaNetConfig, tensors: Mapping[str, np.ndarray], graph: HybridFunction) -> None:
    for row in layout.rows(config):
        values = tensors[row.theirs]
        shapes = {graph.constant(use).shape for use in graph.tensors.get(row.theirs, ())}
        if shapes == {values.shape} or (not shapes and layout.is_norm_weight(row) and (values == 1).all()):
            continue
        folds = row.theirs.endswith("gated_w1")
        remedy = f"{_REMEDY}, which folds it into out_proj" if folds else "leave out --like"
        raise InputError(f"{row.paths[0]}: the program has no place for it; {remedy}")


def _assign(graph: HybridFunction, uses: Sequence[Use], values: np.ndarray) -> None:
    """Gives these uses the values, and no other op that a converter made read the same constant."""
    ops = {use.op for use in uses}
    for use in uses:
        constant = graph.constant(use)
        if constant.data is values or (constant.has_values and _same_halves(constant.array(), values)):
            continue
        argument = use.argument
        if isinstance(argument, str) and not ops.issuperset(graph.function.consumers(argument)):
            graph.function.unshare(*use)
        graph.constant(use).set(values)


def _same_halves(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a.view(np.uint16), b.view(np.uint16))


def _fill_tables(like: Container, graphs: Sequence[HybridFunction], config: DeltaNetConfig) -> list[str]:
    """Keeps the tables of a weight file, except rotary ones of another base, and computes the others."""
    notes = []
    if "rotary_dim" in graphs[0].sizes:
        theta, error = reading.rotary_base(graphs) if like.has_weights else (math.nan, math.inf)
        if not math.isclose(theta, config.rope_theta, rel_tol=1e-4) or error > reading.LARGEST_TABLE_ERROR:
            for graph in graphs:
                for kind, uses in graph.rotary.items():
                    exact = tables.rotary(kind, graph.constant(uses[0]).shape, config.rope_theta)
                    _assign(graph, uses, exact.astype(np.float16))
            if like.has_weights:
                notes.append(
                    f"The rotary tables were written again, for the model's base {config.rope_theta:g}."
                )
    for op, constant in like.program.constants():
        if not constant.has_values and (table := tables.by_name(op.output.name, constant.shape)) is not None:
            constant.set(table.astype(numpy_dtype(constant.dtype)))
    return notes


def _choose_scales(
    container: Container,
    graphs: Sequence[HybridFunction],
    config: DeltaNetConfig,
    batches: Sequence[Batch] | None,
    afresh: bool,
) -> list[str]:
    # A scoring function takes the final norm at every position, and a next-token one at just one.
    graph = max(graphs, key=lambda graph: (graph.length, graph.last is None))
    random = np.random.default_rng(0).integers(config.vocab_size, size=(2 * CANDIDATES, graph.length))
    ids = [random] if batches is None else [batch["ids"] for batch in batches]
    rows = windows(ids, graph.length, config.vocab_size)
    calls = [graph.inputs(rows[start : start + graph.batch]) for start in range(0, len(rows), graph.batch)]
    return scales.choose_scales(
        container.program,
        graphs,
        graph,
        calls,
        config.rms_norm_eps,
        afresh=afresh,
        are_real=batches is not None,
    )
