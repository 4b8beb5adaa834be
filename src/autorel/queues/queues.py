"""What each queue held, kept in the work directory, so that a filled file needs only its ids and labels."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Final, Literal

import msgspec
import pyarrow as pa

from autorel.data.grades import Scale
from autorel.data.pairs import PREFIX, TITLE_FIELDS
from autorel.errors import AutorelError
from autorel.store import documents
from autorel.store.workdir import Workdir
from autorel.tables.cells import texts
from autorel.tables.columns import find_column
from autorel.tables.text import clean, fold, pair_key
from autorel.tables.writing import write_table

ID, LABEL = "review_id", "label"
ID_FORM = re.compile(r"(r[0-9a-f]{10})-([0-9]{1,9})")
"""A queue's name and a row's number. It opens with a letter, so that no spreadsheet takes it for a number or a date."""
TEXTS = ("query_id", "product_id", "query", "title")
FIELDS = PREFIX + TITLE_FIELDS
"""Where several columns make up a title, a queue keeps them apart in this column too, for the next fit."""

Pick = Literal["uncertain", "informative", "suspect", "disputed", "random", "queries", "decisive"]
StoredPick = Pick | Literal["unjudged", "adaptive"]
UNJUDGED: Final = "unjudged"
"""The stored pick when no model had graded the input, so that the pairs are a random sample and not the hardest."""
ADAPTIVE: Final = "adaptive"
"""The stored pick of a file that is graded on the page, which asks only for each query's most informative pairs."""
WITH_SUGGESTIONS = ("uncertain", "informative", ADAPTIVE)
"""The picks whose raters see the model's grade. Those grades never measure it."""


class QueueInfo(msgspec.Struct, omit_defaults=True):
    """How a queue was picked, and from which cascade. An audit tests the accuracy ``goal``, which ``basis`` names.

    A queue of decisive pairs names its ``plan``. Defaults are not written, since a queue's name is a hash of this.
    """

    pick: StoredPick
    grades: list[str]
    cascade: str
    goal: float
    basis: str
    plan: str = ""

    @classmethod
    def without_goal(cls, pick: StoredPick, scale: Scale, plan: str = "") -> "QueueInfo":
        """For a queue that tests no cascade."""
        return cls(pick, list(scale.names), cascade="", goal=0.0, basis="", plan=plan)


@dataclass(frozen=True)
class Queue:
    """Pairs for people to grade.

    ``rows`` has the ``TEXTS`` that the input had, ``grade`` (an index on the scale, or -1), ``confidence``,
    ``by_model``, and ``weight`` (how many of the picked rows were this one). Judges' cells are stored as fields.
    """

    info: QueueInfo
    rows: pa.Table

    @cached_property
    def name(self) -> str:
        """The same pairs picked the same way are one queue, whatever files it is written to."""
        return "r" + hashlib.sha256(msgspec.json.encode([self.info, self.rows.to_pydict()])).hexdigest()[:10]

    @property
    def ids(self) -> list[str]:
        return [f"{self.name}-{number}" for number in range(1, len(self.rows) + 1)]

    @property
    def scale(self) -> Scale:
        return Scale(tuple(self.info.grades))

    @property
    def texts(self) -> pa.Table:
        names = [name for name in TEXTS if name in self.rows.column_names]
        return self.rows.select(names).add_column(0, ID, pa.array(self.ids))

    def cell(self, row: int, column: str) -> str:
        """A row's text in a column, or ``""`` if the queue has no such column."""
        return self.rows[column][row].as_py() if column in self.rows.column_names else ""

    def save(self, workdir: Workdir) -> None:
        table = self.rows.replace_schema_metadata({"autorel": msgspec.json.encode(self.info)})
        write_table(table, workdir.queues / f"{self.name}.parquet")


def hotkeys(numbers: Iterable[float], letters: str) -> list[str]:
    """A key for each grade's number: its own digit from 0 to 9, or else the next of the ``letters`` while they last."""
    spare = iter(letters)
    return [f"{number:g}" if number in range(10) else next(spare, "") for number in numbers]


def pair_keys(table: pa.Table) -> list[bytes]:
    """The `pair_key` of each row of a queue, or of stored labels."""
    return list(map(pair_key, table["query"].to_pylist(), table["title"].to_pylist()))


def load_queue(workdir: Workdir, name: str) -> Queue | None:
    path = workdir.queues / f"{name}.parquet"
    if not path.exists():
        return None
    rows = documents.load_table(path)
    queue = Queue(documents.table_metadata(QueueInfo, rows, path), rows)
    if queue.name != name:
        raise documents.damaged(path, "its rows have changed")
    return queue


class QueueIndex:
    """Finds the queue and row that an id stands for."""

    def __init__(self, workdir: Workdir) -> None:
        self.workdir = workdir
        self._load = cache(partial(load_queue, workdir))

    def find(self, id: str) -> tuple[Queue, int] | None:
        match = ID_FORM.fullmatch(fold(id))
        if not match:
            return None
        queue, row = self._load(match[1]), int(match[2]) - 1
        return (queue, row) if queue and 0 <= row < len(queue.rows) else None

    def require(self, id: str, source: str) -> tuple[Queue, int]:
        if found := self.find(id):
            return found
        if not id.strip():
            raise AutorelError(f"{source} has a label with no {ID}. Put its id back, or remove the row.")
        raise AutorelError(
            f"{source}: no queue in {self.workdir.root} has the {ID} {id[:40]!r}. "
            "Name the workdir= that wrote the queue, and leave its ids as they were."
        )


def refuse_slipped_ids(table: pa.Table, index: QueueIndex, source: str) -> None:
    """Refuse a file in which an id stands beside another row's title, as after sorting only some columns."""
    ids, titles = find_column(table, ID), find_column(table, "title")
    if ids is None or titles is None:
        return
    known: dict[str, set[str]] = {}
    for id, title in zip(texts(ids), map(clean, texts(titles)), strict=True):
        # A title with no letters may be what a spreadsheet made of its own, as 7 is of 007.
        if (origin := index.find(id)) and any(map(str.isalpha, title)):
            queue, row = origin
            if queue.name not in known:
                known[queue.name] = set(queue.rows["title"].to_pylist())
            if title in known[queue.name] and title.casefold() != queue.cell(row, "title").casefold():
                raise AutorelError(
                    f"{source}: the {ID} {id} stands beside another row's title, so some columns were sorted "
                    "without the rest. Undo the sort, and sort whole rows."
                )


def restored(table: pa.Table, workdir: Workdir, source: str) -> pa.Table:
    """Undo what a spreadsheet did to the ids and text of a filled queue. Other tables stay as they are."""
    ids, index = find_column(table, ID), QueueIndex(workdir)
    refuse_slipped_ids(table, index, source)
    origins = [] if ids is None else [index.find(id) or (None, 0) for id in texts(ids)]
    for column, name in enumerate(map(fold, table.column_names)):
        if name in TEXTS and any(queue for queue, _ in origins):
            values = [
                queue.cell(row, name) if queue and name in queue.rows.column_names else own
                for (queue, row), own in zip(origins, texts(table.column(column)), strict=True)
            ]
            table = table.set_column(column, name, pa.array(values, pa.string()))
    return table
