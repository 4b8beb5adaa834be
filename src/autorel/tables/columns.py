"""Which of a table's columns hold the query, the title, the label and the ids."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from autorel.errors import AutorelError
from autorel.tables.cells import to_values
from autorel.tables.text import as_text, clean, fold, joined_text

type Tabular = pa.Table | dict[str, list[Any]]
"""A table, or lists of values under their columns' folded names, which are much quicker to make for a few rows."""
Needs = Sequence[Mapping[str, str]]
"""The columns that a table must have, one an entry. An entry maps each accepted name to the setting that changes it.

So ``{"Search term": "columns.query"}`` asks for that column, and an error then suggests ``columns.query=NAME``.
"""


class IfPresent(dict[str, str]):
    """An entry of ``Needs`` for a column that is used if the table has it."""


RATER = IfPresent(rater="rater")


def content_of(needs: Needs) -> str:
    """What a file with these needs holds: "labels", "runs", "pairs", "queries", "products", or "" for anything else."""
    keys = {key.removeprefix("columns.") for need in needs for key in need.values()}
    if keys & {"label", "rank"}:
        return "labels" if "label" in keys else "runs"
    has_products = keys & {"title", "product_id"}
    if keys & {"query", "query_id"}:
        return "pairs" if has_products else "queries"
    return "products" if has_products else ""


@dataclass(frozen=True)
class Columns:
    """The user's name for each role. Several title columns are joined, and several labels are ratings of one pair."""

    query: str = "query"
    title: str | list[str] = "title"
    label: str | list[str] = "label"
    query_id: str = "query_id"
    product_id: str = "product_id"

    def names(self, role: str) -> list[str]:
        names = getattr(self, role)
        return [names] if isinstance(names, str) else list(names)

    def needs(self, *roles: str) -> Needs:
        """The columns of these roles. With ``"label"``, the ids and the rater are also read if the file has them."""
        needs: list[Mapping[str, str]] = [{name: f"columns.{role}"} for role in roles for name in self.names(role)]
        if "label" in roles:
            needs += [*map(IfPresent, self.needs("query_id", "product_id")), RATER]
        return needs

    def either(self, *roles: str) -> Mapping[str, str]:
        """An entry of `Needs` that accepts the column of any of these roles, by the user's name or the usual one."""
        return {own.names(role)[0]: f"columns.{role}" for role in roles for own in (self, Columns())}

    def found_in(self, table: pa.Table, keep: Collection[str] = ()) -> "Columns":
        """These names, with the usual one for each role that the table lacks and that is not in ``keep``."""
        roles = [role for role in vars(self) if role in keep or has_columns(table.column_names, self.needs(role))]
        return Columns(**{role: getattr(self, role) for role in roles})

    def text(self, table: Tabular, role: str) -> list[str] | None:
        """The cleaned text of a role in each row, or None if the table lacks its column."""
        parts = [part for name in self.names(role) if (part := values_of(table, name)) is not None]
        if len(parts) < len(self.names(role)):
            return None
        return [clean(" ".join(map(joined_text, row))) for row in zip(*parts, strict=True)]

    def pairs(self, table: pa.Table) -> tuple[list[str], list[str]]:
        """Each row's query and title, as the models see them."""
        require_columns(table.column_names, self.needs("query", "title"), "The table")
        return self.text(table, "query") or [], self.text(table, "title") or []


def find_column(table: pa.Table, name: str) -> pa.ChunkedArray | None:
    """The column of this name, whatever its letter case and outer spaces."""
    found = [index for index, own in enumerate(table.column_names) if fold(own) == fold(name)]
    if len(found) > 1:
        raise AutorelError(f"{len(found)} columns are called {name!r}. Rename all but one.")
    return table.column(found[0]) if found else None


def values_of(table: Tabular, name: str) -> list[Any] | None:
    """The values of `find_column`."""
    if isinstance(table, dict):
        return table.get(fold(name))
    column = find_column(table, name)
    return None if column is None else to_values(column)


def has_columns(header: Sequence[object], needs: Needs) -> bool:
    present = {fold(as_text(name)) for name in header}
    return all(present & set(map(fold, need)) for need in needs if not isinstance(need, IfPresent))


def require_columns(header: Sequence[str], needs: Needs, source: str, hint: str = "") -> None:
    if missing := [need for need in needs if not has_columns(header, [need])]:
        lacks = ", no column ".join(" or ".join(map(repr, need)) for need in missing)
        shown = ", ".join(repr(name[:40]) for name in header[:20])
        keys = dict.fromkeys(f"{key}=NAME" for need in missing if (key := next(iter(need.values()))))
        fix = f" Name yours with {' '.join(keys)}." if keys else ""
        raise AutorelError(f"{source} has no column {lacks}; it has {shown}.{fix}{hint}")


def add_columns(table: pa.Table, new: Mapping[str, pa.Array | pa.ChunkedArray]) -> pa.Table:
    """Append columns. One of the table's own that has the same name stays, as ``input_<name>``."""
    table = table.rename_columns(names_beside(table.column_names, list(new)))
    for name, column in new.items():
        table = table.append_column(name, column)
    return table


def names_beside(own: Sequence[str], new: Sequence[str]) -> list[str]:
    """A table's column names, with ``input_`` before those that clash with the ``new`` ones."""
    taken = set(map(fold, [*own, *new]))
    names = []
    for name in own:
        if fold(name) in map(fold, new):
            while fold(name) in taken:
                name = f"input_{name.strip()}"
            taken.add(fold(name))
        names.append(name)
    return names
