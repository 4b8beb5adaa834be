"""Grades that came back from people, and how they join the labelled pairs."""

import hashlib
from collections import Counter
from dataclasses import replace
from pathlib import Path, PurePosixPath

import msgspec
import numpy as np
import pyarrow as pa

from autorel.console import say
from autorel.data.labels import Labelled, labelled_table, merge_ratings
from autorel.data.splits import TRAIN
from autorel.queues.queues import ID, LABEL, Queue, load_queue
from autorel.queues.responses import Filled, Response
from autorel.store import documents
from autorel.store.workdir import Workdir
from autorel.tables.text import pair_key
from autorel.tables.writing import write_table

UNNAMED = "unnamed"
"""The rater of grades that format 1 stored, which had no names."""


def grades_path(workdir: Workdir, queue: Queue) -> Path:
    return workdir.reviewed / f"{queue.name}.parquet"


def stored(workdir: Workdir, queue: Queue) -> Filled:
    if not (path := grades_path(workdir, queue)).exists():
        return Filled(queue)
    table, rows = documents.load_table(path), {id: row for row, id in enumerate(queue.ids)}
    folders = msgspec.json.decode((table.schema.metadata or {}).get(b"autorel", b"{}"))
    responses: dict[str, Response] = {}
    for record in table.to_pylist():
        ratings = record["ratings"]
        for rater, place in zip(record.get("raters", [UNNAMED] * len(ratings)), ratings, strict=True):
            response = responses.setdefault(rater, Response(rater, folders.get(rater, "")))
            response.places.setdefault(rows[record[ID]], []).append(place)
    return Filled(queue, list(responses.values()))


def medians(filled: Filled) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have grades, in the queue's order, and each one's label."""
    rows = [row for row in sorted(filled.ratings) for _ in filled.ratings[row]]
    places = np.array([place for row in sorted(filled.ratings) for place in filled.ratings[row]])
    firsts, labels, _ = merge_ratings(rows, places[:, None], len(filled.queue.scale))
    return np.array(rows)[firsts], labels


def take_back(workdir: Workdir, filled: Filled) -> Filled:
    """Store each rater's grades over their own earlier ones for the same rows, and give all that the queue has now."""
    queue = filled.queue
    with workdir.lock("review", "taking grades back"):
        before = stored(workdir, queue).ratings
        by_rater = {response.rater: response for response in stored(workdir, queue).responses}
        for response in filled.responses:
            rater = _rater_of(response, by_rater)
            if rater not in by_rater and UNNAMED in by_rater:
                _claim(response, by_rater[UNNAMED])
            own = by_rater.setdefault(rater, Response(rater, response.folder))
            if changed := sum(own.places.get(row, places) != places for row, places in response.places.items()):
                say(
                    f"This replaces {changed:,} earlier grades of the rater {rater!r}. If those were someone else's, "
                    f"bring them back: autorel review filled={_set_aside(workdir, queue, own)} rater=NAME"
                )
            own.places |= response.places
        now = Filled(queue, [response for response in by_rater.values() if response.places])
        _save(workdir, now)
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
        if not other or not other.folder or response.folder in ("", other.folder) or other.places == response.places:
            return rater
    return f"{response.folder}/{response.rater}"


def _claim(response: Response, unnamed: Response) -> None:
    """Take a file's grades out of those stored without a name, if they are all there, so that it counts once."""
    shared = {row: places for row, places in response.places.items() if row in unnamed.places}
    if all(Counter(places) <= Counter(unnamed.places[row]) for row, places in shared.items()):
        for row, places in shared.items():
            if rest := list((Counter(unnamed.places.pop(row)) - Counter(places)).elements()):
                unnamed.places[row] = rest


def _set_aside(workdir: Workdir, queue: Queue, response: Response) -> Path:
    """Write a rater's grades as a filled queue, which counts for nothing until it is taken back."""
    ids, names = queue.ids, queue.about.grades
    rows = [{ID: ids[row], LABEL: names[place]} for row, places in response.places.items() for place in places]
    path = workdir.reviewed / "replaced" / f"{hashlib.sha256(msgspec.json.encode(rows)).hexdigest()[:10]}.csv"
    write_table(pa.Table.from_pylist(rows), path)
    return path


def _save(workdir: Workdir, filled: Filled) -> None:
    queue, (rows, labels) = filled.queue, medians(filled)
    given = [
        [(each.rater, place) for each in filled.responses for place in each.places.get(row, [])]
        for row in rows.tolist()
    ]
    table = queue.texts.take(rows).append_column(LABEL, queue.scale.decode(labels))
    table = table.append_column("ratings", pa.array([[place for _, place in row] for row in given]))
    table = table.append_column("raters", pa.array([[rater for rater, _ in row] for row in given]))
    folders = msgspec.json.encode({each.rater: each.folder for each in filled.responses})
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
    splits, labelled = labelled.splits_of(queries), labelled.overruled_on(queries, titles)
    keys, own = list(map(pair_key, queries, titles)), set(_keys(labelled.table))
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
