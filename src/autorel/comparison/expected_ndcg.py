"""The NDCG of runs when some grades are known only by their distribution.

The ideal DCG depends on the unknown grades too, so expectations are taken over simulated sets of grades.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

DRAWS = 12
"""Simulated sets of grades for each value of the query effect. They are stratified, so a few are enough."""


@dataclass(frozen=True)
class Pool:
    """The pairs that a comparison rests on, sorted by query.

    Attributes
    ----------
    queries : (pairs,) array
        Each pair's query, numbered from 0 without gaps.
    discounts : (runs, pairs) array
        Each pair's weight in each run's DCG; 0 outside its top ``k``.
    known : (pairs,) array
        The index of the grade that people had given before the audit, or -1.
    probabilities : (pairs, grades) array
        The model's distribution of each pair's grade.
    gains : (grades,) array
    """

    queries: np.ndarray
    discounts: np.ndarray
    known: np.ndarray
    probabilities: np.ndarray
    gains: np.ndarray
    k: int


@lru_cache(maxsize=1)
def _latin_hypercube(pairs: int) -> np.ndarray:
    """Uniform numbers by (draw, pair). Each pair's cover the range evenly, in an order of their own."""
    rng = np.random.default_rng(0)
    strata = rng.permuted(np.tile(np.arange(DRAWS, dtype=np.float32)[:, None], pairs), axis=0)
    return (strata + rng.random(pairs, np.float32)) / DRAWS


def expected_ndcg(
    pool: Pool, grades: np.ndarray, probabilities: np.ndarray, varied: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's NDCG in each draw, and its expectation if one pair had each grade in turn.

    Parameters
    ----------
    grades : (pairs,) array
        The grades that are known, and -1 for the others.
    probabilities : (grades, pairs) array
    varied : array
        The indices of the pairs to vary.

    Returns
    -------
    (runs, draws, queries) array, and (runs, grades, varied pairs) array
    """
    starts, owners = np.flatnonzero(np.diff(pool.queries, prepend=-1)), pool.queries[varied]
    uniform = _latin_hypercube(len(grades))
    drawn = np.where(grades >= 0, grades, sum(uniform > below for below in probabilities[:-1].cumsum(0)))
    gains = pool.gains[drawn]
    dcg = np.add.reduceat(gains * pool.discounts[:, None], starts, axis=2)

    # The ideal DCG is a sum over the levels of gain: each step up, times the discounts of the pairs that reach it.
    discount_sums = np.append(0, np.cumsum(1 / np.log2(np.arange(pool.k) + 2)))
    levels = np.unique(pool.gains[pool.gains > 0])
    ideal, ideal_if = np.zeros(dcg.shape[1:]), np.zeros((len(pool.gains), DRAWS, len(varied)))
    for level, step in zip(levels, np.diff(levels, prepend=0), strict=True):
        reaches = gains >= level
        counts = np.add.reduceat(reaches, starts, axis=1, dtype=np.int32)
        ideal += step * discount_sums.take(counts, mode="clip")
        others = counts[:, owners] - reaches[:, varied]
        ideal_if += step * discount_sums.take(others + (pool.gains >= level)[:, None, None], mode="clip")

    inverse, inverse_if = (np.divide(1, each, out=np.zeros_like(each), where=each > 0) for each in (ideal, ideal_if))
    own = pool.discounts[:, None, varied]
    rest = np.einsum("rdp,gdp->rgp", dcg[:, :, owners] - own * gains[:, varied], inverse_if) / DRAWS
    return dcg * inverse, rest + own * pool.gains[:, None] * inverse_if.mean(1)
