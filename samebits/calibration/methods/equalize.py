"""Equalization: by how much to divide each channel of an activation, and multiply the weights that read it.

One range for a whole tensor wastes its codes on a few large channels. Dividing those narrows the range, and
widens the weights' rows (SmoothQuant; Xiao et al., 2023). The factors here have the least estimated error of
the two together.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from samebits.calibration.statistics.activations import Channels

_STRENGTHS = (0.3, 0.45, 0.55, 0.65, 0.75, 0.85, 1)
_FLOORS = (0.1, 0.5, 0.75, 0.9, 0.97)
"""Quantiles of the channels' peaks. Channels below one are treated alike, since their peaks may be luck."""
_CANDIDATES = np.array([(0, 0.5), *itertools.product(_STRENGTHS, _FLOORS)], np.float32)
_REACHES = np.geomspace(1, 1 / 16, 33, dtype=np.float32)[:, None]
_LEFT_BY_ROUNDING = 0.25
"""The share of the weights' error that remains when rounding makes up for it."""
_NEAR_PEAK = 3
"""How many values a channel's peak stands for, where it is clipped."""


@jax.jit
def factors(
    w: Array, weight_noise: Array, seen: Channels, steps: Array, groups: Array
) -> tuple[Array, Array]:
    """Returns each channel's equalization factor, and the magnitude that the site's range has to reach.

    `w` is `[out, channels, taps]`.

    `weight_noise: [out]` is each row's mean squared rounding error over its largest square. `steps` counts
    those of the site's range. Channels with the same number in `groups` get the same factor.

    Factors that fit the peaks which the data had leave no room for others. So each candidate is made from
    one half of the batches and judged on the other, and the reach is the one that was best there.
    """

    def pooled(peaks: Array) -> Array:
        return jax.ops.segment_max(peaks, groups, len(groups))[groups]

    def candidate(peaks: Array, strength: Array, floor: Array) -> Array:
        least = jnp.maximum(jnp.quantile(peaks, floor), 1e-4 * peaks.max() + 1e-30)
        return jnp.maximum(peaks / least, 1) ** strength

    largest, energy = jnp.square(w).max(2), jnp.square(w).sum((0, 2))
    peaks = seen.peaks.max(0)
    halves = jnp.where(seen.peaks.any(1, keepdims=True), seen.peaks, peaks)

    def judged(settings: Array) -> tuple[Array, Array]:
        by = jnp.stack([candidate(pooled(half), *settings) for half in halves])
        reach = _REACHES * (peaks / by).max()
        rounded = jnp.square(2 * reach[:, 0] / steps) / 12 * (energy * by**2).sum(1).mean()
        beyond = jnp.maximum(halves[::-1] - reach[..., None] * by, 0)
        of_inputs = rounded + _NEAR_PEAK * (energy * beyond**2).sum((1, 2)) / seen.rows
        by = candidate(pooled(peaks), *settings)
        of_weights = (
            (weight_noise * (largest * by**2).max(1)).sum() * w.shape[2] * (seen.energy / by**2).sum()
        )
        return of_inputs.min() + _LEFT_BY_ROUNDING * of_weights, reach[of_inputs.argmin(), 0]

    errors, reaches = jax.lax.map(judged, _CANDIDATES)
    by = candidate(pooled(peaks), *jnp.asarray(_CANDIDATES)[errors.argmin()])
    return by, reaches[errors.argmin()]


@jax.jit
def weight_noise(w: Array, rounded: Array) -> Array:
    """Each row's mean squared rounding error over its largest square, for `[out, channels, taps]`."""
    return jnp.nan_to_num(jnp.square(rounded - w).mean((1, 2)) / jnp.square(w).max((1, 2)), posinf=0)
