"""The stages' probabilities for a pair, updated by the known grades of its query."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from autorel.routing.evidence import CONTEXTS
from autorel.routing.logistic import sigmoid
from autorel.routing.network import Network
from autorel.routing.regression import MIN_PROBABILITY, GradeRegression
from autorel.routing.router import Prediction, StagePath


class Gains(msgspec.Struct):
    """Predicts the accuracy that each sequence of further stages in ``onward`` would add to an updated distribution."""

    onward: list[StagePath]
    offsets: np.ndarray
    network: Network

    def predict(self, features: np.ndarray) -> dict[StagePath, np.ndarray]:
        return dict(zip(self.onward, sigmoid(self.offsets + self.network(features)).round(7).T, strict=True))


class KnownUpdate(msgspec.Struct, omit_defaults=True):
    """Combines the probabilities of some ``stages`` with the evidence of known grades.

    It takes the stages' own probabilities, since calibration on new queries makes a stage too unsure of its training
    queries.
    """

    stages: StagePath
    regression: GradeRegression
    gains: Gains | None = None

    def distribution(
        self, probabilities: Sequence[np.ndarray], evidence: np.ndarray, trained: np.ndarray | None = None
    ) -> np.ndarray:
        """A calibrated (pairs, grades) distribution. ``trained`` marks the pairs of the stages' training queries."""
        features, context = regression_inputs(probabilities, evidence)
        result = self.regression.predict(features, context)
        if trained is not None and trained.any():
            result[trained] = self._halved().predict(features[trained], context[trained])
        return result

    def _halved(self) -> GradeRegression:
        """Half of the update, in log-odds. The stages learnt these queries' grades, which would else count twice."""
        shared = self.regression.shared / 2
        shared[0, : len(self.stages)] += 0.5 / len(self.stages)
        return GradeRegression(shared, self.regression.by_grade / 2)


class KnownModel(msgspec.Struct, omit_defaults=True):
    """The weights of the similarities, and an update for each set of stages that can have scored a pair.

    There are no ``updates`` if known grades did not help on the calibration rows. With a ``reference`` stage, the
    evidence needs that stage's probabilities for the known pairs too. A cascade stores such a model as
    ``with_reference``, beside one that serves the queries whose known pairs lack them.
    """

    kernel: np.ndarray
    updates: list[KnownUpdate]
    reference: int | None = None
    with_reference: "KnownModel | None" = None


class Evidence(NamedTuple):
    """What known grades say about a batch of pairs.

    ``features`` has each pair's `KnownQuery.evidence`, or NaN if its query has no known grade. ``trained`` marks the
    pairs whose query the stages were trained on. The evidence in ``better`` replaces this for the pairs that it covers.
    """

    model: KnownModel
    features: np.ndarray
    trained: np.ndarray
    better: "Evidence | None" = None

    def predict(
        self, stages: StagePath, probabilities: Sequence[np.ndarray], rows: np.ndarray
    ) -> tuple[Prediction, np.ndarray]:
        """The prediction and the distribution for some rows, from their ``probabilities`` by these stages."""
        update, features = next(each for each in self.model.updates if each.stages == stages), self.features[rows]
        distribution = update.distribution(probabilities, features, self.trained[rows])
        gains = update.gains.predict(gain_features(probabilities, features, distribution)) if update.gains else {}
        if self.better and (covered := ~np.isnan(self.better.features[rows, 0, 0])).any():
            scores = [stage[covered] for stage in probabilities]
            better, distribution[covered] = self.better.predict(stages, scores, rows[covered])
            for more, gain in better.gains.items():
                gains[more][covered] = gain
        return Prediction(distribution.argmax(1), distribution.max(1), gains), distribution


def regression_inputs(probabilities: Sequence[np.ndarray], evidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The features and the context of a `GradeRegression`. The stages' logarithms come first."""
    ones, logs = np.ones_like(probabilities[0]), [np.log(stage + MIN_PROBABILITY) for stage in probabilities]
    features = np.dstack([*logs, *probabilities, ones, evidence[..., :-CONTEXTS]])
    return features, np.column_stack([ones[:, 0], evidence[:, 0, -CONTEXTS:]])


def gain_features(probabilities: Sequence[np.ndarray], evidence: np.ndarray, distribution: np.ndarray) -> np.ndarray:
    second, first = np.sort(distribution, axis=1)[:, -2:].T
    margins = np.log(first - second + 0.05), np.log(second + MIN_PROBABILITY)
    return np.column_stack([*probabilities, distribution, first, *margins, evidence[:, 0, -CONTEXTS:]])
