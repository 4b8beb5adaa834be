"""Each calibration row as seen by a judge that was fitted without its query."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autorel.routing.combiners import Combiner
from autorel.routing.router import VOTE, Prediction, RouteState, Rule, StagePath

FOLDS = 4


@dataclass(frozen=True)
class Sample:
    """Calibration rows: probabilities of shape (stages, rows, grades), labels, query numbers and stage costs."""

    probabilities: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    costs: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Sample":
        return Sample(self.probabilities[:, rows], self.labels[rows], self.groups[rows], self.costs)

    @property
    def stages(self) -> StagePath:
        return tuple(range(len(self.costs)))

    @cached_property
    def right(self) -> np.ndarray:
        """Whether each stage alone is right on each row."""
        return self.probabilities.argmax(2) == self.labels

    @property
    def best_stage(self) -> int:
        """The most accurate stage, and the cheapest of those."""
        return int(np.lexsort((self.costs, -self.right.sum(1)))[0])

    def scores(self, seen: StagePath, rows: np.ndarray) -> list[np.ndarray]:
        return [self.probabilities[stage, rows] for stage in seen if stage != VOTE]


class Predictions:
    """Every row's view after each set of stages, kept so that many rules can be tried quickly."""

    def __init__(self, sample: Sample, judges: list[tuple[Combiner, np.ndarray]]) -> None:
        self.sample, self.judges = sample, judges
        self._order = np.argsort(np.concatenate([rows for _, rows in judges]))
        self._views: dict[StagePath, Prediction] = {}

    @classmethod
    def cross_fitted(cls, sample: Sample, fit: Callable[[Sample], Combiner]) -> "Predictions":
        folds = np.unique(sample.groups, return_inverse=True)[1] % FOLDS
        return cls(sample, [(fit(sample[folds != fold]), np.flatnonzero(folds == fold)) for fold in np.unique(folds)])

    @classmethod
    def of(cls, sample: Sample, judge: Combiner) -> "Predictions":
        return cls(sample, [(judge, np.arange(len(sample.labels)))])

    def _joined(self, parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(parts)[self._order]

    def after(self, seen: StagePath) -> Prediction:
        if seen not in self._views:
            parts = [judge.view(seen, self.sample.scores(seen, rows)) for judge, rows in self.judges]
            self._views[seen] = Prediction(
                self._joined([part.grade for part in parts]),
                self._joined([part.confidence for part in parts]),
                {more: self._joined([part.gains[more] for part in parts]) for more in parts[0].gains},
            )
        return self._views[seen]

    def distribution(self, seen: StagePath) -> np.ndarray:
        return self._joined([judge.distribution(seen, self.sample.scores(seen, rows)) for judge, rows in self.judges])

    def walk(self, rule: Rule) -> RouteState:
        return RouteState(rule, len(self.sample.labels)).run(lambda seen, rows: self.after(seen)[rows])

    def cost(self, rule: Rule) -> float:
        return float(self.walk(rule).cost(self.sample.costs).mean())
