"""People's grades, read from filled queues."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from statistics import median_low

import numpy as np

from autorel.console import say
from autorel.data.grades import parse_label
from autorel.errors import AutorelError
from autorel.queues.label_studio import exported_labels
from autorel.queues.queues import ID, LABEL, Queue, QueueIndex, load_queue, refuse_slipped_ids
from autorel.store.workdir import Workdir
from autorel.tables.cells import texts
from autorel.tables.columns import find_column
from autorel.tables.files import File
from autorel.tables.reading import concatenate, read_batches
from autorel.tables.records import json_records


@dataclass
class Response:
    """One rater's grades for a queue. ``grades`` has indices on the scale, by row.

    If the rater is named after their file, ``folder`` is where that file was.
    """

    rater: str
    folder: str = ""
    grades: dict[int, list[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class GradedQueue:
    """A queue with the grades that people gave to some of its rows."""

    queue: Queue
    responses: list[Response] = field(default_factory=list)

    @cached_property
    def ratings(self) -> dict[int, list[int]]:
        """Everyone's grades, by row."""
        ratings: dict[int, list[int]] = defaultdict(list)
        for response in self.responses:
            for row, grades in response.grades.items():
                ratings[row] += grades
        return {row: sorted(grades) for row, grades in ratings.items()}

    @cached_property
    def medians(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have grades, in the queue's order, and each one's median grade, the lower on a tie."""
        rows = sorted(self.ratings)
        return np.array(rows, int), np.array([median_low(self.ratings[row]) for row in rows], int)


def read_responses(
    files: Sequence[File], workdir: Workdir, ignore: Sequence[str], encoding: str, rater: str | None = None
) -> list[GradedQueue]:
    """The grades in filled queues. Their rater is ``rater``, or else Label Studio's user, or else the file's name.

    A file of grades that the work directory has stored gives its queue with no responses, so that none counts twice.
    """
    index, ignored = QueueIndex(workdir), {parse_label(label) for label in ignore}
    found: dict[str, GradedQueue] = {}
    by_digest: dict[str, File] = {}
    for file in files:
        if (first := by_digest.setdefault(file.digest(), file)) is not file:
            say(f"Left out {file.name}, a copy of {first.name}. If it is another rater's, take it back by itself.")
            continue
        is_stored = file.local and file.local.resolve().parent == workdir.reviewed.resolve()
        if is_stored and file.format == "parquet" and (own := load_queue(workdir, file.plain_name.stem)):
            found.setdefault(own.name, GradedQueue(own))
            continue
        given = [entry for entry in _labels(file, encoding, index) if entry[1].strip()]
        if not given:
            raise AutorelError(f"{file.name} has no grades yet. People put theirs under {LABEL!r}.")
        kept = [entry for entry in given if parse_label(entry[1]) not in ignored]
        if len(kept) < len(given):
            say(f"Left out {len(given) - len(kept):,} ignored labels of {file.name}.")
        groups = defaultdict(list)
        for id, label, user in kept:
            queue, row = index.require(id, file.name)
            found.setdefault(queue.name, GradedQueue(queue))
            groups[queue.name, rater or user].append((row, id, label))
        for (name, who), entries in groups.items():
            response = Response(who) if who else Response(file.plain_name.stem, str(PurePosixPath(file.path).parent))
            rows, ids, labels = zip(*entries, strict=True)
            fix = "Correct it, or leave it out with ignore=[…]."
            grades = found[name].queue.scale.encode(labels, lambda at: f"{file.name}, {ID} {ids[at]}", fix)  # noqa: B023
            for row, grade in zip(rows, grades.tolist(), strict=True):
                response.grades.setdefault(row, []).append(grade)
            found[name].responses.append(response)
    return list(found.values())


def _labels(file: File, encoding: str, index: QueueIndex) -> list[tuple[str, str, str]]:
    """Each row's id, label and rater, if the file names one."""
    if file.format in ("json", "jsonl"):
        records = list(json_records(file, encoding))
        if any("data" in record for record in records):
            return list(exported_labels(records, file.name))
    table = concatenate(list(read_batches(file, [{ID: ""}, {LABEL: ""}], encoding)))
    ids = texts(find_column(table, ID))
    refuse_slipped_ids(table, index, file.name)
    return [(id, label, "") for id, label in zip(ids, texts(find_column(table, LABEL)), strict=True)]
