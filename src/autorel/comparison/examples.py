"""The queries that a run won and lost most, with their results, for the report to show."""

from typing import NamedTuple

import numpy as np

from autorel.comparison.comparison import Comparison
from autorel.comparison.measures import DIAGNOSES
from autorel.qrels.catalogue import query_of
from autorel.qrels.runs import Run

SHOWN_QUERIES, SHOWN_RESULTS = 5, 10


class Ranking(NamedTuple):
    """One run's results for a query: their ids and text, the ``grade``'s index on the scale, and ``by_model``."""

    run: str
    ndcg: float
    diagnosis: str | None
    results: list[dict[str, str | int]]


class Example(NamedTuple):
    query: dict[str, str]
    change: float
    rankings: list[Ranking]


def examples(comparison: Comparison, run: Run, sign: int) -> list[Example]:
    """The largest wins if ``sign`` is 1, and the largest losses if it is -1."""
    change, runs = comparison.changes[run.name], [comparison.baseline, run] if comparison.challengers else [run]
    found = []
    for index in np.argsort(-sign * change, kind="stable")[: min(SHOWN_QUERIES, (sign * change > 0).sum())]:
        query = comparison.judged.catalogue.queries.columns(comparison.queries[[index]])
        rankings = [_ranking(comparison, each, index) for each in runs]
        found.append(Example({name: cells[0].as_py() for name, cells in query.items()}, change[index], rankings))
    return found


def _ranking(comparison: Comparison, run: Run, index: int) -> Ranking:
    judged = comparison.judged
    pairs = run.pairs[query_of(run.pairs) == comparison.queries[index]][: min(judged.k, SHOWN_RESULTS)]
    grades = judged.labels.of(pairs)
    results = judged.table(pairs, grade=grades, by_model=grades != judged.by_people(pairs)).to_pylist()
    diagnosis = [*DIAGNOSES, None][comparison.diagnoses[run.name].kinds[index]]
    return Ranking(run.name, comparison.per_query[run.name].ndcg[index], diagnosis, results)
