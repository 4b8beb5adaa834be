"""Nested cross-validation: with no test rows, each query is answered by a cascade that was tuned without it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import msgspec
import numpy as np

from autorel.errors import AutorelError
from autorel.routing.combiners import Remapped
from autorel.routing.crossfit import Sample
from autorel.routing.policy import Policy
from autorel.routing.router import RouteState, Thresholds
from autorel.routing.target import Target
from autorel.routing.tuning import Tuned, Tuner
from autorel.stats import Estimate, clustered_interval

OUTER_FOLDS = 5
WIDENING = 1.25
"""The folds share tuning rows, so their errors are correlated. Set by measuring coverage on real labels."""


class Fold(msgspec.Struct):
    """The policy that was tuned without one fold's queries, and that tuning's `Tuned.alone`."""

    routing: Policy
    alone: Remapped | None


def outer_folds(groups: np.ndarray) -> np.ndarray:
    """Each row's fold. ``groups`` numbers the queries."""
    return np.unique(groups, return_inverse=True)[1] % OUTER_FOLDS


def tune_folds(sample: Sample, make_tuner: Callable[[Sample], Tuner], target: Target) -> list[Fold]:
    """Repeat the whole of the tuning once for each fold, on the other folds' rows."""
    numbers, folds = outer_folds(sample.groups), []
    for number in np.unique(numbers):
        tuned = _tune_nearest(make_tuner(sample[numbers != number]), target)
        folds.append(Fold(tuned.policy, tuned.alone))
    return folds


def _tune_nearest(tuner: Tuner, target: Target) -> Tuned:
    """A fold's fewer queries may not certify the target. Then take its point estimate, or the most accurate policy."""
    for each in (target, replace(target, confidence=None)):
        with suppress(AutorelError):
            return tuner.tune(each)
    return tuner.tune(Target(cost=float(tuner.sample.costs.sum()) or 1.0))


def nested_interval(right: np.ndarray, groups: np.ndarray) -> Estimate:
    """The accuracy of the folds' answers, with a 90% interval for that of the cascade which all the rows tuned."""
    value, low, high = clustered_interval(right, groups)
    return Estimate(value, max(value - WIDENING * (value - low), 0.0), min(value + WIDENING * (high - value), 1.0))


def route_folds(policies: Sequence[Policy], probabilities: np.ndarray, numbers: np.ndarray) -> RouteState:
    """Route each row by the policy of its fold, which ``numbers`` gives."""
    every_stage = tuple(range(len(probabilities)))
    joined = RouteState(Thresholds(every_stage, ()), len(numbers))
    for number, policy in enumerate(policies):
        state = policy.route(probabilities[:, numbers == number])
        for name in ("next", "scored_by", "stage", "grade", "confidence"):
            getattr(joined, name)[numbers == number] = getattr(state, name)
    return joined
