"""A reversible guard that stops a spreadsheet from running text in a CSV or TSV file as a formula.

An apostrophe goes before each formula. A guarded row has every field in quotes, while the header has only the quotes
it needs. From this quoting, which other CSV readers ignore, autorel can tell its own apostrophes from the user's.
"""

import csv
import io
import re
from collections.abc import Sequence
from typing import IO, Any, Literal

from autorel.console import say

SIGNS = r"[=+\-@\uff1d\uff0b\uff0d\uff20]"
# A spreadsheet that splits at semicolons alone ignores our quotes, so a cell can also start after ; or a line break.
CELL_START = r"(?:\A|(?<=[;\r\n]))"
# Text that already has apostrophes there gets one more, so that removing one always restores it.
FORMULA = rf"""(?='*+(?:\t|(?:[^\S\r\n]|")*+{SIGNS}))"""
UNGUARDED = re.compile(rf"{CELL_START}{FORMULA}|\A(?='*+\r)")
GUARDED = re.compile(rf"{CELL_START}'{FORMULA}|\A'(?='*+\r)")
# A quick test that finds all of the above, and also a formula after a comma or a tab.
SUSPECT = re.compile(rf"""[\t\r]|(?:\A|[;,\n])(?:[^\S\n]|["'])*+{SIGNS}""")
NUMBER = re.compile(r" *+[+-](?:\d++(?:[.,]\d++)*+\.?|[.,]\d++)(?:[eE][+-]?\d++)? *+", re.ASCII)


def guarded(text: str) -> str:
    """The text with an apostrophe before anything that a spreadsheet would run. A number stays as it is."""
    return text if NUMBER.fullmatch(text) else UNGUARDED.sub("'", text)


def _suspect(cell: Any) -> bool:
    """Whether a cell needs a guard, or quotes in case the file is split at another separator too."""
    return type(cell) is str and SUSPECT.search(cell) is not None and not NUMBER.fullmatch(cell)


class GuardingWriter:
    """Writes rows as ``csv.writer`` does, and counts the cells that it guards."""

    def __init__(self, stream: IO[str], separator: str) -> None:
        self.plain = csv.writer(stream, delimiter=separator)
        self.quoting = csv.writer(stream, delimiter=separator, quoting=csv.QUOTE_ALL)
        self.count = 0

    def write_header(self, names: Sequence[str]) -> None:
        if any(guarded(name) != name for name in names):
            self.write_row(names)
        else:
            self.plain.writerow(names)

    def write_row(self, row: Sequence[Any]) -> None:
        if any(map(_suspect, row)):
            safe = [guarded(cell) if type(cell) is str else cell for cell in row]
            self.count += sum(type(old) is str and new != old for old, new in zip(row, safe, strict=True))
            self.quoting.writerow(safe)
        else:
            self.plain.writerow(row)


def report_guarded(count: int, output: str) -> None:
    if count:
        say(f"Guarded {count:,} cells of {output} that a spreadsheet would run. verbatim=true leaves them as they are.")


def may_be_guarded(header: Sequence[str], line: str, separator: str) -> bool:
    """Whether ``GuardingWriter`` could have written this header. A program that quotes all text could not."""
    return line == _line(header, separator, csv.QUOTE_MINIMAL) or any(map(GUARDED.search, header))


def restored(fields: list[str], line: str, separator: str) -> list[str]:
    """The fields without their guards, if ``line`` is a row that ``GuardingWriter`` guarded."""
    if line.startswith('"') and "'" in line:
        quoted = _line(fields, separator, csv.QUOTE_ALL)
        if line == quoted != _line(fields, separator, csv.QUOTE_MINIMAL):
            return [GUARDED.sub("", field) for field in fields]
    return fields


def _line(fields: Sequence[str], separator: str, quoting: Literal[0, 1]) -> str:
    csv.writer(line := io.StringIO(), delimiter=separator, quoting=quoting).writerow(fields)
    return line.getvalue().removesuffix("\r\n")
