"""A tuned router, ready to answer."""

from collections.abc import Mapping

import msgspec
import numpy as np

from autorel.routing.combiners import Combiner
from autorel.routing.logistic import binary_loss, fit_line, logit, sigmoid
from autorel.routing.router import VOTE, Prediction, RouteState, Rule, StagePath, seen_of

WORTH_CORRECTING = 3.0
"""The gain in log-likelihood that two parameters reach by chance one time in twenty."""


class Policy(msgspec.Struct):
    """A judge, a rule, and for each exit the line that makes confidence right among the pairs that take it."""

    judge: Combiner
    rule: Rule
    exits: dict[int, tuple[float, float]] = {}

    def start(self, rows: int) -> "Routing":
        return Routing(self, rows)

    def route(self, probabilities: np.ndarray) -> RouteState:
        """Route stored scores of shape (stages, rows, grades)."""
        return self.routed(probabilities).walk

    def routed(self, probabilities: np.ndarray) -> "Routing":
        """The same, as a finished ``Routing``, which can also give each pair's distribution."""
        routing = self.start(probabilities.shape[1])
        for stage in self.rule.path:
            routing.give(stage, probabilities[stage, routing.waiting(stage)])
        routing.finish()
        return routing


class Routing:
    """Pairs on their way. For each stage on the rule's path, score the ``waiting`` rows and ``give`` the result."""

    def __init__(self, policy: Policy, rows: int) -> None:
        self.policy = policy
        self.walk = RouteState(policy.rule, rows)
        self.scores: dict[int, np.ndarray] = {}

    def waiting(self, stage: int) -> np.ndarray:
        return self.walk.waiting(stage)

    def give(self, stage: int, probabilities: np.ndarray) -> None:
        """Take one row of probabilities for each waiting pair; a row of NaN leaves its pair ungraded."""
        rows = self.waiting(stage)
        self.scores[stage] = np.zeros((len(self.walk.next), probabilities.shape[1]))
        self.scores[stage][rows] = probabilities
        self.walk.abandon(rows[np.isnan(probabilities).any(1)], stage)
        self.walk.advance(stage, self._look)

    def _look(self, seen: StagePath, rows: np.ndarray) -> Prediction:
        return self.policy.judge.view(seen, _taken(self.scores, seen, rows))

    def finish(self) -> RouteState:
        walk = self.walk
        walk.advance(VOTE, self._look)
        for mask, (slope, intercept) in self.policy.exits.items():
            rows = walk.seen == mask
            walk.confidence[rows] = sigmoid(slope * logit(walk.confidence[rows]) + intercept)
        return walk

    def distributions(self, grades: int) -> np.ndarray:
        """After ``finish``: each answer's confidence, with the rest shared as the judge shares it."""
        walk, result = self.walk, np.full((len(self.walk.grade), grades), np.nan)
        for mask in np.unique(walk.seen[walk.grade >= 0]):
            rows, seen = np.flatnonzero((walk.seen == mask) & (walk.grade >= 0)), seen_of(int(mask))
            belief = self.policy.judge.distribution(seen, _taken(self.scores, seen, rows)) + 1e-12
            belief[np.arange(len(rows)), walk.grade[rows]] = 0
            result[rows] = belief / belief.sum(1, keepdims=True) * (1 - walk.confidence[rows, None])
            result[rows, walk.grade[rows]] = walk.confidence[rows]
        return result


def _taken(scores: Mapping[int, np.ndarray], seen: StagePath, rows: np.ndarray) -> list[np.ndarray]:
    return [scores[stage][rows] for stage in seen if stage != VOTE]


def fit_exits(walk: RouteState, labels: np.ndarray, among: np.ndarray | bool = True) -> dict[int, tuple[float, float]]:
    """Corrections for the exits where confidence is off: pairs that get far are harder than a late stage thinks.

    ``among`` is a mask of the rows to learn from.
    """
    exits = {}
    for mask in np.unique(walk.seen[among]):
        rows = (walk.seen == mask) & among
        logits, right = logit(walk.confidence[rows]), walk.grade[rows] == labels[rows]
        slope, intercept = fit_line(walk.confidence[rows], right)
        gain = binary_loss(logits, right) - binary_loss(slope * logits + intercept, right)
        if gain > WORTH_CORRECTING or mask >> VOTE:
            exits[int(mask)] = (slope, intercept)
    return exits
