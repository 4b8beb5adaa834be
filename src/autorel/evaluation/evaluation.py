"""A cascade measured on its test rows. Nothing here is fitted or chosen on them."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from autorel.data.scores import Scores
from autorel.errors import AutorelError
from autorel.evaluation import baseline
from autorel.evaluation.metrics import calibration_error, coverage_curve, quality
from autorel.routing.calibrators import PerClassIsotonic
from autorel.routing.combiners import Separate
from autorel.routing.crossfit import Sample
from autorel.routing.logistic import log
from autorel.routing.router import VOTE_NAME, RouteState
from autorel.routing.skill import majority_accuracy
from autorel.stats import clustered_interval
from autorel.store.cascades import Cascade
from autorel.store.workdir import Workdir

MISTAKES = 12
BASELINE_ROWS = 100_000


def _sample(scores: Scores, cascade: Cascade) -> Sample:
    return Sample(scores.probabilities, scores.labels, scores.groups, cascade.costs)


class Evaluation:
    def __init__(self, workdir: Workdir, learning_curve: dict[str, Any] | None = None) -> None:
        self.workdir, self.cascade, self.learning_curve = workdir, workdir.cascade(), learning_curve
        self.held_out = workdir.held_out(self.cascade)
        self.rows = self.held_out.of_split("test")
        if not len(self.rows):
            raise AutorelError("There are no test rows to evaluate on. Mark some with split=test in the score table.")
        self.test = _sample(self.rows, self.cascade)
        self.calibration = _sample(self.held_out.of_split("calibration").sample(BASELINE_ROWS), self.cascade)
        self.walk = self.cascade.routing.route(self.test.probabilities)
        self.right = self.walk.grade == self.test.labels
        self.answered_by = self.cascade.answered_by(self.walk)

    @cached_property
    def stage_confidences(self) -> list[np.ndarray]:
        """Each stage's own calibrated confidence: by the cascade's calibrators, or the paper's if it fuses."""
        judge = self.cascade.routing.judge
        if not isinstance(judge, Separate):
            judge = Separate.fit(self.calibration.probabilities, self.calibration.labels, PerClassIsotonic())
        return [each.confidence(stage) for each, stage in zip(judge.calibrators, self.test.probabilities, strict=True)]

    def _figures(self, walk: RouteState) -> dict[str, Any]:
        test = self.test
        figures = quality(test.labels, walk.grade, walk.confidence, len(self.cascade.grades))
        interval = clustered_interval(walk.grade == test.labels, test.groups)
        return {**figures, "cost": float(walk.cost(test.costs).mean()), "interval": [interval.low, interval.high]}

    @cached_property
    def metrics(self) -> dict[str, Any]:
        cascade, test = self.cascade, self.test
        paper = baseline.paper_recipe(self.calibration, cascade.target)
        exits = {name: self.answered_by == name for name in [*cascade.names, VOTE_NAME]}
        return {
            "rows": len(test.labels),
            "queries": int(test.groups.max()) + 1,
            "generated": cascade.generated,
            "grades": cascade.grades,
            "majority_accuracy": majority_accuracy(test.labels),
            "cascade": {**self._figures(self.walk), "router": cascade.router, "kind": cascade.kind},
            "stages": {name: self._stage(index) for index, name in enumerate(cascade.names)},
            "best_stage": cascade.names[self.calibration.best_stage],
            "exits": {
                name: {
                    "share": float(rows.mean()),
                    "accuracy": float(self.right[rows].mean()),
                    "confidence": float(self.walk.confidence[rows].mean()),
                }
                for name, rows in exits.items()
                if rows.any()
            },
            "paper": self._figures(paper.policy.route(test.probabilities)),
            "curves": {
                "cascade": baseline.curve(cascade.routing, cascade.frontier, test),
                "paper": baseline.curve(paper.policy, paper.frontier, test),
            },
            "ablation": baseline.ablation(self.calibration, test, max(paper.cost, cascade.costs[0])),
            "coverage": coverage_curve(self.walk.confidence, self.right),
            "rater_agreement": self._rater_agreement(),
            "previous": self._previous(),
            "learning_curve": self.learning_curve,
        }

    def _stage(self, index: int) -> dict[str, Any]:
        member, probabilities, labels = self.cascade.stages[index], self.test.probabilities[index], self.test.labels
        return {
            **quality(labels, probabilities.argmax(1), self.stage_confidences[index], probabilities.shape[1]),
            "raw_ece": calibration_error(probabilities.max(1), self.test.right[index]),
            "recalibrated_accuracy": self._recalibrated_accuracy(index),
            "cost": member.cost,
            "share": float((self.answered_by == member.name).mean()),
            "reached": float(self.walk.reached(index).mean()),
            "pairs_per_second": member.pairs_per_second,
            "served": member.engine and f"{member.engine} {member.precision}",
        }

    def _recalibrated_accuracy(self, index: int) -> float:
        """With a weight and a bias for each grade, which can change the answer: a prompted model's are often off."""
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        if len(set(self.calibration.labels)) < 2:
            return float(self.test.right[index].mean())
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
        model.fit(log(self.calibration.probabilities[index]), self.calibration.labels)
        return float(model.score(log(self.test.probabilities[index]), self.test.labels))

    def _rater_agreement(self) -> dict[str, float] | None:
        table = self.held_out.table
        if "rater_pairs" not in table.column_names or not (pairs := table["rater_pairs"].to_numpy()).any():
            return None
        return {"share": float(table["agreeing_pairs"].to_numpy().sum() / pairs.sum()), "pairs": int((pairs > 0).sum())}

    def _previous(self) -> dict[str, Any] | None:
        """The cascade that this one replaced, on the test pairs that the two have in common."""
        previous = self.workdir.previous_cascade()
        if previous is None or previous.grades != self.cascade.grades:
            return None
        rows = self.workdir.held_out(previous).of_split("test")
        walk, places = previous.routing.route(rows.probabilities), {key: row for row, key in enumerate(_keys(rows))}
        theirs = np.array([places.get(key, -1) for key in _keys(self.rows)])
        if not (common := theirs >= 0).any():
            return None
        before = walk.grade[theirs[common]] == self.test.labels[common]
        return {
            "description": previous.description,
            "rows": int(common.sum()),
            "accuracy": float(before.mean()),
            "accuracy_now": float(self.right[common].mean()),
            "gain": clustered_interval(1.0 * self.right[common] - before, self.test.groups[common])._asdict(),
            "cost": previous.price(float(walk.cost(previous.costs).mean())),
        }

    @cached_property
    def predictions(self) -> pa.Table:
        scale, table = self.cascade.scale, self.rows.table
        return pa.table(
            {
                **{name: table[name] for name in ("query", "title") if name in table.column_names},
                "label": scale.decode(self.test.labels),
                "grade": scale.decode(self.walk.grade),
                "confidence": self.walk.confidence,
                "stage": pa.array(self.answered_by, pa.string()),
                "cost": self.walk.cost(self.test.costs),
            }
        )

    @property
    def mistakes(self) -> list[dict[str, Any]]:
        wrong = np.flatnonzero(~self.right)
        return self.predictions.take(wrong[np.argsort(-self.walk.confidence[wrong])[:MISTAKES]]).to_pylist()


def _keys(rows: Scores) -> list[tuple[object, ...]]:
    """A pair's texts. A score table may have no titles, and then the row's place stands in."""
    titles = rows.table["title"].to_pylist() if "title" in rows.table.column_names else range(len(rows))
    return list(zip(rows.table["query"].to_pylist(), titles, rows.labels.tolist(), strict=True))
