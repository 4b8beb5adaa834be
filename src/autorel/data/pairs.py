"""A batch of query–product pairs, as stages receive it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from autorel.errors import AutorelError
from autorel.tables.columns import Columns, find_column
from autorel.tables.frames import as_texts

IDS = ("query_id", "product_id")
PREFIX = "field:"
"""Marks a field's column in a stored table. It cannot clash with a stage's columns, as no stage name has a colon."""


@dataclass(frozen=True)
class Pairs:
    """Equally long lists of cleaned text, in which a missing value is ``""``.

    ``fields`` holds the ids, as ``query_id`` and ``product_id``, and any other column under the user's name for it.
    """

    queries: Sequence[str]
    titles: Sequence[str]
    fields: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def read(cls, table: pa.Table, columns: Columns, fields: Sequence[str] = ()) -> "Pairs":
        """The pairs of a user's table."""
        return cls(*columns.pairs(table), read_fields(table, columns, fields)).select(fields)

    @classmethod
    def stored(cls, table: pa.Table, fields: Sequence[str] = ()) -> "Pairs":
        """The pairs of a table that autorel made, such as the labels or the held-out scores."""
        found = {name: as_texts(table[PREFIX + name]) for name in fields if PREFIX + name in table.column_names}
        return cls(table["query"].to_pylist(), table["title"].to_pylist(), found).select(fields)

    def __len__(self) -> int:
        return len(self.queries)

    def __iter__(self) -> Iterator[tuple[str, ...]]:
        """Each pair's query, title and fields."""
        return zip(self.queries, self.titles, *self.fields.values(), strict=True)

    def take(self, rows: slice | np.ndarray | Sequence[int]) -> "Pairs":
        indices = range(len(self))[rows] if isinstance(rows, slice) else np.asarray(rows).tolist()
        queries, titles, *fields = (
            [values[row] for row in indices] for values in (self.queries, self.titles, *self.fields.values())
        )
        return Pairs(queries, titles, dict(zip(self.fields, fields, strict=True)))

    def select(self, fields: Sequence[str]) -> "Pairs":
        """The same pairs with only these fields, all of which they must have."""
        if missing := [name for name in fields if name not in self.fields]:
            rename = f", or name yours with columns.{missing[0]}=NAME" if missing[0] in IDS else ""
            raise AutorelError(f"A stage reads the column {missing[0]!r}, which these pairs lack. Add it{rename}.")
        return Pairs(self.queries, self.titles, {name: self.fields[name] for name in fields})


def column_of(name: str, columns: Columns) -> str:
    """The user's name for the column that holds a field."""
    return getattr(columns, name) if name in IDS else name


def read_fields(table: pa.Table, columns: Columns, names: Iterable[str]) -> dict[str, list[str]]:
    """Those of the named fields that a user's table has."""
    found = {name: find_column(table, column_of(name, columns)) for name in names}
    return {name: as_texts(column) for name, column in found.items() if column is not None}


def with_fields(table: pa.Table, fields: Mapping[str, Sequence[str]], rows: np.ndarray | None = None) -> pa.Table:
    """Append the fields, or some ``rows`` of them, so that `Pairs.stored` finds them."""
    for name, values in fields.items():
        column = pa.array(values, pa.large_string())
        table = table.append_column(PREFIX + name, column if rows is None else column.take(rows))
    return table
