"""Ways to divide the queries: by a column of any input, and by their length."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.comparison.judged_runs import JudgedRuns
from autorel.errors import AutorelError, suggest
from autorel.qrels.catalogue import product_of, query_of
from autorel.qrels.inputs import InputTable

LENGTHS = ["(no text)", "1 word", "2 words", "3 words", "4 words", "5 or more words"]


class Facet(NamedTuple):
    """``codes`` has each query's index into ``values``."""

    column: str
    values: list[str]
    codes: np.ndarray


def facets_of(judged: JudgedRuns, columns: Sequence[str]) -> list[Facet]:
    queries = judged.labels.queries
    facets = [_column_facet(judged, column, queries) for column in dict.fromkeys(columns)]
    if any(texts := judged.catalogue.queries.text(queries)):
        facets.append(Facet("query length", LENGTHS, np.minimum([len(text.split()) for text in texts], 5)))
    return facets


def _column_facet(judged: JudgedRuns, column: str, queries: np.ndarray) -> Facet:
    """Each query's commonest value in a column. Ties go by the text, so the order of the rows changes nothing."""
    owners, cells = _cells(judged, column)
    table = pa.table({"query": owners, "value": cells})
    table = table.filter(np.isin(owners, queries) & pc.not_equal(pc.utf8_trim_whitespace(cells), "").to_numpy())
    counts = table.group_by(["query", "value"]).aggregate([([], "count_all")])
    counts = counts.sort_by([("count_all", "descending"), ("value", "ascending")])
    present, firsts, kinds = np.unique(counts["query"].to_numpy(), return_index=True, return_counts=True)
    if mixed := int((kinds > 1).sum()):
        judged.notes.append(f"{column} varies within {mixed:,} queries, and each counts under its commonest value.")
    values, codes = np.unique(counts["value"].to_numpy()[firsts], return_inverse=True)
    chosen = np.full(len(queries), len(values))
    chosen[np.searchsorted(queries, present)] = codes
    return Facet(column, [*values, "(empty)"], chosen)


def require_column(sources: list[InputTable], column: str) -> None:
    if not any(source.holds(column) for source in sources):
        known = {name for source in sources for name in source.table.column_names}
        raise AutorelError(
            f"by={column}: no input has that column.{suggest(column, known)} "
            "Add it to the labels, a run's table, queries= or products=."
        )


def _cells(judged: JudgedRuns, column: str) -> tuple[np.ndarray, pa.ChunkedArray]:
    """The column's cells with the query of each, from the first kind of input that has it."""
    inputs, catalogue = judged.inputs, judged.catalogue
    labels, human = ([ratings.source for ratings in files] for files in (inputs.labels, inputs.human))
    kinds = (inputs.queries, labels, inputs.runs, inputs.products, human)
    kind = next(kind for kind in kinds if any(source.holds(column) for source in kind))
    owners, chunks = [], []
    for source in (source for source in kind if source.holds(column)):
        if kind is inputs.products:
            rows = catalogue.products.first_rows(source)[product_of(judged.labels.pairs)]
            owners.append(query_of(judged.labels.pairs)[rows >= 0])
            chunks += source.strings(column).take(rows[rows >= 0]).chunks
        else:
            owners.append(catalogue.queries.codes[source])
            chunks += source.strings(column).chunks
    return np.concatenate(owners), pa.chunked_array(chunks, pa.string())
