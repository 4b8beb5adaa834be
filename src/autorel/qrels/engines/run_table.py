"""The queries to send, and the table of their results."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa

from autorel.console import say
from autorel.errors import AutorelError
from autorel.qrels.engines.hits import Hit
from autorel.qrels.inputs import QUERY, InputTable
from autorel.tables.cells import to_column
from autorel.tables.text import fold


class Queries(NamedTuple):
    """Each distinct query. Two ids may share a text."""

    texts: list[str]
    ids: list[str] | None


def read_queries(sources: Sequence[InputTable]) -> Queries:
    by_id = all(source.has(QUERY.id) for source in sources)
    found: dict[str, str] = {}
    for source in sources:
        if not source.has(QUERY.text):
            raise AutorelError(f"{source.file.name} lacks the queries' text. Name its column with columns.query=NAME.")
        texts = source.text(QUERY)
        for row, (key, text) in enumerate(zip(source.ids(QUERY).to_pylist() if by_id else texts, texts, strict=True)):
            if not (text and key):
                lacking = "query_id" if text else "query"
                raise AutorelError(f"{source.where(row)} has no {lacking}. Fill it in, or remove it.")
            if found.setdefault(key, text) != text and fold(found[key]) != fold(text):
                raise AutorelError(
                    f"{source.where(row)}: the query_id {key!r} is both {found[key]!r} and {text!r}. "
                    "Give each query its own id, or remove the id column."
                )
    return Queries(list(found.values()), list(found) if by_id else None)


def run_table(queries: Queries, results: Mapping[str, list[Hit]], fields: Sequence[str]) -> pa.Table:
    """One row for each result, in the queries' order. A query with no results has one row with no product."""
    rankings = [results[text] for text in queries.texts]
    nothing = Hit(None, None, [None] * len(fields))  # type: ignore[arg-type]
    hits = [hit for ranking in rankings for hit in ranking or [nothing]]
    owners = pa.array([index for index, ranking in enumerate(rankings) for _ in range(len(ranking) or 1)])
    ranks = [rank for ranking in rankings for rank in range(1, len(ranking) + 1) or [None]]
    columns = {} if queries.ids is None else {"query_id": pa.array(queries.ids).take(owners)}
    columns |= {
        "query": pa.array(queries.texts).take(owners),
        "product_id": pa.array([hit.id for hit in hits], pa.string()),
        "rank": pa.array(ranks, pa.int64()),
        "score": pa.array([hit.score for hit in hits], pa.float64()),
    }
    # Readers of a run sort it by score, so the scores must not contradict the engine's order.
    if not all(map(_in_order_of_score, rankings)):
        scores, columns["score"] = columns["score"], pa.array([rank and -rank for rank in ranks], pa.float64())
        if scores.null_count < len(scores):
            columns["engine_score"] = scores
            say("The results are not in order of score, so score is minus the rank. engine_score has the engine's.")
    columns |= {name: to_column([hit.fields[index] for hit in hits]) for index, name in enumerate(fields)}
    return pa.table(columns)


def _in_order_of_score(hits: Sequence[Hit]) -> bool:
    scores = [hit.score for hit in hits if hit.score is not None]
    return len(scores) == len(hits) and all(above >= below for above, below in pairwise(scores))
