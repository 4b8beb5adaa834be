"""Writing tables to files. The extension picks the format, and the file appears only when it is whole."""

import gzip
import io
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from autorel.atomic import replacing
from autorel.errors import AutorelError
from autorel.tables import workbooks
from autorel.tables.cells import flat_values, to_values
from autorel.tables.files import FORMATS, File
from autorel.tables.formulas import GuardingWriter, report_guarded
from autorel.tables.uploads import upload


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
            workbooks.write(tables, schema, stream, output)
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
    if format == "xlsx":
        workbooks.check_fits(table, rows_before, output)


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
    """Yield a local path to write. It is renamed or uploaded to ``file`` afterwards."""
    if file.local:
        with replacing(file.local, scratch) as path:
            yield path
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        yield Path(folder, "output")
        upload(Path(folder, "output"), file)


def _delimited(tables: Iterable[pa.Table], schema: pa.Schema, text: IO[str], separator: str, guard: bool) -> int:
    """Returns the number of cells guarded."""
    writer = GuardingWriter(text, separator)
    write_header, write_row = (writer.write_header, writer.write_row) if guard else (writer.plain.writerow,) * 2
    write_header(schema.names)
    for table in tables:
        for row in zip(*map(flat_values, table.columns), strict=True):
            write_row(row)
    return writer.count


def _json(tables: Iterable[pa.Table], schema: pa.Schema, stream: IO[bytes], as_array: bool) -> None:
    encode, names = msgspec.json.Encoder(enc_hook=str).encode, schema.names
    rows = (row for table in tables for row in zip(*map(to_values, table.columns), strict=True))
    records = (encode(dict(zip(names, row, strict=True))) for row in rows)
    if as_array:
        stream.write(b"[")
        stream.writelines((b",\n" if number else b"\n") + record for number, record in enumerate(records))
        stream.write(b"\n]\n")
    else:
        stream.writelines(record + b"\n" for record in records)
