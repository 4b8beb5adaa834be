"""TREC's runs and qrels, and MS MARCO's runs: fields between white space, with no header."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv as csv

from autorel.errors import AutorelError
from autorel.tables.files import FORMATS, File
from autorel.tables.formats.rows import refuse_matching
from autorel.tables.limits import MAX_FIELD, MAX_ROW, too_long

BLOCK_CHARACTERS = 1 << 18  # Small enough to stay in the cache while it is checked and parsed.


class Layout(NamedTuple):
    """A kind of file: its name in messages, its fields, and the one that holds a number."""

    title: str
    fields: tuple[str, ...]
    number: str
    allows_more_fields: bool = False

    def starts(self, head: Sequence[str]) -> bool:
        """Whether the first line that is no comment is of this kind."""
        fields = next((fields for line in head if (fields := self._split(line.encode()))), [])
        return len(fields) == len(self.fields) and _is_number(fields[self.fields.index(self.number)])

    def read(self, file: File, encoding: str) -> pa.Table:
        """``query_id`` and ``product_id`` as text, and the number as float64."""
        schema = pa.schema({"query_id": pa.string(), "product_id": pa.string(), self.number: pa.float64()})
        options = (
            csv.ReadOptions(column_names=self.fields, use_threads=False),
            csv.ParseOptions(delimiter=" ", quote_char=False),
            csv.ConvertOptions(column_types=schema, include_columns=schema.names, null_values=[]),
        )
        tables, lines_before = [schema.empty_table()], 0
        with file.open_text(encoding) as stream:
            while block := (stream.read(BLOCK_CHARACTERS) + stream.readline(MAX_ROW)).encode():
                lines = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
                try:
                    tables.append(csv.read_csv(pa.BufferReader(self._single_spaced(block, lines)), *options))
                except pa.ArrowInvalid as error:
                    raise self._first_fault(file, block, lines_before) from error
                lines_before += lines
        return pa.concat_tables(tables)

    def _split(self, line: bytes) -> list[bytes]:
        """A line's fields. As in trec_eval, a comment has none, and whatever follows a run's name is ignored."""
        fields = [] if line.lstrip().startswith(b"#") else line.split()
        return fields[: len(self.fields)] if self.allows_more_fields else fields

    def _single_spaced(self, block: bytes, lines: int) -> bytes:
        """The lines with one space between fields and no comments, as Arrow needs. Most files are like that already."""
        block = block.replace(b"\t", b" ")
        is_blank = np.frombuffer(block, np.uint8) <= ord(" ")
        single_spaced = not is_blank[0] and not (is_blank[1:] & is_blank[:-1]).any()
        has_comments = b"#" in block and (block.startswith(b"#") or b"\n#" in block)
        if single_spaced and not has_comments and np.count_nonzero(is_blank) == lines * len(self.fields):
            return block
        return b"\n".join(b" ".join(self._split(line)) for line in block.splitlines()) + b"\n"

    def _first_fault(self, file: File, block: bytes, lines_before: int) -> AutorelError:
        """Find the line that Arrow refused, since its own error does not say which."""
        for number, line in enumerate(block.splitlines(), lines_before + 1):
            where, fields = f"{file.name}, line {number}", self._split(line)
            if len(line) > MAX_FIELD:
                return too_long(where)
            if fields and len(fields) != len(self.fields):
                return AutorelError(
                    f"{where}: {len(fields)} fields, but a line of {self.title} is '{' '.join(self.fields)}', "
                    f"with no spaces in ids. A table's name ends in {', '.join(FORMATS)}."
                )
            if fields and not _is_number(value := fields[self.fields.index(self.number)]):
                return AutorelError(
                    f"{where}: the {self.number} {value.decode()!r} is not a number. "
                    "Correct it, or remove the line if it is a header."
                )
        return AutorelError(f"{file.name} is not {self.title}.")


RUN = Layout("a TREC run", ("query_id", "Q0", "product_id", "rank", "score", "name"), "score", allows_more_fields=True)
QRELS = Layout("TREC qrels", ("query_id", "0", "product_id", "label"), "label")
MSMARCO_RUN = Layout("an MS MARCO run", ("query_id", "product_id", "rank"), "rank")


def is_msmarco_run(head: Sequence[str]) -> bool:
    """The third fields must count from 0 or 1. Otherwise they may be scores, which order the other way."""
    rows = [line.split() for line in head]
    return all(len(row) == 3 and row[2].isdecimal() for row in rows) and any(row[2] in ("0", "1") for row in rows)


def _is_number(field: bytes) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def write_qrels(query_ids: Sequence[str], product_ids: Sequence[str], ratings: Sequence[int]) -> bytes:
    refuse_matching(query_ids, r"[\s\0]", "qrels", "query id", "white space")
    refuse_matching(query_ids, r"^#", "qrels", "query id", "the # that starts a comment")
    refuse_matching(product_ids, r"[\s\0]", "qrels", "product id", "white space")
    rows = zip(query_ids, product_ids, ratings, strict=True)
    return "".join(f"{query} 0 {product} {rating}\n" for query, product, rating in rows).encode()
