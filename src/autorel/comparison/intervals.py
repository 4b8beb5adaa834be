"""Intervals for a mean over queries, with or without a correction by people's labels."""

from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from scipy.special import stdtrit

UNSEEN_CHANGE = 0.4
"""A few queries can agree by chance. So a mean's standard error is at least what one query this far off would give."""


class Interval(Struct):
    value: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, half: float) -> "Interval":
        return cls(float(value), float(value - half), float(value + half))

    def clipped(self, lowest: float) -> "Interval":
        return Interval(*np.clip([self.value, self.low, self.high], lowest, 1).tolist())


def half_width(error: Any, freedom: Any, level: float) -> Any:
    """Half the width of Student's interval."""
    return error * stdtrit(np.maximum(freedom, 1), (1 + level) / 2)


def shared_level(level: float, intervals: int) -> float:
    """The level at which this many intervals all hold at once (Bonferroni)."""
    return 1 - (1 - level) / max(intervals, 1)


def mean_interval(values: np.ndarray, level: float) -> Interval:
    error = values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.inf
    return Interval.around(values.mean(), half_width(max(error, UNSEEN_CHANGE / len(values)), len(values) - 1, level))


def with_known(estimate: Interval, queries: int, known: np.ndarray, level: float) -> Interval:
    """Extend an estimate for some ``queries`` to further ones, whose values are ``known`` exactly."""
    whole = mean_interval(np.append(known, np.full(queries, estimate.value)), level)
    estimated_part = (estimate.high - estimate.value) * queries / (queries + len(known))
    return Interval.around(whole.value, np.hypot(whole.high - whole.value, estimated_part))


class Corrected(NamedTuple):
    """``alone`` is from people's labels only, and ``worth`` how many queries they would need to match ``estimate``."""

    estimate: Interval
    alone: Interval
    worth: float


def prediction_powered(human: np.ndarray, model: np.ndarray, others: np.ndarray, level: float) -> Corrected:
    """The mean that people's labels would give, by PPI++ (Angelopoulos, Duchi and Zrnic, arXiv 2311.01453).

    Parameters
    ----------
    human, model : (n,) arrays
        A measure under people's labels and under the model's, for a random sample of the queries.
    others : (N,) array
        The measure under the model's labels for the other queries.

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
        """The model's weight that minimises the variance. It is 0 for a useless model."""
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
    worth = float(max(human.var(ddof=1), least * sample) / variance)
    return Corrected(Interval.around(value, half_width(np.sqrt(variance), fewer, level)), alone, worth)
