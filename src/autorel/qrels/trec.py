"""TREC runs and qrels: fields between white space, with no header."""

import gzip
import zlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv as csv

from autorel.data.grades import parse_label
from autorel.errors import AutorelError
from autorel.tables.files import FORMATS, File
from autorel.tables.limits import MAX_FIELD, MAX_ROW, too_long

BLOCK_CHARACTERS = 1 << 18  # Small enough to stay in the cache while it is checked and parsed.


class Layout(NamedTuple):
    """A kind of TREC file: its name in messages, its fields, and the one that holds a number."""

    title: str
    fields: tuple[str, ...]
    number: str


RUN = Layout("a TREC run", ("query_id", "Q0", "product_id", "rank", "score", "name"), "score")
QRELS = Layout("TREC qrels", ("query_id", "0", "product_id", "label"), "label")


def read_trec(file: File, layout: Layout, encoding: str) -> pa.Table | None:
    """``query_id`` and ``product_id`` as text, and the layout's number as float64; or None if the file is a table."""
    schema = pa.schema({"query_id": pa.string(), "product_id": pa.string(), layout.number: pa.float64()})
    options = (
        csv.ReadOptions(column_names=layout.fields, use_threads=False),
        csv.ParseOptions(delimiter=" ", quote_char=False),
        csv.ConvertOptions(column_types=schema, include_columns=schema.names, null_values=[]),
    )
    tables, lines = [schema.empty_table()], 0
    try:
        if not _is_trec(file, layout, encoding):
            return None
        with file.open_text(encoding) as stream:
            while block := (stream.read(BLOCK_CHARACTERS) + stream.readline(MAX_ROW)).encode():
                tables.append(csv.read_csv(pa.BufferReader(_single_spaced(block)), *options))
                lines += block.count(b"\n")
    except pa.ArrowInvalid as error:
        raise _first_fault(file, layout, block, lines) from error
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise AutorelError(f"{file.name} is damaged, or not what its name says: {error}") from error
    return pa.concat_tables(tables)


def _is_trec(file: File, layout: Layout, encoding: str) -> bool:
    """Any file without a table's extension is, and so is a TSV file that starts with a TREC line."""
    if file.format != "tsv":
        return file.format is None
    with file.open_text(encoding) as stream:
        fields, number = stream.readline(MAX_ROW).split(), layout.fields.index(layout.number)
    return len(fields) == len(layout.fields) and isinstance(parse_label(fields[number]), float)


def _single_spaced(block: bytes) -> bytes:
    """The lines with one space between fields, which is all that Arrow can parse. Most files need no rewriting."""
    block = block.replace(b"\t", b" ")
    is_blank = np.frombuffer(block, np.uint8) <= ord(" ")
    if is_blank[0] or (is_blank[1:] & is_blank[:-1]).any() or block.endswith(b" "):
        return b"\n".join(b" ".join(line.split()) for line in block.splitlines()) + b"\n"
    return block


def _first_fault(file: File, layout: Layout, block: bytes, lines_before: int) -> AutorelError:
    """Find the line that Arrow refused, since its own error does not say which."""
    for number, line in enumerate(block.splitlines(), lines_before + 1):
        where, fields = f"{file.name}, line {number}", line.split()
        if len(line) > MAX_FIELD:
            return too_long(where)
        if not fields:
            continue
        if len(fields) != len(layout.fields):
            return AutorelError(
                f"{where}: {len(fields)} fields, but a line of {layout.title} is '{' '.join(layout.fields)}', "
                f"with no spaces in ids. A table's name ends in {', '.join(FORMATS)}."
            )
        try:
            float(value := fields[layout.fields.index(layout.number)].decode())
        except ValueError:
            return AutorelError(
                f"{where}: the {layout.number} {value!r} is not a number. "
                "Correct it, or remove the line if it is a header."
            )
    return AutorelError(f"{file.name} is not {layout.title}.")
