"""Packages that are traced from a model's forward pass: writing and reading them."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from samebits import schema
from samebits.errors import InputError, at
from samebits.graph.tracing import trace
from samebits.graph.weights import Weights
from samebits.layers.apply import adopt
from samebits.models.base import Model
from samebits.models.conformer import Conformer, ConformerConfig
from samebits.quant.format import Encoded
from samebits.quant.recipe import Recipe
from samebits.targets import record
from samebits.targets.base import ExportOptions, Written
from samebits.targets.coreml import compressed, lowering
from samebits.targets.coreml.building import built
from samebits.targets.coreml.conformer import heads
from samebits.targets.coreml.container import Container
from samebits.targets.coreml.families import family_of
from samebits.targets.coreml.substitutes import substitutes


def write(model: nnx.Module, out: Path, options: ExportOptions) -> Written:
    functions, described, positions = family_of(model).functions(model, options)
    package = lowering.Package(Weights(model))
    bodies = {
        name: package.function(
            trace(model, program, lowering.KERNELS, substitutes(positions)), program.states
        )
        for name, program in functions.items()
    }

    def metadata() -> dict[str, str]:
        tensors, sites = tuple(package.tensors.values()), tuple(package.sites.values())
        return {record.KEY: dataclasses.replace(described, tensors=tensors, sites=sites).dump()}

    with built(bodies, metadata) as container:
        notes = container.save(out)
    return Written(notes=notes + family_of(model).write_head(model, out, options))


def contents(container: Container, described: record.Record) -> record.Contents:
    container.require_weights()
    found: dict[str, list[Any]] = {}
    for op, constant in container.program.constants():
        found.setdefault(op.name, []).append(constant)
        for key, arguments in op.inputs.items():  # coremltools moves the arguments of a constexpr into it.
            if constant in arguments:
                found.setdefault(f"{op.name.rpartition('_')[0]}_{key}", []).append(constant)
    tensors = {}
    for tensor in described.tensors:
        with at(f"{container.path}: {tensor.path}"):
            tensors[tensor.path] = _read(
                tensor, {part: found.get(name, []) for part, name in tensor.parts.items()}
            )
    sites = {}
    for site in described.sites:
        with at(f"{container.path}: {site.path}"):
            sites[site.path] = _read_site(container, site, found)
    return record.Contents(described, tensors, sites=sites)


def read(container: Container, described: record.Record) -> Model:
    found = contents(container, described)
    if described.family != Conformer.family:
        return found.model()
    model, head = heads.read(container, schema.build(ConformerConfig, described.config))
    adopt(model, {**found.tensors, **head}, Recipe(frozen=model.head_modules()), found.sites)
    return model


def _read_site(container: Container, site: record.Tensor, constants: Mapping[str, Sequence[Any]]) -> Encoded:
    ops = (op for function in container.program.functions.values() for op in function.ops)
    users = {
        op.kind
        for op in ops
        if all([*op.inputs.get(x, ())] == [site.parts[x]] for x in ("scale", "zero_point"))
    }
    if users != {"quantize", "dequantize"} or not all(name in constants for name in site.parts.values()):
        raise InputError("is not rounded in the program; give the package as samebits wrote it")
    state = {part: _one_array(constants[name]).values.astype(np.float32) for part, name in site.parts.items()}
    return Encoded(site.format, None, state)


def _one_array(constants: Sequence[Any]) -> compressed.Array:
    if not constants:
        raise InputError("is not in the program; give the package as samebits wrote it")
    first, *others = constants
    values = first.array()
    apart = (other for other in others if first.offset is None or other.offset != first.offset)
    if any(other.array().tobytes() != values.tobytes() for other in apart):
        raise InputError("differs between the functions; they have to be one model")
    return compressed.Array(first.dtype, values)


def _read(tensor: record.Tensor, parts: Mapping[str, Sequence[Any]]) -> Encoded:
    arrays = {part: _one_array(constants) for part, constants in parts.items()}
    if "codes" in arrays:
        return record.floats(tensor, arrays["codes"].values)
    return compressed.encoded_of(arrays, tensor.shape)
