"""The cells of an xlsx workbook."""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

from autorel.errors import AutorelError
from autorel.tables.files import File
from autorel.tables.limits import is_too_sparse

CELL = re.compile(rb"""(c(?: [^<>]*?)? r=["'])([A-Z]{1,3})(\d{1,10})""")
MAX_GAP = 1000
"""In a sheet with a far-off cell, a longer run of empty rows is cut to this."""


def visible_sheets(file: File) -> dict[str, list[list[Any]]]:
    """Each visible sheet's rows, by name. An empty cell is an empty text."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with file.open() as stream:
            book = CalamineWorkbook.from_filelike(_without_wide_gaps(stream.read(), file))
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        return {name: book.get_sheet_by_name(name, load_merged_cells=False).to_python() for name in names}
    except (CalamineError, zipfile.BadZipFile) as error:
        raise AutorelError(f"{file.name} is damaged, or not an xlsx workbook: {error}") from error


def _without_wide_gaps(content: bytes, file: File) -> IO[bytes]:
    """Move far-off cells closer. Calamine allocates all cells up to the farthest, so a stray one can take gigabytes."""
    with zipfile.ZipFile(io.BytesIO(content)) as book:
        closer = {name: xml for name in book.namelist() if "sheets/" in name and (xml := _closer(book, name, file))}
        if not closer:
            return io.BytesIO(content)
        with zipfile.ZipFile(copy := io.BytesIO(), "w") as new:
            for name in book.namelist():
                new.writestr(name, closer.get(name) or book.read(name))
    copy.seek(0)
    return copy


def _closer(book: zipfile.ZipFile, name: str, file: File) -> bytes | None:
    """A sheet's XML with its cells renumbered, or None if they are close enough already."""
    letters: set[bytes] = set()
    numbers: set[bytes] = set()
    count = 0
    for block in _blocks(book.open(name)):
        found = CELL.findall(block)
        letters.update(cell[1] for cell in found)
        numbers.update(cell[2] for cell in found)
        count += len(found)
    used = sorted(letters, key=_column_number)
    if not count or max(map(int, numbers)) * _column_number(used[-1]) <= max(1_000_000, 10 * count):
        return None
    columns = {old: _column_letters(new) for new, old in enumerate(used, 1)}
    rows = _narrowed(map(int, numbers))
    if is_too_sparse(max(rows.values()) * len(columns), count):
        raise AutorelError(f"{file.name} has cells scattered over a huge, empty sheet. Copy the table to a new file.")
    return CELL.sub(lambda cell: b"%b%b%d" % (cell[1], columns[cell[2]], rows[int(cell[3])]), book.read(name))


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """XML in pieces that split no tag."""
    rest = b""
    with stream:
        while block := stream.read(1 << 20):
            whole, _, rest = (rest + block).rpartition(b"<") if b"<" in block else (b"", b"", b"")
            yield whole


def _narrowed(rows: Iterable[int]) -> dict[int, int]:
    new, before = {0: 0}, 0
    for row in sorted(rows):
        new[row], before = new[before] + min(row - before, MAX_GAP + 1), row
    return new


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _column_letters(number: int) -> bytes:
    rest, last = divmod(number - 1, 26)
    return (_column_letters(rest) if rest else b"") + bytes([ord("A") + last])
