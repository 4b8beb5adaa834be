"""The labelled data's other columns, kept beside the held-out rows so that a report can be divided by one."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from autorel.errors import AutorelError, suggest
from autorel.tables.frames import as_texts
from autorel.tables.text import fold

PREFIX = "column:"
MAX_COLUMNS = 200


def with_kept_columns(
    table: pa.Table, source: pa.Table, skipped: Iterable[str], rows: np.ndarray, wanted: np.ndarray
) -> pa.Table:
    """Append the columns of ``source`` as text, except the ``skipped`` ones and those that hold lists or bytes.

    ``rows`` has the source's row for each row of ``table``. Rows outside the mask ``wanted`` get empty cells.
    """
    index_among_wanted = pa.array(np.cumsum(wanted) - 1, mask=~wanted)
    seen = set(map(fold, skipped))
    for name, column in zip(source.column_names[:MAX_COLUMNS], source.columns, strict=False):
        if fold(name) not in seen and not pa.types.is_nested(column.type) and "binary" not in str(column.type):
            seen.add(fold(name))
            cells = pa.array(as_texts(column.take(rows[wanted])), pa.large_string())
            table = table.append_column(PREFIX + name.strip(), cells.take(index_among_wanted))
    return table


def kept_column(table: pa.Table, name: str) -> list[str]:
    """A kept column's cells, whatever the letter case of its name. An empty cell is ``""``."""
    names = [own.removeprefix(PREFIX) for own in table.column_names if own.startswith(PREFIX)]
    for own in names:
        if fold(own) == fold(name):
            return table[PREFIX + own].fill_null("").to_pylist()
    raise AutorelError(
        f"by={name}: the held-out rows have no such column.{suggest(name, names)} "
        "Add it to the labelled data, queries= or products=, and run autorel fit."
    )
