"""Which slices of the queries a change comes from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autorel.comparison.facets import Facet
from autorel.comparison.intervals import UNSEEN_CHANGE, half_width, shared_level
from autorel.stats import ROUNDING

MIN_QUERIES = 5
MAX_CAUSES = 10


@dataclass(frozen=True)
class Slice:
    """``change`` is the mean over its queries, and ``contribution`` what they add to the mean over all.

    ``share`` is the contribution over the whole change, and None if there is none. A small slice has no interval.
    """

    column: str
    value: str
    queries: int
    change: float
    low: float | None
    high: float | None
    contribution: float
    share: float | None
    cause: bool


class _Contrasts:
    """Tests each slice's mean change against zero, and against the mean of the other queries.

    ``members`` is a (facets, queries) array of each query's slices. The attributes have a value for each slice:
    it ``stands_out`` if it passes both tests, and ``explained`` ranks how much of the changes' variance it explains.
    """

    def __init__(self, changes: np.ndarray, members: np.ndarray, slices: int, level: float) -> None:
        def total(values: np.ndarray) -> np.ndarray:
            return np.bincount(members.ravel(), np.tile(values, len(members)), slices)

        self.size, self.sum, squares = total(np.ones(len(changes))), total(changes), total(changes**2)
        others = len(changes) - self.size
        self.mean, variance = self._moments(self.size, self.sum, squares, changes)
        rest, rest_variance = self._moments(others, changes.sum() - self.sum, (changes**2).sum() - squares, changes)
        self.half_width = half_width(np.sqrt(variance), self.size - 1, level)
        gap, smaller = self.mean - rest, np.minimum(self.size, others)
        chance_gap = half_width(np.sqrt(variance + rest_variance), smaller - 1, level)
        differs = gap * np.sign(self.mean) > chance_gap + ROUNDING
        self.stands_out = (smaller >= MIN_QUERIES) & (abs(self.mean) > self.half_width + ROUNDING) & differs
        self.explained = gap**2 * self.size * others

    @staticmethod
    def _moments(
        size: np.ndarray, sums: np.ndarray, squares: np.ndarray, changes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each slice's mean, and the variance of that mean."""
        size = np.maximum(size, 1)
        own = (squares - sums**2 / size) / np.maximum(size - 1, 1)
        # A few queries can agree by chance, so no slice is taken to vary less than all queries do.
        return sums / size, np.maximum(np.maximum(own, changes.var()) / size, (UNSEEN_CHANGE / size) ** 2)


def find_slices(changes: np.ndarray, facets: Sequence[Facet], level: float) -> list[Slice]:
    """All slices: the causes first, losses before gains, and otherwise by their share of the change.

    A cause is a slice that has changed, and by more than the other queries. Its queries are removed before the
    next cause is sought, so that a slice which merely overlaps a cause is not blamed for it.
    """
    if not facets:
        return []
    names = [(facet.column, value) for facet in facets for value in facet.values]
    starts = np.cumsum([0, *(len(facet.values) for facet in facets)])
    members = np.stack([facet.codes + start for facet, start in zip(facets, starts, strict=False)])
    level = shared_level(level, int((np.bincount(members.ravel()) >= MIN_QUERIES).sum()))
    whole = remaining = _Contrasts(changes, members, len(names), level)
    causes: list[int] = []
    left = np.ones(len(changes), bool)
    changed = abs(whole.mean) > whole.half_width
    while len(causes) < MAX_CAUSES and (candidates := remaining.stands_out & changed).any():
        losses = candidates & (remaining.mean < 0)
        causes.append(int(np.argmax(np.where(losses if losses.any() else candidates, remaining.explained, -1))))
        left &= (members != causes[-1]).all(0)
        remaining = _Contrasts(changes[left], members[:, left], len(names), level)

    slices = []
    for index in np.flatnonzero(whole.size).tolist():
        size, mean, half = int(whole.size[index]), float(whole.mean[index]), float(whole.half_width[index])
        low, high = (max(mean - half, -1.0), min(mean + half, 1.0)) if size >= MIN_QUERIES else (None, None)
        contribution, overall = float(whole.sum[index]) / len(changes), float(changes.mean())
        share = contribution / overall if abs(overall) > ROUNDING else None
        slices.append(Slice(*names[index], size, mean, low, high, contribution, share, index in causes))
    return sorted(slices, key=lambda each: (not each.cause, each.cause and each.change > 0, -abs(each.contribution)))
