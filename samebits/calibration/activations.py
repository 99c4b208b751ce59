"""Calibration of static sites: equalization, and then each site's range."""

import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from samebits.calibration.methods import activation_range, equalize
from samebits.calibration.statistics import activations
from samebits.calibration.statistics.noise import Forward
from samebits.layers.chains import Chain, along_inputs, matrix_of, products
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
    """Sets the ranges of the chosen sites, in place. Of the weights with codes, the `free` ones may change."""
    if chains := _chains(model, chosen, free):
        before = None if isinstance(model, Model) else nnx.clone(model)
        seen = activations.channels(model, chains, batches, forward)
        _equalize({path: chain for path, chain in chains.items() if (path, 0) in seen}, seen)
        if before is not None and not _compute_alike(before, model, batches[0], forward):
            _log.warning("The model also reads a kernel outside of its layer, so it is not equalized.")
            assign(variables(model), values_of(variables(before)))
    _set_ranges(model, chosen, batches, forward, activation_range.best)


def take_extremes(model: nnx.Module, batches: Sequence[Any], forward: Forward) -> None:
    """The plain way, to compare with: each site covers all its values, and nothing is equalized."""
    _set_ranges(model, static_sites(model), batches, forward, lambda _, x: activation_range.extremes(x))


def _set_ranges(
    model: nnx.Module,
    chosen: Mapping[str, Site],
    batches: Sequence[Any],
    forward: Forward,
    choose: Callable[[StaticInt, activations.Histogram], tuple[float, float]],
) -> None:
    found = activations.histograms(model, chosen, batches, forward)
    for path, site in chosen.items():
        if all((path, layer) in found for layer in range(math.prod(site.stack))):
            format: Any = site.format
            ends = [choose(format, found[path, n]) for n in range(math.prod(site.stack))]
            site.update(**format.covering(*np.array(ends, np.float32).T))


def _weights(chain: Chain) -> tuple[list[Weight], list[Weight]]:
    """Those whose rows make the channels, and those whose columns read them."""
    made = (getattr(chain.source, name, None) for name in ("weight", "bias"))
    return [x for x in made if x is not None], [x for x in map(matrix_of, chain.layers) if x is not None]


def _chains(model: nnx.Module, chosen: Mapping[str, Site], free: Collection[str]) -> dict[str, Chain]:
    """By its site's path, each that can be equalized without touching codes that have to stay."""
    paths = {site: path for path, site in chosen.items() if site.format.bits < 16}  # type: ignore[union-attr]
    smoothed = [Chain(layer.input, [layer]) for layer in products(model) if layer.input.factors is not None]
    listed = model.chains() if isinstance(model, Model) else []
    held = {
        slot.weight
        for path, slot in slots(model).items()
        if path not in free and not isinstance(slot.format, Float16 | None)
    }
    return {
        paths[chain.site]: chain
        for chain in (*listed, *smoothed)
        if chain.site in paths and held.isdisjoint(x for part in _weights(chain) for x in part)
    }


def _equalize(chains: Mapping[str, Chain], seen: Mapping[activations.Place, activations.Channels]) -> None:
    found = {path: _factors(chain, path, seen) for path, chain in chains.items()}
    changed: dict[Weight, None] = {}
    for chain, by in zip(chains.values(), found.values(), strict=True):
        sources, matrices = _weights(chain)
        if not sources:
            before = np.asarray(chain.site.factors)
            chain.site.update(factors=before / by)
            by = before / np.asarray(chain.site.factors)  # The format may have rounded them.
        for weight in sources:
            each = np.ones(weight.shape[0], np.float32)
            each[slice(None) if chain.rows is None else chain.rows] = by
            Slot("", weight).set_unquantized(
                weight.unquantized() / each.reshape(-1, *[1] * (len(weight.shape) - 1))
            )
        for weight in matrices:
            Slot("", weight).set_unquantized(weight.unquantized() * along_inputs(by, weight))
        changed |= dict.fromkeys(sources + matrices)
    for weight in changed:
        if (quantizer := weight.quantizer) is not None:
            quantizer.restart(quantizer.format.fit(on_one_device(weight.unquantized())))


def _factors(chain: Chain, path: str, seen: Mapping[activations.Place, activations.Channels]) -> np.ndarray:
    """`[*stack, channels]`."""
    stack, ws, noises = chain.site.stack, [], []
    for weight in _weights(chain)[1]:
        shape = math.prod(stack), *weight.shape[len(stack) :][:2], -1
        w = weight.unquantized()
        rounded = w if weight.quantizer is None else weight.quantizer.decoded(w)
        ws.append(on_one_device(w).reshape(shape))
        noises.append(jax.vmap(equalize.weight_noise)(ws[-1], on_one_device(rounded).reshape(shape)))
    w, noise = jnp.concatenate(ws, 1), jnp.concatenate(noises, 1)
    groups = np.arange(w.shape[2]) if chain.rows is None else np.unique(chain.rows, return_inverse=True)[1]
    steps = np.float32(2**chain.site.format.bits)  # type: ignore[union-attr]
    each = [equalize.factors(w[n], noise[n], seen[path, n], steps, groups) for n in range(len(w))]
    return np.reshape(each, (*stack, -1))


def _compute_alike(a: nnx.Module, b: nnx.Module, batch: Any, forward: Forward) -> bool:
    outputs, run = [], compiled(forward)
    for model in map(in_float, (a, b)):
        model.eval()
        outputs.append([np.asarray(x, float) for x in jax.tree.leaves(run(model, batch))])
    pairs = zip(*outputs, strict=True)
    return all(np.linalg.norm(x - y) <= _SAME_FUNCTION * np.linalg.norm(x) for x, y in pairs)
