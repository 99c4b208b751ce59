"""One-dimensional k-means over float16 values.

Clusters in one dimension are runs of the sorted values, so a clustering is a list of cuts. The values are
counted by bit pattern, cut into a few times more cells than clusters, and joined into the best runs of cells
by dynamic programming. Lloyd's iteration then frees the cuts from the cells. After the count, no step
depends on the size of the tensor.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_FP16_MAX = 65504.0
_PATTERNS = np.concatenate([np.arange(0xFBFF, 0x8000, -1), np.arange(0x7C00)]).astype(np.uint16)
"""Every finite float16 but -0.0, ascending."""
_VALUES = _PATTERNS.view(np.float16).astype(np.float64)

_CELLS_PER_CLUSTER = 4
_FEWEST_CELLS = 256
_LLOYD_STEPS = 40


class _Histogram:
    """Distinct sorted values, with running sums that give any run's mean and error at once."""

    def __init__(self, values: np.ndarray, counts: np.ndarray) -> None:
        self.values = values
        # The sums start from zero and run outwards, so that a huge value cannot swamp the small ones.
        zero = np.searchsorted(values, 0)
        terms = counts * values ** np.arange(3)[:, None]
        below, above = -terms[:, :zero][:, ::-1].cumsum(1)[:, ::-1], terms[:, zero:].cumsum(1)
        self._sums = np.concatenate([below, np.zeros((3, 1)), above], axis=1)

    def means(self, cuts: np.ndarray) -> np.ndarray:
        count, total = np.diff(self._sums[:2, cuts])
        return total / count

    def errors(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The squared error of each run about its mean. An empty run is infinitely bad."""
        count, total, squares = self._sums[:, ends] - self._sums[:, starts]
        return np.where(count > 0, squares - total**2 / np.maximum(count, 1), np.inf)


def centres(w: np.ndarray, clusters: int, weights: np.ndarray | None = None) -> np.ndarray:
    """Ascending float16 `[clusters]` with nearly the least squared error for `w`, under `weights` from 1 up.

    If `w` has no more distinct float16 values than that, they are the centres, and the last one repeats.
    """
    patterns = np.clip(w, -_FP16_MAX, _FP16_MAX).astype(np.float16).view(np.uint16)
    counts = np.bincount(patterns.ravel(), weights, minlength=1 << 16)
    counts[0] += counts[0x8000]
    counts = counts[_PATTERNS]
    found = _VALUES[counts > 0] if counts.any() else np.zeros(1)
    if len(found) > clusters:
        histogram = _Histogram(found, counts[counts > 0])
        cells = _split(histogram, min(len(found), max(_CELLS_PER_CLUSTER * clusters, _FEWEST_CELLS)))
        found = histogram.means(_settle(histogram, _join(histogram, cells, clusters)))
    return np.pad(found, (0, clusters - len(found)), mode="edge").astype(np.float16)


def _split(histogram: _Histogram, cells: int) -> np.ndarray:
    """Cuts for `cells` runs of similar error: the worst quarter is split at the mean, again and again."""
    cuts = np.array([0, len(histogram.values)])
    while (present := len(cuts) - 1) < cells:
        errors = histogram.errors(cuts[:-1], cuts[1:])
        divisible = np.flatnonzero(np.diff(cuts) > 1)
        worst = divisible[np.argsort(-errors[divisible], kind="stable")]
        worst = worst[: min(present // 4 + 1, cells - present)]
        middles = np.searchsorted(histogram.values, histogram.means(cuts)[worst])
        cuts = np.union1d(cuts, np.clip(middles, cuts[worst] + 1, cuts[worst + 1] - 1))
    return cuts


def _join(histogram: _Histogram, cuts: np.ndarray, clusters: int) -> np.ndarray:
    """The best `clusters` runs of whole cells, none more than four times as long as the average."""
    cells = len(cuts) - 1
    reach = min(cells, 4 * -(-cells // clusters))
    ends = np.arange(cells + 1)
    starts = ends[:, None] - reach + np.arange(reach)
    errors = histogram.errors(cuts[starts.clip(0)], np.broadcast_to(cuts[:, None], starts.shape))
    # Row k has, after `reach` places of padding, the least error of k runs that end at each cut.
    least = np.full((clusters + 1, reach + cells + 1), np.inf)
    least[0, reach] = 0
    before = sliding_window_view(least, cells + 1, axis=1)[:, :reach]
    errors = np.ascontiguousarray(errors.T)
    for k in range(clusters):
        (before[k] + errors).min(0, out=least[k + 1, reach:])
    chosen = [cells]
    for k in reversed(range(clusters)):
        end = chosen[-1]
        chosen.append(starts[end, np.argmin(before[k, :, end] + errors[:, end])])
    return cuts[chosen[::-1]]


def _settle(histogram: _Histogram, cuts: np.ndarray) -> np.ndarray:
    """Lloyd's iteration, until nothing moves or a cluster would be left empty."""
    for _ in range(_LLOYD_STEPS):
        means, moved = histogram.means(cuts), cuts.copy()
        moved[1:-1] = np.searchsorted(histogram.values, (means[:-1] + means[1:]) / 2)
        if np.array_equal(moved, cuts) or not np.diff(moved).all():
            break
        cuts = moved
    return cuts
