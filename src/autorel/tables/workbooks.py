"""Reading xlsx workbooks with Calamine, and writing them with XlsxWriter."""

import io
import re
import zipfile
from collections.abc import Iterable
from datetime import date, datetime
from itertools import accumulate, pairwise
from typing import IO, Any

import pyarrow as pa

from autorel.errors import AutorelError
from autorel.tables.cells import flat_values, is_text, texts
from autorel.tables.files import File
from autorel.tables.limits import first_longer_than, is_too_sparse

CELL = re.compile(rb"""(c(?: [^<>]*?)? r=["'])([A-Z]{1,3})(\d{1,10})""")
"""The start of a cell's XML element, then its column's letters and its row's number."""
MAX_GAP = 1000
"""In a sheet with a far-off cell, a longer run of empty rows is cut to this."""
MAX_ROWS, MAX_COLUMNS, MAX_CELL = 1_048_575, 16_384, 32_767
MAX_NUMBER = 10**15
"""A spreadsheet keeps 15 digits, so larger numbers are written as text."""
DATE_FORMATS = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm:ss"}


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


def check_fits(table: pa.Table, rows_before: int, output: str) -> None:
    """Refuse rows that a sheet cannot hold. XlsxWriter would drop or cut them without an error."""
    as_written = [each if is_text(each) or pa.types.is_primitive(each.type) else texts(each) for each in table.columns]
    if table.num_columns > MAX_COLUMNS:
        limit = f"a sheet holds {MAX_COLUMNS:,} columns"
    elif rows_before + len(table) > MAX_ROWS:
        limit = f"a sheet holds {MAX_ROWS:,} rows, and there are more"
    elif (row := first_longer_than(pa.table(as_written, table.column_names), MAX_CELL)) is not None:
        limit = f"a cell holds {MAX_CELL:,} characters, and row {rows_before + row + 1} has a longer text"
    else:
        return
    raise AutorelError(f"{output}: {limit}. Write CSV or Parquet.")


def write(tables: Iterable[pa.Table], schema: pa.Schema, stream: IO[bytes], output: str) -> None:
    """Write one sheet, in which text is never a formula."""
    import xlsxwriter

    with xlsxwriter.Workbook(stream, {"constant_memory": True}) as book:
        book.set_properties({"created": datetime(2000, 1, 1)})  # So that equal tables give equal bytes.
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        text_format = book.add_format({"num_format": "@"})
        date_formats = {kind: book.add_format({"num_format": form}) for kind, form in DATE_FORMATS.items()}

        def write_row(row: int, values: Iterable[Any]) -> None:
            for column, value in enumerate(values):
                if type(value) is bool:
                    sheet.write_boolean(row, column, value)
                elif type(value) in (int, float) and abs(value) < MAX_NUMBER:
                    sheet.write_number(row, column, value)
                elif type(value) in date_formats and getattr(value, "tzinfo", None) is None and value.year > 1900:
                    sheet.write_datetime(row, column, value, date_formats[type(value)])
                elif (text := str(value)).startswith("<r>") and text.endswith("</r>"):
                    # XlsxWriter would take this text for its own markup, so it goes in as three plain runs.
                    sheet.write_rich_string(row, column, text[0], text[1], text[2:], text_format)
                elif value is not None:
                    sheet.write_string(row, column, text, text_format)

        write_row(0, schema.names)
        done = 0
        for table in tables:
            check_fits(table, done, output)
            for values in zip(*map(flat_values, table.columns), strict=True):
                done += 1
                write_row(done, values)
