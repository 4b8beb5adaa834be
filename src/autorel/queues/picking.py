"""Choosing a queue's rows in one pass, in memory that does not grow with the input.

The sampling unit is a pair, a row or a query. Each unit draws a priority, and the lowest ``size`` are kept.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from autorel.console import progress
from autorel.data.grades import Scale
from autorel.data.pairs import IDS, TITLE_FIELDS, Pairs, with_fields
from autorel.errors import AutorelError
from autorel.queues.queues import FIELDS, Pick
from autorel.store.workdir import HUMAN
from autorel.tables.cells import texts, to_numbers
from autorel.tables.columns import Columns, find_column, has_columns
from autorel.tables.files import File
from autorel.tables.reading import read_batches
from autorel.tables.text import pair_key, query_hashes

TIE_BREAK = 1e-9
WHOLE_QUERIES = ("queries", "informative")


class Row(NamedTuple):
    query_id: str
    product_id: str
    query: str
    title: str
    grade: int
    confidence: float | None
    by_model: bool
    title_fields: str
    judge_cells: tuple[str, ...] = ()


Drawn = tuple[float, object, Row]
"""A priority, a unit, and one of its rows."""


@dataclass
class Picker:
    """Draws ``size`` pairs, or for the picks in ``WHOLE_QUERIES`` that many queries.

    Attributes
    ----------
    named
        The roles whose column the command named. They never fall back on the usual name.
    judges
        The fields of the work directory's judges, whose cells the queue keeps for the next fit.
    judged
        The keys of the pairs that people have graded.
    usable
        Gives a mask of the queries that may be picked.
    checked
        False if the cascade's grades have no confidence yet.
    graded_
        Set by `choose` if the input has a model's grades to pick by.
    """

    pick: Pick
    size: int
    seed: int
    scale: Scale
    columns: Columns
    named: Collection[str] = ()
    judges: Sequence[str] = ()
    judged: Collection[bytes] = frozenset()
    usable: Callable[[list[str]], np.ndarray] | None = None
    checked: bool = True
    graded_: bool = field(default=False, init=False)

    def choose(self, files: Sequence[File], encoding: str) -> pa.Table:
        """The rows of a ``Queue``: the least confident first, or in random order."""
        # compare writes the usual column names, whatever the labelled data's are.
        needs = [self.columns.either("query", "query_id"), self.columns.either("title", "product_id")]
        rng, cutoff, read = np.random.default_rng(self.seed), np.inf, 0
        kept: dict[object, tuple[float, dict[Row, None]]] = {}
        with progress("Reading", None) as update:
            for file in files:
                for batch in read_batches(file, needs, encoding):
                    for priority, unit, row in self._drawn(batch, file.name, read, rng, cutoff):
                        rows = kept.setdefault(unit, (priority, {}))[1]
                        if self.pick in WHOLE_QUERIES or not rows:
                            rows[row] = None
                    kept = dict(sorted(kept.items(), key=lambda item: item[1][0])[: self.size])
                    cutoff = max(priority for priority, _ in kept.values()) if len(kept) == self.size else np.inf
                    update(read := read + len(batch), "rows")
        if not kept:
            raise AutorelError(f"{', '.join(file.name for file in files[:3])} has no {WANTED[self.pick]} to review.")
        # Shuffled within a query, since a ranker's order would sway the grades.
        shuffled = [sorted(rows, key=lambda row: pair_key(row.query, row.title)) for _, rows in kept.values()]
        return queue_rows([row for rows in shuffled for row in rows], self.judges)

    def _drawn(
        self, batch: pa.Table, source: str, first: int, rng: np.random.Generator, cutoff: float
    ) -> Iterator[Drawn]:
        """The batch's rows that may be picked, and whose priority is low enough. ``first`` counts the earlier rows."""
        columns, stated = self._columns(batch, source), find_column(batch, "confidence")
        graded = find_column(batch, "grade") is not None and (self.checked or self.pick != "uncertain")
        if graded and stated is None and self.pick == "uncertain":
            raise AutorelError(f"{source} has grades but no column 'confidence'. Give what annotate or compare wrote.")
        self.graded_ |= graded
        blank = np.full(len(batch), np.nan)
        confidences = blank if stated is None else to_numbers(stated, f"{source}, column confidence")
        if self.pick in WHOLE_QUERIES:
            hashes = query_hashes(columns.text(batch, "query") or [])
            priorities = self._scrambled(hashes)
        elif self.pick == "random":
            priorities = rng.random(len(batch))
        else:  # A pair that no stage could grade needs a person most.
            priorities = np.nan_to_num(confidences, nan=-1) + TIE_BREAK * rng.random(len(batch))
        taken = np.flatnonzero(priorities <= cutoff)
        if self.usable and len(taken) and (graded or self.pick != "uncertain"):  # Ungraded pairs are a fair sample.
            taken = taken[self.usable(columns.text(batch.take(taken), "query") or [])]
        rows = self._rows(batch.take(taken), columns, confidences[taken], source)
        for index, row in zip(taken.tolist(), rows, strict=True):
            pair = pair_key(row.query, row.title) if row.query and row.title else None
            by_person = row.grade >= 0 and not row.by_model
            if self.pick in WHOLE_QUERIES and row.query:
                yield priorities[index], hashes[index], row
            elif self.pick == "random" and pair and (row.by_model or not graded):
                yield priorities[index], first + index, row
            elif self.pick == "uncertain" and pair and not by_person and pair not in self.judged:
                # A comparison needs each unjudged pair of ids, though two may share their text.
                yield priorities[index], pair if graded else row, row

    def _columns(self, table: pa.Table, source: str) -> Columns:
        """The user's name for each column, or the usual one where this table lacks it."""
        columns = self.columns.found_in(table, keep=self.named)
        for role, key in (("query", "queries"), ("title", "products")):
            if not has_columns(table.column_names, columns.needs(role)):
                raise AutorelError(
                    f"{source} has no {role} for people to read. Name its column with columns.{role}=NAME, "
                    f"or, if compare wrote the file, give compare {key}=FILE."
                )
        return columns

    def _scrambled(self, hashes: np.ndarray) -> np.ndarray:
        """A draw for each query that is the same in every batch, and independent of the query's split."""
        salt, multiplier = np.random.default_rng(self.seed).integers(2**64, size=2, dtype=np.uint64)
        return (hashes ^ salt) * (multiplier | np.uint64(1)) / 2.0**64

    def _rows(self, table: pa.Table, columns: Columns, confidences: np.ndarray, source: str) -> Iterator[Row]:
        def column(name: str) -> list[str]:
            found = find_column(table, name)
            return [""] * len(table) if found is None else texts(found)

        grades = self.scale.encode(column("grade"), lambda _: source, "Name the workdir= whose cascade graded it.")
        by_model = [bool(grade >= 0 and stage != HUMAN) for grade, stage in zip(grades, column("stage"), strict=True)]
        ids = [column(columns.names(role)[0]) for role in IDS]
        stated = [None if np.isnan(value) else value for value in confidences.tolist()]
        pairs = Pairs.read(table, columns, [TITLE_FIELDS, *self.judges])
        fields, cells = pairs.fields[TITLE_FIELDS], [pair[2:] for pair in pairs.select(self.judges)]
        return map(Row, *ids, pairs.queries, pairs.titles, grades.tolist(), stated, by_model, fields, cells)


WANTED = {
    "uncertain": "pair of a training query that people have not graded",
    "informative": "pair that people have not graded",
    "random": "pair that the cascade graded",
    "queries": "query that the stages did not train on",
}


def queue_rows(rows: list[Row], judges: Sequence[str] = ()) -> pa.Table:
    """The ``rows`` of a `Queue`. A row that was drawn twice is asked about once, and has the weight 2."""
    weights = Counter(rows)
    kinds = [*[pa.string()] * 4, pa.int64(), pa.float64(), pa.bool_(), pa.string()]
    *values, cells = zip(*weights, strict=True)
    columns = dict(zip([*Row._fields[:-2], FIELDS], map(pa.array, values, kinds), strict=True))
    absent = [name for name in (*IDS, FIELDS) if not any(columns[name].to_pylist())]
    table = pa.table(columns | {"weight": list(weights.values())}).drop_columns(absent)
    by_judge = zip(judges, zip(*cells, strict=True), strict=True)
    return with_fields(table, {name: own for name, own in by_judge if any(own)})
