"""People's grades, read from files and merged to one label a pair."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.console import say
from autorel.data.grades import Scale, infer_scale
from autorel.data.kept_columns import with_kept_columns
from autorel.data.pairs import IDS, PREFIX, TITLE_FIELDS, read_fields, with_fields
from autorel.data.ratings import RatingColumns, merge_ratings, nearest
from autorel.data.splits import CALIBRATION, SPLITS, TRAIN, assign_splits, is_few
from autorel.data.titles import require_varied_titles
from autorel.errors import AutorelError
from autorel.tables.cells import texts
from autorel.tables.columns import Columns, find_column
from autorel.tables.text import fold


@dataclass(frozen=True)
class Labelled:
    """Labelled pairs.

    ``table`` has ``query``, ``title``, ``label`` (0 to K−1), ``split``, and for each pair ``rater_pairs``
    (how many pairs of ratings it has) and ``agreeing_pairs`` (how many of those are equal). If a model gave
    some of the labels, a column ``by_model`` marks them. The ids, and the other columns that stages read, are in
    columns ``field:<name>``. Held-out rows have the data's other columns, as ``column:<name>``.
    If ratings were averaged or raters differ, the list column ``target`` has those pairs' share of each grade.

    ``fixed_splits`` is true if the user or a public set chose the splits. ``pooled`` labels are too few to split:
    there are no test rows, and the calibration rows also train.
    """

    table: pa.Table
    scale: Scale
    generated: bool = False
    fixed_splits: bool = False
    pooled: bool = False

    @classmethod
    def empty(cls, scale: Scale) -> "Labelled":
        none = np.zeros(0, np.int64)
        return cls(labelled_table([], [], none, none, none, np.zeros((0, len(scale)), np.int64)), scale)

    def holding_out(self, rows: np.ndarray) -> "Labelled":
        """These labels with the rows in a mask as the calibration split, and all the others as the train split."""
        splits = pa.array(SPLITS).take(np.where(rows, CALIBRATION, TRAIN))
        table = self.table.set_column(self.table.column_names.index("split"), "split", splits)
        return replace(self, table=table, pooled=False)

    def for_training(self) -> "Labelled":
        """These labels with every row that a stage learns from in the train split."""
        return replace(self.holding_out(np.zeros(len(self.table), bool)), pooled=True) if self.pooled else self

    @property
    def has_title_fields(self) -> bool:
        """Whether the titles are made of several columns."""
        return PREFIX + TITLE_FIELDS in self.table.column_names

    def targets(self, rows: np.ndarray) -> np.ndarray:
        """What a model should predict for some rows: float32 (rows, grades), each of which sums to 1."""
        targets = np.eye(len(self.scale), dtype=np.float32)[self.table["label"].to_numpy()[rows]]
        if "target" in self.table.column_names:
            soft = self.table["target"].take(rows)
            targets[soft.is_valid().to_numpy()] = pc.list_flatten(soft).to_numpy().reshape(-1, len(self.scale))
        return targets

    def rows(self, *splits: str) -> pa.Table:
        return self.table.filter(pc.is_in(self.table["split"], pa.array(splits)))

    def places(self, split: str) -> np.ndarray:
        """The row numbers of a split. Unlike ``rows``, this copies no text."""
        return np.flatnonzero(pc.equal(self.table["split"], split))

    def overruled_on(self, queries: list[str], titles: list[str]) -> "Labelled":
        """Drop a model's labels for these pairs, which people have now graded, and the column ``by_model``."""
        if "by_model" not in self.table.column_names:
            return self
        graded = set(zip(queries, titles, strict=True))
        rows = zip(*(self.table[name].to_pylist() for name in ("query", "title", "by_model")), strict=True)
        kept = [not (by_model and (query, title) in graded) for query, title, by_model in rows]
        return replace(self, table=self.table.filter(pa.array(kept)).drop_columns("by_model"))

    def splits_of(self, queries: list[str]) -> np.ndarray:
        """The split of each query: the one that it has here, or else the one that its hash gives."""
        if self.pooled:
            return np.full(len(queries), TRAIN)
        stated = [*self.table["split"].to_pylist(), *[""] * len(queries)]
        return assign_splits([*self.table["query"].to_pylist(), *queries], stated, carve=False)[len(self.table) :]


def read_ratings(table: pa.Table, columns: Columns, scale: Scale, ignore: Sequence[str], source: str) -> np.ndarray:
    """People's ratings: a (rows, raters) array of indices into the scale, -1 if empty, ignored or a model's."""
    cells = RatingColumns(table, columns.names("label"), ignore, source)
    ratings = cells.encode(scale)
    if (by_model := cells.by_model & (ratings >= 0)).any():
        ratings[by_model] = -1
        if (ratings < 0).all():
            raise AutorelError(
                f"{source} holds only a model's grades, as its 'stage' or 'confidence' column shows. "
                "Put people's grades in a column 'label', or name theirs with columns.label=NAME."
            )
        say(f"Left out {by_model.sum():,} grades in {source} that a model gave.")
    return ratings


def to_labelled(
    table: pa.Table,
    columns: Columns,
    scale: Scale | None,
    ignore: Sequence[str],
    source: str,
    generated: bool = False,
    fields: Sequence[str] = (),
) -> Labelled:
    """Turn a user's table into labelled pairs with splits, saying what was left out or merged."""
    if not len(table):
        raise AutorelError(f"{source} has a header but no rows.")
    queries, titles = columns.pairs(table)
    cells = RatingColumns(table, columns.names("label"), ignore, source)
    scale = scale or infer_scale(cells.spellings, source)
    ratings = cells.positions(scale)
    has_text = np.array([bool(query and title) for query, title in zip(queries, titles, strict=True)])
    ratings[~has_text] = -1
    rated = ratings.max(1) >= 0
    for count, lack in (((~has_text).sum(), "query or title"), ((has_text & ~rated).sum(), "grade")):
        if count:
            say(f"Left out {count:,} of {len(table):,} rows, which have no {lack}.")
    if not rated.any():
        raise AutorelError(f"{source} has no row with a query, a title and a grade.")
    require_varied_titles(table, columns, source, rows_per_query=1)

    stated = find_column(table, "split")
    splits = assign_splits(queries, None if stated is None else texts(stated))
    fixed_splits = stated is not None and any(map(fold, set(texts(stated))))
    by_model = cells.by_model & (ratings >= 0)
    if by_model.any():
        ratings = _hold_out_only_people(ratings, by_model, splits, source)
    found = read_fields(table, columns, [*IDS, TITLE_FIELDS, *fields])
    keys = _pair_keys(queries, titles, found, rated)
    firsts, labels, votes = merge_ratings(keys, nearest(ratings), len(scale), by_model)
    if repeated := int((votes.sum(1) > 1).sum()):
        say(f"{repeated:,} pairs have several ratings. Training uses them all, and testing takes their median.")
    shares = None
    if averages := np.count_nonzero(ratings % 1):
        say(f"{averages:,} ratings are averages. Training uses them as they are, and testing takes the nearest grade.")
        shares = merge_ratings(keys, ratings, len(scale), by_model)[2]
    merged = with_fields(labelled_table(queries, titles, splits, firsts, labels, votes, shares), found, firsts)
    title = columns.names("title")
    used = [columns.query, *columns.names("label"), *(title if len(title) == 1 else ()), "split"]
    may_pool = not fixed_splits and is_few(len(set(queries)), len(firsts), trains=False)
    merged = with_kept_columns(merged, table, used, firsts, may_pool | (splits[firsts] != TRAIN))
    if by_model.any():
        by_people = {keys[row] for row in np.flatnonzero(((ratings >= 0) & ~by_model).any(1))}
        merged = merged.append_column("by_model", pa.array([keys[row] not in by_people for row in firsts]))
    # A model's grades were kept only in the train split, so such data cannot be split again or pooled.
    return Labelled(merged, scale, generated, fixed_splits or bool(by_model.any()))


def _pair_keys(queries: list[str], titles: list[str], fields: dict[str, list[str]], rated: np.ndarray) -> list[object]:
    """A key that is equal for the rows of one pair, and None for a row with no rating.

    A grade is for the title that its rater saw, so an id with two titles makes two pairs.
    """
    ids, products = fields.get("product_id", [""] * len(titles)), fields.get(TITLE_FIELDS, titles)
    rows = zip(queries, ids, titles, products, rated, strict=True)
    return [(query, id, fold(title) if id else product) if ok else None for query, id, title, product, ok in rows]


def _hold_out_only_people(ratings: np.ndarray, by_model: np.ndarray, splits: np.ndarray, source: str) -> np.ndarray:
    """Remove a model's ratings from the calibration and test rows, unless no person gave any rating."""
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
    queries: list[str],
    titles: list[str],
    splits: np.ndarray,
    firsts: np.ndarray,
    labels: np.ndarray,
    votes: np.ndarray,
    shares: np.ndarray | None = None,
) -> pa.Table:
    """The table of a ``Labelled``, from rated rows and what ``merge_ratings`` made of them.

    ``shares`` are the votes with averages divided between their grades, if there are averages.
    """
    counts = votes.sum(1)
    shares = votes if shares is None else shares
    merged = {
        "query": pa.array(queries, pa.large_string()).take(firsts),
        "title": pa.array(titles, pa.large_string()).take(firsts),
        "label": labels,
        "split": pa.array(SPLITS).take(splits[firsts]),
        "rater_pairs": counts * (counts - 1) // 2,
        "agreeing_pairs": (votes * (votes - 1) // 2).sum(1),
    }
    if (soft := np.count_nonzero(shares, axis=1) > 1).any():
        values = (shares[soft] / counts[soft, None]).astype(np.float32).ravel()
        offsets = np.append(0, np.cumsum(soft)) * shares.shape[1]
        merged["target"] = pa.LargeListArray.from_arrays(offsets, values, mask=pa.array(~soft))
    return pa.table(merged)
