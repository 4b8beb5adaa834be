"""TREC runs and qrels: fields between white space, with no header."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as csv

from autorel.data.grades import parse_label
from autorel.errors import AutorelError
from autorel.tables.files import FORMATS, File
from autorel.tables.limits import MAX_ROW, too_long

BLOCK_BYTES = 1 << 22


class Layout(NamedTuple):
    title: str
    fields: tuple[str, ...]
    number: str

    @property
    def kept(self) -> dict[str, pa.DataType]:
        return {"query_id": pa.string(), "product_id": pa.string(), self.number: pa.float64()}


RUN = Layout("a TREC run", ("query_id", "Q0", "product_id", "rank", "score", "name"), "score")
QRELS = Layout("TREC qrels", ("query_id", "0", "product_id", "label"), "label")


def read_trec(file: File, layout: Layout, encoding: str) -> pa.Table | None:
    """``query_id`` and ``product_id`` as text, and the layout's number as float64; or None if the file is a table."""
    try:
        if not _is_trec(file, layout, encoding):
            return None
        with suppress(pa.ArrowInvalid, UnicodeError):
            table = _read_regular(file, layout, encoding)
            if not any(column.null_count for column in table.columns):
                return table
        return _read_any(file, layout, encoding)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise AutorelError(f"{file.name} is damaged, or not what its name says: {error}") from error


def _is_trec(file: File, layout: Layout, encoding: str) -> bool:
    """Any file without a table's extension is, and so is a TSV file that starts with a TREC line."""
    if file.format != "tsv":
        return file.format is None
    fields, number = _first_line(file, encoding).split(), layout.fields.index(layout.number)
    return len(fields) == len(layout.fields) and isinstance(parse_label(fields[number]), float)


def _first_line(file: File, encoding: str) -> str:
    with file.open_text(encoding) as stream:
        return stream.readline(MAX_ROW)


def _read_regular(file: File, layout: Layout, encoding: str) -> pa.Table:
    """The usual file, with one space or one tab between fields, on all cores."""
    separator = "\t" if "\t" in _first_line(file, encoding) else " "
    options = (
        csv.ReadOptions(column_names=layout.fields, encoding=encoding, block_size=BLOCK_BYTES),
        csv.ParseOptions(delimiter=separator, quote_char=False),
        csv.ConvertOptions(
            column_types=layout.kept, include_columns=list(layout.kept), null_values=[""], strings_can_be_null=True
        ),
    )
    if file.local and not file.gzipped:  # Arrow's threads then never wait for Python.
        with pa.OSFile(str(file.local)) as native:
            return csv.read_csv(native, *options)
    content = pa.BufferOutputStream()
    with file.open() as stream:
        while block := stream.read(BLOCK_BYTES):
            if len(block) == BLOCK_BYTES and b"\n" not in block:
                raise pa.ArrowInvalid("A line is longer than a block.")  # As Arrow would, but before reading it all.
            content.write(block)
    return csv.read_csv(pa.BufferReader(content.getvalue()), *options)


def _blocks(stream: IO[str]) -> Iterator[list[str]]:
    """Some lines at a time. One over the limit is cut short, but stays over it."""
    while text := stream.read(BLOCK_BYTES):
        yield io.StringIO(text + stream.readline(MAX_ROW + 1), newline="").readlines()


def _read_any(file: File, layout: Layout, encoding: str) -> pa.Table:
    """Any spacing, and errors that name their line."""
    tables, done = [pa.schema(layout.kept).empty_table()], 0
    with file.open_text(encoding) as stream:
        for block in _blocks(stream):
            if len(longest := max(block, key=len)) > MAX_ROW:
                raise too_long(f"{file.name}, line {done + block.index(longest) + 1}")
            lines = pc.ascii_trim_whitespace(pa.array(block))
            fields = pc.ascii_split_whitespace(lines.filter(pc.not_equal(lines, "")))
            if pc.any(pc.not_equal(pc.list_value_length(fields), len(layout.fields))).as_py():
                raise _first_fault(file, layout, block, done)
            columns = {name: pc.list_element(fields, layout.fields.index(name)) for name in layout.kept}
            try:
                tables.append(pa.table(columns).cast(pa.schema(layout.kept)))
            except pa.ArrowInvalid as error:
                raise _first_fault(file, layout, block, done) from error
            done += len(block)
    return pa.concat_tables(tables)


def _first_fault(file: File, layout: Layout, lines: list[str], before: int) -> AutorelError:
    for number, line in enumerate(lines, before + 1):
        fields = line.encode().split()
        if fields and len(fields) != len(layout.fields):
            return AutorelError(
                f"{file.name}, line {number}: {len(fields)} fields, but a line of {layout.title} is "
                f"'{' '.join(layout.fields)}', with no spaces in ids. A table's name ends in {', '.join(FORMATS)}."
            )
        for value in fields[layout.fields.index(layout.number) :][:1]:
            try:
                pa.scalar(value.decode()).cast(pa.float64())
            except pa.ArrowInvalid:
                return AutorelError(
                    f"{file.name}, line {number}: the {layout.number} {value.decode()!r} is not a number. "
                    "Correct it, or remove the line if it is a header."
                )
    return AutorelError(f"{file.name} is not {layout.title}.")
