"""The router: pairs pass through the stages until a rule stops them.

Tuning, evaluation and labelling all use ``RouteState``. They differ only in where the predictions come from.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import numpy as np

STOP = -1
VOTE = 30
"""A step after the last stage, which costs nothing and answers from all of them."""
VOTE_NAME = "vote"
MAX_STAGES = 10

StagePath = tuple[int, ...]
"""The stages that have scored a pair, in order."""


def path_of(mask: int) -> StagePath:
    return tuple(stage for stage in range(VOTE + 1) if mask >> stage & 1)


@dataclass
class Prediction:
    """A grade and a confidence for each pair. ``gains`` is the accuracy that further stages are expected to add."""

    grade: np.ndarray
    confidence: np.ndarray
    gains: dict[StagePath, np.ndarray] = field(default_factory=dict)

    def __getitem__(self, rows: np.ndarray) -> "Prediction":
        return Prediction(
            self.grade[rows], self.confidence[rows], {more: gain[rows] for more, gain in self.gains.items()}
        )


class Thresholds(msgspec.Struct, tag="thresholds", frozen=True, omit_defaults=True):
    """The paper's rule: each stage on ``path`` answers when its confidence exceeds its τ; then comes the vote."""

    path: StagePath
    tau: tuple[float, ...]

    @classmethod
    def alone(cls, stage: int) -> "Thresholds":
        return cls((stage,), (-1.0,))

    def next_stage(self, so_far: StagePath, prediction: Prediction) -> np.ndarray:
        position = len(so_far) - 1
        return np.where(prediction.confidence > self.tau[position], STOP, (*self.path, VOTE)[position + 1])


class Prices(msgspec.Struct, tag="prices", frozen=True, omit_defaults=True):
    """Fusion's rule: go on to the stages whose expected gain most exceeds their ``prices``, or stop if none does.

    A price is a stage's cost in units of accuracy.
    """

    path: StagePath
    prices: tuple[float, ...]

    def next_stage(self, so_far: StagePath, prediction: Prediction) -> np.ndarray:
        best, choice = np.zeros(len(prediction.grade)), np.full(len(prediction.grade), STOP)
        for more, gain in prediction.gains.items():
            if set(more) <= set(self.path):
                profit = gain - sum(self.prices[stage] for stage in more)
                choice[profit > best] = more[0]
                best = np.maximum(best, profit)
        return choice


Rule = Thresholds | Prices
Predictor = Callable[[StagePath, np.ndarray], Prediction]


class RouteState:
    """For each pair: the ``stage`` that answered last, a bit mask of those it was ``scored_by``, and the ``next``."""

    def __init__(self, rule: Rule, rows: int) -> None:
        self.rule = rule
        self.next = np.full(rows, rule.path[0], np.int8)
        self.scored_by = np.zeros(rows, np.int64)
        self.stage = np.full(rows, STOP, np.int8)
        self.grade = np.full(rows, -1, np.int64)
        self.confidence = np.full(rows, np.nan)

    def waiting(self, stage: int) -> np.ndarray:
        return np.flatnonzero(self.next == stage)

    def advance(self, stage: int, predict: Predictor) -> None:
        """Answer the pairs that wait for a stage, and let the rule say where each goes next."""
        waiting = self.waiting(stage)
        before = self.scored_by[waiting]
        for mask in np.flatnonzero(np.bincount(before)):
            rows, path = waiting[before == mask], (*path_of(int(mask)), stage)
            prediction = predict(path, rows)
            self.grade[rows], self.confidence[rows] = prediction.grade, prediction.confidence
            self.next[rows] = STOP if stage == VOTE else self.rule.next_stage(path, prediction)
        self.scored_by[waiting], self.stage[waiting] = before | 1 << stage, stage

    def abandon(self, rows: np.ndarray, stage: int) -> None:
        """Leave ungraded the rows that a stage failed to score."""
        self.next[rows], self.stage[rows], self.grade[rows], self.confidence[rows] = STOP, stage, -1, np.nan

    def run(self, predict: Predictor) -> "RouteState":
        for stage in (*self.rule.path, VOTE):
            self.advance(stage, predict)
        return self

    def reached(self, stage: int) -> np.ndarray:
        return self.scored_by >> stage & 1

    def cost(self, costs: np.ndarray) -> np.ndarray:
        """Each pair's cost: the sum over the stages that scored it."""
        return np.array([self.reached(stage) * float(costs[stage]) for stage in self.rule.path]).sum(0)

    def mean_cost(self, costs: np.ndarray) -> float:
        return float(self.cost(costs).mean())
