"""Cross-fitting: each calibration row is predicted by a combiner that was fitted without its query."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from autorel.routing.combiners import Combiner, OwnGrades, Remapped, Separate
from autorel.routing.logistic import log
from autorel.routing.remap import remap_helps
from autorel.routing.router import VOTE, Prediction, RouteState, Rule, StagePath
from autorel.stats import clustered_mean

FOLDS = 4


@dataclass(frozen=True)
class Sample:
    """Calibration rows: probabilities of shape (stages, rows, grades), labels, query numbers and stage costs.

    The stages in ``score_only`` give a raw score, so they have no grade of their own and are always remapped.
    """

    probabilities: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    costs: np.ndarray
    score_only: StagePath = ()

    def __getitem__(self, rows: np.ndarray) -> "Sample":
        return replace(
            self, probabilities=self.probabilities[:, rows], labels=self.labels[rows], groups=self.groups[rows]
        )

    @property
    def stages(self) -> StagePath:
        return tuple(range(len(self.costs)))

    @cached_property
    def right(self) -> np.ndarray:
        """Whether each stage's own grade is right on each row."""
        return self.probabilities.argmax(2) == self.labels

    @property
    def best_stage(self) -> int:
        """The best stage by its own grades. ``Tuner.best_stage`` also allows for remapping."""
        return self.most_accurate(self.right)

    def most_accurate(self, right: np.ndarray) -> int:
        """The stage that is ``right``, of shape (stages, rows), most often, and the cheapest of those."""
        return int(np.lexsort((self.costs, -right.sum(1)))[0])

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

    def log_likelihoods(self, path: StagePath) -> np.ndarray:
        """The log-probability of each row's label."""
        return log(self.distribution(path)[np.arange(len(self.sample.labels)), self.sample.labels])

    def route(self, rule: Rule) -> RouteState:
        return RouteState(rule, len(self.sample.labels)).run(lambda path, rows: self.after(path)[rows])

    def cost(self, rule: Rule) -> float:
        return self.route(rule).mean_cost(self.sample.costs)


class Fits:
    """One kind of combiner, fitted on demand: in folds to measure rules, and on all rows to be served.

    For each set of stages in ``remapped``, the folds decide whether the combiner's grade is better than the most
    accurate of those stages' own. The folds' combiners and the served one all follow that decision.
    """

    def __init__(self, sample: Sample, fit: Callable[[Sample], Combiner], remapped: Sequence[StagePath] = ()) -> None:
        self.sample, self._fit, self._remapped = sample, fit, remapped

    @cached_property
    def _all_remapped(self) -> Predictions:
        return Predictions.cross_fitted(self.sample, self._fit)

    @cached_property
    def own_grades(self) -> OwnGrades:
        sample, own = self.sample, {}
        for path in self._remapped:
            if graders := [stage for stage in path if stage not in sample.score_only]:
                stage = max(graders, key=lambda stage: sample.right[stage].sum())
                remapped = self._all_remapped.distribution(path).argmax(1)
                if not remap_helps(sample.labels, sample.probabilities[stage].argmax(1), remapped, sample.groups):
                    own[path] = stage
        return own

    def _as_served(self, combiner: Combiner) -> Combiner:
        if not self._remapped or isinstance(combiner, Separate):
            return combiner
        return combiner.keeping(self.own_grades)

    @cached_property
    def held_out(self) -> Predictions:
        return Predictions(self.sample, [(self._as_served(each), rows) for each, rows in self._all_remapped.folds])

    @cached_property
    def combiner(self) -> Combiner:
        return self._as_served(self._fit(self.sample))

    @cached_property
    def served(self) -> Predictions:
        return Predictions.of(self.sample, self.combiner)


def remapped_fits(sample: Sample) -> Fits:
    """Each stage remapped by itself.

    A few large queries can teach a bias towards one grade that does not hold for other queries. So a stage that keeps
    its own grade gets such biases only if they raise the cross-validated likelihood by a standard error.
    """

    def fit(rows: Sample, no_biases: StagePath = ()) -> Remapped:
        return Remapped.fit(rows.probabilities, rows.labels, rows.groups, no_biases)

    full = Fits(sample, fit, [(stage,) for stage in sample.stages])
    simple = Fits(sample, lambda rows: fit(rows, sample.stages))
    no_biases = []
    for path, stage in full.own_grades.items():
        gains = full.held_out.log_likelihoods(path) - simple.held_out.log_likelihoods(path)
        gain, error = clustered_mean(gains, sample.groups)
        if gain <= error:
            no_biases.append(stage)
    if not no_biases:
        return full
    return Fits(sample, lambda rows: fit(rows, tuple(no_biases)).keeping(full.own_grades))
