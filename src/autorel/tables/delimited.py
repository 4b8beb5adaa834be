"""The records of a CSV or TSV file.

The csv module reads them, with help for stray quotes. Neither it nor DuckDB reads a title such as ``"Best" lamp``
alone: both refuse it when strict, and silently change it when not.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO

from autorel.errors import AutorelError
from autorel.tables.columns import Needs, has_columns
from autorel.tables.files import File
from autorel.tables.formulas import may_be_guarded, restored
from autorel.tables.limits import MAX_ROW, too_long

HEADER_WITHIN = 50
SEPARATORS = ",\t;|"


def records(file: File, encoding: str, needs: Needs) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's first line number and its fields.

    A well-formed quoted field is unquoted, and any other quote stays as text.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW + 1))
    with file.open_text(encoding) as stream:
        separator = _separator(islice(filter(str.strip, _Lines(stream, file)), HEADER_WITHIN), needs)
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
            if len(lines.taken) > 1:
                _refuse_swallowed_rows(file, lines, fields, separator)
            if f'{separator} "' in lines.taken[0]:
                fields = _with_spaced_quotes(lines, separator, fields)
            if lines.number == 1:
                guards = may_be_guarded(fields, "".join(lines.taken), separator)
            if guards:
                fields = restored(fields, "".join(lines.taken), separator)
            yield lines.finish_record(), fields


def _separator(top: Iterable[str], needs: Needs) -> str:
    """The separator that splits one of the top lines into the needed columns, or else into the most fields."""
    widths: Counter[str] = Counter(dict.fromkeys(SEPARATORS, 0))
    for line in top:
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in SEPARATORS}
        if fitting := [mark for mark, fields in splits.items() if has_columns(fields, needs)]:
            return max(fitting, key=lambda mark: len(splits[mark]))
        widths.update({mark: len(fields) for mark, fields in splits.items()})
    return widths.most_common(1)[0][0]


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
            raise too_long(f"{self.file.name}, line {self.number + len(self.taken)}")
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


def _refuse_swallowed_rows(file: File, lines: _Lines, fields: list[str], separator: str) -> None:
    """Refuse a record of several lines that could as well be whole rows with stray quotes.

    Many programs write no quoting, so a quote that opens one title can close on a later title's inch mark.
    """
    rows = [line for line in lines.taken if line.strip()]
    if len(rows) < 2 or any(len(_split_leniently(line, separator)) != len(fields) for line in rows):
        return
    if rows[-1].endswith("\r\n") and not rows[0].endswith("\r\n"):
        return  # Rows end in CRLF and this break does not, which is how Excel writes a break within a cell.
    text = next(field for field in fields if "\n" in field or "\r" in field)
    if separator != "\t" and text.count(separator) == text.count(f"{separator} ") and not text[-1].isnumeric():
        return  # Its commas are those of prose, and its closing quote is no inch mark.
    raise AutorelError(
        f"{file.name}, line {lines.number} is ambiguous: lines {lines.number} to {lines.number + len(lines.taken) - 1} "
        "are either one row with a quoted line break or several rows with stray quotes. "
        'Write a stray quote as in "27"" screen", or export the data as xlsx, JSON Lines or Parquet.'
    )
