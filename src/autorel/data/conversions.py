"""Conversions from a column of another model's grades or scores to the probabilities that a stage gives.

They use no labels, and only keep the order of the answers; the cascade calibrates the result. A cascade stores each
one, so that a new table is converted like the one that it was tuned on.
"""

import re
from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa

from autorel.data.grades import Scale
from autorel.errors import AutorelError
from autorel.tables.cells import texts, to_numbers

QUANTILES = 21
NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
type Cells = pa.Array | pa.ChunkedArray


class GradeConversion(msgspec.Struct, tag="grade"):
    """Probabilities that peak at the cell's grade, and fall with the distance from it.

    ``grades`` are the grades as the column writes them, worst first.
    """

    grades: list[str]

    @classmethod
    def fit(cls, cells: Cells, scale: Scale, source: str) -> "GradeConversion":
        """The column holds the scale's own grades, or else their numbers from 0."""
        return cls(list(scale_of(texts(cells), [scale, Scale.numbered(len(scale))]).names))

    def probabilities(self, cells: Cells, source: str, whole_column: bool = True) -> np.ndarray:
        where = source if whole_column else lambda row: source
        grades = Scale(tuple(self.grades)).encode(texts(cells), where, "Correct it, or empty the cell.")[:, None]
        return np.where(grades < 0, np.nan, _falling(np.abs(np.arange(len(self.grades)) - grades)))


class ScoreConversion(msgspec.Struct, tag="score"):
    """Probabilities of ``size`` grades, whose peak moves from the worst to the best as a score's rank rises.

    ``ranks`` has the rank of each of ``scores``, from -1 to 1.
    """

    scores: list[float]
    ranks: list[float]
    size: int

    @classmethod
    def fit(cls, cells: Cells, scale: Scale, source: str) -> "ScoreConversion":
        """Equal scores share their middle rank."""
        values = to_numbers(cells, source)
        if not len(values := np.sort(values[np.isfinite(values)])):
            raise AutorelError(f"{source} is empty in every calibration row. Fill it, or leave it out with stages=[…].")
        scores = np.unique(np.quantile(values, np.linspace(0, 1, QUANTILES), method="nearest"))
        ranks = (np.searchsorted(values, scores, "left") + np.searchsorted(values, scores, "right")) / len(values) - 1
        return cls(scores.tolist(), ranks.tolist(), len(scale))

    def probabilities(self, cells: Cells, source: str, whole_column: bool = True) -> np.ndarray:
        ranks = np.interp(values := to_numbers(cells, source)[:, None], self.scores, self.ranks)
        return np.where(np.isnan(values), np.nan, _falling((np.linspace(-1, 1, self.size) - ranks) ** 2))


Conversion = GradeConversion | ScoreConversion
"""``probabilities`` has shape (cells, grades), with NaN for an empty cell.

``source`` names the column in errors, which also give the row if the cells are the ``whole_column``.
"""


def fit_conversion(cells: Cells, scale: Scale, source: str) -> Conversion:
    """A column holds scores if it has numbers that are no grades, and otherwise grades."""
    grades = GradeConversion.fit(cells, scale, source)
    written = Scale(tuple(grades.grades))
    others = {text for text in set(texts(cells)) if text.strip() and text not in written}
    return ScoreConversion.fit(cells, scale, source) if any(map(NUMBER.fullmatch, others)) else grades


def scale_of(cells: Sequence[str], choices: Sequence[Scale]) -> Scale:
    """The scale that holds the most of these cells' values; the first one on a tie."""
    values = set(cells)
    return max(choices, key=lambda scale: sum(value in scale for value in values))


def _falling(distances: np.ndarray) -> np.ndarray:
    """The softmax of minus the distances."""
    weights = np.exp(-distances)
    return weights / weights.sum(1, keepdims=True)
