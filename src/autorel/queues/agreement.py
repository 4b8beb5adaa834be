"""How far several raters agree, and which pairs they dispute."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from autorel.queues.responses import GradedQueue


@dataclass(frozen=True)
class Agreement:
    """Agreement on the ``pairs`` that have two or more ratings.

    ``share`` is how often two ratings of one pair are equal. ``alpha`` is Krippendorff's, for ordered grades: 1 is
    full agreement and 0 is chance. It is None if only one grade was ever given. ``by_rater`` has the share for each
    named rater against the others.
    """

    pairs: int
    share: float | None
    alpha: float | None
    by_rater: dict[str, float]


def agreement(graded: GradedQueue) -> Agreement:
    votes = _votes(graded)
    votes = votes[votes.sum(1) > 1]
    if not len(votes):
        return Agreement(0, None, None, {})
    counts = votes.sum(1)
    share = (votes * (votes - 1)).sum() / (counts * (counts - 1)).sum()
    by_rater = {}
    for response in graded.responses:
        equal = compared = 0
        for row, own in response.grades.items():
            if len(graded.ratings[row]) > len(own):
                others = Counter(graded.ratings[row]) - Counter(own)
                equal += sum(others[grade] for grade in own)
                compared += len(own) * others.total()
        if compared:
            by_rater[response.rater] = equal / compared
    return Agreement(len(votes), float(share), ordinal_alpha(votes), by_rater)


def ordinal_alpha(votes: np.ndarray) -> float | None:
    """Krippendorff's alpha, from a (pairs, grades) count of ratings. Every pair must have two or more."""
    totals = votes.sum(0)
    ranks = totals.cumsum() - totals / 2
    distances = (ranks[:, None] - ranks) ** 2
    observed = (votes.T @ (votes / (votes.sum(1, keepdims=True) - 1)) * distances).sum()
    expected = totals @ distances @ totals / (totals.sum() - 1)
    return float(1 - observed / expected) if expected else None


def disputes(graded: GradedQueue) -> list[int]:
    """The queue's rows that are in dispute, in the order of `widest_disputes`."""
    return widest_disputes(_votes(graded)).tolist()


def widest_disputes(votes: np.ndarray) -> np.ndarray:
    """The rows of (pairs, grades) ``votes`` where no grade has a majority. Ratings that lie far apart come first."""
    rows = np.flatnonzero((2 * votes.max(1) <= votes.sum(1)) & votes.any(1))
    shares, grades = votes[rows] / votes[rows].sum(1, keepdims=True), np.arange(votes.shape[1])
    variance = shares @ grades**2 - (shares @ grades) ** 2
    return rows[np.argsort(-variance.round(6), kind="stable")]


def agreement_lines(graded: GradedQueue) -> list[str]:
    """The agreement in sentences. There are none unless some pair has two ratings."""
    if not (found := agreement(graded)).pairs:
        return []
    alpha = "" if found.alpha is None else f" (Krippendorff's alpha {found.alpha:.2f})"
    lines = [f"On the {found.pairs:,} pairs with several grades, raters agree {found.share:.1%} of the time{alpha}."]
    if len(found.by_rater) > 2:
        shares = ", ".join(f"{rater} {share:.1%}" for rater, share in found.by_rater.items())
        lines.append(f"Each rater's agreement with the others: {shares}.")
    return lines


def _votes(graded: GradedQueue) -> np.ndarray:
    """How many ratings each row of the queue has of each grade."""
    rows, grades = len(graded.queue.rows), len(graded.queue.info.grades)
    cells = np.array([row * grades + grade for row, given in graded.ratings.items() for grade in given], int)
    return np.bincount(cells, minlength=rows * grades).reshape(rows, grades)
