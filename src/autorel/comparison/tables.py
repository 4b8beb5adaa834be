"""A comparison's details, as tables."""

from dataclasses import asdict

import numpy as np
import pyarrow as pa

from autorel.comparison.comparison import Comparison
from autorel.comparison.judged_runs import JudgedRuns
from autorel.comparison.measures import DIAGNOSES
from autorel.qrels.catalogue import product_of
from autorel.qrels.judgements import UNJUDGED

TOP_POSITIONS = 3
SLICES = pa.schema(
    [
        *((name, pa.string()) for name in ("run", "column", "value")),
        ("cause", pa.bool_()),
        ("queries", pa.int64()),
        *((name, pa.float64()) for name in ("change", "low", "high", "contribution", "share")),
    ]
)


def slice_table(comparison: Comparison) -> pa.Table:
    rows = [{"run": name, **asdict(each)} for name, slices in comparison.slices.items() for each in slices]
    return pa.Table.from_pylist(rows, SLICES)


def query_table(comparison: Comparison) -> pa.Table:
    """A row for each run and labelled query."""
    names, count = comparison.judged.catalogue.queries.columns(comparison.queries), len(comparison.queries)
    tables = []
    for name, per_query in comparison.per_query.items():
        reachable, kinds = comparison.diagnoses[name]
        compared = comparison.challengers and name in comparison.changes
        found = {
            "change": comparison.changes[name] if compared else pa.nulls(count, pa.float64()),
            "reachable": reachable,
            "diagnosis": pa.array(DIAGNOSES).take(pa.array(kinds, mask=kinds < 0)),
        }
        tables.append(pa.table({"run": pa.repeat(name, count), **names, **vars(per_query), **found}))
    return pa.concat_tables(tables)


def irrelevant_table(judged: JudgedRuns) -> pa.Table:
    """Irrelevant results in the first few positions. Products that recur come first: one fix mends many queries."""
    tables = []
    for run in judged.runs:
        pairs, ranks = run.top(min(TOP_POSITIONS, judged.k))
        grades = judged.labels.of(pairs)
        bad = (grades != UNJUDGED) & (grades < judged.grading.fair)
        pairs, ranks, products = pairs[bad], ranks[bad], product_of(pairs[bad])
        times = np.bincount(products)[products]
        order = np.lexsort((ranks, np.where(times > 1, products, 0), -times))
        table = judged.table(pairs[order], rank=ranks[order] + 1)
        tables.append(table.add_column(0, "run", pa.repeat(run.name, len(pairs))))
    return pa.concat_tables(tables)
