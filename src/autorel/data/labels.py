"""People's grades, read from files and merged to one label a pair."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.console import say
from autorel.data.grades import Scale, infer_scale, parse_label
from autorel.data.splits import SPLITS, TRAIN, assign_splits
from autorel.data.titles import require_varied_titles
from autorel.errors import AutorelError
from autorel.tables.cells import texts
from autorel.tables.columns import Columns, find_column
from autorel.tables.text import fold

HUMAN = "human"
"""The ``stage`` of a grade that ``annotate`` copied from people's labels."""


@dataclass(frozen=True)
class Labelled:
    """Labelled pairs.

    ``table`` has ``query``, ``title``, ``label`` (0 to K−1), ``split``, and for each pair ``rater_pairs``
    (how many pairs of ratings it has) and ``agreeing_pairs`` (how many of those are equal). If a model gave
    some of the labels, a column ``by_model`` marks them.
    """

    table: pa.Table
    scale: Scale
    generated: bool = False

    def rows(self, *splits: str) -> pa.Table:
        return self.table.filter(pc.is_in(self.table["split"], pa.array(splits)))

    def places(self, split: str) -> np.ndarray:
        """The row numbers of a split, for where a copy of its text would be too large."""
        return np.flatnonzero(pc.equal(self.table["split"], split))

    def overruled_on(self, queries: list[str], titles: list[str]) -> "Labelled":
        """Without a model's labels for these pairs, which people have now graded, and without ``by_model``."""
        if "by_model" not in self.table.column_names:
            return self
        graded = set(zip(queries, titles, strict=True))
        rows = zip(*(self.table[name].to_pylist() for name in ("query", "title", "by_model")), strict=True)
        kept = [not (by_model and (query, title) in graded) for query, title, by_model in rows]
        return replace(self, table=self.table.filter(pa.array(kept)).drop_columns("by_model"))

    def splits_of(self, queries: list[str]) -> np.ndarray:
        """The split of further queries: the one that they have here, or else that of their hash."""
        stated = [*self.table["split"].to_pylist(), *[""] * len(queries)]
        return assign_splits([*self.table["query"].to_pylist(), *queries], stated, carve=False)[len(self.table) :]


def graded_by_model(table: pa.Table, names: Sequence[str]) -> np.ndarray:
    """A (rows, label columns) mask of a model's grades: the ``grade`` of ``annotate``'s output, unless stage=human."""
    mask = np.zeros((len(table), len(names)), bool)
    is_grade = np.array([fold(name) == "grade" for name in names])
    source = find_column(table, "stage")
    source = find_column(table, "confidence") if source is None else source
    if is_grade.any() and source is not None:
        # The cell is empty in the rows of a people's file that was read together with annotate's output.
        cells = pc.utf8_lower(pc.utf8_trim_whitespace(source.cast(pa.string()).fill_null("")))
        mask[:, is_grade] = ~pc.is_in(cells, pa.array(["", HUMAN])).to_numpy()[:, None]
    return mask


def read_ratings(
    table: pa.Table, columns: Columns, scale: Scale | None, ignore: Sequence[str], source: str
) -> tuple[np.ndarray, Scale]:
    """People's ratings: a (rows, label columns) array of places on the scale, -1 if empty, ignored or a model's."""
    ratings, scale = _read_all_ratings(table, columns, scale, ignore, source)
    by_model = graded_by_model(table, columns.names("label")) & (ratings >= 0)
    if by_model.any():
        ratings[by_model] = -1
        if (ratings < 0).all():
            raise AutorelError(
                f"{source} holds only a model's grades, as its 'stage' or 'confidence' column shows. "
                "Put people's grades in a column 'label', or name theirs with columns.label=NAME."
            )
        say(f"Left out {by_model.sum():,} grades in {source} that a model gave.")
    return ratings, scale


def _read_all_ratings(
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
    keys: Sequence[object], ratings: np.ndarray, grades: int, by_model: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge the ratings of rows with equal keys to their median, the lower on a tie.

    The ratings that the mask ``by_model`` marks count only for pairs that no person rated.
    Returns, for each pair that has a rating: its first row, its label, and its (K,) count of each rating.
    """
    first_rows: dict[object, int] = {}
    owner = np.array([first_rows.setdefault(key, row) for row, key in enumerate(keys)], dtype=np.int64)
    if by_model is not None:
        has_person = np.isin(owner, owner[((ratings >= 0) & ~by_model).any(1)])
        ratings = np.where(by_model & has_person[:, None], -1, ratings)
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
    ratings, scale = _read_all_ratings(table, columns, scale, ignore, source)
    has_text = np.array([bool(query and title) for query, title in zip(queries, titles, strict=True)])
    ratings[~has_text] = -1
    rated = ratings.max(1) >= 0
    for count, lack in (((~has_text).sum(), "query or title"), ((has_text & ~rated).sum(), "grade")):
        if count:
            say(f"Left out {count:,} of {len(table):,} rows, which have no {lack}.")
    if not rated.any():
        raise AutorelError(f"{source} has no row with a query, a title and a grade.")
    require_varied_titles(table, columns, source, rows_per_query=1)  # One product teaches nothing about others.

    stated = find_column(table, "split")
    splits = assign_splits(queries, None if stated is None else texts(stated))
    by_model = graded_by_model(table, columns.names("label")) & (ratings >= 0)
    if by_model.any():
        ratings = _hold_out_only_people(ratings, by_model, splits, source)
    ids = columns.text(table, "product_id") or [""] * len(table)
    # A grade is for the title that its rater saw, so an id with two titles makes two pairs.
    keys = [
        (query, id, fold(title) if id else title) if usable else None
        for query, id, title, usable in zip(queries, ids, titles, rated, strict=True)
    ]
    firsts, labels, votes = merge_ratings(keys, ratings, len(scale), by_model)
    if repeated := int((votes.sum(1) > 1).sum()):
        say(f"{repeated:,} pairs have several ratings, and each takes their median.")
    merged = labelled_table(queries, titles, splits, firsts, labels, votes)
    if by_model.any():
        by_people = {keys[row] for row in np.flatnonzero(((ratings >= 0) & ~by_model).any(1))}
        merged = merged.append_column("by_model", pa.array([keys[row] not in by_people for row in firsts]))
    return Labelled(merged, scale, generated)


def _hold_out_only_people(ratings: np.ndarray, by_model: np.ndarray, splits: np.ndarray, source: str) -> np.ndarray:
    """Beside people's grades, a model's may train a stage but not calibrate or test it."""
    if (by_model == (ratings >= 0)).all():
        say(f"A model gave every grade in {source}, so accuracy here means agreement with that model.")
        return ratings
    held_out = by_model & (splits != TRAIN)[:, None]
    say(
        f"A model gave {by_model.sum():,} grades in {source}. People's outrank them, and the "
        f"{held_out.sum():,} of calibration and test queries are left out."
    )
    return np.where(held_out, -1, ratings)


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
