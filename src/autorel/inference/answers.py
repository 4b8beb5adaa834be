"""From any rows to their answers: rows without text, people's grades and repeats never reach the cascade."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.data.grades import Scale
from autorel.data.labels import HUMAN
from autorel.inference.labeller import Labeller
from autorel.routing.router import RouteState
from autorel.scoring.scorer import UNREADABLE
from autorel.tables.text import pair_key

FAILED = " failed: "
"""In a reason, this follows the name of a stage that may do better when asked again. No name holds a colon."""


class UniquePairs:
    """``queries`` and ``titles`` are the distinct pairs to ask about. ``known`` maps a pair's key to its grade."""

    def __init__(self, queries: Sequence[str], titles: Sequence[str], known: Mapping[bytes, int]) -> None:
        places: dict[tuple[str, str], int] = {}
        self._place = np.array(
            [places.setdefault(pair, len(places)) for pair in zip(queries, titles, strict=True)], int
        )
        self._pairs = list(places)
        self._grade = np.full(len(places), -1)
        if known:
            self._grade[:] = [known.get(pair_key(*pair), -1) for pair in places]
        self._has_text = np.array([bool(query and title) for query, title in places], bool)
        self._asked = np.flatnonzero(self._has_text & (self._grade < 0))
        self.queries = [self._pairs[place][0] for place in self._asked.tolist()]
        self.titles = [self._pairs[place][1] for place in self._asked.tolist()]

    def answers(self, walk: RouteState, labeller: Labeller) -> pa.Table:
        """For each row: ``grade`` (a place on the scale, or -1), ``confidence``, ``stage`` and ``reason``."""
        grade, human = self._grade.copy(), self._grade >= 0
        confidence = np.where(human, 1.0, np.nan)
        stage, reason = np.full((2, len(grade)), None, object)
        stage[human] = HUMAN
        grade[self._asked], confidence[self._asked] = walk.grade, walk.confidence
        stage[self._asked] = labeller.cascade.answered_by(walk)
        for place in np.flatnonzero(grade < 0):
            reason[place] = _reason(*self._pairs[place], stage[place], labeller)
            stage[place] = None
        columns = {
            "grade": pa.array(grade),
            "confidence": pa.array(confidence, mask=grade < 0),
            "stage": pa.array(stage, pa.string()),
            "reason": pa.array(reason, pa.string()),
        }
        return pa.table(columns).take(self._place)


def _reason(query: str, title: str, stage: str, labeller: Labeller) -> str:
    if not (query and title):
        return "no query" if title else "no title" if query else "no query or title"
    cause = labeller.failure(query, title)
    return f"{stage} cannot read it: {cause}" if cause == UNREADABLE else f"{stage}{FAILED}{cause}"


def count_failed(answers: pa.Table) -> int:
    """The number of rows that a stage failed on."""
    return pc.sum(pc.match_substring(answers["reason"], FAILED), min_count=0).as_py()


def output_columns(
    answers: pa.Table, scale: Scale, min_confidence: float | None, reasons: bool
) -> dict[str, pa.Array | pa.ChunkedArray]:
    """The answers as users get them."""
    columns = {
        "grade": scale.decode(answers["grade"].to_numpy()),
        "confidence": answers["confidence"],
        "stage": answers["stage"],
    }
    if min_confidence is not None:
        columns["needs_review"] = pc.less(answers["confidence"], min_confidence).fill_null(True)
    if reasons:
        columns["reason"] = answers["reason"]
    return columns
