"""Means and their uncertainty, when the pairs of one query are correlated."""

from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
MOST_RESAMPLED_GROUPS = 5000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def clustered_mean(values: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """The mean of ``values`` and its standard error, with each group of rows as one independent draw.

    ``groups`` holds a non-negative integer for each row.
    """
    mean = float(values.mean())
    residuals = np.bincount(groups, weights=values - mean)
    count = np.count_nonzero(np.bincount(groups))
    if count < 2:
        return mean, np.inf
    return mean, float(np.sqrt((residuals**2).sum() * count / (count - 1)) / len(values))


def effective_groups(groups: np.ndarray) -> float:
    """Kish's count of groups, which is fewer than there are when some hold most of the rows."""
    sizes = np.bincount(groups).astype(np.float64)
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def resampled_ratio(top: np.ndarray, bottom: np.ndarray, groups: np.ndarray, level: float = 0.9) -> Estimate:
    """``top.sum() / bottom.sum()`` with a percentile interval from resampling whole groups."""
    # Pooling independent groups leaves the variance as it is and bounds the work.
    pools = np.unique(groups, return_inverse=True)[1] % MOST_RESAMPLED_GROUPS
    tops, bottoms = np.bincount(pools, weights=top), np.bincount(pools, weights=bottom)
    draws = np.random.default_rng(0).integers(len(tops), size=(RESAMPLES, len(tops)))
    ratios = tops[draws].sum(1) / bottoms[draws].sum(1)
    low, high = np.quantile(ratios, [(1 - level) / 2, (1 + level) / 2])
    return Estimate(float(tops.sum() / bottoms.sum()), float(low), float(high))


def resampled_mean(values: np.ndarray, groups: np.ndarray, level: float = 0.9) -> Estimate:
    return resampled_ratio(values, np.ones(len(values)), groups, level)
