"""An audit of single pairs: which to draw, and what people's grades for them say about all the others.

The draw is priority sampling (Duffield, Lund and Thorup, 2007). Each ungraded pair has an importance, and its priority
is a uniform number over that importance. People grade the pairs in order of priority, and any first part of that
order is a sample with known chances. So a queue can be left unfinished, or continued in further rounds.

The estimate is the model's expected NDCG, plus its errors on the audited pairs, each divided by the pair's chance.
"""

from dataclasses import dataclass

import numpy as np

from autorel.comparison.expected_ndcg import DRAWS, Pool, expected_ndcg
from autorel.comparison.grade_model import forecast_grades
from autorel.comparison.intervals import UNSEEN_CHANGE, Interval, half_width

MIN_IMPORTANCE = 0.05
"""As a share of the mean. It leaves every pair a chance, whatever the model believes."""
DRAW_SMOOTHING, INTERVAL_SMOOTHING = 0.25, 0.05
"""The share of each forecast that is spread evenly, in case the model is wrong: for the draw, and for intervals."""
MIN_CHANCE = 1e-6


def importances(pool: Pool) -> np.ndarray:
    """For each ungraded pair, how far its grade can be expected to move the differences from the first run."""
    ungraded, none = np.flatnonzero(pool.known < 0), np.zeros(0, int)
    forecast = forecast_grades(pool.probabilities, _features(pool), pool.queries, none, none)
    weights = forecast.posterior[:, 0]
    ndcg_if = np.zeros((len(pool.discounts), len(pool.gains), len(ungraded)))
    for effect, weight in enumerate(weights):
        ndcg_if += weight * expected_ndcg(pool, pool.known, forecast.probabilities[:, effect], ungraded)[1]
    probabilities = _smoothed((weights @ forecast.probabilities)[:, ungraded], DRAW_SMOOTHING)
    leads = ndcg_if[1:] - ndcg_if[0] if len(ndcg_if) > 1 else ndcg_if
    deviations = np.sqrt(_variance(leads, probabilities).sum(0))
    return np.maximum(deviations / (deviations.mean() or 1), MIN_IMPORTANCE)


def draw_priorities(importance: np.ndarray, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).random(len(importance)) / importance


def chances(importance: np.ndarray, priorities: np.ndarray, graded: np.ndarray) -> np.ndarray:
    """Each pair's chance of having been graded. All three arrays are in order of priority.

    A pair's priority is uniform up to one over its importance. Its chance is the share of that range in which it would
    have been graded. Rows left blank lower the chances, as if they had been skipped at random.
    """
    edges = np.concatenate([[0], priorities[1:], [1 / importance.min()]])
    graded_length = np.append(0, np.cumsum(np.diff(edges) * graded))
    return np.minimum(importance * np.interp(1 / importance, edges, graded_length), 1)


@dataclass(frozen=True)
class AuditedMean:
    """An estimate of a mean over queries, with what its variance is computed from.

    ``errors``, ``expected`` and ``chances`` have a value for each pair that had no grade before the audit.

    Attributes
    ----------
    per_query : array
        Each query's estimate.
    errors : array
        How far the model's error on the pair moves the mean; 0 unless it was audited.
    expected : array
        The expected square of that error.
    chances : array
        The pair's chance of being audited.
    unknown : float
        The variance of the true mean, by the model, given the grades so far.
    """

    per_query: np.ndarray
    errors: np.ndarray
    expected: np.ndarray
    chances: np.ndarray
    unknown: float

    def audit_variance(self, chances: np.ndarray) -> float:
        """The variance if the pairs had these chances.

        A small audit can miss the rare, large errors, so they are taken to be at least as large as expected. The
        estimate corrects for each grade singly, and ``unknown`` allows for how grades act together.
        """
        odds = 1 / chances - 1
        share_left = self.expected @ (1 - chances) / (self.expected @ (1 - self.chances) or 1)
        seen, expected = odds @ (self.errors**2 / self.chances), odds @ self.expected
        return float(max(seen, expected) + self.unknown * share_left)

    @property
    def query_variance(self) -> float:
        """The variance from the choice of queries, which no audit removes."""
        count = len(self.per_query)
        noise = (1 - self.chances) @ (self.errors / self.chances) ** 2
        return max(self.per_query.var(ddof=1) / count - noise if count > 1 else 1, (UNSEEN_CHANGE / count) ** 2)

    def interval(self, level: float, queries: bool = True, chances: np.ndarray | None = None) -> Interval:
        """With ``queries``, it covers the choice of queries as well as the audit."""
        variance = self.audit_variance(self.chances if chances is None else chances) + queries * self.query_variance
        freedom = len(self.per_query) - 1 if queries else self.chances.sum() - 1
        return Interval.around(self.per_query.mean(), half_width(np.sqrt(variance), freedom, level))


class PairAudit:
    """Estimates NDCG from an audit.

    ``grades`` and ``chances`` have a value for each of the pool's ungraded pairs. A grade is -1 unless it was audited.
    """

    def __init__(self, pool: Pool, grades: np.ndarray, chances: np.ndarray) -> None:
        ungraded, self._audited = np.flatnonzero(pool.known < 0), np.flatnonzero(grades >= 0)
        self._owners, self._grades, self._chances = pool.queries[ungraded], grades, np.maximum(chances, MIN_CHANCE)
        forecast = forecast_grades(
            pool.probabilities, _features(pool), pool.queries, ungraded[self._audited], grades[self._audited]
        )
        known = pool.known.copy()
        known[ungraded] = grades
        # A pair's error is measured against a forecast that did not see its grade.
        weights = forecast.posterior[:, self._owners]
        weights[:, self._audited] = forecast.held_out
        draws, self._ndcg_if = [], np.zeros((len(pool.discounts), len(pool.gains), len(ungraded)))
        for effect, weight in enumerate(weights):
            ndcg, ndcg_if = expected_ndcg(pool, known, forecast.probabilities[:, effect], ungraded)
            draws.append(ndcg)
            self._ndcg_if += weight * ndcg_if
        self._ndcg, self._draw_weights = np.concatenate(draws, axis=1), np.repeat(forecast.posterior / DRAWS, DRAWS, 0)
        self._forecast = (forecast.probabilities[:, :, ungraded] * weights).sum(1)

    def mean(self, run: int, against: int | None = None) -> AuditedMean:
        """A run's NDCG, or its lead over another."""
        draws, value_if = (
            each[run] - (0 if against is None else each[against]) for each in (self._ndcg, self._ndcg_if)
        )
        value, count = (draws * self._draw_weights).sum(0), draws.shape[1]
        errors = value_if[self._grades, np.arange(len(self._grades))] - (value_if * self._forecast).sum(0)
        errors[self._grades < 0] = 0
        # The expected NDCG already counts each audited grade once.
        per_query = value + np.bincount(self._owners, errors * (1 / self._chances - 1), count)
        expected = _variance(value_if, _smoothed(self._forecast, INTERVAL_SMOOTHING))
        unknown = _variance(draws, self._draw_weights).sum()
        return AuditedMean(per_query, errors / count, expected / count**2, self._chances, unknown / count**2)


def _smoothed(probabilities: np.ndarray, share: float) -> np.ndarray:
    return (1 - share) * probabilities + share / len(probabilities)


def _variance(values: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """The variance along the last axis but one."""
    return ((values - (values * probabilities).sum(-2, keepdims=True)) ** 2 * probabilities).sum(-2)


def _features(pool: Pool) -> np.ndarray:
    """What a model may have missed: each run's opinion of a pair, and its query's known and predicted grades."""
    positions, known = np.linspace(-1, 1, len(pool.gains)), pool.known >= 0
    columns = list(pool.discounts)
    for mask, values in ((known, positions[pool.known]), (~known, pool.probabilities @ positions)):
        centred = np.where(mask, values - (values[mask].mean() if mask.any() else 0), 0)
        columns.append((np.bincount(pool.queries, centred) / (np.bincount(pool.queries, mask) + 1))[pool.queries])
    features = np.column_stack(columns)
    return (features - features.mean(0)) / np.maximum(features.std(0), 0.1)
