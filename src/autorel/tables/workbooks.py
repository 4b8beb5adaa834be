"""The cells of an xlsx workbook, read by Calamine."""

import io
import re
import zipfile
from itertools import accumulate, pairwise
from typing import Any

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
        with file.open() as stream, zipfile.ZipFile(stream) as old, zipfile.ZipFile(copy := io.BytesIO(), "w") as new:
            for name in old.namelist():
                new.writestr(name, _compacted(old.read(name), file) if "sheets/" in name else old.read(name))
        copy.seek(0)
        book = CalamineWorkbook.from_filelike(copy)
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        return {name: book.get_sheet_by_name(name, load_merged_cells=False).to_python() for name in names}
    except (CalamineError, zipfile.BadZipFile) as error:
        raise AutorelError(f"{file.name} is damaged, or not an xlsx workbook: {error}") from error


def _compacted(xml: bytes, file: File) -> bytes:
    """A sheet with far-off cells moved closer. Calamine allocates every cell up to the farthest, even gigabytes."""
    from xlsxwriter.utility import xl_cell_to_rowcol, xl_col_to_name

    letters = re.findall(rb""" r=["']([A-Z]{1,3})\d""", xml)
    columns = sorted((xl_cell_to_rowcol(f"{each.decode()}1")[1] + 1, each) for each in set(letters))
    rows = sorted(map(int, set(re.findall(rb""" r=["'][A-Z]{1,3}(\d{1,10})""", xml))))
    if not letters or rows[-1] * columns[-1][0] <= max(1_000_000, 10 * len(letters)):
        return xml
    new_column = {old: xl_col_to_name(new).encode() for new, (_, old) in enumerate(columns)}
    steps = (min(row - before, MAX_GAP + 1) for before, row in pairwise([0, *rows]))
    new_row = dict(zip(rows, accumulate(steps), strict=True))
    if is_too_sparse(new_row[rows[-1]] * len(columns), len(letters)):
        raise AutorelError(f"{file.name} has cells scattered over a huge, empty sheet. Copy the table to a new file.")
    return CELL.sub(lambda cell: b"%b%b%d" % (cell[1], new_column[cell[2]], new_row[int(cell[3])]), xml)
