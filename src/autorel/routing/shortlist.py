"""Choosing the few stages of a long line-up that are worth chaining."""

import numpy as np

from autorel.routing.combiners import ALL_SUBSETS_UP_TO
from autorel.routing.crossfit import Predictions
from autorel.routing.logistic import log
from autorel.routing.router import StagePath


def shortlist(alone: Predictions, best: int) -> StagePath:
    """The ``best`` stage and those that offer most for their cost, from each one's cross-validated answers ``alone``.

    Stages are dropped one at a time. Each time it is the one whose log-likelihood lies furthest below the curve of
    log-likelihood against cost that the others make.
    """
    sample, kept = alone.sample, list(alone.sample.stages)
    likelihoods = np.array([alone.log_likelihoods((stage,)).mean() for stage in kept])
    guessing = log(np.bincount(sample.labels) / len(sample.labels))[sample.labels].mean()

    def lead(stage: int) -> float:
        others = sorted(set(kept) - {stage}, key=sample.costs.__getitem__)
        offered = np.maximum.accumulate([guessing, *likelihoods[others]])
        return likelihoods[stage] - np.interp(sample.costs[stage], [0, *sample.costs[others]], offered)

    while len(kept) > ALL_SUBSETS_UP_TO:
        kept.remove(min((stage for stage in kept if stage != best), key=lead))
    return tuple(kept)
