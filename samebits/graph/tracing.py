"""Tracing a function of a model into a graph, whose weights are references by path."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.extend import core, source_info_util

from samebits.errors import InputError, at
from samebits.graph import rounding
from samebits.graph.expansions import EXPANSIONS
from samebits.graph.nodes import Builder, Graph, Value
from samebits.graph.primitives import RULES
from samebits.layers import foreign, operations
from samebits.layers.slots import plain_parameters, sites, slots, static_sites
from samebits.layers.stacks import layer_paths
from samebits.quant.format import are_copies
from samebits.quant.static import StaticInt

Arrays = Mapping[str, Array]

_DTYPES = ("float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool")


@dataclasses.dataclass(frozen=True)
class Input:
    """The shape and dtype of a graph's input.

    A size that is a name is free. Inputs that use the same name have the same size there.
    """

    shape: Sequence[int | str]
    dtype: Any = np.float32


@dataclasses.dataclass(frozen=True)
class Program:
    """One graph that a client expects: `function(model, inputs)` gives the outputs by name.

    The function sees int64 inputs as int32, and its integer outputs become int64.
    """

    function: Callable[[Any, Arrays], Arrays]
    inputs: Mapping[str, Input]
    states: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """For each input that is carried from one call to the next, the output that has its next value."""


def trace(
    model: nnx.Module,
    program: Program,
    kernels: Collection[str],
    substitutes: Mapping[str, Callable[..., Any]] | None = None,
) -> Graph:
    """Traces a program of the model into a graph.

    `kernels` names the operations to keep as single nodes, and `substitutes` has other forms of some.

    Static sites become nodes, other activation formats are left out, and
    what the model computes in bfloat16 is float32.

    Raises:
        InputError: If the model does something that no graph can, with the line that does it.
    """
    scope, b = jax.export.SymbolicScope(), Builder()
    inputs = [
        b.input(name, jax.export.symbolic_shape(",".join(map(str, x.shape)), scope=scope), x.dtype)
        for name, x in program.inputs.items()
    ]
    inputs = [b.cast(x, jax.dtypes.canonicalize_dtype(x.dtype)) for x in inputs]
    names: list[str] = []
    apart = _heads_apart(model)

    def run(*arrays: Array) -> list[Array]:
        outputs = program.function(
            _with_references(model, apart), dict(zip(program.inputs, arrays, strict=True))
        )
        names.extend(outputs)
        return list(outputs.values())

    # Without jit, inner functions are inlined, and loops of a fixed length are unrolled.
    with (
        operations.keeping(tuple((dict.fromkeys(kernels) | dict(substitutes or {})).items())),
        jax.disable_jit(),
    ):
        jaxpr = jax.make_jaxpr(run)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs))
    outputs = (b.cast(x, np.int64) if x.dtype.kind == "i" else x for x in _inline(b, jaxpr, inputs))
    graph = b.finish(dict(zip(names, outputs, strict=True)))
    for node in graph.nodes:
        if node.op == "refused":
            raise InputError(f"{node.line}: {node.attributes['reason']}")
    return rounding.resolved(graph) if static_sites(model) else graph


class _Reference(nnx.Module):
    """Stands in for a tied head's own quantizer."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __call__(self, w: Array) -> Array:
        return operations.bind("weight", w, path=self.path)


def _heads_apart(model: nnx.Module) -> set[str]:
    """The tied heads to which a format of their own has given other bits than their tables'."""
    by_path = slots(model)
    pairs = (
        (slot, by_path[head])
        for slot in by_path.values()
        if (head := slot.weight.tied_as) and not slot.is_head
    )
    return {
        head.path
        for table, head in pairs
        if not head.is_alias and not are_copies(table.encoded(), head.encoded())
    }


def _with_references(model: nnx.Module, apart: Collection[str]) -> Any:
    copy = nnx.clone(model)
    copy.eval()
    foreign.widen(copy)
    for path, variable in plain_parameters(copy).items():
        variable.set_value(operations.bind("weight", variable.get_value(), path=path))
    for path, slot in slots(copy).items():
        shape = jax.ShapeDtypeStruct(slot.shape, "f4")
        if slot.weight.stack:
            layers = jnp.stack([operations.bind("weight", shape, path=each) for each in layer_paths(slot)])
            slot.weight.make_constant(layers.reshape(slot.weight.shape))
        elif not slot.is_head:
            slot.weight.make_constant(operations.bind("weight", shape, path=path))
        elif slot.path not in apart:
            slot.weight.head_quantizer = nnx.data(None)
        else:
            slot.weight.head_quantizer = _Reference(path)  # type: ignore[assignment]
    for path, site in sites(copy).items():
        if isinstance(site.format, StaticInt):
            site.quantizer = rounding.Reference(path, site)
        else:
            site.set_format(None)
    return copy


def _inline(b: Builder, closed: Any, inputs: Sequence[Value]) -> list[Value]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, array in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        is_key = jnp.issubdtype(variable.aval.dtype, jax.dtypes.prng_key)
        values[variable] = _refused(b, [variable], "random numbers")[0] if is_key else b.constant(array)

    def read(x: Any) -> Value:
        return values[x] if isinstance(x, core.Var) else b.constant(x.val, x.aval.dtype)

    for equation in jaxpr.eqns:
        b.line = source_info_util.summarize(equation.source_info)
        found = _convert(b, equation, [read(x) for x in equation.invars])
        values.update(zip(equation.outvars, [found] if isinstance(found, Value) else found, strict=True))
    return [read(x) for x in jaxpr.outvars]


def _convert(b: Builder, equation: Any, inputs: list[Value]) -> Value | Sequence[Value]:
    name, parameters = equation.primitive.name, equation.params
    if name in operations.CALLS:
        return _inline(b, parameters.get("jaxpr") or parameters["call_jaxpr"], inputs)
    if platforms := parameters.get("branches_platforms"):
        index = next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)
        return _inline(b, parameters["branches"][index], inputs[1:])
    if odd := [x.aval.dtype for x in equation.outvars if str(x.aval.dtype) not in _DTYPES]:
        return _refused(b, equation.outvars, f"{name} with a result in {odd[0]}")
    if equation.primitive is operations.operation_p:
        return b.node(parameters["name"], inputs, parameters["results"], **dict(parameters["attributes"]))
    if name in EXPANSIONS and (expansion := EXPANSIONS[name](equation)) is not None:
        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
        with at(b.line), jax.disable_jit():
            return _inline(b, jax.make_jaxpr(expansion)(*shapes), inputs)
    if name not in RULES:
        return _refused(b, equation.outvars, f"the operation {name}")
    with at(b.line):
        return RULES[name](b, equation, *inputs, **parameters)


def _refused(b: Builder, variables: Sequence[Any], what: str) -> list[Value]:
    """It becomes an error only if an output needs it."""
    results = [(x.aval.shape, x.aval.dtype if str(x.aval.dtype) in _DTYPES else "f4") for x in variables]
    return b.node("refused", [], results, reason=f"{what} cannot be exported")
