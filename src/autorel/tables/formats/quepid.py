"""Quepid's ratings, cases, books and snapshots, and Rated Ranking Evaluator's ratings, which Quepid also exports."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from autorel.errors import AutorelError
from autorel.tables.files import File
from autorel.tables.formats.rows import Record, rated_rows, refuse_matching
from autorel.tables.text import as_text

RATINGS_HEADER = ["query", "docid", "rating"]


def write_ratings(queries: Sequence[str], product_ids: Sequence[str], ratings: Sequence[float]) -> bytes:
    refuse_matching(queries, r',.*"|".*,', "quepid", "query", "both a comma and a quote")
    fault = "a comma, a quote, a line break or an outer space"
    refuse_matching(product_ids, r'[,"\r\n]|^\s|\s$', "quepid", "product id", fault)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(RATINGS_HEADER)
    writer.writerows(zip(queries, product_ids, map(as_text, ratings), strict=True))
    return text.getvalue().encode()


def is_browser_export(header: list[str]) -> bool:
    """Whether this is the header of a detailed export or a snapshot."""
    starts = (["Team Name", "Case Name"], ["Snapshot Name", "Snapshot Time"])
    return header[:2] in starts and header[2:4] == ["Case ID", "Query Text"]


def undouble_quotes(table: pa.Table, file: File, encoding: str) -> pa.Table:
    """Quepid's browser exports double each quote even in a field that they do not put in quotes."""
    return pa.table([pc.replace_substring(column, '""', '"') for column in table.columns], table.column_names)


def read_cases(cases: Iterable[Record]) -> Iterator[Record]:
    """The JSON of a case or of its ratings. A query's ratings are a list, or an object keyed by document."""
    for query in (query for case in cases for query in case["queries"]):
        text, ratings = {"query": query.get("query_text", query.get("query"))}, query.get("ratings") or []
        yield from rated_rows(text, ratings.items()) if isinstance(ratings, dict) else _rated(text, ratings)


def read_books(books: Iterable[Record]) -> Iterator[Record]:
    for pair in (pair for book in books for pair in book["query_doc_pairs"]):
        fields = pair.get("document_fields") or {}
        fields = json.loads(fields) if isinstance(fields, str) else fields
        # A product's own field of one of these names would be mistaken for the grade or the query's id.
        row = {name: value for name, value in fields.items() if name.lower() not in ("grade", "label", "query_id")}
        row |= {"query": pair["query_text"], "product_id": pair["doc_id"]}
        yield from _rated(row, pair.get("judgements") or [{}])


def _rated(row: Record, judgements: Iterable[Record]) -> Iterator[Record]:
    for judgement in judgements:
        skipped = judgement.get("unrateable") or judgement.get("judge_later")
        product = {"product_id": judgement["doc_id"]} if "doc_id" in judgement else {}
        rating = None if skipped else judgement.get("rating")
        yield row | product | {"label": rating, "rater": judgement.get("user_email")}


def is_rre(document: Record) -> bool:
    return "topics" in document or "query_groups" in document or ("queries" in document and "id_field" in document)


def read_rre(documents: Iterable[Record]) -> Iterator[Record]:
    """Topics hold groups of queries, and either level may be left out. A query without ratings has its group's."""
    for document in documents:
        placeholder = document.get("query_placeholder", "$query")
        groups = (group for topic in document.get("topics", [document]) for group in topic.get("query_groups", [topic]))
        for group in groups:
            for query in group.get("queries", [group]):
                rated = query.get("relevant_documents", group.get("relevant_documents")) or {}
                yield from rated_rows({"query": query["placeholders"][placeholder]}, _rre_ratings(rated))


def _rre_ratings(rated: Record) -> Iterator[tuple[str, object]]:
    """Either each gain has a list of documents, or each document has a gain."""
    for key, value in rated.items():
        if isinstance(value, list):
            yield from ((id, key) for id in value)
        elif (gain := value.get("gain", value.get("rating"))) is not None:
            yield key, gain
        else:
            raise AutorelError(f"The relevant document {key!r} has no 'gain'. Give it one.")
