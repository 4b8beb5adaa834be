"""Grades of suspect and disputed pairs, which replace earlier labels."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median_low
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from autorel.console import say
from autorel.data.labels import Labelled
from autorel.data.ratings import precedence
from autorel.queues.queues import Queue, pair_keys
from autorel.queues.responses import GradedQueue


class Ratings(NamedTuple):
    """The grades that count for a pair, and the first queue and row that gave one."""

    queue: Queue
    row: int
    grades: list[int]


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


def corrected(labelled: Labelled, queues: Sequence[GradedQueue]) -> Labelled:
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
            graded[row] = median_low(ratings.grades)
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
