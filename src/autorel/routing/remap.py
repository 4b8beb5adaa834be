"""Remapping: a stage's probabilities become a calibrated distribution over people's grades."""

import msgspec
import numpy as np

from autorel.routing.regression import GRADE_L2, MIN_PROBABILITY, GradeRegression
from autorel.stats import clustered_mean

MAX_ROWS = 10_000
RESAMPLES = 200
CLEAR_LOSS = 1.645
"""The standard errors by which kappa falls by chance one time in twenty."""
MAX_CLUSTERS = 1000
"""Beyond this many queries, several are resampled together, which bounds the memory."""
SLOPE_SCALE = 5.0
"""Scales up the features that depend on the stage's answer, so that the L2 penalty mainly restrains the biases."""
SCARCE_QUERIES = 50
SCARCE_GRADE_L2 = np.array([100, 100, 100, 10, 100, 100])
"""Under ``SCARCE_QUERIES``, the penalty on each feature's weights for single grades. The plain bias has the least."""
CLEAR_BIAS = 2.0
"""The standard errors by which a stage's mean grade must differ from people's, to count as biased."""


class Remap(msgspec.Struct):
    """Maps one stage's (pairs, grades) probabilities onto people's grades."""

    regression: GradeRegression

    @classmethod
    def fit(cls, probabilities: np.ndarray, labels: np.ndarray, groups: np.ndarray, biases: bool = True) -> "Remap":
        """``groups`` numbers the queries. The fewer there are, the less the stage's probabilities are changed.

        Without ``biases``, only the log-probabilities get weights, much as in temperature scaling.
        """
        rows = np.random.default_rng(0).permutation(len(labels))[:MAX_ROWS]
        (features, context), truth = _inputs(probabilities[rows]), np.eye(probabilities.shape[1])[labels[rows]]
        if not biases:
            features[..., 1:] = 0
        start, l2 = GradeRegression.averaging(1, features, context), SCARCE_GRADE_L2 if _is_scarce(groups) else GRADE_L2
        return cls(start.refitted(features, context, truth, groups[rows], l2))

    def distribution(self, probabilities: np.ndarray) -> np.ndarray:
        return self.regression.predict(*_inputs(probabilities))


def _is_scarce(groups: np.ndarray) -> bool:
    return len(np.unique(groups)) < SCARCE_QUERIES


def _inputs(probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The regression's features and context. With a grade's position on the scale, it can shift all grades at once."""
    ones, position = np.ones_like(probabilities), np.linspace(-1, 1, probabilities.shape[1])
    expected = (probabilities * position).sum(1, keepdims=True)
    slopes = SLOPE_SCALE * np.dstack([probabilities, position * expected])
    biases = [ones, ones * position, ones * position**2]
    return np.dstack([np.log(probabilities + MIN_PROBABILITY), slopes, *biases]), ones[:, :1]


def remap_helps(labels: np.ndarray, own: np.ndarray, remapped: np.ndarray, groups: np.ndarray) -> bool:
    """Whether cross-validated ``remapped`` grades beat a stage's ``own`` in accuracy, with no clear loss of kappa.

    A loss is clear when it is significant at 5%, one-sided, over resampled queries. On scarce queries,
    cross-validation often misses a real gain, so a stage that is clearly biased is remapped unless that clearly loses
    accuracy.
    """
    size, clusters = 1 + max(labels.max(), own.max(), remapped.max()), groups % MAX_CLUSTERS
    weights = np.random.default_rng(0).exponential(size=(RESAMPLES, MAX_CLUSTERS))

    def shares(values: np.ndarray) -> np.ndarray:
        """Each value's share of the rows, in each resample."""
        counts = weights @ np.bincount(clusters * size + values, minlength=MAX_CLUSTERS * size).reshape(-1, size)
        return counts / counts.sum(1, keepdims=True)

    def kappas(grades: np.ndarray) -> np.ndarray:
        agreement, chance = shares(grades != labels)[:, 0], (shares(labels) * shares(grades)).sum(1)
        return (agreement - chance) / np.maximum(1 - chance, 1e-9)

    gain, error = clustered_mean(1.0 * (remapped == labels) - (own == labels), groups)
    bias, bias_error = clustered_mean(1.0 * own - labels, groups)
    if _is_scarce(groups) and abs(bias) > CLEAR_BIAS * bias_error:
        return gain >= -CLEAR_LOSS * error
    loss = kappas(own) - kappas(remapped)
    return bool(gain > 0 and loss.mean() <= CLEAR_LOSS * loss.std())
