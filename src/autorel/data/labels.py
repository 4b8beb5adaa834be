"""People's grades, read from files and merged to one label a pair."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.console import say
from autorel.data.cells import texts
from autorel.data.columns import Columns, find_column
from autorel.data.grades import Scale, infer_scale, parse_label
from autorel.data.splits import SPLITS, assign_splits
from autorel.errors import AutorelError


@dataclass(frozen=True)
class Labelled:
    """Labelled pairs.

    ``table`` has ``query``, ``title``, ``label`` (0 to K−1), ``split``, and for each pair ``rater_pairs``
    (how many pairs of ratings it has) and ``agreeing_pairs`` (how many of those are equal).
    """

    table: pa.Table
    scale: Scale
    generated: bool = False

    def rows(self, *splits: str) -> pa.Table:
        return self.table.filter(pc.is_in(self.table["split"], pa.array(splits)))

    def places(self, split: str) -> np.ndarray:
        """The row numbers of a split, for where a copy of its text would be too large."""
        return np.flatnonzero(pc.equal(self.table["split"], split))

    def splits_of(self, queries: list[str]) -> np.ndarray:
        """The split of further queries: the one that they have here, or else that of their hash."""
        stated = [*self.table["split"].to_pylist(), *[""] * len(queries)]
        return assign_splits([*self.table["query"].to_pylist(), *queries], stated, carve=False)[len(self.table) :]


def read_ratings(
    table: pa.Table, columns: Columns, scale: Scale | None, ignore: Sequence[str], source: str
) -> tuple[np.ndarray, Scale]:
    """A (rows, label columns) array of places on the scale, -1 where a rating is empty or ignored."""
    ignored = {parse_label(label) for label in ignore}
    ratings, left_out = [], Counter[str]()
    for name in columns.names("label"):
        labels = texts(find_column(table, name))
        dropped = {label for label in set(labels) if parse_label(label) in ignored}
        left_out.update(label.strip() for label in labels if label in dropped)
        ratings.append(["" if label in dropped else label for label in labels])
    for label, count in left_out.items():
        say(f"Left out {count:,} ratings of {label!r}.")
    scale = scale or infer_scale([label for labels in ratings for label in labels], source)
    return np.column_stack([scale.encode(labels, source) for labels in ratings]), scale


def merge_ratings(
    keys: Sequence[object], ratings: np.ndarray, grades: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge the ratings of rows with equal keys to their median, the lower on a tie.

    Returns, for each pair that has a rating: its first row, its label, and its (K,) count of each rating.
    """
    first_rows: dict[object, int] = {}
    owner = np.array([first_rows.setdefault(key, row) for row, key in enumerate(keys)], dtype=np.int64)
    rows, raters = np.nonzero(ratings >= 0)
    firsts, pair = np.unique(owner[rows], return_inverse=True)
    votes = np.zeros((len(firsts), grades), dtype=np.int32)
    np.add.at(votes, (pair, ratings[rows, raters]), 1)
    return firsts, (2 * votes.cumsum(1) >= votes.sum(1, keepdims=True)).argmax(1), votes


def to_labelled(
    table: pa.Table, columns: Columns, scale: Scale | None, ignore: Sequence[str], source: str, generated: bool = False
) -> Labelled:
    """Turn a user's table into labelled pairs with splits, saying what was left out or merged."""
    if not len(table):
        raise AutorelError(f"{source} has a header but no rows.")
    queries, titles = columns.pairs(table)
    ratings, scale = read_ratings(table, columns, scale, ignore, source)
    has_text = np.array([bool(query and title) for query, title in zip(queries, titles, strict=True)])
    ratings[~has_text] = -1
    rated = ratings.max(1) >= 0
    for count, lack in (((~has_text).sum(), "query or title"), ((has_text & ~rated).sum(), "grade")):
        if count:
            say(f"Left out {count:,} of {len(table):,} rows, which have no {lack}.")
    if not rated.any():
        raise AutorelError(f"{source} has no row with a query, a title and a grade.")

    stated = find_column(table, "split")
    splits = assign_splits(queries, None if stated is None else texts(stated))
    ids = columns.text(table, "product_id") or [""] * len(table)
    keys = [
        (query, id, "" if id else title) if usable else None
        for query, id, title, usable in zip(queries, ids, titles, rated, strict=True)
    ]
    firsts, labels, votes = merge_ratings(keys, ratings, len(scale))
    if repeated := int((votes.sum(1) > 1).sum()):
        say(f"{repeated:,} pairs have several ratings, and each takes their median.")
    return Labelled(labelled_table(queries, titles, splits, firsts, labels, votes), scale, generated)


def labelled_table(
    queries: list[str], titles: list[str], splits: np.ndarray, firsts: np.ndarray, labels: np.ndarray, votes: np.ndarray
) -> pa.Table:
    """The table of a ``Labelled``, from rated rows and what ``merge_ratings`` made of them."""
    counts = votes.sum(1)
    merged = {
        "query": pa.array(queries, pa.large_string()).take(firsts),
        "title": pa.array(titles, pa.large_string()).take(firsts),
        "label": labels,
        "split": pa.array(SPLITS).take(splits[firsts]),
        "rater_pairs": counts * (counts - 1) // 2,
        "agreeing_pairs": (votes * (votes - 1) // 2).sum(1),
    }
    return pa.table(merged)
