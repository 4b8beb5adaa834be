"""The rows of a CSV or TSV file.

A well-formed quoted field is unquoted, and any other quote is text, as in ``"Best" lamp`` or ``27" monitor``.
Product titles need this rule, and no library has it. PyArrow, pandas and the csv module drop the quotes of ``"Best"``,
Polars refuses both titles, and CleverCSV merges rows after the inch mark. DuckDB turns quoting off for the whole file.
So the rule is written here, as one regular expression.
"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import islice

from autorel.errors import AutorelError
from autorel.tables.aliases import could_meet
from autorel.tables.columns import Needs
from autorel.tables.files import File
from autorel.tables.formulas import may_be_guarded, restored
from autorel.tables.limits import HEADER_WITHIN, MAX_ROW, too_long

SEPARATORS = ",\t;|"
# A field is either quoted, with its inner quotes doubled and nothing after it, or else any text up to a separator.
FIELD = r' *+"([^"]*+(?:""[^"]*+)*+)"(?![^{separator}\r\n])|([^{separator}\r\n]*+)'
LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n)?")


def records(file: File, encoding: str, needs: Needs) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and its fields."""
    with file.open_text(encoding) as stream:
        text = stream.read(MAX_ROW)
        separator = _separator(text, needs)
        row_pattern, line, has_guards = _row_pattern(separator), 1, False
        while end := len(text):
            text += stream.read(MAX_ROW + 1)  # Enough to finish any row that starts before ``end``.
            for match in row_pattern.finditer(text):
                if match.start() >= end:
                    break
                if len(row := match["row"]) > MAX_ROW:
                    raise too_long(f"{file.name}, line {line}")
                fields = split_row(row, separator)
                breaks = len(re.findall(r"\r\n?|\n", row)) if "\n" in row or "\r" in row else 0
                if breaks and _may_be_several_rows(match[0], fields, separator):
                    raise AutorelError(
                        f"{file.name}, line {line} is ambiguous: lines {line} to {line + breaks} are either one row "
                        "with a quoted line break or several rows with stray quotes. "
                        'Write a stray quote as in "27"" screen", or export the data as xlsx, JSON Lines or Parquet.'
                    )
                if line == 1:
                    has_guards = may_be_guarded(fields, row, separator)
                yield line, restored(fields, row, separator) if has_guards else fields
                line += 1 + breaks
            text = text[match.start() :]


def _row_pattern(separator: str) -> re.Pattern[str]:
    """Matches a row and its line end. The first alternative is a shortcut for a row with no quotes."""
    field = FIELD.format(separator=separator)
    return re.compile(rf'(?P<row>[^"\r\n]*+|(?>{field})(?:[{separator}](?>{field}))*+)(?:\r\n?|\n|\Z)')


@cache
def _field_pattern(separator: str) -> re.Pattern[str]:
    return re.compile(f"[{separator}](?:{FIELD.format(separator=separator)})")


def split_row(row: str, separator: str) -> list[str]:
    if '"' not in row:
        return row.split(separator)
    # A shortcut for a row that has quotes around every field, and no others.
    if row[0] == row[-1] == '"' and row.count('"') == 2 * len(fields := row[1:-1].split(f'"{separator}"')):
        return fields
    return [bare or quoted.replace('""', '"') for quoted, bare in _field_pattern(separator).findall(separator + row)]


def is_header(line: str, needs: Needs) -> bool:
    """Whether some separator splits this line into the needed columns."""
    return any(could_meet(split_row(line, separator), needs) for separator in SEPARATORS)


def _separator(text: str, needs: Needs) -> str:
    """The separator that splits one of the first lines into the needed columns, or else into the most fields."""
    widths = Counter(dict.fromkeys(SEPARATORS, 0))
    for line in islice(filter(None, (match[0].strip() for match in LINE.finditer(text))), HEADER_WITHIN):
        splits = {separator: split_row(line, separator) for separator in SEPARATORS}
        if fitting := [separator for separator, fields in splits.items() if could_meet(fields, needs)]:
            return max(fitting, key=lambda separator: len(splits[separator]))
        widths.update({separator: len(fields) for separator, fields in splits.items()})
    return widths.most_common(1)[0][0]


def _may_be_several_rows(row: str, fields: list[str], separator: str) -> bool:
    """Whether each line of a row could be a whole row, in which one title opens a quote and a later one closes it."""
    lines = [line for line in LINE.findall(row) if line.strip()]
    if len(lines) < 2 or any(len(split_row(line, separator)) != len(fields) for line in lines):
        return False
    if lines[-1].endswith("\r\n") and not lines[0].endswith("\r\n"):
        return False  # Excel ends a row with CRLF, and a line within a cell with LF.
    text = next(field for field in fields if "\n" in field or "\r" in field)
    is_prose = separator != "\t" and text.count(separator) == text.count(f"{separator} ")
    return text[-1].isnumeric() or not is_prose  # A quote after a digit is likely an inch mark.
