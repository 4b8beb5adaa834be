"""Remapping: a stage's probabilities become a calibrated distribution over people's grades."""

import msgspec
import numpy as np

from autorel.routing.regression import MIN_PROBABILITY, GradeRegression

MAX_ROWS = 10_000
RESAMPLES = 200
CLEAR_LOSS = 1.645
"""The standard errors by which kappa falls by chance one time in twenty."""
MAX_CLUSTERS = 1000
"""Beyond this many queries, several are resampled together, which bounds the memory."""
SLOPE_SCALE = 5.0
"""Enlarges the features that follow a stage's answer, so that the penalty falls mainly on each grade's bias."""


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
        return cls(GradeRegression.averaging(1, features, context).refitted(features, context, truth, groups[rows]))

    def distribution(self, probabilities: np.ndarray) -> np.ndarray:
        return self.regression.predict(*_inputs(probabilities))


def _inputs(probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The regression's features and context. With a grade's position on the scale, it can shift all grades at once."""
    ones, position = np.ones_like(probabilities), np.linspace(-1, 1, probabilities.shape[1])
    expected = (probabilities * position).sum(1, keepdims=True)
    slopes = SLOPE_SCALE * np.dstack([probabilities, position * expected])
    biases = [ones, ones * position, ones * position**2]
    return np.dstack([np.log(probabilities + MIN_PROBABILITY), slopes, *biases]), ones[:, :1]


def remap_helps(labels: np.ndarray, own: np.ndarray, remapped: np.ndarray, groups: np.ndarray) -> bool:
    """Whether cross-validated ``remapped`` grades beat a stage's ``own`` in accuracy, with no clear loss of kappa.

    A loss is clear when it is significant at 5%, one-sided, over resampled queries.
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

    loss = kappas(own) - kappas(remapped)
    return bool((remapped == labels).sum() > (own == labels).sum() and loss.mean() <= CLEAR_LOSS * loss.std())
