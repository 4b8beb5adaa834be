"""Conversions from a column of another model's grades or scores to the probabilities that a stage gives.

They use no labels, and only keep the order of the answers; the cascade calibrates the result. A cascade stores each
one, so that a new table is converted like the one that it was tuned on.
"""

from collections.abc import Sequence
from typing import TypeAlias

import msgspec
import numpy as np
import pyarrow as pa

from autorel.data.grades import Scale
from autorel.errors import AutorelError
from autorel.tables.cells import texts, to_numbers

QUANTILES = 21
Cells: TypeAlias = pa.Array | pa.ChunkedArray


class GradeConversion(msgspec.Struct, tag="grade"):
    """Probabilities that peak at the cell's grade, and fall with the distance from it.

    ``grades`` are the grades as the column writes them, worst first. An empty cell gets ``empty``, the column's mean.
    """

    grades: list[str]
    empty: list[float]

    @classmethod
    def fit(cls, cells: Cells, calibration: np.ndarray, scale: Scale, source: str) -> "GradeConversion":
        """The column holds the scale's own grades, or else their numbers from 0. ``calibration`` is a row mask."""
        written = scale_of(texts(cells), [scale, numbered(len(scale))])
        conversion = cls(list(written.names), [np.nan] * len(scale))
        conversion.empty = _mean(conversion.probabilities(cells, source)[calibration], source)
        return conversion

    def probabilities(self, cells: Cells, source: str) -> np.ndarray:
        fix = "Correct it, empty the cell, or list all grades with grades=[…]."
        grades = Scale(tuple(self.grades)).encode(texts(cells), source, fix)[:, None]
        return np.where(grades < 0, self.empty, _falling(np.abs(np.arange(len(self.grades)) - grades)))


class ScoreConversion(msgspec.Struct, tag="score"):
    """Probabilities whose peak moves from the worst grade to the best as a score's rank rises.

    ``ranks`` has the rank of each of ``scores``, from -1 to 1. An empty cell gets ``empty``, the column's mean.
    """

    scores: list[float]
    ranks: list[float]
    empty: list[float]

    @classmethod
    def fit(cls, cells: Cells, calibration: np.ndarray, scale: Scale, source: str) -> "ScoreConversion":
        """Rank scores among the rows in the mask ``calibration``. Equal scores share their middle rank."""
        values = to_numbers(cells, source)[calibration]
        if not len(values := np.sort(values[np.isfinite(values)])):
            raise _no_values(source)
        scores = np.unique(np.quantile(values, np.linspace(0, 1, QUANTILES), method="nearest"))
        ranks = (np.searchsorted(values, scores, "left") + np.searchsorted(values, scores, "right")) / len(values) - 1
        conversion = cls(scores.tolist(), ranks.tolist(), [np.nan] * len(scale))
        conversion.empty = _mean(conversion.probabilities(cells, source)[calibration], source)
        return conversion

    def probabilities(self, cells: Cells, source: str) -> np.ndarray:
        values = to_numbers(cells, source)[:, None]
        distances = (np.linspace(-1, 1, len(self.empty)) - np.interp(values, self.scores, self.ranks)) ** 2
        return np.where(np.isnan(values), self.empty, _falling(distances))


Conversion = GradeConversion | ScoreConversion
"""``probabilities`` has shape (cells, grades). ``source`` names the column in errors."""


def numbered(grades: int) -> Scale:
    return Scale(tuple(map(str, range(grades))))


def scale_of(cells: Sequence[str], choices: Sequence[Scale]) -> Scale:
    """The first of the scales that hold most of these cells' values."""
    values = set(cells)
    return max(choices, key=lambda scale: sum(value in scale for value in values))


def _falling(distances: np.ndarray) -> np.ndarray:
    weights = np.exp(-distances)
    return weights / weights.sum(1, keepdims=True)


def _mean(probabilities: np.ndarray, source: str) -> list[float]:
    if np.isnan(probabilities).all():
        raise _no_values(source)
    return np.nanmean(probabilities, axis=0).tolist()


def _no_values(source: str) -> AutorelError:
    return AutorelError(f"{source} is empty in every calibration row. Fill it, or leave it out with stages=[…].")
