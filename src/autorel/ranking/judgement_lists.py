"""Labels in the formats of search tools. An id or a query that a format cannot hold is an error."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from autorel.data.text import as_text
from autorel.errors import AutorelError
from autorel.ranking.graded import Graded
from autorel.ranking.sheets import PRODUCT, QUERY

MOST_ID_BYTES = 512
"""OpenSearch and Elasticsearch refuse a longer ``_id``."""


def qrels(graded: Graded) -> bytes:
    queries, products = graded.ids(QUERY, "qrels"), graded.ids(PRODUCT, "qrels")
    _refuse(queries, r"[\s\0]", "qrels", "query id", "white space")
    _refuse(products, r"[\s\0]", "qrels", "product id", "white space")
    rows = zip(queries, products, graded.whole_ratings("qrels", -127, 127), strict=True)
    return "".join(f"{query} 0 {product} {rating}\n" for query, product, rating in rows).encode()


def quepid(graded: Graded) -> bytes:
    queries, products = graded.texts(QUERY), graded.ids(PRODUCT, "quepid")
    _refuse(queries, r',.*"|".*,', "quepid", "query", "both a comma and a quote")
    _refuse(products, r'[,"\r\n]|^\s|\s$', "quepid", "product id", "a comma, a quote, a line break or an outer space")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["query", "docid", "rating"])
    writer.writerows(zip(queries, products, map(as_text, graded.ratings.tolist()), strict=True))
    return text.getvalue().encode()


def opensearch(graded: Graded, name: str) -> bytes:
    if re.search(r'["\\<>]', name):
        raise AutorelError(f'OpenSearch refuses the name {name!r}. Give one without " \\ < or >, with name=.')
    queries, products = graded.texts(QUERY), _document_ids(graded, "opensearch")
    ratings = [np.format_float_positional(number, trim="0") for number in graded.numbers]
    judgements = [
        {
            "query": queries[rows[0]],
            "ratings": [{"docId": products[row], "rating": ratings[graded.grades[row]]} for row in rows],
        }
        for rows in graded.groups
    ]
    return _json({"name": name, "type": "IMPORT_JUDGMENT", "judgmentRatings": judgements})


def elasticsearch(graded: Graded, index: str, field: str, k: int) -> bytes:
    ids, queries = graded.keys(QUERY), graded.texts(QUERY)
    products, ratings = _document_ids(graded, "elasticsearch"), graded.whole_ratings("elasticsearch", 0, 127)
    requests = [
        {
            "id": ids[rows[0]],
            "request": {"query": {"match": {field: queries[rows[0]]}}},
            "ratings": [{"_index": index, "_id": products[row], "rating": ratings[row]} for row in rows],
        }
        for rows in graded.groups
    ]
    return _json({"requests": requests, "metric": {"dcg": {"k": k, "normalize": True}}})


def _document_ids(graded: Graded, format: str) -> list[str]:
    ids = graded.ids(PRODUCT, format)
    if long := next((id for id in ids if len(id.encode()) > MOST_ID_BYTES), None):
        raise _unfit(format, "product id", long, f"more than {MOST_ID_BYTES} bytes")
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
