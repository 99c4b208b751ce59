"""Scores kept for each example, from which come both the means and their confidence intervals."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

RESAMPLES = 2000


@dataclasses.dataclass(frozen=True)
class Scores:
    """`sums[name]` is `[examples, 2]`: each recording's or window's total, and what the total is out of.

    A score is the ratio of the two columns' sums, so long examples weigh more. `state_error` is the root of
    that ratio, and `perplexity` is the exponential of `loss`.
    """

    sums: Mapping[str, np.ndarray]
    transcripts: Sequence[str] = ()
    """What a speech model heard in each recording, if it has a head and a tokenizer."""
    teacher_transcripts: Sequence[str] = ()

    def mean(self, name: str) -> float:
        return float(_score(name, self.sums[_summed(name)].sum(0)))

    def resampled(self, name: str) -> np.ndarray:
        """The score of each of `RESAMPLES` draws of the examples, with replacement.

        The draws depend only on the number of examples. Two models' results on the same data are therefore
        paired, and `interval` of their difference or ratio compares them.
        """
        return _score(name, self._resampled_sums[_summed(name)])

    def interval(self, name: str) -> tuple[float, float] | None:
        """The 95% percentile bootstrap interval, or None if fewer than two examples have this score."""
        if np.count_nonzero(self.sums[_summed(name)][:, 1]) < 2:
            return None
        return interval(self.resampled(name))

    @functools.cached_property
    def _resampled_sums(self) -> dict[str, np.ndarray]:
        stacked, generator = np.stack(list(self.sums.values()), axis=1), np.random.default_rng(0)
        count = len(stacked)
        draws = [stacked[generator.integers(count, size=count)].sum(0) for _ in range(RESAMPLES)]
        return dict(zip(self.sums, np.stack(draws, axis=1), strict=True))


def interval(resampled: np.ndarray) -> tuple[float, float] | None:
    """The middle 95% of the draws that have a value, or None if none has."""
    defined = resampled[~np.isnan(resampled)]
    if not len(defined):
        return None
    low, high = np.quantile(defined, [0.025, 0.975], method="nearest")
    return float(low), float(high)


def _summed(name: str) -> str:
    return "loss" if name == "perplexity" else name


def _score(name: str, sums: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        ratio = np.where(sums[..., 1] != 0, sums[..., 0] / sums[..., 1], np.nan)
        return np.exp(ratio) if name == "perplexity" else np.sqrt(ratio) if name == "state_error" else ratio
