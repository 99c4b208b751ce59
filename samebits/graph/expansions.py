"""JAX's primitives that are written out in simpler ones before they become nodes.

An expansion takes the equation, and returns a function of its operands, or None if the plain rule will do.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from samebits.graph.nodes import is_free
from samebits.layers.operations import bind

Expansion = Callable[[Any], Callable[..., Any] | None]


def _round_away(equation: Any) -> Callable[..., Array] | None:
    def rounded(x: Array) -> Array:
        whole = jnp.floor(jnp.abs(x))
        return jnp.sign(x) * (whole + (jnp.abs(x) - whole >= 0.5))

    return None if equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN else rounded


def _top_k(equation: Any) -> Callable[..., Any]:
    count, axis = equation.params["k"], equation.params["axis"]

    def found(x: Array) -> list[Array]:
        last = jnp.moveaxis(x, axis, -1)
        places = bind("top_k", jax.ShapeDtypeStruct((*last.shape[:-1], count), jnp.int32), last, count=count)
        return [
            jnp.moveaxis(y, -1, axis) for y in (jnp.take_along_axis(last, places, -1, mode="clip"), places)
        ]

    return found


def _is_negative(size: Any) -> bool:
    return not is_free(size) and size < 0


def _pad(equation: Any) -> Callable[..., Array] | None:
    """Runtimes neither pad between entries nor agree on negative padding."""
    config = equation.params["padding_config"]

    def padded(x: Array, value: Array) -> Array:
        for axis, (before, after, between) in enumerate(config):
            if between:
                gaps = [(0, between * (other == axis + 1), 0) for other in range(x.ndim + 1)]
                x = lax.collapse(lax.pad(jnp.expand_dims(x, axis + 1), value, gaps), axis, axis + 2)
            ends = before, after - between
            start, cut = (-size if _is_negative(size) else 0 for size in ends)
            added: Any = (*(0 if _is_negative(size) else size for size in ends), 0)
            x = lax.pad(x, value, [added if other == axis else (0, 0, 0) for other in range(x.ndim)])
            x = lax.slice_in_dim(x, start, x.shape[axis] - cut, axis=axis)
        return x

    return padded if any(sizes[2] or any(map(_is_negative, sizes)) for sizes in config) else None


def _convolution(equation: Any) -> Callable[..., Array] | None:
    """A transposed convolution is a plain one over an input with zeros between its entries."""
    settings = dict(equation.params)
    steps = list(zip(settings["padding"], settings["lhs_dilation"], strict=True))
    if all(gap == 1 and not any(map(_is_negative, ends)) for ends, gap in steps):
        return None

    def convolved(x: Array, kernel: Array) -> Array:
        by_axis = dict(zip(settings["dimension_numbers"].lhs_spec[2:], steps, strict=True))
        spread = (by_axis.get(axis, ((0, 0), 1)) for axis in range(x.ndim))
        x = lax.pad(x, jnp.zeros((), x.dtype), [(*ends, gap - 1) for ends, gap in spread])
        names = ("window_strides", "rhs_dilation", "dimension_numbers", "feature_group_count")
        return lax.conv_general_dilated(
            x, kernel, padding="VALID", **{name: settings[name] for name in names}
        )

    return convolved


def _scatter(kind: str, equation: Any) -> Callable[..., Array]:
    numbers, clips = (
        equation.params["dimension_numbers"],
        equation.params["mode"] == lax.GatherScatterMode.CLIP,
    )

    def scattered(x: Array, indices: Array, updates: Array) -> Array:
        """Every update gets a whole index. One that falls outside goes to a spare row, which is cut off."""
        counted = functools.partial(lax.broadcasted_iota, jnp.int32, updates.shape)
        outer = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
        single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        windows = dict(
            zip((a for a in range(x.ndim) if a not in single), numbers.update_window_dims, strict=True)
        )
        places = [
            counted(windows[a]) if a in windows else jnp.zeros(updates.shape, "i4") for a in range(x.ndim)
        ]
        for axis, along in zip(
            numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
        ):
            places[axis] = counted(outer[along])
        inside = jnp.ones((), bool)
        for column, axis in enumerate(numbers.scatter_dims_to_operand_dims):
            start = lax.broadcast_in_dim(indices[..., column].astype("i4"), updates.shape, outer)
            held = jnp.clip(
                start, 0, x.shape[axis] - (updates.shape[windows[axis]] if axis in windows else 1)
            )
            places[axis], inside = places[axis] + held, inside & (clips | (held == start))
        places[0] = jnp.where(inside, places[0], x.shape[0])
        longer = jnp.pad(x, [(0, 1)] + [(0, 0)] * (x.ndim - 1))
        rows = jnp.stack([place.ravel() for place in places], axis=1)
        return bind("scatter", longer, longer, rows, updates.ravel(), kind=kind)[:-1]

    return scattered


def _update_slice(equation: Any) -> Callable[..., Array]:
    axes = tuple(range(equation.invars[0].aval.ndim))
    numbers = lax.ScatterDimensionNumbers(axes, (), axes)
    return lambda x, update, *starts: lax.scatter(x, jnp.stack(starts), update, numbers, mode="clip")


EXPANSIONS: dict[str, Expansion] = {
    **{f"scatter-{kind}": functools.partial(_scatter, kind) for kind in ("add", "mul", "min", "max")},
    "conv_general_dilated": _convolution,
    "dynamic_update_slice": _update_slice,
    "pad": _pad,
    "round": _round_away,
    "scatter": functools.partial(_scatter, "set"),
    "top_k": _top_k,
}
