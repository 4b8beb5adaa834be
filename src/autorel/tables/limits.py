"""Sizes past which input is refused."""

import pyarrow as pa
import pyarrow.compute as pc

from autorel.errors import AutorelError
from autorel.tables.cells import is_text

HEADER_WITHIN = 50
MAX_FIELD = 1_000_000
MAX_ROW = 4_000_000
MAX_COLUMNS = 100_000
MAX_EMPTY_CELLS = 10_000_000
MAX_JSON_DEPTH = 100
MAX_JSON_ARRAY = 500_000_000


def is_too_sparse(cells: int, filled: int) -> bool:
    """Whether a table of this many cells would take far more memory than the few values in it."""
    return cells - filled > max(MAX_EMPTY_CELLS, 1000 * filled)


def check_width(columns: int, source: str) -> None:
    if columns > MAX_COLUMNS:
        raise AutorelError(f"{source}: a table may have {MAX_COLUMNS:,} columns. Remove those that you do not need.")


def first_longer_than(table: pa.Table, characters: int) -> int | None:
    """The index of a row that has a longer text, if any has."""
    for column in table.columns:
        if is_text(column) and column.nbytes > characters:
            row = pc.index(pc.greater(pc.utf8_length(column), characters), True).as_py()
            if row >= 0:
                return row
    return None


def too_long(place: str) -> AutorelError:
    return AutorelError(
        f"{place}: a field may hold {MAX_FIELD:,} characters and a row {MAX_ROW:,}. Shorten or remove this one."
    )
