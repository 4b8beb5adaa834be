"""Giving tables with different columns one schema, so that they can be joined end to end."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from autorel.tables.cells import to_array, to_values
from autorel.tables.text import fold


def merge_schemas(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """All the columns of several files. One whose type differs between them becomes text."""
    fields: dict[tuple[str, int], pa.Field] = {}
    for schema in schemas:
        for key, field in zip(_keys(schema.names), schema, strict=True):
            first = fields.setdefault(key, pa.field(field.name, field.type))
            if first.type != field.type:
                fields[key] = first.with_type(pa.string())
    return pa.schema(fields.values())


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table with a merged schema. Columns that it lacks are empty."""
    own = dict(zip(_keys(table.column_names), table.columns, strict=True))
    columns = []
    for key, field in zip(_keys(schema.names), schema, strict=True):
        column = own[key] if key in own else pa.nulls(len(table), field.type)
        columns.append(column if column.type == field.type else to_array(to_values(column), field.type))
    return pa.table(columns, schema=schema)


def _keys(names: Sequence[str]) -> Iterator[tuple[str, int]]:
    """A unique key for each column. Columns of the same name are numbered in order."""
    seen = Counter[str]()
    for name in map(fold, names):
        seen[name] += 1
        yield name, seen[name]
