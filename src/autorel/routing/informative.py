"""Which pairs a person should grade next, and when to stop asking."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from autorel.routing.evidence import MAX_KNOWN
from autorel.routing.similarity import Products, QueryPairs

MAX_CANDIDATES = 200
"""In a larger query, only this many of the least confident pairs are compared."""
MIN_GRADES = 2
"""A query is never settled by fewer grades, since a model can be sure of a whole query and wrong."""


class OpenQuery(NamedTuple):
    """A query's ungraded ``pairs`` with the ``confidence`` of each one's grade, or NaN, and its ``known`` pairs."""

    pairs: QueryPairs
    known: QueryPairs
    confidence: np.ndarray

    @property
    def doubt(self) -> np.ndarray:
        return 1 - np.nan_to_num(self.confidence)


def most_informative(
    kernel: np.ndarray | None, pairs: QueryPairs, known: QueryPairs, confidence: np.ndarray, count: int = 1
) -> np.ndarray:
    """The indices of the ``count`` pairs of one query whose grades would remove the most doubt, best first."""
    return np.array([index for index, _ in islice(_picks(kernel, OpenQuery(pairs, known, confidence)), count)], int)


def most_informative_across(
    kernel: np.ndarray | None, queries: Sequence[OpenQuery], count: int
) -> list[tuple[int, int]]:
    """The same over many queries: the index of each pick's query, and of the pair within it."""
    best: list[tuple[float, int, int, int]] = []  # A heap with the worst pick first. Earlier picks win ties.
    totals = np.array([query.doubt.sum() for query in queries])
    for number in np.argsort(-totals, kind="stable").tolist():
        if len(best) == count and totals[number] <= best[0][0]:  # No grade removes more doubt than its query has.
            break
        for turn, (index, gain) in enumerate(_picks(kernel, queries[number])):
            if len(best) == count and gain <= best[0][0]:
                break
            (heapq.heappush if len(best) < count else heapq.heapreplace)(best, (gain, -turn, -number, index))
    return [(-number, index) for _, _, number, index in sorted(best, reverse=True)]


def _picks(kernel: np.ndarray | None, query: OpenQuery) -> Iterator[tuple[int, float]]:
    """A query's pairs in greedy order, each with the doubt that its grade would remove, which never rises.

    A grade removes its own pair's doubt, which is one minus the confidence. It also removes part of each similar
    pair's doubt: the share of that pair's variance that it explains, given the known pairs and the earlier picks.
    Without a ``kernel``, as from `KnownModel`, the least confident pairs come first.
    """
    doubts, last = query.doubt, np.inf
    order = np.argsort(-doubts, kind="stable")
    rows = order[:0]
    if kernel is not None and len(kernel) and len(order) > 1:
        rows = order[:MAX_CANDIDATES]
        covariance, doubt = _covariance(kernel, query.pairs.take(rows), query.known), doubts[rows]
        waiting = np.ones(len(rows), bool)
        while waiting.any():
            variance = covariance.diagonal()
            explained = covariance**2 / np.outer(variance, variance + 1)
            np.fill_diagonal(explained, 1)
            gains = np.where(waiting, doubt @ explained, -1)
            best = gains.argmax()
            waiting[best], last = False, min(last, gains[best])
            yield int(rows[best]), last
            doubt = doubt * (1 - explained[:, best])
            covariance = covariance - np.outer(covariance[best], covariance[best]) / (variance[best] + 1)
    for row in order[len(rows) :].tolist():
        yield row, min(last, doubts[row])


def _covariance(kernel: np.ndarray, pairs: QueryPairs, known: QueryPairs) -> np.ndarray:
    """The Gaussian process's covariance among the pairs, given the known ones. A grade's noise is 1."""
    products, size = Products(QueryPairs(pairs.query, [*pairs.titles, *known.titles[:MAX_KNOWN]])), len(pairs.titles)
    similarities = products.kernels(products)
    prior = np.tensordot(kernel[: len(similarities)], similarities, 1)
    noisy = prior[size:, size:] + np.eye(products.size - size)
    return prior[:size, :size] - prior[:size, size:] @ np.linalg.solve(noisy, prior[size:, :size])


def expected_accuracy(confidence: np.ndarray) -> float:
    """The share of some suggestions that should be right. A pair with no suggestion, NaN, counts as wrong."""
    return float(np.nan_to_num(confidence).mean()) if len(confidence) else 1.0


def is_settled(confidence: np.ndarray, graded: int, goal: float) -> bool:
    """Whether a query with ``graded`` grades needs no more, given the ``confidence`` of its other pairs."""
    return graded >= MIN_GRADES and not np.isnan(confidence).any() and expected_accuracy(confidence) >= goal
