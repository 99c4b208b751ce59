"""How calibration sees Flax's own layers at work, also inside `nnx.scan`, `nnx.remat` and an inner `jit`.

No value can leave such a transform by a side door. So the layers only mark their inputs and products in the
trace. The trace is then replayed with the transforms taken apart, and each mark becomes a call of its weight.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from samebits.layers import foreign
from samebits.layers.flax_weight import FlaxWeight, Layers
from samebits.layers.operations import CALLS
from samebits.layers.quantizer import Buffer
from samebits.layers.slots import slots
from samebits.layers.weight import Weight

_MARK = "samebits"


def _mark(x: Array, role: str, path: str) -> Array:
    return checkpoint_name(x, f"{_MARK} {role} {path}")


class _MarkedStack(nnx.Module):
    """Stands in for a stack's weight. A loop cuts `number` as it cuts the values, which tells the layer."""

    def __init__(self, path: str, layers: Layers) -> None:
        values = jnp.stack([weight() for weight in layers.each])
        self.path, self.values = path, Buffer(values.reshape(*layers.stack, *values.shape[1:]))
        self.number = Buffer(np.arange(len(values), dtype=np.int32).reshape(layers.stack))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __call__(self) -> Array:
        _mark(self.number.get_value(), "layer", self.path)
        return _mark(self.values.get_value(), "weight", self.path)


def run(model: nnx.Module, forward: Callable[[Any], Any]) -> Any:
    """`forward(model)`, with calls of `Weight.sow_input` and `perturb_output`. Stacks have to be unstacked.

    A loop over time, a branch, and a layer that is no single product with its matrix make no such calls.
    """
    weights = {path: slot.weight for path, slot in slots(model).items()}

    def marked() -> Any:
        copy, paths = nnx.clone(model), dict[int, str]()
        for path, layer, name in foreign.layers(copy):
            if isinstance(held := getattr(layer, name), FlaxWeight):
                _mark_product(layer, paths.setdefault(id(held), path))
                if isinstance(held.weight, Layers):
                    held.weight = _MarkedStack(path, held.weight)  # type: ignore[assignment]
        for slot in slots(copy).values():  # A transform would take them for state that it has to carry.
            slot.weight.inputs = slot.weight.perturbation = nnx.data(None)
        return forward(copy)

    closed, shapes = jax.make_jaxpr(marked, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), _Replay(weights).run(closed, []))


def _mark_product(layer: Any, path: str) -> None:
    """Through the functions that Flax lets one replace."""
    if isinstance(layer, nnx.Linear | nnx.LinearGeneral) and not getattr(layer, "dot_general_cls", None):
        layer.dot_general = functools.partial(_product, path, layer.dot_general or lax.dot_general)
    elif isinstance(layer, nnx.Einsum):
        layer.einsum_op = functools.partial(_einsum, path, layer.einsum_op)
    elif isinstance(layer, nnx.Conv) and layer.feature_group_count == 1 and layer.mask is None:
        layer.conv_general_dilated = functools.partial(_convolution, path, layer.conv_general_dilated)


def _marked(path: str, x: Array, summed: Sequence[int], y: Array, outputs: Sequence[int]) -> Array:
    foreign.as_rows(lambda rows: _mark(rows, "input", path), x, summed)
    return foreign.as_rows(lambda rows: _mark(rows, "output", path), y, outputs)


def _product(path: str, product: Any, x: Array, kernel: Array, numbers: Any, **options: Any) -> Array:
    y, ((summed, _), (shared, _)) = product(x, kernel, numbers, **options), numbers
    return y if shared else _marked(path, x, summed, y, range(len(summed) - kernel.ndim, 0))


def _einsum(path: str, einsum: Any, subscripts: str, x: Array, kernel: Array, **options: Any) -> Array:
    y = einsum(subscripts, x, kernel, **options)
    given, own, result = subscripts.replace("->", ",").split(",")
    summed, kept = ([letter for letter in own if (letter in result) == stays] for stays in (False, True))
    if "." in own or summed != [letter for letter in own if letter in given]:
        return y
    inputs, outputs = foreign.einsum_axes(summed, given, x.ndim), foreign.einsum_axes(kept, result, y.ndim)
    return _marked(path, x, inputs, y, outputs)


def _convolution(
    path: str, convolve: Any, x: Array, kernel: Array, strides: Any, padding: Any, **options: Any
) -> Array:
    geometry = {name: options.get(name) for name in ("lhs_dilation", "rhs_dilation", "dimension_numbers")}
    _mark(lax.conv_general_dilated_patches(x, kernel.shape[:-2], strides, padding, **geometry), "input", path)
    return _mark(convolve(x, kernel, strides, padding, **options), "output", path)


def _mark_of(equation: Any) -> list[str]:
    """Its role and path, or nothing for another equation."""
    words = equation.params["name"].split(" ", 2) if equation.primitive.name == "name" else []
    return words[1:] if words[:1] == [_MARK] else []


def _roles_inside(equation: Any) -> set[str]:
    inner = (x for jaxpr in core.jaxprs_in_params(equation.params) for x in jaxpr.eqns)
    return {role for x in inner for role in (*_mark_of(x)[:1], *_roles_inside(x))}


class _Replay:
    """Runs a jaxpr under the trace at hand. The layers' numbers stay NumPy arrays on their way."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._weights = weights
        self._current: dict[str, Weight | None] = dict(weights)

    def run(self, closed: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)

        def read(x: Any) -> Any:
            return values[x] if isinstance(x, core.Var) else x.val

        for equation in jaxpr.eqns:
            values |= zip(equation.outvars, self._apply(equation, [*map(read, equation.invars)]), strict=True)
        return [*map(read, jaxpr.outvars)]

    def _apply(self, equation: Any, inputs: list[Any]) -> list[Any]:
        name, parameters = equation.primitive.name, equation.params
        if mark := _mark_of(equation):
            return [self._at_mark(mark[0], mark[1], inputs[0])]
        if name in CALLS and not name.startswith("custom") and _roles_inside(equation):
            return self.run(parameters.get("jaxpr") or parameters["call_jaxpr"], inputs)
        if name == "scan" and "layer" in _roles_inside(equation):
            return self._unrolled(inputs, **parameters)
        found = equation.primitive.bind(*inputs, **equation.primitive.get_bind_params(parameters))
        return found if equation.primitive.multiple_results else [found]

    def _at_mark(self, role: str, path: str, x: Any) -> Any:
        if role == "layer":
            is_one = not isinstance(x, jax.core.Tracer) and not np.ndim(x)  # Under `nnx.vmap` it is all.
            self._current[path] = self._weights[f"{path}.{int(x)}"] if is_one else None
        elif (weight := self._current.get(path)) is not None:
            if role == "weight":
                return weight()
            if role == "output":
                return weight.perturb_output(x)
            weight.sow_input(x)
        return x

    def _unrolled(
        self, inputs: list[Any], *, jaxpr: Any, num_consts: int, num_carry: int, length: int, **others: Any
    ) -> list[Any]:
        fixed, carry = inputs[:num_consts], inputs[num_consts : num_consts + num_carry]
        stacks = [
            x if isinstance(x, jax.core.Tracer) else np.asarray(x) for x in inputs[num_consts + num_carry :]
        ]
        direction, results = -1 if others["reverse"] else 1, []
        for index in range(length)[::direction]:
            found = self.run(jaxpr, [*fixed, *carry, *(x[index] for x in stacks)])
            carry = found[:num_carry]
            results.append(found[num_carry:])
        return [*carry, *(jnp.stack(parts) for parts in zip(*results[::direction], strict=True))]
