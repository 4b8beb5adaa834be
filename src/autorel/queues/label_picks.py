"""Picking labels for a second look: those that are probably wrong, and those that raters dispute."""

from dataclasses import dataclass
from itertools import repeat

import numpy as np
import pyarrow as pa

from autorel.data.labels import Labelled, labelled_table
from autorel.data.pairs import IDS, PREFIX, TITLE_FIELDS, Pairs, with_fields
from autorel.data.ratings import precedence
from autorel.data.scores import Scores
from autorel.errors import AutorelError
from autorel.queues.agreement import widest_disputes
from autorel.queues.grade_store import graded_queues, reviewed_queues
from autorel.queues.picking import Row, queue_rows
from autorel.queues.queues import FIELDS, Pick, Queue, QueueInfo, pair_keys
from autorel.queues.reviewed_labels import Ratings, ratings_by_pair
from autorel.routing.episodes import labelled_queries
from autorel.routing.suspects import MIN_QUERIES, unseen_distributions
from autorel.store.labels import load_labels
from autorel.store.workdir import Workdir

KEPT = [*IDS, TITLE_FIELDS]


@dataclass(frozen=True)
class StoredLabels:
    """Every grade that a work directory holds. ``checked`` marks those that have had their second look."""

    labelled: Labelled
    checked: np.ndarray

    @classmethod
    def read(cls, workdir: Workdir) -> "StoredLabels | None":
        """The labelled data and the reviewed grades, on the scale of the former. None if there are neither."""
        parts = []
        if workdir.labels.exists():
            own = load_labels(workdir.labels)
            parts, scale = [own.table], own.scale
        elif queue := next(reviewed_queues(workdir), None):
            scale = workdir.cascade().scale if workdir.has_cascade() else queue.scale
        else:
            return None
        reviewed = ratings_by_pair(graded_queues(workdir, scale))
        checked = {key for key, ratings in reviewed.items() if precedence(ratings.queue.info.pick)}
        parts = [part.filter(np.array([key not in checked for key in pair_keys(part)], bool)) for part in parts]
        parts.append(_as_labelled(list(reviewed.values()), len(scale)))
        table = pa.concat_tables(parts, promote_options="permissive")
        return cls(Labelled(table, scale), np.array([key in checked for key in pair_keys(table)], bool))

    def rows(self, order: np.ndarray, size: int) -> pa.Table:
        """The rows of a ``Queue``: the first ``size`` distinct pairs in this order, with their present labels."""
        table = self.labelled.table.take(order)
        firsts: dict[bytes, int] = {}
        for row, key in enumerate(pair_keys(table)):
            firsts.setdefault(key, row)
        table = table.take(list(firsts.values())[:size])
        pairs = Pairs.stored(table, [name for name in KEPT if PREFIX + name in table.column_names])
        query_ids, product_ids, fields = (pairs.fields.get(name, [""] * len(pairs)) for name in KEPT)
        labels, confidences, by_model = table["label"].to_pylist(), repeat(None), repeat(False)
        rows = map(Row, query_ids, product_ids, pairs.queries, pairs.titles, labels, confidences, by_model, fields)
        return queue_rows(list(rows))


def graded_by_people(workdir: Workdir) -> Pairs:
    """The pairs that people have graded, in the labelled data or in review."""
    if not (stored := StoredLabels.read(workdir)):
        return Pairs([], [])
    table = stored.labelled.table
    if "by_model" in table.column_names:
        table = table.filter(~table["by_model"].fill_null(False).to_numpy())
    return Pairs.stored(table, [TITLE_FIELDS])


def _as_labelled(pairs: list[Ratings], grades: int) -> pa.Table:
    def column(name: str) -> list[str]:
        return [queue.cell(row, name) for queue, row, _ in pairs]

    votes = np.array([np.bincount(each.grades, minlength=grades) for each in pairs], int).reshape(-1, grades)
    labels, rows = np.array([each.median for each in pairs], int), np.arange(len(pairs))
    table = labelled_table(column("query"), column("title"), np.zeros_like(rows), rows, labels, votes)
    return with_fields(table, {name: column(name) for name in IDS} | {TITLE_FIELDS: column(FIELDS)})


def label_queue(workdir: Workdir, pick: Pick, size: int, seed: int) -> Queue:
    """A queue of ``suspect`` or ``disputed`` labels. Its ``grade`` is the present label, which raters do not see."""
    if not (stored := StoredLabels.read(workdir)):
        raise AutorelError(f"{workdir.root} holds no labels. Fit on some first, or name another workdir=.")
    if not len(order := _suspect_order(stored, workdir, seed) if pick == "suspect" else _disputed_order(stored)):
        reason = "each has had its second look" if pick == "suspect" else "that takes several ratings with no majority"
        raise AutorelError(f"{workdir.root} has no {pick} label: {reason}.")
    return Queue(QueueInfo.without_goal(pick, stored.labelled.scale), stored.rows(order, size))


def _disputed_order(stored: StoredLabels) -> np.ndarray:
    """The rows on which raters differ and no grade has a majority, the widest disputes first."""
    table = stored.labelled.table
    compared, agreeing = table["rater_pairs"].to_numpy(), table["agreeing_pairs"].to_numpy()
    differing = np.flatnonzero(agreeing < compared)
    rows = differing[widest_disputes(stored.labelled.targets(differing))]
    # Format 1 kept only these two counts. A majority of the raters would make at least this many agreeing pairs.
    majority = (1 + np.sqrt(1 + 8 * compared)) // 4 + 1
    return np.concatenate([rows, np.setdiff1d(np.flatnonzero(agreeing < majority * (majority - 1) / 2), rows)])


def _suspect_order(stored: StoredLabels, workdir: Workdir, seed: int) -> np.ndarray:
    """The unchecked rows, the least likely label first. Labels that several raters all gave come last."""
    table, grades = stored.labelled.table, len(stored.labelled.scale)
    queries = labelled_queries(Scores(table, [], grades), None, min_pairs=1)
    if len(queries) < MIN_QUERIES:
        raise AutorelError(
            f"pick=suspect needs the labels of {MIN_QUERIES} queries or more, and {workdir.root} has {len(queries)}."
        )
    predicted = unseen_distributions(queries, _held_out_scores(stored, workdir), np.random.default_rng(seed))
    compared = table["rater_pairs"].to_numpy()
    unanimous = (compared > 0) & (table["agreeing_pairs"].to_numpy() == compared)
    order = np.lexsort((predicted[np.arange(len(table)), table["label"].to_numpy()], unanimous))
    return order[~stored.checked[order]]


def _held_out_scores(stored: StoredLabels, workdir: Workdir) -> np.ndarray:
    """The stages' (stages, rows, grades) probabilities for the pairs that they did not train on, and NaN elsewhere."""
    table, scale = stored.labelled.table, stored.labelled.scale
    if workdir.has_cascade() and (cascade := workdir.cascade()).scale.same_as(scale):
        scores = workdir.held_out(cascade)
        if len(scores) and "title" in scores.table.column_names:
            places = {key: row for row, key in enumerate(pair_keys(scores.table))}
            rows = np.array([places.get(key, -1) for key in pair_keys(table)])
            return np.where(rows[:, None] >= 0, scores.probabilities[:, rows], np.nan)
    return np.zeros((0, len(table), len(scale)))
