"""A tuned router, ready to answer."""

from collections.abc import Callable

import msgspec
import numpy as np

from autorel.routing.combiners import Combiner
from autorel.routing.known import Evidence, KnownModel
from autorel.routing.logistic import binary_loss, fit_line, logit, sigmoid
from autorel.routing.router import STOP, VOTE, Prediction, RouteState, Rule, StagePath, path_of

MIN_LIKELIHOOD_GAIN = 3.0
"""The gain in log-likelihood that two parameters reach by chance one time in twenty."""

Corrections = dict[int, tuple[float, float]]
"""By the bit mask of a set of stages, a slope and an intercept in log-odds for the confidence of its pairs."""


class Policy(msgspec.Struct, omit_defaults=True):
    """A combiner that gives each pair an answer, and a rule that says where the pair stops.

    ``exits`` has nothing to do with early exits: it recalibrates the pairs that stop at the same point.
    ``known`` lets people's grades of a query inform its other pairs.
    """

    combiner: Combiner = msgspec.field(name="judge")
    rule: Rule
    exits: Corrections
    known: KnownModel | None = None

    def start(self, rows: int, evidence: Evidence | None = None) -> "Routing":
        return Routing(self, rows, evidence)

    def route(self, probabilities: np.ndarray) -> RouteState:
        """Route stored scores of shape (stages, rows, grades)."""
        return self.routed(probabilities).state

    def routed(self, probabilities: np.ndarray, evidence: Evidence | None = None) -> "Routing":
        """The same, as a finished ``Routing``, which can also give each pair's distribution."""
        return self.start(probabilities.shape[1], evidence).run(lambda stage, rows: probabilities[stage, rows])


class Routing:
    """Routes one batch. For each stage on the rule's path, score the ``waiting`` rows and ``give`` the result.

    The ``informed`` rows have evidence from known grades. It joins the stages' scores before each choice of the rule,
    so a pair that it settles goes no further.
    """

    def __init__(self, policy: Policy, rows: int, evidence: Evidence | None = None) -> None:
        self.policy, self._evidence = policy, evidence
        self.informed = ~np.isnan(evidence.features[:, 0, 0]) if evidence else np.zeros(rows, bool)
        self._updated = np.zeros(evidence.features.shape[:2] if evidence else (rows, 0))
        self.state = RouteState(policy.rule, rows)
        self.scores: dict[int, np.ndarray] = {}
        self.wanted = np.full(rows, STOP, np.int8)
        """For a pair that was held, the stage that it would have gone to."""

    def run(self, score: Callable[[int, np.ndarray], np.ndarray]) -> "Routing":
        """Route the whole batch, given a function from a stage and some rows to their probabilities."""
        for stage in self.policy.rule.path:
            self.give(stage, score(stage, self.waiting(stage)))
        self.finish()
        return self

    def waiting(self, stage: int) -> np.ndarray:
        return self.state.waiting(stage)

    def hold(self, rows: np.ndarray, stage: int) -> None:
        """End the route of waiting pairs that this stage cannot score yet. They keep their answers so far, if any."""
        self.state.next[rows], self.wanted[rows] = STOP, stage
        self.informed[rows] &= self.state.grade[rows] >= 0

    def give(self, stage: int, probabilities: np.ndarray) -> None:
        """Take one row of probabilities for each waiting pair; a row of NaN leaves its pair ungraded."""
        rows = self.waiting(stage)
        self.scores[stage] = np.zeros((len(self.state.next), probabilities.shape[1]))
        self.scores[stage][rows] = probabilities
        failed = rows[np.isnan(probabilities).any(1)]
        self.informed[failed] = False
        self.state.abandon(failed, stage)
        self.state.advance(stage, self._predict)

    def _predict(self, path: StagePath, rows: np.ndarray) -> Prediction:
        prediction, informed = self.policy.combiner.predict(path, self._scores(path, rows)), self.informed[rows]
        if self._evidence and informed.any():
            rows, stages = rows[informed], tuple(stage for stage in path if stage != VOTE)
            updated, self._updated[rows] = self._evidence.predict(stages, self._scores(path, rows), rows)
            prediction.grade[informed], prediction.confidence[informed] = updated.grade, updated.confidence
            for more, gain in updated.gains.items():
                prediction.gains[more][informed] = gain
        return prediction

    def _scores(self, path: StagePath, rows: np.ndarray) -> list[np.ndarray]:
        return [self.scores[stage][rows] for stage in path if stage != VOTE]

    def finish(self) -> RouteState:
        state = self.state
        state.advance(VOTE, self._predict)
        for mask, (slope, intercept) in self.policy.exits.items():
            rows = (state.scored_by == mask) & ~self.informed & (self.wanted == STOP)
            state.confidence[rows] = sigmoid(slope * logit(state.confidence[rows]) + intercept)
        return state

    def distributions(self, grades: int) -> np.ndarray:
        """After ``finish``: each pair's grade gets its confidence, and the other grades share the rest pro rata."""
        state, result = self.state, np.full((len(self.state.grade), grades), np.nan)
        plain = (state.grade >= 0) & ~self.informed
        if self._evidence:
            result[self.informed] = self._updated[self.informed]
        for mask in np.unique(state.scored_by[plain]):
            rows, path = np.flatnonzero((state.scored_by == mask) & plain), path_of(int(mask))
            others = self.policy.combiner.distribution(path, self._scores(path, rows)) + 1e-12
            others[np.arange(len(rows)), state.grade[rows]] = 0
            result[rows] = others / others.sum(1, keepdims=True) * (1 - state.confidence[rows, None])
            result[rows, state.grade[rows]] = state.confidence[rows]
        return result


def fit_corrections(state: RouteState, labels: np.ndarray, among: np.ndarray | bool = True) -> Corrections:
    """A correction for each set of stages whose confidence is clearly off, from the rows in the mask ``among``.

    Only hard pairs reach a late stage, so it is overconfident on them.
    """
    corrections = {}
    for mask in np.unique(state.scored_by[among]):
        rows = (state.scored_by == mask) & among
        logits, right = logit(state.confidence[rows]), state.grade[rows] == labels[rows]
        slope, intercept = fit_line(state.confidence[rows], right)
        gain = binary_loss(logits, right) - binary_loss(slope * logits + intercept, right)
        if gain > MIN_LIKELIHOOD_GAIN or mask >> VOTE:  # No calibrator covers the vote.
            corrections[int(mask)] = (slope, intercept)
    return corrections
