"""Statistics of the activations at the static sites: each channel's size, and a histogram of all values.

The sites report through callbacks, which also leave a loop over time or over stacked layers.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from samebits.calibration.statistics.noise import Forward
from samebits.errors import InputError
from samebits.layers.compiled import compiled
from samebits.layers.dequantized import in_float
from samebits.layers.quantizer import Buffer
from samebits.layers.slots import sites
from samebits.progress import track

Place = tuple[str, int]
"""A site's path, and the number of a layer in its stack, or else 0."""

_BINS = 1 << 16
"""One for each value of the first 16 bits of a float32. That needs no range, and is exact to 1 in 128."""
_PIECE = 1 << 13
"""The most values in one argument of a callback. JAX copies larger ones in a thread of its pool, and with one
core it waits for that thread forever."""


class Channels(NamedTuple):
    peaks: np.ndarray
    """`[2, channels]`: the largest magnitudes in the even and in the odd batches."""
    energy: np.ndarray
    """Each channel's mean square."""
    rows: np.float32


class Histogram(NamedTuple):
    """The bins that have values other than zero, each from `inner`, its end next to zero, to `outer`."""

    inner: np.ndarray
    outer: np.ndarray
    counts: np.ndarray


def channels(
    model: nnx.Module, paths: Collection[str], batches: Sequence[Any], forward: Forward
) -> dict[Place, Channels]:
    """Measures the size of each channel, which is the last axis, at those sites."""
    peaks: dict[Place, np.ndarray] = {}
    squares, rows = collections.defaultdict[Place, Any](float), collections.Counter[Place]()

    def add(place: Place, batch: int, found: Any) -> None:
        half = peaks.setdefault(place, np.zeros((2, len(found[0])), np.float32))[batch % 2]
        np.maximum(half, found[0], out=half)
        squares[place] += found[1].astype(float)
        rows[place] += found[2].item()

    _watch(model, dict.fromkeys(paths), batches, forward, _of_channels, add, "Measuring the channels")
    return {
        place: Channels(x, (squares[place] / rows[place]).astype(np.float32), np.float32(rows[place]))
        for place, x in peaks.items()
    }


def _of_channels(x: Array, _: None) -> Any:
    x = x.reshape(-1, x.shape[-1])
    return jnp.abs(x).max(0), jnp.square(x).sum(0), jnp.int32([len(x)])


def histograms(
    model: nnx.Module, costs: Mapping[str, Array | None], batches: Sequence[Any], forward: Forward
) -> dict[Place, Histogram]:
    """Counts the values at those sites. A site that the batches never reach gets no histogram.

    A value counts as much as its channel's cost, if the site has those: `[*stack, channels]`.
    """
    sums = collections.defaultdict[Place, Any](lambda: np.zeros(_BINS))

    def add(place: Place, batch: int, found: Any) -> None:
        sums[place] += found[0]

    _watch(model, costs, batches, forward, _counts, add, "Measuring the ranges")
    return {place: _histogram(place[0], counts) for place, counts in sums.items()}


def _counts(x: Array, costs: Array | None) -> list[Array]:
    bins = (lax.bitcast_convert_type(x, jnp.uint32) >> 16).astype(jnp.int32)
    return [jnp.zeros(_BINS).at[bins].add(1 if costs is None else costs, mode="promise_in_bounds")]


def _histogram(path: str, counts: np.ndarray) -> Histogram:
    bins = np.flatnonzero(counts).astype(np.uint32)
    bins = bins[bins & 0x7FFF != 0]
    inner, outer = ((bins + end << 16).view(np.float32) for end in (0, 1))
    if not np.isfinite(outer).all():
        raise InputError(f"{path}: its values are not finite on the calibration data")
    return Histogram(inner.astype(float), outer.astype(float), counts[bins])


@dataclasses.dataclass(eq=False)
class _Listener:
    measure: Callable[[Array, Any], Any]
    add: Callable[[Place, int, Any], None]
    places: list[Place] = dataclasses.field(default_factory=list)
    batch: int = 0

    def __call__(self, number: Array, found: Any) -> None:
        self.add(self.places[int(number)], self.batch, [np.concatenate(jax.device_get(x)) for x in found])


class _Observer(nnx.Module):
    """Stands in for a site's quantizer. A loop over layers cuts `number`, which so tells the layer."""

    def __init__(self, listener: _Listener, number: np.ndarray, before: Any, costs: Array | None) -> None:
        self.listener, self.number, self.before = listener, Buffer(number), nnx.data(before)
        self.costs = nnx.data(None if costs is None else Buffer(costs))

    def __call__(self, x: Array) -> Array:
        x = x if self.before is None else self.before(x)
        if x.size:
            found = self.listener.measure(jnp.atleast_1d(x), None if self.costs is None else self.costs[...])
            pieces = [jnp.split(y, list(range(_PIECE, len(y), _PIECE))) for y in found]
            jax.debug.callback(self.listener, self.number[...], pieces)
        return x


def _watch(
    model: nnx.Module,
    costs: Mapping[str, Array | None],
    batches: Sequence[Any],
    forward: Forward,
    measure: Callable[[Array, Any], Any],
    add: Callable[[Place, int, Any], None],
    label: str,
) -> None:
    (copy := in_float(model)).eval()
    listener, by_path = _Listener(measure, add), sites(copy)
    for path in costs:
        site, first = by_path[path], len(listener.places)
        listener.places += [(path, layer) for layer in range(math.prod(site.stack))]
        number = np.arange(first, len(listener.places), dtype=np.int32).reshape(site.stack)
        site.quantizer = _Observer(listener, number, site.quantizer, costs[path])
    copy.set_attributes(compiled_alone=True, raise_if_not_found=False)

    @compiled
    def run(model: nnx.Module, batch: Any) -> None:
        forward(model, batch)

    for listener.batch, batch in enumerate(track(batches, label)):
        run(copy, batch)
        jax.effects_barrier()
