"""The range under which a site's values have the least squared error."""

import numpy as np

from samebits.calibration.statistics.activations import Histogram
from samebits.quant.static import StaticInt

_SHRINKS = np.geomspace(1, 1 / 64, 96)[:, None]
_WIDE_MARGIN = 2.0
"""16 bits have one to spare, for values larger than the data had."""


def extremes(histogram: Histogram) -> tuple[float, float]:
    return histogram.outer.min(initial=0), histogram.outer.max(initial=0)


def best(format: StaticInt, histogram: Histogram, reach: float = 0) -> tuple[float, float]:
    """Returns the low and the high end of the range with the least squared error on the histogram.

    If neither end is as far from zero as `reach`, both are stretched until one is.
    """
    low, high = _searched(format, histogram)
    stretch = max(reach / max(-low, high), 1) if low < high else 1
    return stretch * low, stretch * high


def _searched(format: StaticInt, histogram: Histogram) -> tuple[float, float]:
    """Each end in turn, from the values' extreme inward."""
    low, high = extremes(histogram)
    if format.symmetric:
        low, high = -max(-low, high), max(-low, high)
    if format.bits == 16 or low == high:
        return _WIDE_MARGIN * low, _WIDE_MARGIN * high
    lows, highs = low * _SHRINKS, high * _SHRINKS
    if format.symmetric:
        chosen = _errors(format, histogram, lows, highs).argmin()
        return lows[chosen, 0], highs[chosen, 0]
    for _ in range(2):
        high = highs[_errors(format, histogram, np.full_like(lows, low), highs).argmin(), 0]
        low = lows[_errors(format, histogram, lows, np.full_like(highs, high)).argmin(), 0]
    return low, high


def _errors(format: StaticInt, histogram: Histogram, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """For ends of `[candidates, 1]`. A bin over a quarter of a step wide has the error of a whole step."""
    (least, most), (inner, outer, counts) = format.code_range, histogram
    step = (high if format.symmetric else high - low) / most
    zero_point, x = 0 if format.symmetric else np.round(-low / step), (inner + outer) / 2
    codes = np.round(x / step) + zero_point
    errors = np.square((np.clip(codes, least, most) - zero_point) * step - x)
    is_spread = (np.abs(outer - inner) > step / 4) & (least <= codes) & (codes <= most)
    return np.where(is_spread, np.square(step) / 12, errors) @ counts
