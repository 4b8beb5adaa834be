"""Labels as training sets for rankers: graded pairs, triplets, and groups for boosted trees."""

from collections.abc import Sequence
from itertools import islice
from math import isnan

import numpy as np
import pyarrow as pa

from autorel.console import say
from autorel.errors import AutorelError
from autorel.exports.rows import ExportRows
from autorel.qrels.inputs import PRODUCT, QUERY
from autorel.qrels.judgements import find
from autorel.qrels.runs import Run
from autorel.tables.cells import to_numbers
from autorel.tables.columns import add_columns, find_column, require_columns
from autorel.tables.text import fold

TEXT_FEATURES = ("likeness", "query_words", "title_words")
HIGHEST_LABEL = {"lightgbm": 30, "xgboost": 31}
MAX_LIGHTGBM_ROWS = 10_000


def pairs(graded: ExportRows) -> pa.Table:
    """``query``, ``title``, and a ``label`` from 0 for the worst grade to 1 for the best."""
    queries, titles = graded.texts(QUERY), graded.texts(PRODUCT)
    gains = graded.grading.gains
    return pa.table({"query": queries, "title": titles, "label": graded.values((gains - gains.min()) / np.ptp(gains))})


def likeness(queries: Sequence[str], titles: Sequence[str]) -> np.ndarray:
    """The share of each query's character trigrams that are in its title. This also works for text without spaces."""
    grams = {}
    for query in set(queries):
        padded = f" {fold(query)} "
        grams[query] = {padded[start : start + 3] for start in range(len(padded) - 2)}
    padded_titles = (f" {fold(title)} " for title in titles)
    return np.array(
        [
            sum(gram in title for gram in grams[query]) / max(len(grams[query]), 1)
            for query, title in zip(queries, padded_titles, strict=True)
        ]
    )


def triplets(graded: ExportRows, negatives: int, runs: Sequence[Run]) -> pa.Table:
    """Each of a query's best products with its hardest negatives.

    Those are the products graded below relevant that the runs put highest, and then those most like the query.
    """
    queries, titles = graded.texts(QUERY), graded.texts(PRODUCT)
    rank = np.full(len(graded), np.inf)
    for run in runs:
        order = np.argsort(run.pairs)
        indices = find(graded.pairs, run.pairs[order])
        if (indices < 0).all():
            raise AutorelError(f"The run {run.name} has none of the graded pairs. Write the ids alike in both.")
        rank = np.minimum(rank, np.append(run.ranks[order], np.inf)[indices])
    hardness = list(zip(rank.tolist(), (-likeness(queries, titles)).tolist(), strict=True))
    grades, relevant = graded.grades.tolist(), graded.grading.relevant
    found, lacking = [], 0
    for rows in graded.groups:
        best = max(relevant, *(grades[row] for row in rows))
        # Two products can share a title, and one text must never be both the right answer and a wrong one.
        good = {titles[row] for row in rows if grades[row] >= relevant}
        wrong = sorted((row for row in rows if titles[row] not in good), key=hardness.__getitem__)
        hardest = list(islice(dict.fromkeys(titles[row] for row in wrong), negatives))
        positives = dict.fromkeys(titles[row] for row in rows if grades[row] == best)
        found += [(queries[rows[0]], positive, negative) for positive in positives for negative in hardest]
        lacking += not (positives and hardest)
    lacks = f"a product graded {graded.grading.scale.names[relevant]} or better, or one graded lower"
    if not found:
        raise AutorelError(
            f"There is no triplet: every query lacks {lacks}. Choose another lowest relevant grade with relevant=GRADE."
        )
    if lacking:
        say(f"Left out {lacking:,} of {len(graded.groups):,} queries, which lack {lacks}.")
    return pa.table(list(zip(*found, strict=True)), names=["query", "positive", "negative"])


def groups(graded: ExportRows, format: str, features: Sequence[str]) -> tuple[pa.Table, list[str]]:
    """The input's rows, query by query, with ``qid`` and ``relevance``; and the names of the feature columns."""
    sizes = [len(rows) for rows in graded.groups]
    if format == "lightgbm" and max(sizes) > MAX_LIGHTGBM_ROWS:
        raise AutorelError(f"LightGBM takes {MAX_LIGHTGBM_ROWS:,} rows a query, and one has {max(sizes):,}. Drop some.")
    table = graded.table
    added = {
        "qid": pa.array(np.repeat(np.arange(len(sizes)), sizes)),
        "relevance": pa.array(graded.whole_ratings(format, 0, HIGHEST_LABEL[format])),
    }
    if features:
        require_columns(table.column_names, [{name: ""} for name in features], "The input")
        numbers = {name: to_numbers(find_column(table, name), f"The feature {name!r}") for name in features}
        table = table.select([i for i, name in enumerate(table.column_names) if fold(name) not in map(fold, features)])
        if clash := next((name for name in features if fold(name) in added), None):
            raise AutorelError(f"A feature cannot be called {clash!r}, as the export adds that column. Rename it.")
    else:
        queries, titles = graded.texts(QUERY), graded.texts(PRODUCT)
        words = [np.array([len(text.split()) for text in texts], float) for texts in (queries, titles)]
        numbers = dict(zip(TEXT_FEATURES, [likeness(queries, titles), *words], strict=True))
        say(f"The features are {', '.join(TEXT_FEATURES)}, from the text. Name columns of your own with features=[…].")
    return add_columns(table, added | {name: pa.array(values) for name, values in numbers.items()}), list(numbers)


def libsvm(table: pa.Table, features: Sequence[str], format: str) -> bytes:
    """LibSVM text. A missing value is left out for XGBoost, but is nan for LightGBM, which would assume a zero."""
    lines = []
    columns = (table[name].to_pylist() for name in ("relevance", "qid", *features))
    for relevance, qid, *values in zip(*columns, strict=True):
        if format == "xgboost":
            cells = [f"qid:{qid}", *(f"{index}:{value!r}" for index, value in enumerate(values) if not isnan(value))]
        else:
            cells = [f"{index}:{value!r}" for index, value in enumerate(values)]
        lines.append(f"{relevance} {' '.join(cells)}\n")
    return "".join(lines).encode()


def group_sizes(graded: ExportRows) -> bytes:
    return "".join(f"{len(rows)}\n" for rows in graded.groups).encode()
