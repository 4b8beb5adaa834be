"""Reading tables in batches, with every value as the user saved it."""

import gzip
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, repeat
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from autorel.errors import AutorelError
from autorel.tables import cells, delimited, formats
from autorel.tables.aliases import could_meet, with_usual_names
from autorel.tables.columns import Needs, content_of, require_columns
from autorel.tables.files import FORMATS, File, Frame, find_files
from autorel.tables.frames import decoded
from autorel.tables.limits import HEADER_WITHIN, MAX_FIELD, check_width, first_longer_than, is_too_sparse, too_long
from autorel.tables.lists import one_rating_a_cell
from autorel.tables.records import json_records
from autorel.tables.schemas import conform, merge_schemas
from autorel.tables.text import as_text
from autorel.tables.workbooks import visible_sheets

BATCH_ROWS = 8192
JSON_HINT = f" The JSON of other tools that autorel knows is: {formats.KNOWN_JSON}."

Rows = Iterator[tuple[int, Sequence[Any]]]
"""Each row of a CSV file or a sheet, after its line number."""


def read_table(tables: Any, needs: Needs, encoding: str = "utf-8") -> pa.Table:
    """Read files, folders, globs or data frames whole, as one table."""
    return concatenate([table for file in find_files(tables) for table in read_batches(file, needs, encoding)])


def concatenate(tables: Sequence[pa.Table]) -> pa.Table:
    schema = merge_schemas(table.schema for table in tables)
    return pa.concat_tables(conform(table, schema) for table in tables)


def read_batches(file: File, needs: Needs, encoding: str = "utf-8", *, keep_empty: bool = False) -> Iterator[pa.Table]:
    """Yield a file's rows in tables of one schema: at least one table, even if there are no rows.

    With ``keep_empty``, a row of empty cells above the last row stays, so that an output lines up with the file.
    A blank line is never a row. Another tool's file gives flat rows, with the usual names for the ``needs``.
    """
    readers = {"csv": _csv, "tsv": _csv, "json": _json, "jsonl": _json, "parquet": _parquet, "xlsx": _xlsx}
    done, format = 0, format_of(file, needs, encoding)
    with refusing_damage(file):
        if isinstance(format, formats.LineFormat):
            tables = _slices(format.read(file, encoding))
        else:
            tables = readers[format](file, needs, encoding, keep_empty)
        for table in tables:
            check_width(table.num_columns, file.name)
            table = with_usual_names(one_rating_a_cell(table, needs), needs, file.name)
            require_columns(table.column_names, needs, file.name, JSON_HINT if format == "json" else "")
            if (row := first_longer_than(table, MAX_FIELD)) is not None:
                raise too_long(f"{file.name}, row {done + row + 1}")
            done += len(table)
            yield table


@contextmanager
def refusing_damage(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, gzip.BadGzipFile, zlib.error, EOFError, UnicodeEncodeError) as error:
        raise AutorelError(f"{file.name} is damaged, or not what its name says: {error}") from error


def format_of(file: File, needs: Needs, encoding: str) -> str | formats.LineFormat:
    """The kind of table that a file is, or its format if it has no header.

    The extension settles it, except that a TSV file, or one without a table's extension, goes by its first lines.
    """
    content = content_of(needs)
    if file.format not in (None, "tsv"):
        return file.format
    with refusing_damage(file), file.open_text(encoding) as stream:
        head = list(islice(filter(str.strip, stream.read(MAX_FIELD).splitlines()), HEADER_WITHIN))
    if content and head:
        if delimited.is_header(head[0], needs):
            return "csv"
        if not file.format and content != "queries" and head[0].lstrip().startswith(("{", "[")):
            return "json"
        if known := formats.recognise(formats.LineFormat, content, head):
            return known
    if not (format := file.format or formats.BY_DEFAULT.get(content)):
        raise AutorelError(f"{file.name}: the name must end in one of {', '.join(FORMATS)}.")
    return format


def _batched(items: Iterator[Any]) -> Iterator[list[Any]]:
    """At least one list, even if there are no items."""
    yield list(islice(items, BATCH_ROWS))
    while chunk := list(islice(items, BATCH_ROWS)):
        yield chunk


def _slices(table: pa.Table) -> Iterator[pa.Table]:
    return (table.slice(start, BATCH_ROWS) for start in range(0, max(len(table), 1), BATCH_ROWS))


def _parquet(file: File, needs: Needs, encoding: str, keep_empty: bool) -> Iterator[pa.Table]:
    if isinstance(file, Frame):
        yield from _slices(file.table)
        return
    with file.open() as stream:
        parquet = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
        if parquet.metadata.num_rows == 0:
            yield parquet.schema_arrow.empty_table()
        for batch in parquet.iter_batches(BATCH_ROWS):
            yield decoded(pa.table(batch), categoricals=False)


def _json(file: File, needs: Needs, encoding: str, keep_empty: bool) -> Iterator[pa.Table]:
    # Two passes, because a key or a kind of value can first appear on the last line.
    kinds: dict[str, set[object]] = {}
    rows = filled = 0
    for record in _flat_records(file, needs, encoding):
        rows, filled = rows + 1, filled + len(record)
        for key, value in record.items():
            kinds.setdefault(key, set()).add(cells.kind(value))
    if not kinds:
        raise AutorelError(f"{file.name} is empty.")
    check_width(len(kinds), file.name)
    if is_too_sparse(rows * len(kinds), filled):
        raise AutorelError(f"{file.name} has {len(kinds):,} keys, and each row few of them. Nest them under one key.")
    types = {key: cells.common_type(seen, pa.json_()) for key, seen in kinds.items()}
    for chunk in _batched(record for record in _flat_records(file, needs, encoding) if record or keep_empty):
        yield pa.table({key: cells.to_array([row.get(key) for row in chunk], kind) for key, kind in types.items()})


def _flat_records(file: File, needs: Needs, encoding: str) -> Iterator[dict[str, Any]]:
    """A JSON file's records, or the rows that another tool's nested ones stand for."""
    records = json_records(file, encoding, JSON_HINT)
    if (first := next(records, None)) is None:
        return
    records = chain([first], records)
    known = None
    try:
        if not could_meet(list(first), needs):
            known = formats.recognise(formats.JsonFormat, content_of(needs), first)
        yield from known.read(records) if known else records
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        fault = f"lacks the key {error}" if isinstance(error, KeyError) else "has a value of another type"
        shape = f"starts like {known.name}, but {fault}" if known else "has an unknown shape"
        raise AutorelError(f"{file.name} {shape}.{JSON_HINT}") from error


def _csv(file: File, needs: Needs, encoding: str, keep_empty: bool) -> Iterator[pa.Table]:
    header, rows = _under_header(delimited.records(file, encoding, needs), needs, file, keep_empty)
    known = formats.recognise(formats.CsvFormat, content_of(needs), [name.strip() for name in header])
    short_width = len(header[: known.short_row]) if known else len(header)
    tables = (
        pa.table([pa.array([row[i] for row in chunk], pa.string()) for i in range(len(header))], header)
        for chunk in _batched(_of_width(rows, len(header), short_width, file))
    )
    return _slices(known.mend(pa.concat_tables(tables), file, encoding)) if known else tables


def _of_width(rows: Rows, width: int, short_width: int, file: File) -> Iterator[Sequence[str]]:
    """The rows, which must be as wide as the header, apart from empty fields. Those of ``short_width`` are padded."""
    for line, fields in rows:
        if len(fields) != width:
            if len(fields) == short_width:
                fields = [*fields, *[""] * (width - short_width)]
            elif len(fields) < width or any(fields[width:]):
                raise AutorelError(
                    f"{file.name}, line {line}: {len(fields)} fields, but the header has {width}. "
                    "Put quotes around a text that holds the separator, and remove lines that are not rows."
                )
        yield fields


def _xlsx(file: File, needs: Needs, encoding: str, keep_empty: bool) -> Iterator[pa.Table]:
    header, rows = _under_header(iter(enumerate(_sheet(file, needs), 1)), needs, file, keep_empty)
    columns = list(zip(*(row for _, row in rows), strict=True)) or [()] * len(header)
    arrays = []
    for column in columns:
        # A sheet stores every number as a float, and an empty cell as an empty text.
        values = [None if v == "" else int(v) if type(v) is float and v.is_integer() else v for v in column]
        arrays.append(cells.to_column(values))
    table = pa.table(arrays, names=header)
    return _slices(table.select([i for i, name in enumerate(header) if name or table[i].null_count < len(table)]))


def _sheet(file: File, needs: Needs) -> list[list[Any]]:
    """The one visible sheet that has the needed columns, or else the fullest, whose columns the error will list."""
    sheets = visible_sheets(file)
    fitting = [name for name, rows in sheets.items() if any(could_meet(row, needs) for row in rows[:HEADER_WITHIN])]
    if len(fitting) > 1:
        raise AutorelError(f"{file.name}: the sheets {', '.join(fitting)} all hold pairs. Save each as its own file.")
    fullest = max(sheets.values(), key=lambda rows: sum(map(_is_filled, rows[:HEADER_WITHIN])), default=[])
    return sheets[fitting[0]] if fitting else fullest


def _is_filled(row: Sequence[Any]) -> bool:
    return any(map(str.strip, map(str, row)))


def _under_header(rows: Rows, needs: Needs, file: File, keep_empty: bool) -> tuple[list[str], Rows]:
    """The header, which is the first row with the needed columns, and the rows below it. A title above is skipped."""
    fullest: list[str] = []  # The likeliest header, whose names the error lists.
    for _, row in islice((each for each in rows if _is_filled(each[1])), HEADER_WITHIN):
        check_width(len(row), file.name)
        header = [as_text(cell) for cell in row]
        if could_meet(header, needs) or formats.recognise(formats.CsvFormat, content_of(needs), header):
            return header, _body(rows, len(header), keep_empty)
        fullest = max(fullest, header, key=lambda names: sum(map(bool, names)))
    if fullest:
        require_columns(fullest, needs, file.name)
    raise AutorelError(f"{file.name} is empty.")


def _body(rows: Rows, width: int, keep_empty: bool) -> Rows:
    """The rows that hold something. With ``keep_empty``, also the rows of empty cells above the last of them."""
    empty = 0
    for line, row in rows:
        if _is_filled(row):
            if empty:
                yield from repeat((line, [""] * width), empty)
                empty = 0
            yield line, row
        elif keep_empty and len(row) > 1:
            empty += 1
