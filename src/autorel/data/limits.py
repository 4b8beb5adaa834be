"""Sizes past which input is refused."""

from autorel.errors import AutorelError

MAX_FIELD = 1_000_000
MAX_ROW = 4_000_000
MAX_JSON_ARRAY = 500_000_000
MAX_SHEET_ROWS = 1_048_575
MAX_SHEET_CELL = 32_767


def too_long(place: str) -> AutorelError:
    return AutorelError(
        f"{place}: a field may hold {MAX_FIELD:,} characters and a row {MAX_ROW:,}. Shorten or remove this one."
    )
