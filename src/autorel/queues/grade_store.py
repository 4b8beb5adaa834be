"""Grades that came back from people, and how they join the labelled pairs."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

import msgspec
import numpy as np
import pyarrow as pa

from autorel.console import say
from autorel.data.labels import Labelled, labelled_table
from autorel.data.pairs import JUDGE, PREFIX, TITLE_FIELDS, with_fields
from autorel.data.ratings import merge_ratings, precedence
from autorel.data.splits import TRAIN
from autorel.queues.corrections import corrected
from autorel.queues.queues import FIELDS, ID, LABEL, WITH_SUGGESTIONS, Queue, load_queue, pair_keys
from autorel.queues.responses import GradedQueue, Response
from autorel.store import documents
from autorel.store.workdir import Workdir
from autorel.tables.text import fold, pair_key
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
                _claim(response, by_rater[UNNAMED])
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
    """Files of one name in different folders are different people's, unless one is a copy of the other."""
    for rater in (response.rater, f"{PurePosixPath(response.folder).name}/{response.rater}"):
        other = by_rater.get(rater)
        if not other or not other.folder or response.folder in ("", other.folder) or other.grades == response.grades:
            return rater
    return f"{response.folder}/{response.rater}"


def _claim(response: Response, unnamed: Response) -> None:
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


def stated_splits(workdir: Workdir) -> dict[str, str]:
    """The split of each query in the labelled data."""
    if not workdir.labels.exists():
        return {}
    table = documents.load_table(workdir.labels)
    return dict(zip(table["query"].to_pylist(), table["split"].to_pylist(), strict=True))


def judged_pairs(workdir: Workdir) -> set[bytes]:
    """The keys of the pairs that people have graded, in the labelled data or in review."""
    paths = [path for path in (workdir.labels, *workdir.reviewed.glob("*.parquet")) if path.exists()]
    return {key for path in paths for key in pair_keys(documents.load_table(path))}


def with_reviewed(labelled: Labelled, workdir: Workdir) -> Labelled:
    """The labels with people's grades from review: new pairs are added, and then wrong labels are corrected."""
    queues = list(_graded_queues(workdir, labelled))
    return corrected(_with_added(labelled, [each for each in queues if not precedence(each.queue.info.pick)]), queues)


def _with_added(labelled: Labelled, queues: list[GradedQueue]) -> Labelled:
    """Random picks take their query's split, and uncertain, informative or decisive ones only train.

    Those were picked for being hard, so among held-out rows they would bias the calibration and the report.
    """
    given = [(each.queue, row, grade) for each in queues for row, grades in each.ratings.items() for grade in grades]
    if not given:
        return labelled
    queries, titles = ([queue.rows[name][row].as_py() for queue, row, _ in given] for name in ("query", "title"))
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
    fields = [queue.rows[FIELDS][row].as_py() if FIELDS in queue.rows.column_names else "" for queue, row, _ in given]
    added = with_fields(added, {TITLE_FIELDS: fields}, firsts) if any(fields) else added
    for field in (name.removeprefix(PREFIX) for name in labelled.table.column_names if name.startswith(PREFIX + JUDGE)):
        cells = {each.queue.name: _judge_cells(each.queue, field) for each in queues}
        added = with_fields(added, {field: [cells[queue.name][row] for queue, row, _ in given]}, firsts)
    say(f"Added {len(added):,} pairs from review.{''.join(notes)}")
    return replace(labelled, table=pa.concat_tables([labelled.table, added], promote_options="permissive"))


def _judge_cells(queue: Queue, field: str) -> list[str]:
    """A judge's cell for each row of a queue. They are all empty unless the judge graded every row.

    A dear judge is often asked only about the hard pairs, and those alone would bias the calibration and the report.
    """
    # A file that was graded on the page keeps all its columns, under their own names.
    for name in (PREFIX + field, PREFIX + fold(field.removeprefix(JUDGE))):
        if name in queue.rows.column_names and all(cells := queue.rows[name].to_pylist()):
            return cells
    return [""] * len(queue.rows)


def reviewed_queues(workdir: Workdir) -> Iterator[Queue]:
    """The queues whose grades have been taken back."""
    for path in sorted(workdir.reviewed.glob("*.parquet")):
        queue = load_queue(workdir, path.stem)
        if queue is None:
            raise documents.damaged(path, f"its queue is not in {workdir.queues}")
        yield queue


def _graded_queues(workdir: Workdir, labelled: Labelled) -> Iterator[GradedQueue]:
    for queue in reviewed_queues(workdir):
        if queue.scale.same_as(labelled.scale):
            yield stored(workdir, queue)
        else:
            say(f"Left out {grades_path(workdir, queue)}, which is graded {queue.scale}.")
