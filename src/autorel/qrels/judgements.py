"""One grade for each judged pair."""

from collections.abc import Sequence

import numpy as np

from autorel.console import say
from autorel.data.grades import Scale
from autorel.data.labels import merge_ratings
from autorel.qrels.catalogue import Catalogue, query_of
from autorel.qrels.ratings import Ratings

UNJUDGED = -1


def find(pairs: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each pair is ``among`` sorted ones, or -1."""
    if not len(among):
        return np.full(len(pairs), -1)
    places = np.minimum(np.searchsorted(among, pairs), len(among) - 1)
    return np.where(among[places] == pairs, places, -1)


class Judgements:
    """``pairs`` is sorted, and ``grades`` holds places on the scale.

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
        """The graded rows, or those of them that each file's mask has ``kept``.

        A repeated pair takes the median of people's grades, or of a model's if no person graded it.
        """
        parts, marks, before = [np.zeros((3, 0), np.int64)], [np.zeros(0, bool)], 0
        for index, ratings in enumerate(files):
            places = ratings.places(scale)
            graded = (places >= 0) & (True if kept is None else kept[index][:, None])
            rows = np.nonzero(graded)[0]
            parts.append(np.stack([catalogue.pairs(ratings.source, rows), places[graded], rows + before]))
            marks.append(ratings.by_model[graded])
            before += len(ratings.source)
        joined, by_model = np.concatenate(parts, axis=1), np.concatenate(marks)
        order = np.lexsort((by_model, joined[0]))  # A pair's first row is a person's, if it has one.
        (pairs, grades, rows), by_model = joined[:, order], by_model[order]
        first = np.diff(pairs, prepend=-1) != 0
        if not first.all():
            repeated = np.flatnonzero(~first | ~np.append(first[1:], True))
            firsts, medians, votes = merge_ratings(
                pairs[repeated].tolist(), grades[repeated, None], len(scale), by_model[repeated, None]
            )
            grades[repeated[firsts]] = medians
            if overruled := int((by_model[1:] & ~by_model[:-1] & ~first[1:]).sum()):
                say(f"{overruled:,} pairs have both people's grades and a model's, and take people's.")
            if torn := int(((votes > 0).sum(1) > 1).sum()):
                say(f"{torn:,} pairs have several different grades, and each takes their median.")
        return cls(pairs[first], grades[first], rows[first], by_model[first])

    def __len__(self) -> int:
        return len(self.pairs)

    @property
    def queries(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(query_of(self.pairs)))

    def of(self, pairs: np.ndarray) -> np.ndarray:
        return np.append(self.grades, UNJUDGED)[find(pairs, self.pairs)]

    def plus(self, pairs: np.ndarray, grades: np.ndarray) -> "Judgements":
        """With some further pairs, which are sorted, graded by a model, and come from no file."""
        pairs, grades = pairs[grades >= 0], grades[grades >= 0]
        at = np.searchsorted(self.pairs, pairs)
        return Judgements(
            np.insert(self.pairs, at, pairs),
            np.insert(self.grades, at, grades),
            np.insert(self.rows, at, -1),
            np.insert(self.by_model, at, True),
        )
