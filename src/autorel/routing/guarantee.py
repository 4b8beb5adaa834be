"""The lower bound behind the guarantee. It is that of ``stats.student_mean``, which counts each query as one draw."""

import math
from dataclasses import dataclass

import numpy as np

from autorel.stats import student_mean

POWER = 0.84
"""The normal quantile of 80%. ``more_queries`` asks for enough queries to pass with that chance."""


@dataclass(frozen=True)
class Bound:
    """A mean, its standard error and its one-sided lower confidence bound."""

    mean: float
    error: float
    low: float
    queries: int

    def more_queries(self, goal: float) -> int | None:
        """About how many more queries would lift the bound to ``goal``; None if the mean itself falls short."""
        if self.mean <= goal:
            return None
        needed = self.queries * ((self.mean - self.low + POWER * self.error) / (self.mean - goal)) ** 2
        more = max(needed - self.queries, 10)
        return int(round(more, 1 - int(math.log10(more))))


def lower_bound(values: np.ndarray, groups: np.ndarray, risk: float | None) -> Bound:
    """With no risk given, the bound is the mean."""
    student = student_mean(values, groups)
    margin = 0 if risk is None else student.margin(risk)
    return Bound(student.mean, student.error, student.mean - margin, int(np.count_nonzero(np.bincount(groups))))
