"""One grade for each judged pair."""

from collections.abc import Sequence

import numpy as np

from autorel.console import say
from autorel.data.grades import Scale
from autorel.data.ratings import median_ratings
from autorel.qrels.catalogue import Catalogue, query_of
from autorel.qrels.ratings import Ratings

UNJUDGED = -1


def find(pairs: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Each pair's index in the sorted array ``among``, or -1."""
    if not len(among):
        return np.full(len(pairs), -1)
    indices = np.minimum(np.searchsorted(among, pairs), len(among) - 1)
    return np.where(among[indices] == pairs, indices, -1)


class Judgements:
    """``pairs`` is sorted, and ``grades`` holds indices into the scale.

    ``rows`` has each pair's first row, counted through all the files that it was read from. ``by_model`` marks the
    pairs whose grade a model gave; by default, none.
    """

    def __init__(
        self, pairs: np.ndarray, grades: np.ndarray, rows: np.ndarray, by_model: np.ndarray | None = None
    ) -> None:
        self.pairs, self.grades, self.rows = pairs, grades, rows
        self.by_model = np.zeros(len(pairs), bool) if by_model is None else by_model

    @classmethod
    def read(
        cls, files: Sequence[Ratings], catalogue: Catalogue, scale: Scale, kept: Sequence[np.ndarray] | None = None
    ) -> "Judgements":
        """Read the graded rows, or only those in each file's mask ``kept``.

        A repeated pair takes the median of people's grades, or of a model's if no person graded it.
        """
        parts, rows_before = [np.zeros((4, 0), np.int64)], 0
        for index, file in enumerate(files):
            grades = file.encode(scale)
            graded = (grades >= 0) & (True if kept is None else kept[index][:, None])
            rows = np.nonzero(graded)[0]
            pairs = catalogue.pairs(file.source, rows)
            parts.append(np.stack([pairs, grades[graded], rows + rows_before, file.by_model[graded]]))
            rows_before += len(file.source)
        pairs, grades, rows, by_model = np.concatenate(parts, axis=1)
        counted, medians = median_ratings(pairs, grades, by_model > 0)
        starts = np.flatnonzero(np.diff(pairs[counted], prepend=-1))
        if overruled := len(np.unique(np.delete(pairs, counted))):
            say(f"{overruled:,} pairs have both people's grades and a model's, and take people's.")
        if disputed := np.count_nonzero(np.maximum.reduceat(grades[counted], starts) > grades[counted[starts]]):
            say(f"{disputed:,} pairs have several different grades, and each takes their median.")
        return cls(pairs[medians], grades[medians], np.minimum.reduceat(rows[counted], starts), by_model[medians] > 0)

    def __len__(self) -> int:
        return len(self.pairs)

    @property
    def queries(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(query_of(self.pairs)))

    def of(self, pairs: np.ndarray) -> np.ndarray:
        """Each pair's grade, or `UNJUDGED`."""
        return np.append(self.grades, UNJUDGED)[find(pairs, self.pairs)]

    def plus(self, pairs: np.ndarray, grades: np.ndarray) -> "Judgements":
        """A copy with a model's grades for some new ``pairs``, which must be sorted."""
        pairs, grades = pairs[grades >= 0], grades[grades >= 0]
        at = np.searchsorted(self.pairs, pairs)
        return Judgements(
            np.insert(self.pairs, at, pairs),
            np.insert(self.grades, at, grades),
            np.insert(self.rows, at, -1),
            np.insert(self.by_model, at, True),
        )
