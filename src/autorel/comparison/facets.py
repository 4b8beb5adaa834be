"""Ways to divide the queries: by a column of any input, and by their length."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from autorel.comparison.judged_runs import JudgedRuns
from autorel.errors import AutorelError, suggest
from autorel.qrels.catalogue import product_of, query_of
from autorel.qrels.inputs import InputTable

LENGTH = "query length"
LENGTHS = ["1 word", "2 words", "3 words", "4 words", "5 or more words"]
BLANK = "(empty)"


class Facet(NamedTuple):
    """``codes`` has each query's index into ``values``."""

    column: str
    values: list[str]
    codes: np.ndarray


def length_facet(texts: list[str]) -> Facet:
    words = np.array([len(text.split()) for text in texts])
    return Facet(LENGTH, ["(no text)", *LENGTHS], np.minimum(words, len(LENGTHS)))


def column_facet(study: JudgedRuns, column: str, queries: np.ndarray) -> Facet:
    """Each query's value in a column. Where its rows or products differ, it takes the commonest."""
    owners, cells = _cells(study, column)
    encoded = cells.combine_chunks().dictionary_encode()
    values = encoded.dictionary.to_pylist()
    codes = encoded.indices.to_numpy()
    filled = np.array([bool(value.strip()) for value in values], bool)[codes] & np.isin(owners, queries)
    combined, counts = np.unique(owners[filled].astype(np.int64) * len(values) + codes[filled], return_counts=True)
    owners, codes = np.divmod(combined, max(len(values), 1))
    # Ties go by the value's text, so that the order of the rows changes nothing.
    order = np.lexsort((np.argsort(np.argsort(np.array(values, object)))[codes], -counts, owners))
    present, firsts, kinds = np.unique(owners[order], return_index=True, return_counts=True)
    if mixed := int((kinds > 1).sum()):
        study.notes.append(f"{column} varies within {mixed:,} queries, and each counts under its commonest value.")
    chosen = np.full(len(queries), len(values))
    chosen[np.searchsorted(queries, present)] = codes[order][firsts]
    return Facet(column, [*values, BLANK], chosen)


def require_column(sources: list[InputTable], column: str) -> None:
    if not any(source.holds(column) for source in sources):
        known = {name for source in sources for name in source.table.column_names}
        raise AutorelError(
            f"by={column}: no input has that column.{suggest(column, known)} "
            "Add it to the labels, a run's table, queries= or products=."
        )


def _cells(study: JudgedRuns, column: str) -> tuple[np.ndarray, pa.ChunkedArray]:
    """The column's cells with the query of each, from the first kind of input that has it."""
    inputs, catalogue = study.inputs, study.catalogue
    labels, human = ([ratings.source for ratings in files] for files in (inputs.labels, inputs.human))
    kinds = (inputs.queries, labels, inputs.runs, inputs.products, human)
    kind = next(kind for kind in kinds if any(source.holds(column) for source in kind))
    owners, chunks = [], []
    for source in (source for source in kind if source.holds(column)):
        if kind is inputs.products:
            rows = catalogue.products.first_rows(source)[product_of(study.labels.pairs)]
            owners.append(query_of(study.labels.pairs)[rows >= 0])
            chunks += source.strings(column).take(rows[rows >= 0]).chunks
        else:
            owners.append(catalogue.queries.codes[source])
            chunks += source.strings(column).chunks
    return np.concatenate(owners), pa.chunked_array(chunks, pa.string())
