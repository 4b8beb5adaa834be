"""The columns that go with a queue's pairs: those that raters see, and those that stages read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.data.grades import Scale
from autorel.data.pairs import IDS, JUDGE, PREFIX, TITLE_FIELDS, Pairs, read_fields
from autorel.qrels.inputs import PRODUCT, InputTable
from autorel.queues.queues import FIELDS, Queue
from autorel.tables.columns import Columns, find_column
from autorel.tables.frames import as_texts
from autorel.tables.text import fold

HINT = re.compile(
    r"(.*[ _.:-])?(label|grade|rating|relevance|score|rank|position|confidence|stage|reason|split|rater)s?([ _.:-].*)?"
    r"|p\..*|needs_review|review_id|__index_level_\d+__|unnamed: \d+|"
)
"""The names of columns that would tell a rater what a model, a ranker or another person made of a pair."""


def cells_at(sources: Sequence[InputTable], found: Sequence[pa.Array]) -> dict[str, pa.Array]:
    """Every column of some files as text. ``found`` has, for each file, the row of each wanted item, or null."""
    columns: dict[str, pa.Array] = {}
    for source, rows in zip(sources, found, strict=True):
        for name, column in zip(source.table.column_names, source.table.columns, strict=True):
            cells = pa.array([text or None for text in as_texts(column.take(rows))], pa.string())
            columns[fold(name)] = pc.coalesce(columns.get(fold(name), cells), cells)
    return columns


@dataclass(frozen=True)
class Details:
    """``show`` and ``images`` are the keys of those names, and ``products`` the files of that key."""

    columns: Columns
    products: Sequence[InputTable] = ()
    show: Sequence[str] | None = None
    images: str | None = None

    def table(self, queue: Queue) -> pa.Table:
        """A row for each of the queue's, with its ids, the columns that it kept, and those of its product."""
        rows, cells = queue.rows, {}
        if "product_id" in rows.column_names:
            sources = [source for source in self.products if source.has(PRODUCT.id)]
            cells = cells_at(sources, [pc.index_in(rows["product_id"], each.ids(PRODUCT)) for each in sources])
        for_fit = (FIELDS, PREFIX + JUDGE)
        kept = [name for name in rows.column_names if name.startswith(PREFIX) and not name.startswith(for_fit)]
        cells |= {name.removeprefix(PREFIX): rows[name] for name in kept}
        cells |= {fold(getattr(self.columns, role)): rows[role] for role in IDS if role in rows.column_names}
        return pa.table(cells | {fold(self.columns.query): rows["query"]})

    def shown(self, table: pa.Table, scale: Scale, read: Sequence[str]) -> list[str]:
        """The columns that raters see. Those that stages ``read`` may hold another model's grades."""
        if self.show is not None:
            return [fold(name) for name in self.show if find_column(table, name) is not None]
        roles = [name for role in ("query", "title", "label", *IDS) for name in (role, *self.columns.names(role))]
        hidden = set(map(fold, [*roles, *read, self.images or ""]))
        return [
            name
            for name in table.column_names
            if name not in hidden and not HINT.fullmatch(name) and not _holds_grades(table[name], scale)
        ]

    def pairs(self, queue: Queue, table: pa.Table, rows: np.ndarray, fields: Sequence[str]) -> Pairs:
        """Some rows as a stage reads them. A field that no file has is empty."""
        texts = Pairs.stored(queue.rows.take(rows), [TITLE_FIELDS])
        found = read_fields(table.take(rows), self.columns, fields) | dict(texts.fields)
        return Pairs(texts.queries, texts.titles, {name: found.get(name, [""] * len(rows)) for name in fields})


def _holds_grades(column: pa.ChunkedArray, scale: Scale) -> bool:
    return all(value in scale for value in column.drop_null().unique().to_pylist())
