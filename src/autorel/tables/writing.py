"""Writing tables to files. The extension picks the format, and the file appears only when it is whole."""

import gzip
import io
import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import date, datetime
from pathlib import Path
from typing import IO, Any, cast

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from autorel.atomic import replacing
from autorel.errors import AutorelError
from autorel.tables.cells import to_values
from autorel.tables.files import FORMATS, File
from autorel.tables.formulas import GuardingWriter, report_guarded
from autorel.tables.limits import MAX_SHEET_CELL, MAX_SHEET_COLUMNS, MAX_SHEET_ROWS
from autorel.tables.reading import first_longer_than
from autorel.tables.text import as_text
from autorel.tables.uploads import upload

MAX_SHEET_NUMBER = 10**15  # A spreadsheet keeps 15 digits, so larger numbers are written as text.


def write_table(table: pa.Table, output: str | Path, *, guard: bool = False, bom: bool = False) -> None:
    write_batches([table], table.schema, str(output), guard=guard, bom=bom)


def write_batches(
    tables: Iterable[pa.Table],
    schema: pa.Schema,
    output: str,
    scratch: Path | None = None,
    *,
    guard: bool = False,
    bom: bool = False,
) -> None:
    """Write tables as one file.

    With ``guard``, no cell of a CSV or TSV file runs in a spreadsheet, and a message counts the cells changed.
    With ``bom``, such a file starts with a byte order mark, which Excel needs to read it as UTF-8.
    """
    format, guarded = output_format(output), 0
    check_fits(schema.empty_table(), 0, output)
    with creating(output, scratch) as stream:
        if format == "parquet":
            with pq.ParquetWriter(stream, schema, compression="zstd") as writer:
                for table in tables:
                    writer.write_table(table)
        elif format == "xlsx":
            _xlsx(tables, schema, stream, output)
        elif format in ("json", "jsonl"):
            _json(tables, schema, stream, as_array=format == "json")
        else:
            with io.TextIOWrapper(stream, "utf-8-sig" if bom else "utf-8", newline="") as text:
                guarded = _delimited(tables, schema, text, "," if format == "csv" else "\t", guard)
    report_guarded(guarded, output)


def check_writable(output: str | Path) -> None:
    """Refuse an output that cannot be written, before any work is done for it. The output itself is not touched."""
    file = File.at(str(output))
    try:
        if file.system.isdir(file.path):
            raise AutorelError(f"{output} is a folder. Name a file.")
        if file.local:
            with suppress(FileNotFoundError):
                file.local.stat()  # Fails on a name that is too long.
            tempfile.TemporaryFile(dir=next(folder for folder in file.local.parents if folder.exists())).close()
            return
        with _staged(probe := file.beside(), None) as path:
            path.write_bytes(b"\n")
    except (OSError, NotImplementedError) as error:
        raise AutorelError(f"Cannot write {output}: {error}. Check the path, and your right to write there.") from error
    with suppress(OSError):  # Some buckets allow writing and not deleting.
        file.system.rm_file(probe.path)


def output_format(output: str) -> str:
    format = File.at(output).format
    if format is None:
        raise AutorelError(f"output={output}: the name must end in one of {', '.join(FORMATS)}.")
    return format


def check_fits(table: pa.Table, rows_before: int, output: str) -> None:
    """Refuse rows that the output's format cannot hold."""
    format = output_format(output)
    if format in ("json", "jsonl", "parquet") and len(set(table.column_names)) < table.num_columns:
        raise AutorelError(f"{output} cannot hold two columns of one name. Rename one, or write CSV.")
    if format != "xlsx":
        return
    if table.num_columns > MAX_SHEET_COLUMNS:
        raise AutorelError(f"{output}: a sheet holds {MAX_SHEET_COLUMNS:,} columns. Write CSV or Parquet.")
    if rows_before + len(table) > MAX_SHEET_ROWS:
        raise AutorelError(
            f"{output}: a sheet holds {MAX_SHEET_ROWS:,} rows, and there are more. Write CSV or Parquet."
        )
    if (row := first_longer_than(table, MAX_SHEET_CELL)) is not None:
        raise AutorelError(
            f"{output}: a cell holds {MAX_SHEET_CELL:,} characters, and row {rows_before + row + 1} has a longer text. "
            "Write CSV or Parquet."
        )


@contextmanager
def creating(output: str, scratch: Path | None = None) -> Iterator[IO[bytes]]:
    """Open a stream whose bytes take the name ``output`` only if the block raises no error."""
    file = File.at(output)
    with _staged(file, scratch) as path, path.open("wb") as stream:
        if file.gzipped:
            with gzip.GzipFile("", "wb", 6, stream, mtime=0) as packed:
                yield cast(IO[bytes], packed)
        else:
            yield stream


@contextmanager
def _staged(file: File, scratch: Path | None) -> Iterator[Path]:
    if file.local:
        with replacing(file.local, scratch) as path:
            yield path
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        yield Path(folder, "output")
        upload(Path(folder, "output"), file)


def _rows(tables: Iterable[pa.Table]) -> Iterator[tuple[Any, ...]]:
    for table in tables:
        yield from zip(*map(to_values, table.columns), strict=True)


def _flat(value: Any) -> Any:
    return as_text(value) if isinstance(value, list | dict) else value


def _delimited(tables: Iterable[pa.Table], schema: pa.Schema, text: IO[str], separator: str, guard: bool) -> int:
    nested = any(pa.types.is_nested(kind) or kind == pa.json_() for kind in schema.types)
    rows = (tuple(map(_flat, row)) for row in _rows(tables)) if nested else _rows(tables)
    writer = GuardingWriter(text, separator)
    (writer.write_header if guard else writer.plain.writerow)(schema.names)
    for row in rows:
        (writer.write_row if guard else writer.plain.writerow)(row)
    return writer.count


def _json(tables: Iterable[pa.Table], schema: pa.Schema, stream: IO[bytes], as_array: bool) -> None:
    encode, names = msgspec.json.Encoder(enc_hook=str).encode, schema.names
    records = (encode(dict(zip(names, row, strict=True))) for row in _rows(tables))
    if as_array:
        stream.write(b"[")
        stream.writelines((b",\n" if number else b"\n") + record for number, record in enumerate(records))
        stream.write(b"\n]\n")
    else:
        stream.writelines(record + b"\n" for record in records)


def _xlsx(tables: Iterable[pa.Table], schema: pa.Schema, stream: IO[bytes], output: str) -> None:
    import xlsxwriter

    with xlsxwriter.Workbook(stream, {"constant_memory": True}) as book:
        book.set_properties({"created": datetime(2000, 1, 1)})  # So that equal tables give equal bytes.
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        text_format = book.add_format({"num_format": "@"})
        dates = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm:ss"}
        date_formats = {kind: book.add_format({"num_format": form}) for kind, form in dates.items()}

        def write(row: int, column: int, value: Any) -> None:
            if type(value) is bool:
                sheet.write_boolean(row, column, value)
            elif type(value) in (int, float) and math.isfinite(value) and abs(value) < MAX_SHEET_NUMBER:
                sheet.write_number(row, column, value)
            elif type(value) in dates and getattr(value, "tzinfo", None) is None and value.year > 1900:
                sheet.write_datetime(row, column, value, date_formats[type(value)])
            elif (text := str(_flat(value))).startswith("<r>") and text.endswith("</r>"):
                # XlsxWriter would take this text for its own markup, so it goes in as three plain runs.
                sheet.write_rich_string(row, column, text[0], text[1], text[2:], text_format)
            elif value is not None:
                sheet.write_string(row, column, text, text_format)

        for column, name in enumerate(schema.names):
            write(0, column, name)
        done = 0
        for table in tables:
            check_fits(table, done, output)
            for row, values in enumerate(_rows([table]), done + 1):
                for column, value in enumerate(values):
                    write(row, column, value)
            done += len(table)
