"""People's grades, read from filled queues."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath

import pyarrow as pa

from autorel.console import say
from autorel.data.grades import parse_label
from autorel.errors import AutorelError
from autorel.queues.label_studio import exported_labels
from autorel.queues.labels import places_of
from autorel.queues.queues import ID, LABEL, Queue, Register
from autorel.store.workdir import Workdir
from autorel.tables.cells import texts
from autorel.tables.columns import find_column
from autorel.tables.files import File
from autorel.tables.reading import concatenate, read_batches
from autorel.tables.records import json_records
from autorel.tables.text import clean


@dataclass
class Response:
    """One rater's grades for a queue: ``places`` on the scale by row, from a file in ``folder``.

    The folder is empty unless the rater is named after the file.
    """

    rater: str
    folder: str = ""
    places: dict[int, list[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Filled:
    """A queue with the grades that people gave to some of its rows."""

    queue: Queue
    responses: list[Response] = field(default_factory=list)

    @cached_property
    def ratings(self) -> dict[int, list[int]]:
        """Everyone's places on the scale, by row."""
        ratings: dict[int, list[int]] = defaultdict(list)
        for response in self.responses:
            for row, places in response.places.items():
                ratings[row] += places
        return {row: sorted(places) for row, places in ratings.items()}


def read_filled(
    files: Sequence[File], workdir: Workdir, ignore: Sequence[str], encoding: str, rater: str | None = None
) -> list[Filled]:
    """Grades are ``rater``'s if one is given, else those of Label Studio's users, else go by their file's name."""
    register, ignored = Register(workdir), {parse_label(label) for label in ignore}
    found: dict[str, Filled] = {}
    distinct: dict[str, File] = {}
    for file in files:  # A copy of a file is no second opinion.
        distinct.setdefault(file.digest(), file)
    for file in distinct.values():
        given = [entry for entry in _labels(file, encoding, register) if entry[1].strip()]
        if not given:
            raise AutorelError(f"{file.name} has no grades yet. People put theirs under {LABEL!r}.")
        kept = [entry for entry in given if parse_label(entry[1]) not in ignored]
        if len(kept) < len(given):
            say(f"Left out {len(given) - len(kept):,} ignored labels of {file.name}.")
        groups = defaultdict(list)
        for id, label, user in kept:
            queue, row = register.require(id, file.name)
            found.setdefault(queue.name, Filled(queue))
            groups[queue.name, rater or user].append((row, id, label))
        for (name, who), entries in groups.items():
            response = Response(who) if who else Response(file.plain_name.stem, str(PurePosixPath(file.path).parent))
            _add(response, found[name].queue, entries, file.name)
            found[name].responses.append(response)
    return list(found.values())


def _add(response: Response, queue: Queue, entries: list[tuple[int, str, str]], source: str) -> None:
    rows, ids, labels = zip(*entries, strict=True)
    fix = "Correct it, or leave it out with ignore=[…]."
    places = places_of(labels, queue.scale, lambda at: f"{source}, {ID} {ids[at]}", fix)
    for row, place in zip(rows, places, strict=True):
        response.places.setdefault(row, []).append(place)


def _labels(file: File, encoding: str, register: Register) -> list[tuple[str, str, str]]:
    """Each row's id, label and rater, if the file names one."""
    if file.format in ("json", "jsonl"):
        records = list(json_records(file, encoding))
        if any("data" in record for record in records):
            return list(exported_labels(records, file.name))
    table = concatenate(list(read_batches(file, [{ID: ""}, {LABEL: ""}], encoding)))
    ids = texts(find_column(table, ID))
    _refuse_slipped_ids(table, ids, register, file.name)
    return [(id, label, "") for id, label in zip(ids, texts(find_column(table, LABEL)), strict=True)]


def _refuse_slipped_ids(table: pa.Table, ids: list[str], register: Register, source: str) -> None:
    """A spreadsheet may mangle a title, but only sorting some columns without the rest turns it into another row's."""
    if (titles := find_column(table, "title")) is None:
        return
    known: dict[str, set[str]] = {}
    for id, title in zip(ids, map(clean, texts(titles)), strict=True):
        # A title with no letters may be what a spreadsheet made of its own, as 7 is of 007.
        if (place := register.find(id)) and any(map(str.isalpha, title)):
            queue, row = place
            if queue.name not in known:
                known[queue.name] = set(queue.rows["title"].to_pylist())
            if title in known[queue.name] and title.casefold() != queue.rows["title"][row].as_py().casefold():
                raise AutorelError(
                    f"{source}: the {ID} {id} stands beside another row's title, so some columns were sorted "
                    "without the rest. Undo the sort, and sort whole rows."
                )
