"""The grades that came back from people, kept in the work directory by queue and rater."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import msgspec
import pyarrow as pa

from autorel.console import say
from autorel.data.grades import Scale
from autorel.data.labels import Labelled
from autorel.queues.queues import ID, LABEL, Queue, load_queue
from autorel.queues.responses import GradedQueue, Response
from autorel.queues.reviewed_labels import with_corrections, with_new_pairs
from autorel.store import documents
from autorel.store.workdir import Workdir
from autorel.tables.text import fold
from autorel.tables.writing import write_table

UNNAMED = "unnamed"
"""The rater of grades that format 1 stored, which had no names."""


def grades_path(workdir: Workdir, queue: Queue) -> Path:
    return workdir.reviewed / f"{queue.name}.parquet"


def stored(workdir: Workdir, queue: Queue) -> GradedQueue:
    if not (path := grades_path(workdir, queue)).exists():
        return GradedQueue(queue)
    table, rows = documents.load_table(path), {id: row for row, id in enumerate(queue.ids)}
    folders = msgspec.json.decode((table.schema.metadata or {}).get(b"autorel", b"{}"))
    responses: dict[str, Response] = {}
    for record in table.to_pylist():
        ratings = record["ratings"]
        for rater, grade in zip(record.get("raters", [UNNAMED] * len(ratings)), ratings, strict=True):
            response = responses.setdefault(rater, Response(rater, folders.get(rater, "")))
            response.grades.setdefault(rows[record[ID]], []).append(grade)
    return GradedQueue(queue, list(responses.values()))


def store_grades(workdir: Workdir, graded: GradedQueue) -> GradedQueue:
    """Store the grades, and return all that the queue now has. A rater's new grade for a row replaces their old one."""
    queue = graded.queue
    with workdir.lock("review", "taking grades back"):
        earlier = stored(workdir, queue)
        before, by_rater = earlier.ratings, {response.rater: response for response in earlier.responses}
        for response in graded.responses:
            rater = _rater_of(response, by_rater)
            if rater not in by_rater and UNNAMED in by_rater:
                _remove_from_unnamed(response, by_rater[UNNAMED])
            own = by_rater.setdefault(rater, Response(rater, response.folder))
            if changed := sum(own.grades.get(row, grades) != grades for row, grades in response.grades.items()):
                say(
                    f"This replaces {changed:,} earlier grades of the rater {rater!r}. If those were someone else's, "
                    f"bring them back: autorel review filled={_set_aside(workdir, queue, own)} rater=NAME"
                )
            own.grades |= response.grades
        now = GradedQueue(queue, [response for response in by_rater.values() if response.grades])
        save_grades(workdir, now)
    changed = sum(before[row] != now.ratings[row] for row in before)
    say(
        f"{len(now.ratings):,} of the queue's {len(queue.rows):,} pairs have a grade "
        f"({len(now.ratings) - len(before):,} new, {changed:,} changed), from "
        f"{', '.join(response.rater for response in now.responses)}, kept in {grades_path(workdir, queue)}."
    )
    return now


def _rater_of(response: Response, by_rater: dict[str, Response]) -> str:
    """The name to store a response under. Names match in any letter case.

    Files of one name in different folders are different people's, unless one is a copy of the other.
    """
    by_name = {fold(rater): other for rater, other in by_rater.items()}
    for rater in (response.rater, f"{PurePosixPath(response.folder).name}/{response.rater}"):
        if not (other := by_rater.get(rater) or by_name.get(fold(rater))):
            return rater
        if not other.folder or response.folder in ("", other.folder) or other.grades == response.grades:
            return other.rater
    return f"{response.folder}/{response.rater}"


def _remove_from_unnamed(response: Response, unnamed: Response) -> None:
    """If the grades stored without a rater include all of this file's, remove those, so that the file counts once."""
    shared = {row: grades for row, grades in response.grades.items() if row in unnamed.grades}
    if all(Counter(grades) <= Counter(unnamed.grades[row]) for row, grades in shared.items()):
        for row, grades in shared.items():
            if rest := list((Counter(unnamed.grades.pop(row)) - Counter(grades)).elements()):
                unnamed.grades[row] = rest


def _set_aside(workdir: Workdir, queue: Queue, response: Response) -> Path:
    """Write a rater's grades as a filled queue, which counts for nothing until it is taken back."""
    ids, names = queue.ids, queue.info.grades
    rows = [{ID: ids[row], LABEL: names[grade]} for row, grades in response.grades.items() for grade in grades]
    path = workdir.reviewed / "replaced" / f"{hashlib.sha256(msgspec.json.encode(rows)).hexdigest()[:10]}.csv"
    write_table(pa.Table.from_pylist(rows), path)
    return path


def save_grades(workdir: Workdir, graded: GradedQueue) -> None:
    if not graded.ratings:  # The last grade was undone.
        grades_path(workdir, graded.queue).unlink(missing_ok=True)
        return
    queue, (rows, labels) = graded.queue, graded.medians
    table = queue.texts.take(rows).append_column(LABEL, queue.scale.decode(labels))
    given = [[(grade, each.rater) for each in graded.responses for grade in each.grades.get(row, [])] for row in rows]
    table = table.append_column("ratings", pa.array([[grade for grade, _ in row] for row in given]))
    table = table.append_column("raters", pa.array([[rater for _, rater in row] for row in given]))
    folders = msgspec.json.encode({each.rater: each.folder for each in graded.responses})
    write_table(table.replace_schema_metadata({"autorel": folders}), grades_path(workdir, queue))


def reviewed_queues(workdir: Workdir) -> Iterator[Queue]:
    """The queues whose grades have been taken back."""
    for path in sorted(workdir.reviewed.glob("*.parquet")):
        queue = load_queue(workdir, path.stem)
        if queue is None:
            raise documents.damaged(path, f"its queue is not in {workdir.queues}")
        yield queue


def graded_queues(workdir: Workdir, scale: Scale) -> list[GradedQueue]:
    """The reviewed queues that are on this scale, with their grades."""
    return [stored(workdir, queue) for queue in reviewed_queues(workdir) if queue.scale.same_as(scale)]


def with_reviewed(labelled: Labelled, workdir: Workdir) -> Labelled:
    """The labels with people's grades from review: new pairs are added, and then wrong labels are corrected."""
    for queue in reviewed_queues(workdir):
        if not queue.scale.same_as(labelled.scale):
            say(f"Left out {grades_path(workdir, queue)}, which is graded {queue.scale}.")
    queues = graded_queues(workdir, labelled.scale)
    return with_corrections(with_new_pairs(labelled, queues), queues)
