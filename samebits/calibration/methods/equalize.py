"""Equalization: by how much to divide each channel of an activation, and multiply the weights that read it.

One range for a whole tensor wastes its codes on a few large channels. Dividing those narrows the range, and
widens the weights' rows (SmoothQuant; Xiao et al., 2023). The factors here have the least estimated error of both.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from samebits.calibration.statistics.activations import Channels

_STRENGTHS = (0.25, 0.5, 0.65, 0.8, 0.9)
_FLOORS = (0.1, 0.5, 0.9)
"""Quantiles of the channels' peaks. Channels below one are treated alike, since their peaks may be luck."""
_CANDIDATES = np.array([(0, 0.5), *itertools.product(_STRENGTHS, _FLOORS)], np.float32)
_LEFT_BY_ROUNDING = 0.25
"""The share of the weights' error that remains when rounding makes up for it."""


@jax.jit
def factors(w: Array, weight_noise: Array, seen: Channels, steps: Array, groups: Array) -> Array:
    """One for each channel of `w: [out, channels, taps]`, with a geometric mean of 1.

    `weight_noise: [out]` is each row's mean squared rounding error over its largest square. `steps` counts those
    of the site's range. Channels with the same number in `groups` get the same factor. A candidate is made from
    one half of the batches and judged on the other half too, which shows one that fits only its data.
    """

    def pooled(peaks: Array) -> Array:
        return jax.ops.segment_max(peaks, groups, len(groups))[groups]

    def candidate(peaks: Array, strength: Array, floor: Array) -> Array:
        least = jnp.maximum(jnp.quantile(peaks, floor), 1e-4 * peaks.max() + 1e-30)
        logs = strength * jnp.log(jnp.maximum(peaks, least))
        return jnp.exp(logs - logs.mean())

    peaks, largest, energy = pooled(seen.peaks.max(0)), jnp.square(w).max(2), jnp.square(w).sum((0, 2))

    def error(settings: Array) -> Array:
        by = candidate(pooled(seen.peaks[0]), *settings)
        of_inputs = jnp.square(2 * (peaks / by).max() / steps) / 12 * (energy * by**2).sum()
        of_weights = (
            (weight_noise * (largest * by**2).max(1)).sum() * w.shape[2] * (seen.energy / by**2).sum()
        )
        return of_inputs + _LEFT_BY_ROUNDING * of_weights

    return candidate(peaks, *jnp.asarray(_CANDIDATES)[jax.lax.map(error, _CANDIDATES).argmin()])


@jax.jit
def weight_noise(w: Array, rounded: Array) -> Array:
    """For `factors`, from `[out, channels, taps]` before and after plain rounding."""
    return jnp.nan_to_num(jnp.square(rounded - w).mean((1, 2)) / jnp.square(w).max((1, 2)), posinf=0)
