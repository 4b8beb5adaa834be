"""Intervals for a mean over queries: from one kind of label, or from a model's corrected by people's."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from autorel.stats import Estimate, clustered_mean

UNSEEN_CHANGE = 0.4
"""A few queries can agree by chance. So a mean's standard error is at least what one query this far off would give."""


def margin(error: Any, freedom: Any, level: float) -> Any:
    """Half the width of Student's interval."""
    return error * stdtrit(np.maximum(freedom, 1), (1 + level) / 2)


def shared_level(level: float, intervals: int) -> float:
    """The level at which this many intervals all hold at once (Bonferroni)."""
    return 1 - (1 - level) / max(intervals, 1)


def mean_interval(values: np.ndarray, level: float) -> Estimate:
    mean, error = clustered_mean(values, np.arange(len(values)))
    half = float(margin(max(error, UNSEEN_CHANGE / len(values)), len(values) - 1, level))
    return Estimate(mean, mean - half, mean + half)


def within(estimate: Estimate, low: float, high: float) -> Estimate:
    return Estimate(*(min(max(number, low), high) for number in estimate))


def with_known(estimate: Estimate, queries: int, known: np.ndarray, level: float) -> Estimate:
    """Extend an estimate for some ``queries`` to further ones, whose values are ``known`` exactly."""
    whole = mean_interval(np.append(known, np.full(queries, estimate.value)), level)
    half = float(
        np.hypot(whole.high - whole.value, (estimate.high - estimate.value) * queries / (queries + len(known)))
    )
    return Estimate(whole.value, whole.value - half, whole.value + half)


class Corrected(NamedTuple):
    """``worth`` is how many queries people alone would have to label for an interval as narrow."""

    estimate: Estimate
    alone: Estimate
    worth: float


def prediction_powered(human: np.ndarray, model: np.ndarray, others: np.ndarray, level: float) -> Corrected:
    """The mean that people's labels would give, by PPI++ (Angelopoulos, Duchi and Zrnic, arXiv 2311.01453).

    Parameters
    ----------
    human, model : (n,) arrays
        A figure under people's labels and under the model's, for a random sample of the queries.
    others : (N,) array
        The figure under the model's labels for the other queries.

    Notes
    -----
    The estimate is that of ``ppi-python``. Its interval is a little too narrow for the few dozen queries that
    are usual, so this one takes Student's t and a jackknife, which allows for the weight being estimated too.
    """
    alone, sample, rest = mean_interval(human, level), len(human), len(others)
    spread = np.concatenate([model, others]).var(ddof=1)
    if rest < 2 or spread == 0:
        return Corrected(alone, alone, sample)

    def weight(covariance: Any) -> Any:
        """The one that minimises the variance. For a useless model it is 0, which leaves people's labels alone."""
        return np.clip(covariance / ((1 + sample / rest) * spread), 0, 1)

    by_human, by_model, shift = human - human.mean(), model - model.mean(), others.mean() - model.mean()
    products = by_human * by_model
    value = float(human.mean() + weight(products.mean()) * shift)
    fewer = sample - 1
    without_each = weight((products.sum() - products * sample / fewer) / fewer) * (shift + by_model / fewer)
    variance = (
        fewer * (without_each - by_human / fewer).var() + weight(products.mean()) ** 2 * others.var(ddof=1) / rest
    )
    least = (UNSEEN_CHANGE / sample) ** 2
    variance = max(variance, least)
    half = float(margin(np.sqrt(variance), fewer, level))
    worth = float(max(human.var(ddof=1), least * sample) / variance)
    return Corrected(Estimate(value, value - half, value + half), alone, worth)
