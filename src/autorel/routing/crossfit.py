"""Cross-fitting: each calibration row is predicted by a combiner that was fitted without its query."""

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

    def scores(self, path: StagePath, rows: np.ndarray) -> list[np.ndarray]:
        return [self.probabilities[stage, rows] for stage in path if stage != VOTE]


class Predictions:
    """Each row's prediction after each path of stages, cached so that many rules can be tried quickly."""

    def __init__(self, sample: Sample, folds: list[tuple[Combiner, np.ndarray]]) -> None:
        self.sample, self.folds = sample, folds
        self._order = np.argsort(np.concatenate([rows for _, rows in folds]))
        self._cache: dict[StagePath, Prediction] = {}

    @classmethod
    def cross_fitted(cls, sample: Sample, fit: Callable[[Sample], Combiner]) -> "Predictions":
        folds = np.unique(sample.groups, return_inverse=True)[1] % FOLDS
        return cls(sample, [(fit(sample[folds != fold]), np.flatnonzero(folds == fold)) for fold in np.unique(folds)])

    @classmethod
    def of(cls, sample: Sample, combiner: Combiner) -> "Predictions":
        return cls(sample, [(combiner, np.arange(len(sample.labels)))])

    def _joined(self, parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(parts)[self._order]

    def after(self, path: StagePath) -> Prediction:
        if path not in self._cache:
            parts = [combiner.predict(path, self.sample.scores(path, rows)) for combiner, rows in self.folds]
            self._cache[path] = Prediction(
                self._joined([part.grade for part in parts]),
                self._joined([part.confidence for part in parts]),
                {more: self._joined([part.gains[more] for part in parts]) for more in parts[0].gains},
            )
        return self._cache[path]

    def distribution(self, path: StagePath) -> np.ndarray:
        return self._joined(
            [combiner.distribution(path, self.sample.scores(path, rows)) for combiner, rows in self.folds]
        )

    def route(self, rule: Rule) -> RouteState:
        return RouteState(rule, len(self.sample.labels)).run(lambda path, rows: self.after(path)[rows])

    def cost(self, rule: Rule) -> float:
        return self.route(rule).mean_cost(self.sample.costs)
