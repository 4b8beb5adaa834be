"""The files of retrieval benchmarks and toolkits: ranx, RankLib, MS MARCO's topics, and plain lists of queries."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import pyarrow as pa

from autorel.errors import AutorelError
from autorel.tables.delimited import split_row
from autorel.tables.files import File
from autorel.tables.formats.rows import Record
from autorel.tables.limits import MAX_FIELD, too_long

RANKLIB_QUERY = re.compile(r"#\s*qid:(?P<id>[^:\s]+):\s*(?P<text>.*?)(\*\d+)?")
RANKLIB_ROW = re.compile(
    r"(?P<label>\S+)\s+qid:(?P<query_id>[^\s#]+)[^#]*#\s*(?P<letor>docid\s*=\s*)?(?P<product_id>\S+)\s*(?P<rest>.*)"
)


def numbered_lines(file: File, encoding: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, without their line ends."""
    with file.open_text(encoding) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_FIELD + 1), ""), 1):
            if len(line) > MAX_FIELD:
                raise too_long(f"{file.name}, line {number}")
            if line.strip():
                yield number, line.rstrip("\r\n")


def is_ranx(document: Record) -> bool:
    if not all(isinstance(numbers, dict) for numbers in document.values()):
        return False
    return any(document.values()) and all(type(n) in (int, float) for each in document.values() for n in each.values())


def read_ranx(number: str, documents: Iterable[Record]) -> Iterator[Record]:
    """``number`` names the column that the values fill. A query with no products keeps one row."""
    for query, numbers in (item for document in documents for item in document.items()):
        for product, value in numbers.items() or [(None, None)]:
            yield {"query_id": query, "product_id": product, number: value}


def is_ranklib(head: Sequence[str]) -> bool:
    return any(RANKLIB_QUERY.match(line) or re.match(r"\s*[^#\s]+\s+qid:", line) for line in head)


def read_ranklib(file: File, encoding: str) -> pa.Table:
    """A query's text is in a header line, or else after the document's id, if that is the same in all its rows."""
    columns: dict[str, list[str]] = {"query_id": [], "product_id": [], "label": []}
    texts, comments = {}, defaultdict(set)
    for number, line in numbered_lines(file, encoding):
        if line.lstrip().startswith("#"):
            if query := RANKLIB_QUERY.fullmatch(line.strip()):
                texts[query["id"]] = query["text"]
        elif row := RANKLIB_ROW.match(line.strip()):
            for name, values in columns.items():
                values.append(row[name])
            comments[row["query_id"]].add("" if row["letor"] else row["rest"])
        else:
            raise AutorelError(f"{file.name}, line {number}: a line of a RankLib list is 'grade qid:1 # product_id'.")
    if not texts and all(len(each) == 1 and all(each) for each in comments.values()):
        texts = {id: re.sub(r'^"(.*)"$', r"\1", each.pop()) for id, each in comments.items()}
    if texts:
        columns["query"] = [texts.get(id, "") for id in columns["query_id"]]
    return pa.table({name: pa.array(values, pa.string()) for name, values in columns.items()})


def is_id_and_text(head: Sequence[str]) -> bool:
    """Whether each line is an id, a tab and a text. A first id with no digit is more likely a header."""
    id, _, text = head[0].partition("\t")
    return all(line.count("\t") == 1 for line in head) and any(map(str.isdigit, id)) and bool(text.strip())


def _read_id_and_text(names: tuple[str, str], file: File, encoding: str) -> pa.Table:
    rows = []
    for number, line in numbered_lines(file, encoding):
        rows.append(split_row(line, "\t"))
        if len(rows[-1]) != 2:
            raise AutorelError(f"{file.name}, line {number}: a line must be an id, one tab and a text. Correct it.")
    return pa.table(list(zip(*rows, strict=True)), names)


read_topics = partial(_read_id_and_text, ("query_id", "query"))
read_collection = partial(_read_id_and_text, ("product_id", "title"))


def read_queries(file: File, encoding: str) -> pa.Table:
    return pa.table({"query": pa.array([line for _, line in numbered_lines(file, encoding)], pa.string())})
