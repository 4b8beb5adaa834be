"""Grades that came back from people, and how they join the labelled pairs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from autorel.console import say
from autorel.data.labels import Labelled, labelled_table, merge_ratings
from autorel.data.splits import TRAIN
from autorel.data.text import pair_key
from autorel.data.writing import write_table
from autorel.review.filled import Filled
from autorel.review.queues import ID, LABEL, Queue, load_queue
from autorel.store import documents
from autorel.store.workdir import Workdir


def grades_path(workdir: Workdir, queue: Queue) -> Path:
    return workdir.reviewed / f"{queue.name}.parquet"


def stored(workdir: Workdir, queue: Queue) -> Filled:
    if not (path := grades_path(workdir, queue)).exists():
        return Filled(queue)
    table, rows = documents.load_table(path), {id: row for row, id in enumerate(queue.ids)}
    pairs = zip(table[ID].to_pylist(), table["ratings"].to_pylist(), strict=True)
    return Filled(queue, {rows[id]: ratings for id, ratings in pairs})


def medians(filled: Filled) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have grades, in the queue's order, and each one's label."""
    rows = [row for row in sorted(filled.ratings) for _ in filled.ratings[row]]
    places = np.array([place for row in sorted(filled.ratings) for place in filled.ratings[row]])
    firsts, labels, _ = merge_ratings(rows, places[:, None], len(filled.queue.scale))
    return np.array(rows)[firsts], labels


def take_back(workdir: Workdir, filled: Filled) -> Filled:
    """Store a queue's grades over any earlier ones for the same rows, and give all that it has now."""
    queue = filled.queue
    with workdir.lock("review", "taking grades back"):
        before = stored(workdir, queue).ratings
        now = Filled(queue, before | {row: sorted(ratings) for row, ratings in filled.ratings.items()})
        rows, labels = medians(now)
        table = queue.texts.take(rows).append_column(LABEL, queue.scale.decode(labels))
        ratings = pa.array([now.ratings[row] for row in rows.tolist()])
        write_table(table.append_column("ratings", ratings), grades_path(workdir, queue))
    changed = sum(before[row] != now.ratings[row] for row in before)
    say(
        f"{len(rows):,} of the queue's {len(queue.rows):,} pairs have a grade ({len(rows) - len(before):,} new, "
        f"{changed:,} changed), kept in {grades_path(workdir, queue)}."
    )
    return now


def judged_pairs(workdir: Workdir) -> set[bytes]:
    """The keys of the pairs that people have graded, in the labelled data or in review."""
    paths = [path for path in (workdir.labels, *workdir.reviewed.glob("*.parquet")) if path.exists()]
    return {key for path in paths for key in _keys(documents.load_table(path))}


def _keys(table: pa.Table) -> list[bytes]:
    return list(map(pair_key, table["query"].to_pylist(), table["title"].to_pylist()))


def with_reviewed(labelled: Labelled, workdir: Workdir) -> Labelled:
    """Add the grades that came back. An audit's take their query's split, and uncertain picks may only train.

    Those were picked for being hard, so among held-out rows they would bias the calibration and the report.
    """
    returned = _all_returned(workdir, labelled)
    given = [(each.queue, row, place) for each in returned for row, places in each.ratings.items() for place in places]
    if not given:
        return labelled
    queries, titles = ([queue.rows[name][row].as_py() for queue, row, _ in given] for name in ("query", "title"))
    keys, splits, own = list(map(pair_key, queries, titles)), labelled.splits_of(queries), set(_keys(labelled.table))
    hard = np.array([queue.about.pick == "uncertain" for queue, _, _ in given])
    unused = {
        "are in the data already": np.array([key in own for key in keys]),
        "were picked as uncertain and have held-out queries": hard & (splits != TRAIN),
        "have no title": np.array([not title for title in titles]),
    }
    usable = ~np.any([*unused.values()], axis=0)
    counted, notes = {keys[row] for row in np.flatnonzero(usable)}, []
    for reason, mask in unused.items():
        if pairs := {keys[row] for row in np.flatnonzero(mask)} - counted:
            notes.append(f" Left out {len(pairs):,} that {reason}.")
            counted |= pairs
    ratings = np.where(usable, [place for _, _, place in given], -1)[:, None]
    added = labelled_table(queries, titles, splits, *merge_ratings(keys, ratings, len(labelled.scale)))
    say(f"Added {len(added):,} pairs from review.{''.join(notes)}")
    return replace(labelled, table=pa.concat_tables([labelled.table, added.cast(labelled.table.schema)]))


def _all_returned(workdir: Workdir, labelled: Labelled) -> list[Filled]:
    returned = []
    for path in sorted(workdir.reviewed.glob("*.parquet")):
        queue = load_queue(workdir, path.stem)
        if queue is None:
            raise documents.damaged(path, f"its queue is not in {workdir.queues}")
        if queue.scale.same_as(labelled.scale):
            returned.append(stored(workdir, queue))
        else:
            say(f"Left out {path}, which is graded {queue.scale}.")
    return returned
