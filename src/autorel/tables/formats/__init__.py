"""Other tools' files. ``FORMATS`` says how to recognise and read each; a module holds a tool's readers and writers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa

from autorel.tables.files import File
from autorel.tables.formats import beir, benchmarks, labelling, opensearch, quepid, trec
from autorel.tables.formats.rows import Record

LABELS, RUNS = ("labels", "pairs"), ("runs", "pairs")


@dataclass(frozen=True)
class Format:
    """``holds`` lists what a file of this format can be read as, in the terms of `columns.content_of`."""

    name: str
    recognises: Callable[[Any], object]
    holds: Sequence[str] = field(default=("labels", "pairs", "runs", "queries", "products"), kw_only=True)


@dataclass(frozen=True)
class LineFormat(Format):
    """Lines of text with no header, recognised by the first few."""

    read: Callable[[File, str], pa.Table]


@dataclass(frozen=True)
class JsonFormat(Format):
    """Nested JSON, recognised by its first object. ``read`` turns the objects into flat rows."""

    read: Callable[[Iterable[Record]], Iterator[Record]]


@dataclass(frozen=True)
class CsvFormat(Format):
    """A table that is recognised by its header. ``mend`` turns it into an ordinary one.

    The tool may write rows that have only the fields ``header[:short_row]``.
    """

    mend: Callable[[pa.Table, File, str], pa.Table] = lambda table, file, encoding: table
    short_row: int | None = None


TREC_RUN = LineFormat("a TREC run", trec.RUN.starts, trec.RUN.read, holds=RUNS)
TREC_QRELS = LineFormat("TREC qrels", trec.QRELS.starts, trec.QRELS.read, holds=LABELS)
QUERY_LINES = LineFormat("one query a line", bool, benchmarks.read_queries)
FORMATS: tuple[Format, ...] = (
    LineFormat("a RankLib list", benchmarks.is_ranklib, benchmarks.read_ranklib, holds=LABELS),
    TREC_RUN,
    TREC_QRELS,
    LineFormat("an MS MARCO run", trec.is_msmarco_run, trec.MSMARCO_RUN.read, holds=RUNS),
    LineFormat("MS MARCO's topics", benchmarks.is_id_and_text, benchmarks.read_topics, holds=["queries"]),
    LineFormat("MS MARCO's collection", benchmarks.is_id_and_text, benchmarks.read_collection, holds=["products"]),
    JsonFormat("an OpenSearch judgement list", opensearch.lists_in, opensearch.read_lists),
    JsonFormat("a _rank_eval body", lambda first: "requests" in first, opensearch.read_rank_eval),
    JsonFormat("a Quepid book", lambda first: "query_doc_pairs" in first, quepid.read_books),
    JsonFormat("Rated Ranking Evaluator's ratings", quepid.is_rre, quepid.read_rre),
    JsonFormat("a Quepid case", lambda first: isinstance(first.get("queries"), list), quepid.read_cases),
    JsonFormat("a Label Studio export", lambda first: type(first.get("data")) is dict, labelling.read_label_studio),
    JsonFormat("an Argilla export", lambda first: {"fields", "responses"} <= set(first), labelling.read_argilla),
    JsonFormat("ranx's qrels", benchmarks.is_ranx, partial(benchmarks.read_ranx, "label"), holds=["labels"]),
    JsonFormat("a ranx run", benchmarks.is_ranx, partial(benchmarks.read_ranx, "score"), holds=RUNS),
    # Quepid ends a row after the query if that has no rating, or no result.
    CsvFormat("Quepid's ratings", lambda header: header == quepid.RATINGS_HEADER, short_row=1),
    CsvFormat("a Quepid snapshot or detailed export", quepid.is_browser_export, quepid.undouble_quotes, short_row=4),
    # Mechanical Turk writes no fields for its last columns, Approve and Reject.
    CsvFormat("Mechanical Turk's results", labelling.is_mturk, labelling.read_mturk, short_row=-2),
    CsvFormat("BEIR's qrels", lambda header: header == beir.HEADER, beir.with_texts, holds=LABELS),
)
BY_DEFAULT = {"runs": TREC_RUN, "labels": TREC_QRELS, "queries": QUERY_LINES}
"""The format of a file that has no table's extension and is not recognised."""
KNOWN_JSON = ", ".join(each.name for each in FORMATS if isinstance(each, JsonFormat))


def recognise[F: Format](kind: type[F], content: str, start: Any) -> F | None:
    """The first format of a kind that can hold this content, and that recognises the file's ``start``."""
    formats = (each for each in FORMATS if isinstance(each, kind) and content in each.holds)
    return next((each for each in formats if each.recognises(start)), None)
