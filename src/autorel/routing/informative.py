"""Which of a query's products a person should grade next, and when to stop asking."""

import numpy as np

from autorel.routing.evidence import MAX_KNOWN
from autorel.routing.similarity import Products, QueryPairs

MAX_CANDIDATES = 200
"""In a larger query, only this many of the least confident pairs are compared."""
MIN_GRADES = 2
"""A query is never settled by fewer grades, since a model can be sure of a whole query and wrong."""


def most_informative(
    kernel: np.ndarray | None, pairs: QueryPairs, known: QueryPairs, confidence: np.ndarray, count: int = 1
) -> np.ndarray:
    """The indices of the ``count`` pairs whose grades would remove the most doubt, best first.

    A grade removes its own pair's doubt, which is one minus the ``confidence``. It also removes part of each similar
    pair's doubt: the share of that pair's variance that it explains, given the ``known`` pairs and the earlier picks.
    Without a ``kernel``, as from `KnownModel`, the least confident pairs come first.
    """
    doubt = 1 - np.nan_to_num(confidence)
    rows = np.argsort(-doubt, kind="stable")[: max(MAX_CANDIDATES, count)]
    if kernel is None or not len(kernel) or len(rows) < 2:
        return rows[:count]
    titles = [*pairs.take(rows).titles, *known.titles[:MAX_KNOWN]]
    products, size, doubt = Products(QueryPairs(pairs.query, titles)), len(rows), doubt[rows]
    similarities = products.kernels(products)
    prior = np.tensordot(kernel[: len(similarities)], similarities, 1)
    noisy = prior[size:, size:] + np.eye(len(titles) - size)
    covariance = prior[:size, :size] - prior[:size, size:] @ np.linalg.solve(noisy, prior[size:, :size])
    picks: list[int] = []
    for _ in range(min(count, size)):
        variance = covariance.diagonal()
        explained = covariance**2 / np.outer(variance, variance + 1)
        np.fill_diagonal(explained, 0)
        gain = doubt + doubt @ explained
        gain[picks] = -1
        picks.append(best := int(gain.argmax()))
        doubt = doubt * (1 - explained[:, best])
        doubt[best] = 0
        covariance = covariance - np.outer(covariance[best], covariance[best]) / (variance[best] + 1)
    return rows[picks]


def expected_accuracy(confidence: np.ndarray) -> float:
    """The share of some suggestions that should be right. A pair with no suggestion, NaN, counts as wrong."""
    return float(np.nan_to_num(confidence).mean()) if len(confidence) else 1.0


def is_settled(confidence: np.ndarray, graded: int, goal: float) -> bool:
    """Whether a query with ``graded`` grades needs no more, given the ``confidence`` of its other pairs."""
    return graded >= MIN_GRADES and not np.isnan(confidence).any() and expected_accuracy(confidence) >= goal
