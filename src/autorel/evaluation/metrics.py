"""Figures that compare answers with people's labels."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from autorel.evaluation.results import Coverage, Quality, Slice
from autorel.routing.crossfit import Sample
from autorel.routing.skill import majority_accuracy
from autorel.stats import clustered_interval

BINS = 15
MIN_COVERED_ROWS = 30


def reliability(confidence: np.ndarray, right: np.ndarray, bins: int = BINS) -> np.ndarray:
    """For each bin of equal width that has rows: their mean confidence, their accuracy and their number."""
    indices = np.minimum(confidence * bins, bins - 1).astype(int)
    counts = np.bincount(indices)
    means = [np.bincount(indices, values)[counts > 0] / counts[counts > 0] for values in (confidence, right)]
    return np.stack([*means, counts[counts > 0]])


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    stated, actual, counts = reliability(confidence, right)
    return float(np.average(np.abs(stated - actual), weights=counts))


def quality(labels: np.ndarray, grades: np.ndarray, confidence: np.ndarray, cost: float) -> Quality:
    """Accuracy, macro-F1 over the grades that occur, plain and quadratic kappa, and expected calibration error."""
    from sklearn.metrics import cohen_kappa_score, f1_score

    right, macro_f1 = labels == grades, f1_score(labels, grades, average="macro")
    kappa = quadratic = 0.0  # They are undefined for one grade.
    if len(seen := np.union1d(labels, grades)) > 1:
        kappa = cohen_kappa_score(labels, grades)
        # A grade that does not occur still lies between its neighbours.
        quadratic = cohen_kappa_score(labels, grades, labels=np.arange(seen.max() + 1), weights="quadratic")
    ece = calibration_error(confidence, right)
    return Quality(cost, float(right.mean()), float(macro_f1), float(kappa), float(quadratic), ece)


def coverage_curve(confidence: np.ndarray, right: np.ndarray) -> list[Coverage]:
    """The share of pairs that each ``min_confidence`` keeps, and their accuracy."""
    points = []
    for percent in range(100):
        if (kept := confidence >= percent / 100).sum() >= min(MIN_COVERED_ROWS, len(right)):
            points.append(Coverage(percent / 100, float(kept.mean()), float(right[kept].mean())))
    return points


def accuracy_by_slice(values: Sequence[str], test: Sample, right: np.ndarray) -> list[Slice]:
    """The test rows grouped by ``values``, the largest group first."""
    rows_of = defaultdict(list)
    for row, value in enumerate(values):
        rows_of[value].append(row)
    result = []
    for value, rows in rows_of.items():
        queries, groups = np.unique(test.groups[rows], return_inverse=True)
        accuracy = clustered_interval(right[rows], groups)
        result.append(Slice(value, len(rows), len(queries), *accuracy, majority_accuracy(test.labels[rows])))
    return sorted(result, key=lambda each: (-each.pairs, each.value))
