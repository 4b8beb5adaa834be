"""Choosing the smallest margin at which early exits still meet a target.

Margins are tested from the most cautious on, and the first failure ends the sequence, so the risk is spent once.
A margin passes if labels bound its loss, or if it so rarely changes a grade that no labels are needed: exits cannot
lose more accuracy than the share of pairs on which they differ from the whole model.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autorel.routing.early_exit import ExitRule
from autorel.routing.guarantee import lower_bound
from autorel.routing.logistic import softmax
from autorel.routing.target import Target
from autorel.stats import ROUNDING

MARGINS = np.geomspace(8, 0.5, 57).round(3)
UNLABELLED_RISK = 0.2
"""The share of the risk that goes to the bound without labels, if there are unlabelled pairs.

On labelled rows that bound adds nothing, since a row's loss is never more than whether its grade differs.
"""


@dataclass(frozen=True)
class ExitSample:
    """Pairs of queries that the model never saw, with every exit's output and last the model's own logits.

    ``folds`` has rules for disjoint rows. Where calibration remaps grades, each was fitted without its rows' labels.
    """

    outputs: np.ndarray
    groups: np.ndarray
    folds: list[tuple[ExitRule, np.ndarray]]

    @cached_property
    def whole(self) -> np.ndarray:
        """The grades of the whole model."""
        return self.grades(None)

    def probabilities(self, margin: float | None) -> tuple[np.ndarray, np.ndarray]:
        """What would be served at this margin, and each pair's exit. With None, no pair leaves early."""
        served, exits = softmax(self.outputs[-1, :, :-1]), np.full(len(self.groups), len(self.outputs) - 1)
        if margin is None:
            return served, exits
        for rule, rows in self.folds:
            served[rows], exits[rows] = ExitRule(margin, rule.grades).apply(self.outputs[:-1, rows], served[rows])
        return served, exits

    def grades(self, margin: float | None) -> np.ndarray:
        served, grades = self.probabilities(margin)[0], np.empty(len(self.groups), np.int64)
        for rule, rows in self.folds:
            grades[rows] = rule.grades(served[rows])
        return grades

    def most_differing(self, margin: float, risk: float | None) -> float:
        """An upper confidence bound on the share of grades that the exits change."""
        return -lower_bound(-1.0 * (self.grades(margin) != self.whole), self.groups, risk).low


@dataclass(frozen=True)
class Certificate:
    """``low`` bounds the accuracy or, for a target on the drop, the lead over the whole model."""

    margin: float
    low: float
    by_labels: bool


def certify(
    labelled: ExitSample, labels: np.ndarray, unlabelled: ExitSample | None, target: Target
) -> Certificate | None:
    """The smallest margin that meets an accuracy or drop target, or None if even the most cautious does not."""
    unlabelled = unlabelled if target.drop is not None else None
    share = 0.0 if unlabelled is None else UNLABELLED_RISK
    best = None
    for margin in MARGINS.tolist():
        right = labelled.grades(margin) == labels
        values = right if target.drop is None else 1.0 * right - (labelled.whole == labels)
        bounds = [(lower_bound(values, labelled.groups, target.risk and target.risk * (1 - share)).low, True)]
        if unlabelled is not None:
            bounds.append((-unlabelled.most_differing(margin, target.risk and target.risk * share), False))
        if max(bounds)[0] < target.goal - ROUNDING:
            break
        best = Certificate(margin, *max(bounds))
    return best


def can_certify(groups: np.ndarray, target: Target) -> bool:
    """Whether these rows could certify a drop for exits that never changed a grade."""
    return target.drop is None or lower_bound(np.zeros(len(groups)), groups, target.risk).low >= target.goal - ROUNDING
