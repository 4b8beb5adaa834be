"""How reviewed grades join the labels: most add pairs, and those of suspect and disputed pairs correct them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median_low
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from autorel.console import say
from autorel.data.labels import Labelled, labelled_table
from autorel.data.pairs import JUDGE, PREFIX, TITLE_FIELDS, with_fields
from autorel.data.ratings import merge_ratings, precedence
from autorel.data.splits import TRAIN
from autorel.queues.queues import FIELDS, WITH_SUGGESTIONS, Queue, pair_keys
from autorel.queues.responses import GradedQueue
from autorel.tables.text import fold, pair_key


class Ratings(NamedTuple):
    """The grades that count for a pair, and the first queue and row that gave one."""

    queue: Queue
    row: int
    grades: list[int]

    @property
    def median(self) -> int:
        return median_low(self.grades)


def ratings_by_pair(queues: Iterable[GradedQueue]) -> dict[bytes, Ratings]:
    """Each pair's grades from the queues of the highest `precedence` that have it."""
    found: dict[bytes, Ratings] = {}
    for graded in sorted(queues, key=lambda each: -precedence(each.queue.info.pick)):
        queue, keys = graded.queue, pair_keys(graded.queue.rows)
        for row, grades in graded.ratings.items():
            ratings = found.setdefault(keys[row], Ratings(queue, row, []))
            if precedence(ratings.queue.info.pick) == precedence(queue.info.pick):
                ratings.grades.extend(grades)
    return found


def with_new_pairs(labelled: Labelled, queues: Sequence[GradedQueue]) -> Labelled:
    """Add the graded pairs that the labels lack, and say so.

    Random picks take their query's split. Uncertain, informative or decisive ones only train: they were picked for
    being hard, so among held-out rows they would bias the calibration and the report.
    """
    queues = [each for each in queues if not precedence(each.queue.info.pick)]
    given = [(each.queue, row, grade) for each in queues for row, grades in each.ratings.items() for grade in grades]
    if not given:
        return labelled
    queries, titles, fields = (
        [queue.cell(row, name) for queue, row, _ in given] for name in ("query", "title", FIELDS)
    )
    splits, labelled = labelled.splits_of(queries), labelled.overruled_on(queries, titles)
    keys, own = list(map(pair_key, queries, titles)), set(pair_keys(labelled.table))
    hard = np.array([queue.info.pick in (*WITH_SUGGESTIONS, "decisive") for queue, _, _ in given])
    unused = {
        "are in the data already": np.array([key in own for key in keys]),
        "were not picked at random and have held-out queries": hard & (splits != TRAIN),
        "have no title": np.array([not title for title in titles]),
    }
    usable = ~np.any([*unused.values()], axis=0)
    counted, notes = {keys[row] for row in np.flatnonzero(usable)}, []
    for reason, mask in unused.items():
        if pairs := {keys[row] for row in np.flatnonzero(mask)} - counted:
            notes.append(f" Left out {len(pairs):,} that {reason}.")
            counted |= pairs
    ratings = np.where(usable, [grade for _, _, grade in given], -1)[:, None]
    firsts, *merged = merge_ratings(keys, ratings, len(labelled.scale))
    added = labelled_table(queries, titles, splits, firsts, *merged)
    added = with_fields(added, {TITLE_FIELDS: fields}, firsts) if any(fields) else added
    for field in (name.removeprefix(PREFIX) for name in labelled.table.column_names if name.startswith(PREFIX + JUDGE)):
        cells = {each.queue.name: _judge_cells(each.queue, field) for each in queues}
        added = with_fields(added, {field: [cells[queue.name][row] for queue, row, _ in given]}, firsts)
    say(f"Added {len(added):,} pairs from review.{''.join(notes)}")
    return replace(labelled, table=pa.concat_tables([labelled.table, added], promote_options="permissive"))


def _judge_cells(queue: Queue, field: str) -> list[str]:
    """A judge's cell for each row of a queue. They are all empty unless the judge graded every row.

    A costly judge is often asked only about the hard pairs, which alone would bias the calibration and the report.
    """
    # A file that was graded on the page keeps all its columns, under their own names.
    for name in (PREFIX + field, PREFIX + fold(field.removeprefix(JUDGE))):
        if name in queue.rows.column_names and all(cells := queue.rows[name].to_pylist()):
            return cells
    return [""] * len(queue.rows)


def with_corrections(labelled: Labelled, queues: Sequence[GradedQueue]) -> Labelled:
    """Replace labels by the grades of suspect and disputed queues, and say so.

    A held-out label changes only to settle a dispute among its own raters. Suspects are the labels that the model
    disagrees with, so correcting those alone could raise its measured accuracy and hardly ever lower it.
    """
    corrections = ratings_by_pair(each for each in queues if precedence(each.queue.info.pick))
    if not corrections:
        return labelled
    table, size = labelled.table, len(labelled.scale)
    before, targets = table["label"].to_numpy(), labelled.targets(np.arange(len(table)))
    graded, (reviewed, settled) = before.copy(), np.zeros((2, len(table)), bool)
    for row, key in enumerate(pair_keys(table)):
        if ratings := corrections.get(key):
            reviewed[row], settled[row] = True, ratings.queue.info.pick == "disputed"
            graded[row] = ratings.median
            targets[row] = np.bincount(ratings.grades, minlength=size) / len(ratings.grades)
    usable = settled & (table["agreeing_pairs"].to_numpy() < table["rater_pairs"].to_numpy())
    if not labelled.pooled:
        usable[labelled.places("train")] = True
    labels = np.where(usable, graded, before)
    message = (
        f"Review corrected {(labels != before).sum():,} labels and confirmed {(reviewed & (graded == before)).sum():,}."
    )
    if kept := (labels != graded).sum():
        message += (
            f" {kept:,} other corrections are of calibration and test rows, which are still measured against their "
            "first labels: correcting only those that the model disputes would flatter its accuracy."
        )
    say(message)
    # Only training reads the targets, so a held-out row that also trains in cross-validation learns its correction.
    soft = targets[np.arange(len(table)), labels] < 1
    offsets = np.append(0, np.cumsum(soft)) * size
    target = pa.LargeListArray.from_arrays(offsets, targets[soft].ravel(), mask=pa.array(~soft))
    table = table.select([name for name in table.column_names if name != "target"]).append_column("target", target)
    return replace(labelled, table=table.set_column(table.column_names.index("label"), "label", pa.array(labels)))
