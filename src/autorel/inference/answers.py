"""Answers for rows of pairs. Repeats, rows without text and rows that people graded never reach the cascade."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.console import progress
from autorel.data.pairs import Pairs, column_of
from autorel.data.ratings import HUMAN
from autorel.inference.known import Known
from autorel.inference.labeller import Labeller, Routed
from autorel.inference.outputs import Output
from autorel.scoring.scorer import UNREADABLE
from autorel.store.cascades import Cascade
from autorel.tables.aliases import with_usual_names
from autorel.tables.columns import Columns, has_columns
from autorel.tables.frames import as_arrow, with_columns

CHUNK_PAIRS = 32768
FAILED = " failed: "
"""Marks a ``reason`` as a stage's failure, which is worth a retry. No stage's name can contain it."""


class UniquePairs:
    """Rows grouped by all that the stages read. ``pairs`` has one of each group that needs the cascade."""

    def __init__(self, rows: Pairs, known: Known) -> None:
        groups: dict[tuple[str, ...], int] = {}
        self._group = np.array([groups.setdefault(row, len(groups)) for row in rows], int)
        self._unique = rows if len(groups) == len(rows) else rows.take(np.unique(self._group, return_index=True)[1])
        self._grade = known.grades(self._unique)
        has_text = np.array([bool(row[0] and row[1]) for row in groups], bool)
        self._routed = np.flatnonzero(has_text & (self._grade < 0))
        self.pairs = self._unique.take(self._routed)

    def answers(self, routed: Routed, cascade: Cascade) -> pa.Table:
        """For each row: ``grade`` (an index on the scale, or -1), ``confidence``, ``stage`` and ``reason``.

        ``informed`` marks the rows that known grades informed, and `distributions` reads the column ``distribution``.
        ``needs_judge`` names a judge whose grade the row should have had.
        """
        grade, human, state = self._grade.copy(), self._grade >= 0, routed.routing.state
        confidence = np.where(human, 1.0, np.nan)
        stage, reason = np.full((2, len(grade)), None, object)
        stage[human] = HUMAN
        grade[self._routed], confidence[self._routed] = state.grade, state.confidence
        stage[self._routed] = cascade.answered_by(state)
        size, informed = len(cascade.grades), np.zeros(len(grade), bool)
        chances = np.where(human[:, None], np.eye(size)[grade], np.nan)
        chances[self._routed], informed[self._routed] = routed.routing.distributions(size), routed.routing.informed
        wanted = np.full(len(grade), None, object)
        wanted[self._routed] = np.array([*cascade.names, None], object)[routed.routing.wanted]
        causes = {self._routed[row]: cause for row, cause in routed.failures.items()}
        for index in np.flatnonzero(grade < 0).tolist():
            query, title = self._unique.queries[index], self._unique.titles[index]
            reason[index] = _reason(query, title, stage[index], causes.get(index, "it gave no usable answer"))
            if wanted[index]:
                reason[index] = f"the column of {wanted[index]} is empty or missing"
            stage[index] = None
        columns = {
            "grade": pa.array(grade),
            "confidence": pa.array(confidence, mask=(grade < 0) if cascade.checked else ~human),
            "stage": pa.array(stage, pa.string()),
            "reason": pa.array(reason, pa.string()),
            "needs_judge": pa.array(wanted, pa.string()),
            "informed": pa.array(informed),
            "distribution": pa.FixedSizeListArray.from_arrays(chances.ravel(), size),
        }
        return pa.table(columns) if len(grade) == len(self._group) else pa.table(columns).take(self._group)


def _reason(query: str, title: str, stage: str, cause: str) -> str:
    if not (query and title):
        return "no query" if title else "no title" if query else "no query or title"
    return f"{stage} cannot read it: {cause}" if cause == UNREADABLE else f"{stage}{FAILED}{cause}"


def route_in_chunks(
    labeller: Labeller, pairs: Pairs, known: Known, activity: str | None = None
) -> Iterator[tuple[UniquePairs, Routed]]:
    """Route any number of pairs, in at least one chunk. ``activity`` is the title of a progress bar."""
    pairs = pairs.select(known.fields(labeller.fields))
    with progress(activity, len(pairs)) if activity else nullcontext(None) as update:
        for start in range(0, max(len(pairs), 1), CHUNK_PAIRS):
            unique = UniquePairs(pairs.take(slice(start, start + CHUNK_PAIRS)), known)
            yield unique, labeller.route(unique.pairs, known=known)
            if update:
                update(min(start + CHUNK_PAIRS, len(pairs)), "")


def answer_pairs(labeller: Labeller, pairs: Pairs, known: Known, activity: str | None = None) -> pa.Table:
    """`UniquePairs.answers` for any number of pairs."""
    chunks = route_in_chunks(labeller, pairs, known, activity)
    return pa.concat_tables([unique.answers(routed, labeller.cascade) for unique, routed in chunks])


def annotate_table(labeller: Labeller, frame: Any, columns: Columns, known: Known, output: Output) -> Any:
    """A copy of a pandas, Polars or Arrow table, with its answers."""
    needs = columns.needs("query", "title")
    names = [columns.query, *columns.names("title"), *(column_of(name, columns) for name in labeller.fields)]
    # Only those columns are converted, unless they have to be found under other tools' names.
    usual = has_columns(getattr(frame, "column_names", getattr(frame, "columns", [])), needs)
    table = with_usual_names(as_arrow(frame, names if usual else None), needs, "The table")
    answers = answer_pairs(labeller, Pairs.read(table, columns, known.fields(labeller.fields)), known)
    return with_columns(frame, output.columns(answers, labeller))


def count_failed(answers: pa.Table) -> int:
    """The number of rows that a stage failed on."""
    return pc.sum(pc.match_substring(answers["reason"], FAILED), min_count=0).as_py()
