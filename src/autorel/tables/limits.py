"""Sizes past which input is refused."""

from autorel.errors import AutorelError

HEADER_WITHIN = 50
MAX_FIELD = 1_000_000
MAX_ROW = 4_000_000
MAX_COLUMNS = 100_000
MAX_EMPTY_CELLS = 10_000_000
MAX_JSON_DEPTH = 100
MAX_JSON_ARRAY = 500_000_000
MAX_SHEET_ROWS = 1_048_575
MAX_SHEET_COLUMNS = 16_384
MAX_SHEET_CELL = 32_767


def is_too_sparse(cells: int, filled: int) -> bool:
    """Whether a table of this many cells would take far more memory than the few values in it."""
    return cells - filled > max(MAX_EMPTY_CELLS, 1000 * filled)


def check_width(columns: int, source: str) -> None:
    if columns > MAX_COLUMNS:
        raise AutorelError(f"{source}: a table may have {MAX_COLUMNS:,} columns. Remove those that you do not need.")


def too_long(place: str) -> AutorelError:
    return AutorelError(
        f"{place}: a field may hold {MAX_FIELD:,} characters and a row {MAX_ROW:,}. Shorten or remove this one."
    )
