"""Calibrators: from a stage's probabilities to the chance that its top grade is right.

Fitting imports scikit-learn or SciPy; applying needs only NumPy.
"""

from abc import ABC, abstractmethod
from typing import Self

import numpy as np

from autorel.routing.logistic import fit_line, log, logit, sigmoid, softmax

Curve = list[list[float]]


class Calibrator(ABC):
    """The interface. Attributes must be plain JSON values, since ``cascade.json`` stores them."""

    @abstractmethod
    def fit(self, probabilities: np.ndarray, labels: np.ndarray) -> Self:
        """Learn from held-out rows.

        Parameters
        ----------
        probabilities : float64 array of shape (rows, grades), worst grade first
        labels : integer array of shape (rows,), from 0 to grades − 1
        """

    @abstractmethod
    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """The chance, of shape (rows,), that each row's most probable grade is its label."""


class Uncalibrated(Calibrator):
    def fit(self, probabilities: np.ndarray, labels: np.ndarray) -> Self:
        return self

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.max(1)


def _isotonic_curve(probabilities: np.ndarray, labels: np.ndarray) -> Curve:
    from sklearn.isotonic import IsotonicRegression

    model = IsotonicRegression(y_min=0, y_max=1, out_of_bounds="clip")
    model.fit(probabilities.max(1), (probabilities.argmax(1) == labels).astype(np.float64))
    return [model.X_thresholds_.tolist(), model.y_thresholds_.tolist()]


class Isotonic(Calibrator):
    """Isotonic regression on the top probability."""

    def fit(self, probabilities: np.ndarray, labels: np.ndarray) -> Self:
        self.curve_ = _isotonic_curve(probabilities, labels)
        return self

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        return np.interp(probabilities.max(1), self.curve_[0], self.curve_[1])


class PerClassIsotonic(Calibrator):
    """Isotonic regression for each predicted grade, as in the paper.

    A grade predicted for fewer than ``min_rows`` rows takes the function fitted on all rows.
    """

    def __init__(self, min_rows: int = 30) -> None:
        self.min_rows = int(min_rows)

    def fit(self, probabilities: np.ndarray, labels: np.ndarray) -> Self:
        predicted = probabilities.argmax(1)
        self.counts_ = np.bincount(predicted, minlength=probabilities.shape[1]).tolist()
        self.curves_ = []
        for grade, count in enumerate(self.counts_):
            rows = predicted == grade if count >= max(self.min_rows, 1) else slice(None)
            self.curves_.append(_isotonic_curve(probabilities[rows], labels[rows]))
        return self

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        predicted, confidence = probabilities.argmax(1), probabilities.max(1)
        for grade, (inputs, outputs) in enumerate(self.curves_):
            rows = predicted == grade
            confidence[rows] = np.interp(confidence[rows], inputs, outputs)
        return confidence


class Temperature(Calibrator):
    """Temperature scaling: the log-probabilities are divided by one number, fitted by maximum likelihood."""

    def fit(self, probabilities: np.ndarray, labels: np.ndarray) -> Self:
        from scipy.optimize import minimize_scalar

        logs, rows = log(probabilities), np.arange(len(labels))
        best = minimize_scalar(
            lambda power: -log(softmax(logs / np.exp(power))[rows, labels]).mean(), bounds=(-4, 4), method="bounded"
        )
        self.temperature_ = float(np.exp(best.x))
        return self

    def distribution(self, probabilities: np.ndarray) -> np.ndarray:
        return softmax(log(probabilities) / self.temperature_)

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        return self.distribution(probabilities).max(1)


class Platt(Calibrator):
    """Platt scaling: a logistic function of the top probability's log-odds."""

    def fit(self, probabilities: np.ndarray, labels: np.ndarray) -> Self:
        self.slope_, self.intercept_ = fit_line(probabilities.max(1), probabilities.argmax(1) == labels)
        return self

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        return sigmoid(self.slope_ * logit(probabilities.max(1)) + self.intercept_)
