"""A batch of query–product pairs, as stages receive it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pyarrow as pa

from autorel.errors import AutorelError
from autorel.tables.columns import Columns, Tabular, values_of
from autorel.tables.frames import as_texts
from autorel.tables.text import clean, fold

IDS = ("query_id", "product_id")
PREFIX = "field:"
"""Marks a field's column in a stored table. It cannot clash with a stage's columns, as no stage name has a colon."""
TITLE_FIELDS = "title:fields"
"""The field that has the name and text of each column of ``columns.title``. It is empty if there is only one."""
JUDGE = "judge:"
"""Marks a field that holds a judge's answers. Pairs that lack its column count as not graded by that judge yet."""
BOUNDARY, AFTER_NAME = "\x1f", "\x1e"
"""The separators inside `TITLE_FIELDS`. Python counts both as white space, so no cleaned text holds them."""


@dataclass(frozen=True)
class Pairs:
    """Equally long lists of cleaned text, in which a missing value is ``""``.

    ``fields`` holds the ids, as ``query_id`` and ``product_id``, and any other column under the user's name for it.
    Where several columns make up a title, ``titles`` has them joined by spaces, and `TITLE_FIELDS` has them apart.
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
        present = [name for name in fields if PREFIX + name in table.column_names]
        found = {name: table[PREFIX + name].fill_null("").to_pylist() for name in present}
        return cls(table["query"].to_pylist(), table["title"].to_pylist(), found).select(fields)

    def __len__(self) -> int:
        return len(self.queries)

    def __iter__(self) -> Iterator[tuple[str, ...]]:
        """Each pair's query, title and fields."""
        return zip(self.queries, self.titles, *self.fields.values(), strict=True)

    @property
    def named_fields(self) -> list[dict[str, str]]:
        """Each pair's title columns by name; none for a pair that has only a plain title."""
        values = self.fields.get(TITLE_FIELDS) or [""] * len(self)
        return [dict(part.partition(AFTER_NAME)[::2] for part in value.split(BOUNDARY) if part) for value in values]

    @property
    def products(self) -> Sequence[str]:
        """What a fine-tuned model reads: the titles, with `BOUNDARY` between their columns."""
        if not any(self.fields.get(TITLE_FIELDS, ())):
            return self.titles
        rows = zip(self.named_fields, self.titles, strict=True)
        return [BOUNDARY.join(columns.values()) or title for columns, title in rows]

    @property
    def short_titles(self) -> list[str]:
        """Each title without the other columns of ``columns.title``, unless the title's own column is empty."""
        rows = zip(self.named_fields, self.titles, strict=True)
        return [(columns and columns[_title_column(tuple(columns))]) or title for columns, title in rows]

    def take(self, rows: slice | np.ndarray | Sequence[int]) -> "Pairs":
        indices = range(len(self))[rows] if isinstance(rows, slice) else np.asarray(rows).tolist()
        queries, titles, *fields = (
            [values[row] for row in indices] for values in (self.queries, self.titles, *self.fields.values())
        )
        return Pairs(queries, titles, dict(zip(self.fields, fields, strict=True)))

    def select(self, fields: Sequence[str]) -> "Pairs":
        """The same pairs with only these fields, which they must have unless `is_optional`."""
        if missing := [name for name in fields if name not in self.fields and not is_optional(name)]:
            rename = f", or name yours with columns.{missing[0]}=NAME" if missing[0] in IDS else ""
            raise AutorelError(f"A stage reads the column {missing[0]!r}, which these pairs lack. Add it{rename}.")
        selected = {name: self.fields[name] if name in self.fields else [""] * len(self) for name in fields}
        return Pairs(self.queries, self.titles, selected)


@cache
def _title_column(names: tuple[str, ...]) -> str:
    """The first column that is named like a title, or else the first of all."""
    for pattern in (r".*title", r"((product|item)[ _.-]?)?name"):
        if found := [name for name in names if re.fullmatch(pattern, fold(name)) and "subtitle" not in fold(name)]:
            return found[0]
    return names[0]


def short_titles(table: pa.Table) -> list[str]:
    """`Pairs.short_titles` of a table that autorel made."""
    return Pairs.stored(table, [TITLE_FIELDS]).short_titles


def is_optional(field: str) -> bool:
    return field == TITLE_FIELDS or field.startswith(JUDGE)


def column_of(name: str, columns: Columns) -> str:
    """The user's name for the column that holds a field."""
    return getattr(columns, name) if name in IDS else name.removeprefix(JUDGE)


def read_fields(table: Tabular, columns: Columns, names: Iterable[str]) -> dict[str, list[str]]:
    """Those of the named fields that a user's table has."""
    found = {name: values_of(table, column_of(name, columns)) for name in names}
    fields = {name: as_texts(column) for name, column in found.items() if column is not None and name != TITLE_FIELDS}
    titles = columns.names("title")
    if TITLE_FIELDS in found and len(titles) > 1:
        parts = [Columns(title=name).text(table, "title") or [""] * len(table) for name in titles]
        starts = [clean(name) + AFTER_NAME for name in titles]
        fields[TITLE_FIELDS] = [BOUNDARY.join(map(str.__add__, starts, row)) for row in zip(*parts, strict=True)]
    return fields


def with_fields(table: pa.Table, fields: Mapping[str, Sequence[str]], rows: np.ndarray | None = None) -> pa.Table:
    """Append the fields, or some ``rows`` of them, so that `Pairs.stored` finds them."""
    for name, values in fields.items():
        column = pa.array(values, pa.large_string())
        table = table.append_column(PREFIX + name, column if rows is None else column.take(rows))
    return table
