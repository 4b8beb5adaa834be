"""The records of a CSV or TSV file.

DuckDB finds the separator. It does not read the records, because it refuses a title such as ``"Best" lamp``
when strict and silently drops one of its letters when not.
"""

import csv
import re
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from autorel.data.columns import Needs
from autorel.data.files import File
from autorel.data.formulas import may_be_guarded, restored
from autorel.data.limits import MAX_ROW, too_long
from autorel.data.text import fold
from autorel.errors import AutorelError

SAMPLE_CHARACTERS = 1 << 16


def records(file: File, encoding: str, needs: Needs) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's first line number and its fields.

    A well-formed quoted field is unquoted, and any other quote stays as text.
    """
    with file.open_text(encoding) as stream:
        sample = stream.read(SAMPLE_CHARACTERS)
    if not sample.strip():
        return
    # From the line that names the columns, since a title above it can outvote a short table.
    top = re.split(r"\r\n?|\n", sample)
    naming = (n for n, line in enumerate(top) if all(any(fold(name) in fold(line) for name in need) for need in needs))
    separator = _separator(file, "\n".join(top[next(naming, 0) :]))
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    with file.open_text(encoding) as stream:
        lines = _Lines(stream, file)
        reader = csv.reader(lines, delimiter=separator, strict=True)
        guards = False
        while True:
            try:
                fields = next(reader)
            except StopIteration:
                return
            except csv.Error:
                lines.give_back_all_but_first()
                fields = _split_leniently(lines.taken[0], separator)
            if len(lines.taken) > 1 and separator == "\t":
                _refuse_swallowed_rows(file, lines, len(fields))
            elif f'{separator} "' in lines.taken[0]:
                fields = _with_spaced_quotes(lines, separator, fields)
            if lines.number == 1:
                guards = may_be_guarded(fields, "".join(lines.taken), separator)
            if guards:
                fields = restored(fields, "".join(lines.taken), separator)
            yield lines.finish_record(), fields


def _separator(file: File, sample: str) -> str:
    import duckdb

    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as connection:
        # A decoded copy, since DuckDB downloads an extension for most encodings and remote files.
        path = Path(folder, "sample.csv")
        path.write_text(sample, "utf-8", newline="")
        try:
            query = "select Delimiter from sniff_csv(?, header=true, ignore_errors=true, strict_mode=false, quote='')"
            return str(connection.execute(query, [str(path)]).fetchall()[0][0])
        except duckdb.Error as error:
            raise AutorelError(f"{file.name} does not look like a CSV or TSV table.") from error


class _Lines:
    """Lines for the csv module, which can be read again when a stray quote has run on through them."""

    def __init__(self, stream: IO[str], file: File) -> None:
        self.stream, self.file = stream, file
        self.taken: list[str] = []
        self.returned: deque[str] = deque()
        self.number = 1

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self.returned.popleft() if self.returned else self.stream.readline(MAX_ROW + 1)
        if not line:
            raise StopIteration
        if len(line) > MAX_ROW:
            raise too_long(f"{self.file.name}, line {self.number}")
        self.taken.append(line)
        return line

    def give_back_all_but_first(self) -> None:
        self.returned.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]

    def finish_record(self) -> int:
        first = self.number
        self.number += len(self.taken)
        self.taken.clear()
        return first


def _split_leniently(line: str, separator: str) -> list[str]:
    mark = re.escape(separator)
    field = rf'{mark}(?:"((?:[^"]|"")*+)"(?={mark}|\Z)|([^{mark}]*))'
    found = re.finditer(field, separator + line.rstrip("\r\n"))
    return [match[2] if match[1] is None else match[1].replace('""', '"') for match in found]


def _with_spaced_quotes(lines: _Lines, separator: str, fields: list[str]) -> list[str]:
    """Read ``a, "b, c"`` as two fields, in a record that has a space after every separator."""
    if len(fields) < 2 or not all(field.startswith(" ") for field in fields[1:]):
        return fields
    try:
        return next(csv.reader(lines.taken, delimiter=separator, strict=True, skipinitialspace=True))
    except csv.Error:
        return fields


def _refuse_swallowed_rows(file: File, lines: _Lines, width: int) -> None:
    """Many programs write TSV with no quoting, where a quote that opens one title can close on a later inch mark."""
    if all(line.count("\t") == width - 1 for line in lines.taken):
        raise AutorelError(
            f"{file.name}, lines {lines.number} to {lines.number + len(lines.taken) - 1}: these are either one row "
            "with a quoted line break or several rows with stray quotes. Save the file as CSV, xlsx or Parquet."
        )
