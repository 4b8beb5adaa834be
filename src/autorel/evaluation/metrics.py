"""Figures that compare answers with people's labels."""

import numpy as np

BINS = 15


def confusion(labels: np.ndarray, grades: np.ndarray, size: int) -> np.ndarray:
    """Counts, with people's labels down and the answers across."""
    return np.bincount(labels * size + grades, minlength=size * size).reshape(size, size)


def reliability(confidence: np.ndarray, right: np.ndarray, bins: int = BINS) -> np.ndarray:
    """For each bin of equal width that has rows: their mean confidence, their accuracy and their number."""
    place = np.minimum(confidence * bins, bins - 1).astype(int)
    counts = np.bincount(place)
    means = [np.bincount(place, values)[counts > 0] / counts[counts > 0] for values in (confidence, right)]
    return np.stack([*means, counts[counts > 0]])


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    stated, actual, counts = reliability(confidence, right)
    return float(np.average(np.abs(stated - actual), weights=counts))


def quality(labels: np.ndarray, grades: np.ndarray, confidence: np.ndarray, size: int) -> dict[str, float]:
    """Accuracy, macro-F1 over the grades that occur, Cohen's kappa and expected calibration error."""
    shares = confusion(labels, grades, size) / len(labels)
    truth, answers, accuracy = shares.sum(1), shares.sum(0), float((labels == grades).mean())
    occurs, chance = truth + answers > 0, float(truth @ answers)
    return {
        "accuracy": accuracy,
        "macro_f1": float((2 * shares.diagonal()[occurs] / (truth + answers)[occurs]).mean()),
        "kappa": (accuracy - chance) / (1 - chance) if chance < 1 else 0.0,
        "ece": calibration_error(confidence, labels == grades),
    }


def coverage_curve(confidence: np.ndarray, right: np.ndarray) -> list[dict[str, float]]:
    """What each ``min_confidence`` keeps, and how accurate that part is."""
    points = []
    for least in np.arange(0, 100) / 100:
        if (kept := confidence >= least).sum() >= min(30, len(right)):
            points.append({"min_confidence": least, "coverage": kept.mean(), "accuracy": right[kept].mean()})
    return [{key: float(value) for key, value in point.items()} for point in points]
