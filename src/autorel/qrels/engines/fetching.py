"""Sending many queries to an engine, a few at a time."""

import math
from collections.abc import Generator, Sequence
from functools import partial
from multiprocessing.pool import ThreadPool

from autorel.errors import AutorelError
from autorel.qrels.engines.connection import Connection, Fault, PassingFault
from autorel.qrels.engines.hits import Hit
from autorel.qrels.engines.services import Service
from autorel.retries import Stopped

MAX_BATCH_HITS = 10_000
Results = dict[str, list[Hit]]


def fetch(
    service: Service, connection: Connection, queries: Sequence[str], concurrency: int, batch: int
) -> Generator[Results, None, None]:
    """Yield results as they arrive. The first fault that retries do not cure ends the search."""
    size = min(batch, math.ceil(len(queries) / concurrency), MAX_BATCH_HITS // service.spec.k)
    size = max(size, 1) if service.can_batch else 1
    batches = (queries[start : start + size] for start in range(0, len(queries), size))
    first: Fault | None = None
    # Unlike concurrent.futures, this pool lets Ctrl-C end the program while a request hangs.
    with ThreadPool(concurrency) as pool:
        for results, fault in pool.imap_unordered(partial(_search, service, connection), batches):
            if results:
                yield results
            first = first or fault
    if first:
        query = f", for the query {first.query[:100]!r}," if first.query else ""
        tries = f" That was try {connection.retries.retries + 1}." if isinstance(first, PassingFault) else ""
        text = connection.credentials.redacted(str(first))
        raise AutorelError(f"The engine at {connection.origin}{query} {text}.{tries}")


def _search(service: Service, connection: Connection, queries: Sequence[str]) -> tuple[Results, Fault | None]:
    """One batch's results, and any fault that ended it. Each retry asks only for the unanswered queries."""
    results: Results = {}

    def attempt() -> None:
        asked, faults = [query for query in queries if query not in results], []
        try:
            for query, answer in zip(asked, service.search(connection, asked), strict=True):
                if isinstance(answer, Fault):
                    answer.query = query
                    faults.append(answer)
                else:
                    results[query] = answer
        except Fault as fault:
            fault.query = asked[0] if len(asked) == 1 else None
            raise
        if faults:
            # A lasting fault goes first, since it makes another try useless.
            raise min(faults, key=lambda fault: isinstance(fault, PassingFault))

    try:
        if not connection.retries.stop.is_set():
            connection.retries.call(attempt)
    except Stopped:
        pass
    except Fault as fault:
        connection.retries.stop.set()
        return results, fault
    return results, None
