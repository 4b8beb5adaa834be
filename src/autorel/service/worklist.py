"""One queue as raters work through it: their grades and skips, and who is to grade what."""

import threading
import time
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from autorel.data.pairs import Pairs
from autorel.inference.known import Known, QueryGrades
from autorel.queues.grade_store import grades_path, save_grades, stored
from autorel.queues.queues import ADAPTIVE, WITH_SUGGESTIONS, Queue
from autorel.queues.responses import GradedQueue, Response
from autorel.service.model import file_version
from autorel.store import documents
from autorel.store.workdir import Workdir
from autorel.tables.text import clean, fold

CLAIM_SECONDS = 600
"""A query is kept for the rater who has it open until they have been idle for this long."""
WRITING = threading.Lock()
"""Raters of different queues take turns here, since the work directory's lock refuses rather than waits."""
Mark = int | Literal["skip"] | None
"""A grade's index on the scale, a skip, or None for neither."""


class PageState(documents.Document):
    """What the page keeps beside the grades.

    ``skipped`` has each rater's skipped rows, and ``claims`` the group that they have open. The ``settled`` groups
    reached the accuracy ``settle``.
    """

    skipped: dict[str, set[int]] = {}
    claims: dict[str, int] = {}
    settled: set[int] = msgspec.field(default_factory=set)
    settle: float = 0.9


class Tasks(NamedTuple):
    """Masks of the rows that still need a ``first`` grade, and a ``second`` one."""

    first: np.ndarray
    second: np.ndarray


class Progress(msgspec.Struct):
    """Counts of pairs. Those ``graded``, ``settled`` and ``left`` add up to all ``pairs``."""

    pairs: int
    graded: int
    settled: int
    left: int
    second: int
    queries_left: int


class Worklist:
    """Raters take one group of rows at a time, all of one query. Hold ``lock`` to use it.

    The grades live in the file that ``review filled=`` writes, and are read again whenever that file changes.
    ``overlap`` and ``settle`` are the keys of ``serve``. ``read_known`` gives all of people's grades, from anywhere.
    """

    def __init__(
        self, workdir: Workdir, queue: Queue, overlap: float, settle: float, read_known: Callable[[], Known]
    ) -> None:
        self.workdir, self.queue, self.lock, self._read_known = workdir, queue, threading.RLock(), read_known
        self.blind, self.adaptive = queue.info.pick not in WITH_SUGGESTIONS, queue.info.pick == ADAPTIVE
        self.queries, self.titles = (queue.rows[name].to_pylist() for name in ("query", "title"))
        self.groups = _groups(self.queries, in_order=self.blind)
        # The overlap is spread evenly from the first group on, so that raters who disagree find out early.
        overlaps_before = np.ceil(np.arange(self.groups.max() + 2) * overlap - 1e-9)
        self._needs_two = (np.diff(overlaps_before) > 0)[self.groups]
        self._state_path = workdir.queues / f"{queue.name}.page.json"
        self.state = documents.load(PageState, self._state_path) if self._state_path.exists() else PageState()
        if settle > self.state.settle:
            self.state.settled = set()
        self.state.settle = settle
        self._last_seen = {rater: self._state_path.stat().st_mtime for rater in self.state.claims}
        self._graded: tuple[object, GradedQueue] = None, GradedQueue(queue)

    @property
    def graded(self) -> GradedQueue:
        if (version := file_version(grades_path(self.workdir, self.queue))) != self._graded[0]:
            self._graded = version, stored(self.workdir, self.queue)
        return self._graded[1]

    @cached_property
    def earlier(self) -> Known:
        """The grades that this queue's queries have from elsewhere. Its own are left out, as they can be undone."""
        own = {(fold(self.queries[row]), self.titles[row]) for row in self.graded.ratings}
        known, queries = self._read_known(), {}
        for query in map(fold, set(self.queries)):
            grades = known.queries.get(query, QueryGrades()).grades
            if others := {title: grade for title, grade in grades.items() if (query, title) not in own}:
                queries[query] = QueryGrades(others)
        return Known(queries)

    @cached_property
    def _graded_elsewhere(self) -> np.ndarray:
        """A mask of the rows that need no grade. A queue that ``review`` picked is graded in full."""
        if not self.adaptive:
            return np.zeros(len(self.titles), bool)
        return self.earlier.grades(Pairs(self.queries, self.titles)) >= 0

    def rater(self, name: str) -> str:
        """A rater's name as it was first given, so that "Ann" and "ann" are one person."""
        names = [*(response.rater for response in self.graded.responses), *self.state.skipped, *self.state.claims]
        return next((each for each in names if fold(each) == fold(name)), clean(name))

    def grades_of(self, rater: str) -> dict[int, list[int]]:
        return next((response.grades for response in self.graded.responses if response.rater == rater), {})

    def rows(self, group: int) -> np.ndarray:
        return np.flatnonzero(self.groups == group)

    def _rater_counts(self) -> np.ndarray:
        """How many people have graded each row."""
        rows = [row for response in self.graded.responses for row in response.grades]
        return np.bincount(np.array(rows, int), minlength=len(self.titles))

    def tasks(self, rater: str | None = None) -> Tasks:
        """What is left for anyone, or for one rater."""
        raters, wanted = self._rater_counts(), np.ones(len(self.titles), bool)
        if rater is not None:
            wanted[[*self.grades_of(rater), *self.state.skipped.get(rater, ())]] = False
        unsettled = ~np.isin(self.groups, list(self.state.settled)) & ~self._graded_elsewhere
        return Tasks(wanted & (raters == 0) & unsettled, wanted & (raters == 1) & self._needs_two)

    def progress(self) -> Progress:
        first, second = self.tasks()
        pairs, graded, left = (
            len(first),
            int(((self._rater_counts() > 0) | self._graded_elsewhere).sum()),
            int(first.sum()),
        )
        queries = len({self.queries[row] for row in np.flatnonzero(first | second).tolist()})
        return Progress(pairs, graded, pairs - graded - left, left, int(second.sum()), queries)

    def next_group(self, rater: str) -> int | None:
        """The group that the rater has open if it is unfinished, or else the first that nobody else has open."""
        groups = np.unique(self.groups[np.logical_or(*self.tasks(rater))])
        since, claims = time.time() - CLAIM_SECONDS, self.state.claims
        taken = [group for other, group in claims.items() if other != rater and self._last_seen[other] > since]
        free = np.setdiff1d(groups, taken).tolist()
        return claims[rater] if claims.get(rater) in free else next(iter(free), None)

    def claim(self, rater: str, group: int | None) -> None:
        """Note which group the rater has open, if any."""
        self._last_seen[rater] = time.time()
        if self.state.claims.get(rater) != group:
            claims = self.state.claims | {rater: group}
            self._update_state(claims={name: claimed for name, claimed in claims.items() if claimed is not None})

    def mark(self, rater: str, row: int, mark: Mark) -> None:
        """Put the rater's mark for a row on the disk, in place of any earlier one. Doing so twice changes nothing."""
        with WRITING, self.workdir.lock("review", "taking grades back"):
            responses = {response.rater: response for response in self.graded.responses}
            own = responses.get(rater, Response(rater))
            grades = {other: given for other, given in own.grades.items() if other != row}
            if isinstance(mark, int):
                grades[row] = [mark]
            if grades != own.grades:
                responses[rater] = Response(rater, own.folder, grades)
                graded = GradedQueue(self.queue, [response for response in responses.values() if response.grades])
                save_grades(self.workdir, graded)
                self._graded = file_version(grades_path(self.workdir, self.queue)), graded
        if (mark == "skip") != (row in (skipped := self.state.skipped.get(rater, set()))):
            self._update_state(skipped=self.state.skipped | {rater: skipped ^ {row}})

    def set_settled(self, group: int, settled: bool) -> None:
        if settled != (group in self.state.settled):
            self._update_state(settled=self.state.settled ^ {group})

    def _update_state(self, **changes: object) -> None:
        documents.save(state := msgspec.structs.replace(self.state, **changes), self._state_path)
        self.state = state


def _groups(queries: list[str], in_order: bool) -> np.ndarray:
    """Number the rows by query. ``in_order`` joins only neighbours, so that half an audit is still a random sample."""
    if in_order:
        return np.cumsum([0, *(fold(one) != fold(other) for one, other in pairwise(queries))])
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(fold(query), len(numbers)) for query in queries])
