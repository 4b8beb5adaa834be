"""Means and their uncertainty, when the pairs of one query are correlated.

``groups`` always holds a non-negative integer for each row: the number of its query.
``benchmarks/routing.py intervals`` measures how often the intervals hold the truth.
"""

import math
from typing import NamedTuple

import numpy as np

UNSEEN_ROWS = 1.5
"""A floor under the standard error, in rows: a sample with no mistakes does not show that there are none."""
UNSEEN_QUERY = 0.3
"""Allows for a large, unusual query that the sample missed. It was set by measuring coverage on real labels."""
ROUNDING = 1e-12
"""Differences this small are floating-point error."""


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class StudentMean(NamedTuple):
    """A mean, with the standard error and degrees of freedom of Student's t distribution around it."""

    mean: float
    error: float
    freedom: float

    def margin(self, risk: float) -> float:
        """The distance from the mean that the truth exceeds, on one given side, with probability ``risk``."""
        from scipy.special import stdtrit

        return float(stdtrit(self.freedom, 1 - risk)) * self.error

    @property
    def p_value(self) -> float:
        """Two-sided, against a true mean of 0."""
        from scipy.special import stdtr

        return float(2 * stdtr(self.freedom, -abs(self.mean) / self.error))


def clustered_mean(values: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """The mean of ``values`` and its jackknife standard error, leaving out one group at a time."""
    mean, sizes = float(values.mean()), np.bincount(groups)
    count = np.count_nonzero(sizes)
    if count < 2:
        return mean, np.inf
    shifts = np.bincount(groups, weights=values - mean) / (len(values) - sizes)
    return mean, float(np.sqrt((shifts**2).sum() * (count - 1) / count))


def effective_groups(groups: np.ndarray) -> float:
    """Kish's effective number of groups. It is below their count when their sizes are uneven."""
    sizes = np.bincount(groups).astype(np.float64)
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def student_mean(values: np.ndarray, groups: np.ndarray) -> StudentMean:
    """The basis of every interval, bound and test of a mean over pairs.

    A few queries can agree by chance, so the jackknife error is raised to that of independent rows. It is then
    widened by the share of the rows in the largest query, which matters less as queries are added.
    """
    rows, deviation = len(values), float(values.std())
    mean, error = clustered_mean(values, groups)
    error = math.hypot(max(error, deviation / math.sqrt(rows)), UNSEEN_ROWS / rows)
    # A proportion near 0 or 1 has little spread in the sample, but a missed query could be anywhere.
    spread = 0.5 if values.dtype == bool else deviation
    error += UNSEEN_QUERY * spread * float(np.bincount(groups).max()) / rows
    return StudentMean(mean, error, max(effective_groups(groups) - 1, 1))


def clustered_interval(values: np.ndarray, groups: np.ndarray, level: float = 0.9) -> Estimate:
    """The mean with a two-sided interval. Pass booleans for a proportion, whose interval stays within 0 to 1."""
    student = student_mean(values, groups)
    margin = student.margin((1 - level) / 2)
    highest = max(float(np.abs(values).max()), 1.0)
    lowest = 0.0 if values.dtype == bool else -highest
    return Estimate(student.mean, max(student.mean - margin, lowest), min(student.mean + margin, highest))
