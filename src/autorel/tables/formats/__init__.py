"""Other tools' files. ``FORMATS`` says how to recognise and read each; a module holds a tool's readers and writers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from autorel.tables.files import File
from autorel.tables.formats import beir, benchmarks, labelling, opensearch, quepid, trec
from autorel.tables.formats.rows import Record

LABELS, RUNS = ("labels", "pairs"), ("runs", "pairs")


@dataclass(frozen=True)
class Format:
    """``holds`` lists the values of ``content_of`` for which a file may have this format."""

    name: str
    holds: Sequence[str]
    recognises: Callable[[Any], object]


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
    """A table that is recognised by its header, and that ``mend`` turns into an ordinary one.

    The tool may end a row at ``short_row``, an index into the header.
    """

    mend: Callable[[pa.Table, File, str], pa.Table] = lambda table, file, encoding: table
    short_row: int | None = None


ANY = (*LABELS, "runs", "queries", "products")
TREC_RUN = LineFormat("a TREC run", RUNS, trec.RUN.starts, trec.RUN.read)
TREC_QRELS = LineFormat("TREC qrels", LABELS, trec.QRELS.starts, trec.QRELS.read)
QUERY_LINES = LineFormat("one query a line", (), bool, benchmarks.read_queries)
FORMATS: tuple[Format, ...] = (
    LineFormat("a RankLib list", LABELS, benchmarks.is_ranklib, benchmarks.read_ranklib),
    TREC_RUN,
    TREC_QRELS,
    LineFormat("an MS MARCO run", RUNS, trec.is_msmarco_run, trec.MSMARCO_RUN.read),
    LineFormat(
        "MS MARCO's topics",
        ["queries"],
        benchmarks.is_id_and_text,
        partial(benchmarks.read_id_and_text, ("query_id", "query")),
    ),
    LineFormat(
        "MS MARCO's collection",
        ["products"],
        benchmarks.is_id_and_text,
        partial(benchmarks.read_id_and_text, ("product_id", "title")),
    ),
    JsonFormat("an OpenSearch judgement list", ANY, opensearch.lists_in, opensearch.read_lists),
    JsonFormat("a _rank_eval body", ANY, lambda first: "requests" in first, opensearch.read_rank_eval),
    JsonFormat("a Quepid book", ANY, lambda first: "query_doc_pairs" in first, quepid.read_books),
    JsonFormat("Rated Ranking Evaluator's ratings", ANY, quepid.is_rre, quepid.read_rre),
    JsonFormat("a Quepid case", ANY, lambda first: isinstance(first.get("queries"), list), quepid.read_cases),
    JsonFormat(
        "a Label Studio export", ANY, lambda first: type(first.get("data")) is dict, labelling.read_label_studio
    ),
    JsonFormat("an Argilla export", ANY, lambda first: {"fields", "responses"} <= set(first), labelling.read_argilla),
    JsonFormat("ranx's qrels", ["labels"], benchmarks.is_ranx, partial(benchmarks.read_ranx, "label")),
    JsonFormat("a ranx run", RUNS, benchmarks.is_ranx, partial(benchmarks.read_ranx, "score")),
    # Quepid writes only the query if it has no rating, or no result.
    CsvFormat("Quepid's ratings", ANY, lambda header: header == quepid.RATINGS_HEADER, short_row=1),
    CsvFormat(
        "a Quepid snapshot or detailed export",
        ANY,
        lambda header: header[:4] in (quepid.DETAILED_HEADER, quepid.SNAPSHOT_HEADER),
        lambda table, file, encoding: quepid.undouble_quotes(table),
        short_row=4,
    ),
    # Mechanical Turk writes no fields for its last columns, Approve and Reject.
    CsvFormat(
        "Mechanical Turk's results",
        ANY,
        labelling.is_mturk,
        lambda table, file, encoding: labelling.read_mturk(table, file.name),
        short_row=-2,
    ),
    CsvFormat("BEIR's qrels", LABELS, lambda header: header == beir.HEADER, beir.with_texts),
)
BY_DEFAULT = {"runs": TREC_RUN, "labels": TREC_QRELS, "queries": QUERY_LINES}
"""The format of a file that has no table's extension and is not recognised."""
KNOWN_JSON = ", ".join(each.name for each in FORMATS if isinstance(each, JsonFormat))

F = TypeVar("F", bound=Format)


def recognise(kind: type[F], content: str, start: Any) -> F | None:
    """The first format of a kind that may hold this content and that knows the file's ``start``."""
    formats = (each for each in FORMATS if isinstance(each, kind) and content in each.holds)
    return next((each for each in formats if each.recognises(start)), None)
