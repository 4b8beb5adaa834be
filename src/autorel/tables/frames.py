"""Lists, and pandas, Polars and Arrow tables, as Python callers hand them over."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from autorel.errors import AutorelError
from autorel.tables.columns import add_columns, names_beside
from autorel.tables.text import as_text, clean, fold


def _library(table: Any) -> str:
    return next(
        (name for kind in type(table).__mro__ if (name := kind.__module__.split(".")[0]) in ("pandas", "polars")), ""
    )


def as_texts(values: Iterable[Any]) -> list[str]:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        values = values.to_pylist()
    return [clean(value if type(value) is str else as_text(value)) for value in values]


def as_arrow(table: Any, only: Sequence[str] | None = None) -> pa.Table:
    """A table in Arrow's form. Of a pandas table, whose columns are slow to convert, ``only`` these are taken."""
    if _library(table) == "pandas" and hasattr(table, "columns"):
        wanted = None if only is None else set(map(fold, only))
        taken = [(str(name), column) for name, column in table.items() if wanted is None or fold(str(name)) in wanted]
        return pa.table([_from_pandas(column) for _, column in taken], [name for name, _ in taken])
    try:
        table = pa.table(table)
        # Polars gives string views, which few of Arrow's functions take.
        return table.cast(
            pa.schema(f.with_type(pa.large_string()) if f.type == pa.string_view() else f for f in table.schema)
        )
    except (TypeError, ValueError) as error:
        raise AutorelError(
            "Give a pandas, Polars or Arrow table, or a list of queries and a list of titles."
        ) from error


def _from_pandas(column: Any) -> pa.Array:
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # It mixes types, such as the ids 7 and "A7".
        return pa.array(list(map(as_text, column)), pa.string())


def with_columns(table: Any, new: Mapping[str, pa.Array | pa.ChunkedArray]) -> Any:
    """A copy of the table, of the same kind, with columns added."""
    if not (library := _library(table)):
        return add_columns(pa.table(table), new)
    own = list(table.columns)
    names = names_beside(list(map(str, own)), list(new))
    renamed = {old: name for old, name in zip(own, names, strict=True) if str(old) != name}
    if library == "polars":
        return table.rename(renamed).hstack(type(table)(pa.table(new)))
    return table.rename(columns=renamed).assign(**pa.table(new).to_pandas().set_axis(table.index))
