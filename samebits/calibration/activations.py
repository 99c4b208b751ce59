"""Calibration of static sites: equalization, and then each site's range."""

import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samebits.calibration.methods import activation_range, equalize
from samebits.calibration.statistics import activations
from samebits.calibration.statistics.noise import Forward
from samebits.layers.chains import Chain, along_inputs, products
from samebits.layers.compiled import compiled
from samebits.layers.dequantized import in_float
from samebits.layers.placement import on_one_device
from samebits.layers.site import Site
from samebits.layers.slots import Slot, slots, static_sites
from samebits.layers.variables import assign, values_of, variables
from samebits.layers.weight import Weight
from samebits.models.base import Model
from samebits.quant.half import Float16
from samebits.quant.static import StaticInt

_log = logging.getLogger(__name__)

_SAME_FUNCTION = 3e-2
"""A relative difference that equalization does not cause even in bfloat16."""


def calibrate(
    model: nnx.Module,
    chosen: Mapping[str, Site],
    free: Collection[str],
    batches: Sequence[Any],
    forward: Forward,
) -> None:
    """Equalizes the channels that the chosen sites see, and then sets each site's range, in place.

    Equalization rescales weights. Of those that have codes, it may change only the `free` ones.
    """
    chains, reaches = _chains(model, chosen), dict[activations.Place, float]()
    if movable := _movable(model, chains, free):
        before = None if isinstance(model, Model) else nnx.clone(model)
        seen = activations.channels(model, movable, batches, forward)
        reaches = _equalize({path: chain for path, chain in movable.items() if (path, 0) in seen}, seen)
        if before is not None and not _compute_alike(before, model, batches[0], forward):
            _log.warning("The model also reads a kernel outside of its layer, so it is not equalized.")
            assign(variables(model), values_of(variables(before)))
            reaches = {}
    costs = {path: _costs(chains[path]) if path in chains else None for path in chosen}
    found = activations.histograms(model, costs, batches, forward)
    formats: Any = {path: site.format for path, site in chosen.items()}
    _set_ranges(
        chosen, {at: activation_range.best(formats[at[0]], x, reaches.get(at, 0)) for at, x in found.items()}
    )


def take_extremes(model: nnx.Module, batches: Sequence[Any], forward: Forward) -> None:
    """Sets each site's range to its least and largest value, as a baseline for `calibrate`."""
    found = activations.histograms(model, dict.fromkeys(chosen := static_sites(model)), batches, forward)
    _set_ranges(chosen, {place: activation_range.extremes(x) for place, x in found.items()})


def _set_ranges(chosen: Mapping[str, Site], ends: Mapping[activations.Place, tuple[float, float]]) -> None:
    for path, site in chosen.items():
        places = [(path, layer) for layer in range(math.prod(site.stack))]
        if isinstance(site.format, StaticInt) and ends.keys() >= set(places):
            site.update(**site.format.covering(*np.array([ends[x] for x in places], np.float32).T))


def _chains(model: nnx.Module, chosen: Mapping[str, Site]) -> dict[str, Chain]:
    """By its site's path, each whose site is narrow. A layer's own input counts as one, with no source."""
    paths = {site: path for path, site in chosen.items() if site.format.bits < 16}  # type: ignore[union-attr]
    alone = [Chain(layer.input, [layer]) for layer in products(model) if layer.input.channels]
    listed = [x for x in model.chains() if x.site.factors is None] if isinstance(model, Model) else []
    return {paths[chain.site]: chain for chain in (*alone, *listed) if chain.site in paths}


def _movable(model: nnx.Module, chains: Mapping[str, Chain], free: Collection[str]) -> dict[str, Chain]:
    """Those that have a place for their factors, and that touch no codes which have to stay."""
    held = {
        slot.weight
        for path, slot in slots(model).items()
        if path not in free and not isinstance(slot.format, Float16 | None)
    }
    return {
        path: chain
        for path, chain in chains.items()
        if all(site.factors is not None for site in _smoothed(chain))
        and held.isdisjoint(chain.sources() + chain.matrices())
    }


def _smoothed(chain: Chain) -> list[Site]:
    """The site that has to divide the channels, if any does."""
    return [chain.table.output] if chain.table is not None else [chain.site] * (chain.source is None)


def _costs(chain: Chain) -> Array:
    """`[*stack, channels]`: how much an error in each channel changes the layers' outputs."""
    energy = jnp.square(_joined(chain, Weight.unquantized)).sum((1, 3))
    return jnp.maximum(energy, 1e-6 * energy.max() + 1e-30).reshape(*chain.site.stack, -1)


def _joined(chain: Chain, values: Callable[[Weight], Array]) -> Array:
    """All the chain's matrices as one `[layers, out, channels, taps]`."""
    stack = chain.site.stack
    parts = (on_one_device(values(weight)) for weight in chain.matrices())
    return jnp.concatenate([x.reshape(math.prod(stack), *x.shape[len(stack) :][:2], -1) for x in parts], 1)


def _equalize(
    chains: Mapping[str, Chain], seen: Mapping[activations.Place, activations.Channels]
) -> dict[activations.Place, float]:
    """Returns the magnitude that each site's range has to reach."""
    found = {path: _factors(chain, path, seen) for path, chain in chains.items()}
    changed: dict[Weight, None] = {}
    for chain, (by, _) in zip(chains.values(), found.values(), strict=True):
        for site in _smoothed(chain):
            before = np.asarray(site.factors)
            site.update(factors=before / by)
            by = before / np.asarray(site.factors)  # The format may have rounded them.
        for weight in chain.sources():
            each = np.ones((weight.shape[0], *[1] * (len(weight.shape) - 1)), np.float32)
            each.flat[slice(None) if chain.rows is None else chain.rows] = by
            Slot("", weight).set_unquantized(weight.unquantized() / each)
        for weight in chain.matrices():
            Slot("", weight).set_unquantized(weight.unquantized() * along_inputs(by, weight))
        changed |= dict.fromkeys(chain.sources() + chain.matrices())
    for weight in changed:
        for quantizer in (x for x in (weight.quantizer, weight.head_quantizer) if x is not None):
            quantizer.restart(quantizer.format.fit(on_one_device(weight.unquantized())))
    return {(path, n): float(x) for path, (_, reaches) in found.items() for n, x in enumerate(reaches)}


def _factors(
    chain: Chain, path: str, seen: Mapping[activations.Place, activations.Channels]
) -> tuple[np.ndarray, Sequence[Array]]:
    """`[*stack, channels]`, and each layer's reach."""
    w = _joined(chain, Weight.unquantized)
    rounded = _joined(
        chain, lambda x: x.unquantized() if x.quantizer is None else x.quantizer.decoded(x.unquantized())
    )
    noise = jax.vmap(equalize.weight_noise)(w, rounded)
    groups = np.arange(w.shape[2]) if chain.rows is None else np.unique(chain.rows, return_inverse=True)[1]
    steps = np.float32(2**chain.site.format.bits)  # type: ignore[union-attr]
    each = (equalize.factors(w[n], noise[n], seen[path, n], steps, groups) for n in range(len(w)))
    by, reaches = zip(*each, strict=True)
    return np.reshape(by, (*chain.site.stack, -1)), reaches


def _compute_alike(a: nnx.Module, b: nnx.Module, batch: Any, forward: Forward) -> bool:
    outputs, run = [], compiled(forward)
    for model in map(in_float, (a, b)):
        model.eval()
        outputs.append([np.asarray(x, float) for x in jax.tree.leaves(run(model, batch))])
    pairs = zip(*outputs, strict=True)
    return all(np.linalg.norm(x - y) <= _SAME_FUNCTION * np.linalg.norm(x) for x, y in pairs)
