"""How far the raters of a queue agree, and where they do not."""

from collections import Counter

import msgspec

from autorel.queues.responses import GradedQueue


class Agreement(msgspec.Struct):
    """``pairs`` counts the pairs with several ratings. ``share`` is how often two ratings of one pair are equal."""

    pairs: int
    share: float | None


def agreement(graded: GradedQueue) -> Agreement:
    several = [grades for grades in graded.ratings.values() if len(grades) > 1]
    equal = sum(count * (count - 1) for grades in several for count in Counter(grades).values())
    compared = sum(len(grades) * (len(grades) - 1) for grades in several)
    return Agreement(len(several), equal / compared if compared else None)


def disputes(graded: GradedQueue) -> list[int]:
    """The rows on which no grade has a majority, in the queue's order."""
    ratings = graded.ratings.items()
    return sorted(row for row, grades in ratings if 2 * max(map(grades.count, grades)) <= len(grades))
