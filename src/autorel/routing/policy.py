"""A tuned router, ready to answer."""

import msgspec
import numpy as np

from autorel.routing.combiners import Combiner
from autorel.routing.logistic import binary_loss, fit_line, logit, sigmoid
from autorel.routing.router import VOTE, Prediction, RouteState, Rule, StagePath, path_of

MIN_LIKELIHOOD_GAIN = 3.0
"""The gain in log-likelihood that two parameters reach by chance one time in twenty."""


class Policy(msgspec.Struct, omit_defaults=True):
    """A combiner, a rule, and ``exits``: by mask of stages, the slope and intercept that correct the confidence."""

    combiner: Combiner = msgspec.field(name="judge")
    rule: Rule
    exits: dict[int, tuple[float, float]]

    def start(self, rows: int) -> "Routing":
        return Routing(self, rows)

    def route(self, probabilities: np.ndarray) -> RouteState:
        """Route stored scores of shape (stages, rows, grades)."""
        return self.routed(probabilities).state

    def routed(self, probabilities: np.ndarray) -> "Routing":
        """The same, as a finished ``Routing``, which can also give each pair's distribution."""
        routing = self.start(probabilities.shape[1])
        for stage in self.rule.path:
            routing.give(stage, probabilities[stage, routing.waiting(stage)])
        routing.finish()
        return routing


class Routing:
    """Routes one batch. For each stage on the rule's path, score the ``waiting`` rows and ``give`` the result."""

    def __init__(self, policy: Policy, rows: int) -> None:
        self.policy = policy
        self.state = RouteState(policy.rule, rows)
        self.scores: dict[int, np.ndarray] = {}

    def waiting(self, stage: int) -> np.ndarray:
        return self.state.waiting(stage)

    def give(self, stage: int, probabilities: np.ndarray) -> None:
        """Take one row of probabilities for each waiting pair; a row of NaN leaves its pair ungraded."""
        rows = self.waiting(stage)
        self.scores[stage] = np.zeros((len(self.state.next), probabilities.shape[1]))
        self.scores[stage][rows] = probabilities
        self.state.abandon(rows[np.isnan(probabilities).any(1)], stage)
        self.state.advance(stage, self._predict)

    def _predict(self, path: StagePath, rows: np.ndarray) -> Prediction:
        return self.policy.combiner.predict(path, self._scores(path, rows))

    def _scores(self, path: StagePath, rows: np.ndarray) -> list[np.ndarray]:
        return [self.scores[stage][rows] for stage in path if stage != VOTE]

    def finish(self) -> RouteState:
        state = self.state
        state.advance(VOTE, self._predict)
        for mask, (slope, intercept) in self.policy.exits.items():
            rows = state.scored_by == mask
            state.confidence[rows] = sigmoid(slope * logit(state.confidence[rows]) + intercept)
        return state

    def distributions(self, grades: int) -> np.ndarray:
        """After ``finish``: each pair's grade gets its confidence, and the other grades share the rest pro rata."""
        state, result = self.state, np.full((len(self.state.grade), grades), np.nan)
        for mask in np.unique(state.scored_by[state.grade >= 0]):
            rows, path = np.flatnonzero((state.scored_by == mask) & (state.grade >= 0)), path_of(int(mask))
            others = self.policy.combiner.distribution(path, self._scores(path, rows)) + 1e-12
            others[np.arange(len(rows)), state.grade[rows]] = 0
            result[rows] = others / others.sum(1, keepdims=True) * (1 - state.confidence[rows, None])
            result[rows, state.grade[rows]] = state.confidence[rows]
        return result


def fit_exits(state: RouteState, labels: np.ndarray, among: np.ndarray | bool = True) -> dict[int, tuple[float, float]]:
    """Fit a correction for each exit where confidence is clearly off, from the rows in the mask ``among``.

    An exit is the set of stages that scored a pair. Only hard pairs reach a late stage, so it is overconfident on them.
    """
    exits = {}
    for mask in np.unique(state.scored_by[among]):
        rows = (state.scored_by == mask) & among
        logits, right = logit(state.confidence[rows]), state.grade[rows] == labels[rows]
        slope, intercept = fit_line(state.confidence[rows], right)
        gain = binary_loss(logits, right) - binary_loss(slope * logits + intercept, right)
        if gain > MIN_LIKELIHOOD_GAIN or mask >> VOTE:  # No calibrator covers the vote.
            exits[int(mask)] = (slope, intercept)
    return exits
