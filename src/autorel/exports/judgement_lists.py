"""Labels in the formats of search tools. An id or a query that a format cannot hold is an error."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from autorel.errors import AutorelError
from autorel.exports.rows import ExportRows
from autorel.qrels.inputs import PRODUCT, QUERY
from autorel.tables.text import as_text

MAX_ID_BYTES = 512
"""OpenSearch and Elasticsearch refuse a longer ``_id``."""
MAX_LIST_NAME = 50
"""The Search Relevance Workbench refuses a longer name."""
INDEX_CHECK = (
    "String found = doc['_index'].value; if (found != params.index) { throw new IllegalArgumentException("
    "'The ratings name the index ' + params.index + ', but the results come from ' + found + "
    "'. Ratings cannot name an alias: export them again with index=' + found); } return true;"
)
"""A Painless script. ``_rank_eval`` matches ratings by the concrete index, and would score 0 under an alias."""


def qrels(graded: ExportRows) -> bytes:
    queries, products = graded.ids(QUERY, "qrels"), graded.ids(PRODUCT, "qrels")
    _refuse(queries, r"[\s\0]", "qrels", "query id", "white space")
    _refuse(products, r"[\s\0]", "qrels", "product id", "white space")
    rows = zip(queries, products, graded.whole_ratings("qrels", -127, 127), strict=True)
    return "".join(f"{query} 0 {product} {rating}\n" for query, product, rating in rows).encode()


def quepid(graded: ExportRows) -> bytes:
    queries, products = graded.texts(QUERY), graded.ids(PRODUCT, "quepid")
    _refuse(queries, r',.*"|".*,', "quepid", "query", "both a comma and a quote")
    _refuse(products, r'[,"\r\n]|^\s|\s$', "quepid", "product id", "a comma, a quote, a line break or an outer space")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["query", "docid", "rating"])
    writer.writerows(zip(queries, products, map(as_text, graded.ratings.tolist()), strict=True))
    return text.getvalue().encode()


def opensearch(graded: ExportRows, name: str, nested_limit: int) -> list[bytes]:
    """As many judgement lists as it takes to keep each under the server's limit, with every query whole."""
    if re.search(r'["\\<>]', name) or len(name) > MAX_LIST_NAME:
        raise AutorelError(
            f"OpenSearch refuses the name {name!r}. With name=, give one of up to {MAX_LIST_NAME} characters, "
            'without " \\ < or >.'
        )
    queries, products = graded.texts(QUERY), _document_ids(graded, "opensearch")
    ratings = [np.format_float_positional(number, trim="0") for number in graded.numbers]
    judgements = [
        {
            "query": queries[rows[0]],
            "ratings": [{"docId": products[row], "rating": ratings[graded.grades[row]]} for row in rows],
        }
        for rows in graded.groups
    ]
    # The Workbench stores a list as one document, and fails only after it has answered 200. Each query and each
    # rating is a nested object, and so is the list's metadata.
    lists: list[list[Any]] = []
    room = 0
    for judgement, rows in zip(judgements, graded.groups, strict=True):
        if len(rows) + 1 > room:
            lists.append([])
            room = nested_limit - 1
        if len(rows) + 1 > room:
            raise AutorelError(
                f"The query {queries[rows[0]][:100]!r} has {len(rows):,} ratings, more than one OpenSearch list holds. "
                "Drop some, or raise the server's index.mapping.nested_objects.limit and give it as nested_limit=."
            )
        lists[-1].append(judgement)
        room -= len(rows) + 1
    suffixes = [f" {number} of {len(lists)}" for number in range(1, len(lists) + 1)] if len(lists) > 1 else [""]
    return [
        _json(
            {"name": name[: MAX_LIST_NAME - len(suffix)] + suffix, "type": "IMPORT_JUDGMENT", "judgmentRatings": part}
        )
        for suffix, part in zip(suffixes, lists, strict=True)
    ]


def elasticsearch(graded: ExportRows, index: str, field: str, k: int, check_index: bool) -> bytes:
    """With ``check_index``, requests fail on the server, naming the right index, if ``index`` is an alias."""
    if re.search(r'[\\/*?"<>|,#\s]', index) or index != index.lower():
        raise AutorelError(f"index={index} cannot be the name of one index, which is all that a rating can hold.")
    script = {"source": INDEX_CHECK, "params": {"index": index}}
    check = {"post_filter": {"script": {"script": script}}} if check_index else {}
    ids, queries = graded.keys(QUERY), graded.texts(QUERY)
    products, ratings = _document_ids(graded, "elasticsearch"), graded.whole_ratings("elasticsearch", 0, 127)
    requests = [
        {
            "id": ids[rows[0]],
            "request": {"query": {"match": {field: queries[rows[0]]}}} | check,
            "ratings": [{"_index": index, "_id": products[row], "rating": ratings[row]} for row in rows],
        }
        for rows in graded.groups
    ]
    return _json({"requests": requests, "metric": {"dcg": {"k": k, "normalize": True}}})


def _document_ids(graded: ExportRows, format: str) -> list[str]:
    ids = graded.ids(PRODUCT, format)
    if long := next((id for id in ids if len(id.encode()) > MAX_ID_BYTES), None):
        raise _unfit(format, "product id", long, f"more than {MAX_ID_BYTES} bytes")
    return ids


def _refuse(values: Iterable[str], pattern: str, format: str, what: str, fault: str) -> None:
    if value := next(filter(re.compile(pattern).search, dict.fromkeys(values)), None):
        raise _unfit(format, what, value, fault)


def _unfit(format: str, what: str, value: str, fault: str) -> AutorelError:
    return AutorelError(
        f"format={format} cannot hold the {what} {value[:100]!r}, which has {fault}. "
        "Change it in the input, or choose another format."
    )


def _json(document: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"
