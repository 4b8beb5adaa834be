"""Converting lists and pandas, Polars and Arrow tables to and from Arrow."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from autorel.errors import AutorelError
from autorel.tables.aliases import may_be_one_of
from autorel.tables.cells import to_values
from autorel.tables.columns import add_columns, names_beside
from autorel.tables.text import as_text, clean, joined_text


def _is_from(library: str, table: Any) -> bool:
    """Whether this is a data frame of pandas or Polars, found without importing either."""
    return library in sys.modules and isinstance(table, sys.modules[library].DataFrame)


def as_texts(values: Iterable[Any]) -> list[str]:
    """The cleaned text of each item of a list, a series or an Arrow column."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        values = to_values(values)
    return [clean(joined_text(value)) for value in values]


def as_arrow(table: Any, only: Sequence[str] | None = None, name: str = "The table") -> pa.Table:
    """A data frame as an Arrow table. ``only`` limits the columns taken from pandas, which are slow to convert."""
    # An input is read more than once. A stream would be empty the second time, and a query could reorder its rows.
    if isinstance(table, pa.RecordBatchReader) or hasattr(type(table), "collect"):
        raise AutorelError(f"{name} is a lazy frame or a stream. Call its collect() or read_all() first.")
    try:
        if _is_from("pandas", table):
            levels = [level for level in table.index.names if level is not None and level not in table.columns]
            columns = [*((level, table.index.get_level_values(level)) for level in levels), *table.items()]
            columns = [each for each in columns if only is None or may_be_one_of(str(each[0]), only)]
            table = pa.table([_from_pandas(values) for _, values in columns], [str(key) for key, _ in columns])
        table = table.to_arrow() if _is_from("polars", table) else pa.table(table)
        return decoded(table, categoricals=True).replace_schema_metadata()
    except (TypeError, ValueError) as error:
        raise AutorelError(f"{name} must be a pandas, Polars or Arrow table: {error}") from error


def decoded(table: pa.Table, categoricals: bool) -> pa.Table:
    """The table with plain types in place of string views, which few of Arrow's functions take, or categoricals."""
    for index, field in enumerate(table.schema):
        if "string_view" in str(field.type) or (categoricals and pa.types.is_dictionary(field.type)):
            table = table.set_column(index, field.name, pa.array(table[index].to_pylist()))
    return table


def _from_pandas(column: Any) -> pa.Array:
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):  # It mixes types, such as the ids 7 and "A7".
        return pa.array(list(map(as_text, column)), pa.string())


def with_columns(table: Any, new: Mapping[str, pa.Array | pa.ChunkedArray]) -> Any:
    """A copy of the table, of the same kind, with columns added."""
    if not (_is_from("pandas", table) or _is_from("polars", table)):
        return add_columns(pa.table(table), new)
    own = list(table.columns)
    names = names_beside(list(map(str, own)), list(new))
    renamed = {old: name for old, name in zip(own, names, strict=True) if str(old) != name}
    if _is_from("polars", table):
        return table.rename(renamed).hstack(type(table)(pa.table(new)))
    return table.rename(columns=renamed).assign(**pa.table(new).to_pandas().set_axis(table.index))
