"""The check that a table's title column names its products."""

import pyarrow as pa
import pyarrow.compute as pc

from autorel.errors import AutorelError
from autorel.tables.cells import is_text, texts
from autorel.tables.columns import Columns, find_column
from autorel.tables.text import fold


def require_varied_titles(table: pa.Table, columns: Columns, source: str, rows_per_query: float | None = None) -> None:
    """Refuse a title column that holds one text throughout, such as the task's title in a crowd platform's export.

    The table may really hold one product against many queries. So it is refused only if another column with "title"
    in its name does vary, or if there are several queries with ``rows_per_query`` rows each. A table with a single
    product id is never refused.
    """
    names = columns.names("title")
    own = [find_column(table, name) for name in names]
    if len(table) < 2 or any(column is None or _distinct(column) > 1 for column in own):
        return
    title = (columns.text(table.slice(0, 1), "title") or [""])[0]
    others = [
        name
        for name, column in zip(table.column_names, table.columns, strict=True)
        if "title" in fold(name) and fold(name) != fold(columns.query) and _distinct(column) > 1
    ]
    queries = max(_distinct(find_column(table, name)) for name in (columns.query, columns.query_id))
    one_product = _distinct(find_column(table, columns.product_id)) == 1
    repeated = rows_per_query is not None and queries > 1 and len(table) >= rows_per_query * queries
    if title and not one_product and (others or repeated):
        raise AutorelError(
            f"{source}: the column {' + '.join(map(repr, names))} is {title[:60]!r} in every row, so it does not tell "
            f"products apart. Name the column of product titles with columns.title={others[0] if others else 'NAME'}."
        )


def _distinct(column: pa.ChunkedArray | None) -> int:
    """The number of different values; 0 for a column that is absent."""
    if column is None:
        return 0
    return pc.count_distinct(column).as_py() if is_text(column) else len(set(texts(column)) - {""})
