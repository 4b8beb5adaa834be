"""Judgement lists of OpenSearch's Search Relevance Workbench, and ``_rank_eval`` bodies for it and Elasticsearch."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from autorel.errors import AutorelError
from autorel.tables.formats.rows import Record, cannot_hold, rated_rows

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


class RatedQuery(NamedTuple):
    """A query and its ratings by product id. If queries have no ids, ``id`` repeats the text."""

    id: str
    text: str
    ratings: Mapping[str, float]


def lists_in(document: Record) -> list[Record]:
    """The judgement lists in the body of an import, or in the server's reply to a GET."""
    hits = document["hits"].get("hits", []) if isinstance(document.get("hits"), dict) else []
    return [each for each in [document, *(hit.get("_source", {}) for hit in hits)] if "judgmentRatings" in each]


def read_lists(documents: Iterable[Record]) -> Iterator[Record]:
    for judgement_list in (each for document in documents for each in lists_in(document)):
        queries = judgement_list["judgmentRatings"]
        if isinstance(queries, dict):  # The plugin's early versions keyed the ratings by query.
            queries = [{"query": text, "ratings": ratings} for text, ratings in queries.items()]
        for query in queries:
            ratings = ((rating["docId"], rating["rating"]) for rating in query["ratings"])
            yield from rated_rows({"query": query["query"]}, ratings)


def write_lists(queries: Sequence[RatedQuery], name: str, nested_limit: int) -> list[bytes]:
    """As many judgement lists as it takes to keep each under the server's limit, with every query whole."""
    if re.search(r'["\\<>]', name) or len(name) > MAX_LIST_NAME:
        raise AutorelError(
            f"OpenSearch refuses the name {name!r}. With name=, give one of up to {MAX_LIST_NAME} characters, "
            'without " \\ < or >.'
        )
    _refuse_long_ids(queries, "opensearch")
    # The Workbench stores a list as one document, and fails only after it has answered 200. Each query and each
    # rating is a nested object, and so is the list's metadata.
    lists: list[list[Record]] = []
    room = 0
    for _, text, ratings in queries:
        if len(ratings) + 1 > room:
            lists.append([])
            room = nested_limit - 1
        if len(ratings) + 1 > room:
            raise AutorelError(
                f"The query {text[:100]!r} has {len(ratings):,} ratings, more than one OpenSearch list holds. "
                "Drop some, or raise the server's index.mapping.nested_objects.limit and give it as nested_limit=."
            )
        rated = [{"docId": id, "rating": np.format_float_positional(n, trim="0")} for id, n in ratings.items()]
        lists[-1].append({"query": text, "ratings": rated})
        room -= len(ratings) + 1
    suffixes = [f" {number} of {len(lists)}" for number in range(1, len(lists) + 1)] if len(lists) > 1 else [""]
    names = [name[: MAX_LIST_NAME - len(suffix)] + suffix for suffix in suffixes]
    return [
        _json({"name": name, "type": "IMPORT_JUDGMENT", "judgmentRatings": part})
        for name, part in zip(names, lists, strict=True)
    ]


def read_rank_eval(bodies: Iterable[Record]) -> Iterator[Record]:
    for body in bodies:
        queries = [{"query_id": request["id"], "query": _query_text(request)} for request in body["requests"]]
        if all(query["query_id"] == query["query"] for query in queries):  # An export of labels without query ids.
            queries = [{"query": query["query"]} for query in queries]
        elif not all(query["query"] for query in queries):
            queries = [{"query_id": query["query_id"]} for query in queries]
        for query, request in zip(queries, body["requests"], strict=True):
            yield from rated_rows(query, ((rating["_id"], rating["rating"]) for rating in request["ratings"]))


def _query_text(request: Record) -> Any:
    """The text of a plain ``match`` or ``multi_match``, or a template's query parameter; None for anything else."""
    query, parameters = request.get("request", {}).get("query", {}), request.get("params", {})
    match = next(iter(query.get("match", {}).values()), query.get("multi_match", parameters))
    return match.get("query", match.get("query_string")) if isinstance(match, dict) else match


def write_rank_eval(queries: Sequence[RatedQuery], index: str, field: str, k: int, check_index: bool) -> bytes:
    """With ``check_index``, requests fail on the server, naming the right index, if ``index`` is an alias."""
    if re.search(r'[\\/*?"<>|,#\s]', index) or index != index.lower():
        raise AutorelError(f"index={index} cannot be the name of one index, which is all that a rating can hold.")
    _refuse_long_ids(queries, "elasticsearch")
    script = {"source": INDEX_CHECK, "params": {"index": index}}
    check = {"post_filter": {"script": {"script": script}}} if check_index else {}
    requests = [
        {
            "id": query.id,
            "request": {"query": {"match": {field: query.text}}} | check,
            "ratings": [{"_index": index, "_id": id, "rating": rating} for id, rating in query.ratings.items()],
        }
        for query in queries
    ]
    return _json({"requests": requests, "metric": {"dcg": {"k": k, "normalize": True}}})


def _refuse_long_ids(queries: Sequence[RatedQuery], format: str) -> None:
    if long := next((id for query in queries for id in query.ratings if len(id.encode()) > MAX_ID_BYTES), None):
        raise cannot_hold(format, "product id", long, f"more than {MAX_ID_BYTES} bytes")


def _json(document: Record) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"
