"""One thread runs the cascade, and takes together the requests that arrived while it was busy."""

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain

import pyarrow as pa

from autorel.data.pairs import Pairs
from autorel.errors import AutorelError
from autorel.inference.answers import answer_pairs
from autorel.inference.known import Known, QueryGrades
from autorel.inference.labeller import Labeller
from autorel.service.metrics import Metrics
from autorel.tables.text import fold

BATCH_PAIRS = 512
"""A batch takes no further request beyond this size, since all its requests wait for the last pair."""


class Overloaded(AutorelError):
    """Too many pairs are waiting."""


@dataclass
class Job:
    """One request's pairs. ``known`` has the grades that apply to each of its queries, if any do."""

    labeller: Labeller
    pairs: Pairs
    known: dict[str, QueryGrades | None]
    answers: Future[pa.Table] = field(default_factory=Future)


class Batcher:
    """Answers requests in their order of arrival. A lone request never waits for others to join it."""

    def __init__(self, max_waiting: int, metrics: Metrics) -> None:
        self._max_waiting, self._metrics = max_waiting, metrics
        self._jobs: deque[Job] = deque()
        self._changed, self._waiting, self._closed = threading.Condition(), 0, False
        metrics.waiting.set_function(lambda: self._waiting)
        threading.Thread(target=self._work, name="autorel-batcher", daemon=True).start()

    def submit(self, labeller: Labeller, pairs: Pairs, known: Known) -> Future[pa.Table]:
        """The future result of `answer_pairs`."""
        job = Job(labeller, pairs, {query: known.queries.get(query) for query in map(fold, set(pairs.queries))})
        job.answers.set_running_or_notify_cancel()  # From here on, a caller that gives up cannot cancel it.
        with self._changed:
            if self._waiting and self._waiting + len(pairs) > self._max_waiting:
                raise Overloaded(f"{self._waiting:,} pairs are waiting already. Try again, or raise max_waiting=.")
            self._jobs.append(job)
            self._waiting += len(pairs)
            self._changed.notify()
        return job.answers

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _work(self) -> None:
        while batch := self._next_batch():
            self._answer(batch)
            del batch  # Or an idle thread would keep a replaced cascade in memory.

    def _next_batch(self) -> list[Job]:
        """The oldest requests, as far as they share a cascade and agree on each query's known grades."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closed)
            batch: list[Job] = []
            known: dict[str, QueryGrades | None] = {}
            size = 0
            while self._jobs and not self._closed:
                job = self._jobs[0]
                if batch and (
                    size + len(job.pairs) > BATCH_PAIRS
                    or job.labeller is not batch[0].labeller
                    or any(known.get(query, grades) is not grades for query, grades in job.known.items())
                ):
                    break
                batch.append(self._jobs.popleft())
                known |= job.known
                size += len(job.pairs)
            return batch

    def _answer(self, batch: list[Job]) -> None:
        pairs = _joined([job.pairs for job in batch])
        known = Known({query: grades for job in batch for query, grades in job.known.items() if grades})
        try:
            answers = answer_pairs(batch[0].labeller, pairs, known)
        except Exception as error:
            if len(batch) == 1:
                self._release(pairs)
                batch[0].answers.set_exception(error)
            else:  # One request's fault, such as reaching a paid stage's cap, must not fail the others.
                for job in batch:
                    self._answer([job])
            return
        self._release(pairs)
        self._metrics.count_batch(answers)
        start = 0
        for job in batch:
            job.answers.set_result(answers.slice(start, len(job.pairs)))
            start += len(job.pairs)

    def _release(self, pairs: Pairs) -> None:
        with self._changed:
            self._waiting -= len(pairs)


def _joined(parts: list[Pairs]) -> Pairs:
    return Pairs(
        list(chain.from_iterable(part.queries for part in parts)),
        list(chain.from_iterable(part.titles for part in parts)),
        {name: list(chain.from_iterable(part.fields[name] for part in parts)) for name in parts[0].fields},
    )
