"""One thread runs the cascade, and takes together the requests that arrived while it was busy."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import accumulate, chain, groupby, pairwise
from typing import Any

import pyarrow as pa

from autorel.data.pairs import Pairs
from autorel.errors import AutorelError
from autorel.inference.answers import answer_pairs
from autorel.inference.known import Known, QueryGrades
from autorel.inference.labeller import Labeller
from autorel.inference.outputs import Output
from autorel.service.metrics import Metrics
from autorel.tables.text import fold

BATCH_PAIRS = 512
"""A batch takes no further request beyond this size, since all its requests wait for the last pair."""
GATHER_SECONDS, GATHER_PAIRS = 0.004, 64
"""How long a batch of fewer pairs than this waits for the clients that have just been answered to ask again."""


class Overloaded(AutorelError):
    """Too many pairs are waiting."""


@dataclass
class Job:
    """One request's pairs. ``known`` has the grades that apply to each of its queries, if any do."""

    labeller: Labeller
    pairs: Pairs
    known: dict[str, QueryGrades | None]
    output: Output | None
    answers: Future[Any] = field(default_factory=Future)


class Batcher:
    """Answers requests in their order of arrival. A lone client never waits for others to join it."""

    def __init__(self, max_waiting: int, metrics: Metrics) -> None:
        self._max_waiting, self._metrics = max_waiting, metrics
        self._jobs: deque[Job] = deque()
        self._changed, self._waiting, self._closed = threading.Condition(), 0, False
        self._clients = 0
        """How many requests were in hand when the last batch ended."""
        metrics.waiting.set_function(lambda: self._waiting)
        threading.Thread(target=self._work, name="autorel-batcher", daemon=True).start()

    def submit(self, labeller: Labeller, pairs: Pairs, known: Known, output: Output | None = None) -> Future[Any]:
        """The future table of `answer_pairs`, or with ``output`` its `Output.rows`."""
        job = Job(labeller, pairs, {query: known.queries.get(query) for query in map(fold, set(pairs.queries))}, output)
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
            self._changed.wait_for(
                lambda: len(self._jobs) >= self._clients or self._waiting >= GATHER_PAIRS, GATHER_SECONDS
            )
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
            shares = list(_shares(answers, batch))
        except Exception as error:
            if len(batch) == 1:
                self._release(batch)
                batch[0].answers.set_exception(error)
            else:  # One request's fault, such as reaching a paid stage's cap, must not fail the others.
                for job in batch:
                    self._answer([job])
            return
        self._release(batch)
        self._metrics.count_batch(answers)
        for job, share in zip(batch, shares, strict=True):
            job.answers.set_result(share)

    def _release(self, batch: list[Job]) -> None:
        with self._changed:
            self._waiting -= sum(len(job.pairs) for job in batch)
            self._clients = len(batch) + len(self._jobs)


def _shares(answers: pa.Table, batch: list[Job]) -> Iterator[Any]:
    """Each request's answers. Neighbours that want the same output get it from one conversion, which is far quicker."""
    for output, group in groupby(batch, lambda job: job.output):
        bounds = list(accumulate((len(job.pairs) for job in group), initial=0))
        own, answers = answers[: bounds[-1]], answers[bounds[-1] :]
        converted = output.rows(own, batch[0].labeller) if output else own
        yield from (converted[start:stop] for start, stop in pairwise(bounds))


def _joined(parts: list[Pairs]) -> Pairs:
    return Pairs(
        list(chain.from_iterable(part.queries for part in parts)),
        list(chain.from_iterable(part.titles for part in parts)),
        {name: list(chain.from_iterable(part.fields[name] for part in parts)) for name in parts[0].fields},
    )
