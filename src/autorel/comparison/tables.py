"""A comparison's details, as tables."""

from dataclasses import asdict

import numpy as np
import pyarrow as pa

from autorel.comparison.comparison import Comparison
from autorel.comparison.judged_runs import JudgedRuns
from autorel.comparison.measures import DIAGNOSES
from autorel.qrels.catalogue import product_of
from autorel.qrels.judgements import UNJUDGED
from autorel.qrels.runs import Run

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
    names, count = comparison.study.catalogue.queries.columns(comparison.queries), len(comparison.queries)
    tables = []
    for name, figures in comparison.figures.items():
        diagnoses = comparison.diagnoses[name]
        compared = comparison.challengers and name in comparison.changes
        found = {
            "change": comparison.changes[name] if compared else pa.nulls(count, pa.float64()),
            "reachable": comparison.reachable[name],
            "diagnosis": pa.array(DIAGNOSES).take(pa.array(diagnoses, mask=diagnoses < 0)),
        }
        tables.append(pa.table({"run": pa.repeat(name, count), **names, **vars(figures), **found}))
    return pa.concat_tables(tables)


def irrelevant_results(study: JudgedRuns, run: Run) -> tuple[np.ndarray, np.ndarray]:
    """The pairs and ranks of irrelevant results in the first few positions.

    The products that turn up there for the most queries come first, since each is one fault with many effects.
    """
    pairs, ranks = run.top(min(TOP_POSITIONS, study.k))
    grades = study.labels.of(pairs)
    bad = (grades != UNJUDGED) & (grades < study.grading.fair)
    pairs, ranks, products = pairs[bad], ranks[bad], product_of(pairs[bad])
    times = np.bincount(products)[products]
    order = np.lexsort((ranks, np.where(times > 1, products, 0), -times))
    return pairs[order], ranks[order]


def irrelevant_table(study: JudgedRuns) -> pa.Table:
    tables = []
    for run in study.runs:
        pairs, ranks = irrelevant_results(study, run)
        tables.append(
            pa.table({"run": pa.repeat(run.name, len(pairs)), **study.catalogue.columns(pairs), "rank": ranks + 1})
        )
    return pa.concat_tables(tables)


def unjudged_table(study: JudgedRuns) -> pa.Table | None:
    pairs = study.unjudged(study.k)
    return pa.table(study.catalogue.columns(pairs)) if len(pairs) else None
