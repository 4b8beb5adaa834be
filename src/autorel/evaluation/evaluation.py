"""A cascade measured on its test rows. Nothing here is fitted or chosen on them.

With few labels every row is a test row, and is answered by what was tuned on the other folds.
"""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import asdict

from autorel.data.pairs import short_titles
from autorel.data.scores import Scores
from autorel.errors import AutorelError
from autorel.evaluation import baseline, results
from autorel.evaluation.metrics import accuracy_by_slice, calibration_error, coverage_curve, quality, reliability
from autorel.routing.calibrators import PerClassIsotonic
from autorel.routing.combiners import Combiner, Remapped, Separate
from autorel.routing.known_curve import accuracy_by_known
from autorel.routing.nested import Fold, nested_interval, route_folds
from autorel.routing.policy import Policy
from autorel.routing.router import VOTE_NAME, Prediction, RouteState, Thresholds
from autorel.routing.skill import majority_accuracy
from autorel.stats import clustered_interval
from autorel.store.cascades import sample_of
from autorel.store.workdir import Workdir

MISTAKES = 12
RELIABILITY_BINS = 10
MIN_ROWS_IN_A_BIN = 10
BASELINE_ROWS = 100_000


class Evaluation:
    """The cascade's answers on its test rows, and the figures that come from them.

    ``by`` has columns to slice the accuracy by, each with a value for every test row.
    """

    def __init__(
        self,
        workdir: Workdir,
        learning_curve: results.LearningCurve | None = None,
        by: dict[str, list[str]] | None = None,
    ) -> None:
        self.by = by or {}
        self.workdir, self.cascade, self.learning_curve = workdir, workdir.cascade(), learning_curve
        self.held_out = workdir.held_out(self.cascade)
        self.rows, self._fold_of_row = self.cascade.test_rows(self.held_out)
        if not len(self.rows):
            raise AutorelError("There are no test rows to evaluate on. Mark some with split=test in the score table.")
        self.test = sample_of(self.rows, self.cascade.stages)
        self.calibration = sample_of(self.held_out.of_split("calibration").sample(BASELINE_ROWS), self.cascade.stages)
        self._folds = self.cascade.folds or [Fold(self.cascade.routing, self.cascade.alone)]
        others = [self.test[self._fold_of_row != number] for number in range(len(self.cascade.folds))]
        self._tuned_on = others or [self.calibration]
        self.state = self._route([fold.routing for fold in self._folds])
        self.cascade.credit_whole_model(self.state, self.test.probabilities)
        self.right = self.state.grade == self.test.labels
        self.answered_by = self.cascade.answered_by(self.state)

    def _route(self, policies: list[Policy]) -> RouteState:
        return route_folds(policies, self.test.probabilities, self._fold_of_row)

    def _by_itself(self, stage: int, combiners: list[Combiner]) -> Prediction:
        state = self._route([Policy(combiner, Thresholds.alone(stage), {}) for combiner in combiners])
        return Prediction(state.grade, state.confidence)

    @cached_property
    def alone(self) -> list[Prediction]:
        """Each stage's answers by itself, calibrated as in tuning if that is stored, or else as in the paper."""
        combiners: list[Combiner] = []
        for fold, rows in zip(self._folds, self._tuned_on, strict=True):
            combiner = fold.alone or fold.routing.combiner
            separate = isinstance(combiner, Separate | Remapped)
            combiners.append(
                combiner if separate else Separate.fit(rows.probabilities, rows.labels, PerClassIsotonic())
            )
        return [self._by_itself(stage, combiners) for stage in self.test.stages]

    @cached_property
    def _remapped(self) -> list[Combiner]:
        """For each fold, every stage remapped, whether or not the cascade does so."""
        return [Remapped.fit(rows.probabilities, rows.labels, rows.groups) for rows in self._tuned_on]

    def reliability(self, stage: int, grade: int) -> tuple[int, list[np.ndarray]]:
        """How many pairs a stage gives this grade, and its reliability curves before and after calibration."""
        probabilities, after, curves = self.test.probabilities[stage], self.alone[stage], []
        for answers in (Prediction(probabilities.argmax(1), probabilities.max(1)), after):
            rows = answers.grade == grade
            bins = reliability(answers.confidence[rows], self.test.labels[rows] == grade, RELIABILITY_BINS)
            curves.append(bins[:2, bins[2] >= MIN_ROWS_IN_A_BIN])
        return int((after.grade == grade).sum()), curves

    @cached_property
    def confusion(self) -> np.ndarray:
        """Counts, with a row for each of people's labels and a column for each of the cascade's grades."""
        size = len(self.cascade.grades)
        return np.bincount(self.test.labels * size + self.state.grade, minlength=size * size).reshape(size, size)

    @cached_property
    def metrics(self) -> results.Metrics:
        cascade, test = self.cascade, self.test
        papers = [baseline.paper_recipe(rows, cascade.target) for rows in self._tuned_on]
        known, curves, ablation = [], {"cascade": list[results.Point](), "paper": []}, {}
        if not cascade.folds:  # With few labels, these would show only noise.
            paper, known = papers[0], accuracy_by_known(cascade.routing, self.rows)
            curves["cascade"] = baseline.curve(cascade.routing, cascade.frontier, test)
            curves["paper"] = baseline.curve(paper.policy, paper.frontier, test)
            ablation = baseline.ablation(self.calibration, test, max(paper.cost, cascade.costs[0]))
        exits = {name: self.answered_by == name for name in [*cascade.names, VOTE_NAME]}
        return results.Metrics(
            rows=len(test.labels),
            queries=int(test.groups.max()) + 1,
            checked=True,
            cross_validated=bool(cascade.folds),
            generated=cascade.generated,
            grades=cascade.grades,
            majority_accuracy=majority_accuracy(test.labels),
            cascade=self._router(self.state, cascade.router, cascade.kind),
            known=known,
            never_given=self._never_given(),
            by={column: accuracy_by_slice(values, test, self.right) for column, values in self.by.items()},
            stages={name: self._stage(index) for index, name in enumerate(cascade.names)},
            best_stage=cascade.best_stage or cascade.names[self.calibration.best_stage],
            exits={name: self._exit(rows) for name, rows in exits.items() if rows.any()},
            paper=self._router(self._route([paper.policy for paper in papers])),
            curves=curves,
            ablation=ablation,
            coverage=coverage_curve(self.state.confidence, self.right),
            rater_agreement=self._rater_agreement(),
            previous=self._previous(),
            learning_curve=self.learning_curve,
        )

    def _never_given(self) -> dict[str, float]:
        """The grades that the cascade gives no test pair, each with the share of pairs that people gave it."""
        grades = zip(self.cascade.grades, self.confusion.sum(0), self.confusion.sum(1), strict=True)
        return {name: float(labelled / len(self.rows)) for name, given, labelled in grades if not given}

    def _router(self, state: RouteState, router: str | None = None, kind: str | None = None) -> results.RouterQuality:
        figures = asdict(quality(self.test.labels, state.grade, state.confidence, state.mean_cost(self.test.costs)))
        interval = nested_interval if self.cascade.folds else clustered_interval
        _, low, high = interval(state.grade == self.test.labels, self.test.groups)
        return results.RouterQuality(**figures, interval=(low, high), router=router, kind=kind)

    def _exit(self, rows: np.ndarray) -> results.Exit:
        return results.Exit(
            float(rows.mean()), float(self.right[rows].mean()), float(self.state.confidence[rows].mean())
        )

    def _stage(self, index: int) -> results.StageQuality:
        stage, probabilities = self.cascade.stages[index], self.test.probabilities[index]
        answers, remapped = self.alone[index], self.cascade.alone
        return results.StageQuality(
            **asdict(quality(self.test.labels, answers.grade, answers.confidence, stage.cost)),
            raw_accuracy=float(self.test.right[index].mean()),
            remapped=remapped is not None and index in remapped.regraded,
            raw_ece=calibration_error(probabilities.max(1), self.test.right[index]),
            recalibrated_accuracy=float((self._by_itself(index, self._remapped).grade == self.test.labels).mean()),
            share=float((self.answered_by == stage.name).mean()),
            reached=float(self.state.reached(index).mean()),
            pairs_per_second=stage.pairs_per_second,
            served=stage.engine and f"{stage.engine} {stage.precision}",
        )

    def _rater_agreement(self) -> results.RaterAgreement | None:
        table = self.held_out.table
        if "rater_pairs" not in table.column_names or not (pairs := table["rater_pairs"].to_numpy()).any():
            return None
        agreeing = table["agreeing_pairs"].to_numpy().sum()
        return results.RaterAgreement(float(agreeing / pairs.sum()), int((pairs > 0).sum()))

    def _previous(self) -> results.Previous | None:
        """The cascade that this one replaced, on the test pairs that the two have in common."""
        previous = self.workdir.previous_cascade()
        if previous is None or not previous.checked or previous.grades != self.cascade.grades:
            return None
        rows, state = previous.test_answers(self.workdir.held_out(previous))
        indices = {key: row for row, key in enumerate(_keys(rows))}
        theirs = np.array([indices.get(key, -1) for key in _keys(self.rows)])
        if not (common := theirs >= 0).any():
            return None
        before = state.grade[theirs[common]] == self.test.labels[common]
        return results.Previous(
            description=previous.description,
            rows=int(common.sum()),
            accuracy=float(before.mean()),
            accuracy_now=float(self.right[common].mean()),
            gain=results.Interval(*clustered_interval(1.0 * self.right[common] - before, self.test.groups[common])),
            cost=previous.price(state.mean_cost(previous.costs)),
        )

    @cached_property
    def predictions(self) -> pa.Table:
        scale, table = self.cascade.scale, self.rows.table
        return pa.table(
            {
                "query": table["query"],
                **({"title": short_titles(table)} if "title" in table.column_names else {}),
                "label": scale.decode(self.test.labels),
                "grade": scale.decode(self.state.grade),
                "confidence": self.state.confidence,
                "stage": pa.array(self.answered_by, pa.string()),
                "cost": self.state.cost(self.test.costs),
            }
        )

    @property
    def mistakes(self) -> list[dict[str, Any]]:
        wrong = np.flatnonzero(~self.right)
        return self.predictions.take(wrong[np.argsort(-self.state.confidence[wrong])[:MISTAKES]]).to_pylist()


def _keys(rows: Scores) -> list[tuple[object, ...]]:
    """Each pair's query, title and label. In a score table without titles, the row's index is its title."""
    titles = rows.table["title"].to_pylist() if "title" in rows.table.column_names else range(len(rows))
    return list(zip(rows.table["query"].to_pylist(), titles, rows.labels.tolist(), strict=True))
