"""One input file, with the columns that name its queries and products."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.data.titles import require_varied_titles
from autorel.errors import AutorelError
from autorel.tables.cells import EXACT_IN_A_FLOAT, is_text, to_values
from autorel.tables.columns import RATER, Columns, IfPresent, Needs, find_column, has_columns
from autorel.tables.files import File
from autorel.tables.formats import TREC_QRELS, TREC_RUN, LineFormat
from autorel.tables.reading import format_of, read_table, refusing_damage
from autorel.tables.text import fold, joined_text

USUAL = Columns()
LOCALE_COLUMNS = ("locale", "product_locale", "language", "market", "marketplace", "country")


class Entity(NamedTuple):
    """Queries or products: the noun, the ``Columns`` roles of their id and text, and the key that gives texts."""

    noun: str
    id: str
    text: str
    key: str


QUERY = Entity("query", "query_id", "query", "queries")
PRODUCT = Entity("product", "product_id", "title", "products")


@dataclass(frozen=True, eq=False)
class InputTable:
    """A file's rows. ``columns`` has the user's name for each role, or the usual one where the file lacks that."""

    file: File
    table: pa.Table
    columns: Columns
    trec: bool = False
    is_run: bool = False

    def __len__(self) -> int:
        return len(self.table)

    def holds(self, *names: str) -> bool:
        """Whether the file has columns of all these names."""
        return has_columns(self.table.column_names, [{name: ""} for name in names])

    def has(self, role: str) -> bool:
        """Whether the file has the columns of a role, such as ``"title"``."""
        return self.holds(*self.columns.names(role))

    def strings(self, name: str) -> pa.ChunkedArray:
        """A column as text, with an empty text for an empty cell."""
        column = find_column(self.table, name)
        assert column is not None
        if is_text(column) or pa.types.is_integer(column.type):
            return column.cast(pa.string()).fill_null("")
        return pa.chunked_array([[joined_text(value) for value in to_values(column)]], pa.string())

    def ids(self, entity: Entity) -> pa.ChunkedArray:
        """The ids without outer spaces, and without the ``.0`` that they all gain in a column of floats."""
        name = self.columns.names(entity.id)[0]
        ids = self.strings(name)
        if not self.trec:
            ids = pc.utf8_trim_whitespace(ids)
            self._refuse_rounded_ids(name, ids)
        # In most files the first rows already show that there is no .0, which spares a pass over millions of ids.
        if all(pc.all(pc.match_substring_regex(part, r"^(-?\d+\.0)?$")).as_py() for part in (ids[:100], ids)):
            return pc.utf8_slice_codeunits(ids, 0, -2)
        return ids

    def _refuse_rounded_ids(self, name: str, ids: pa.ChunkedArray) -> None:
        """A long id that was stored as a float has lost its last digits, and may now equal another."""
        column = find_column(self.table, name)
        assert column is not None
        if pa.types.is_floating(column.type):
            exact = EXACT_IN_A_FLOAT if column.type == pa.float64() else 2**24
            rounded = pc.greater(pc.abs(column.cast(pa.float64())), float(exact))
        else:
            rounded = pc.match_substring_regex(ids, r"^\d(\.\d+)?[eE]\+\d+$")
        if (row := pc.index(rounded, True).as_py()) >= 0:
            raise AutorelError(
                f"{self.where(row)}: the {name} {ids[row].as_py()} was stored as a number and has lost digits. "
                "Save the file again with that column as text."
            )

    def text(self, entity: Entity, rows: np.ndarray | None = None) -> list[str]:
        """The cleaned text of all rows, or of some."""
        table = pa.table({name: find_column(self.table, name) for name in self.columns.names(entity.text)})
        return self.columns.text(table if rows is None else table.take(rows), entity.text) or []

    def ids_with_text(self, entity: Entity, wanted: pa.Array) -> Iterator[tuple[str, str]]:
        """Each ``wanted`` id with each text that the file gives it, in the order of their first rows."""
        ids = self.ids(entity)
        rows = np.flatnonzero(pc.is_in(ids, wanted))
        parts = [ids, *map(self.strings, self.columns.names(entity.text))]
        keys = {str(index): part.take(rows) for index, part in enumerate(parts)}
        rows = np.sort(pa.table(keys | {"row": rows}).group_by(list(keys)).aggregate([("row", "min")])["row_min"])
        return zip(ids.take(rows).to_pylist(), self.text(entity, rows), strict=True)

    def locales(self, rows: np.ndarray) -> list[str]:
        """The folded locale of some rows; empty if the file has no such column."""
        name = next(filter(self.holds, LOCALE_COLUMNS), None)
        return [fold(cell) for cell in self.strings(name).take(rows).to_pylist()] if name else [""] * len(rows)

    def where(self, row: int, among: np.ndarray | slice = slice(None)) -> str:
        """A row's name for a message. With ``among``, ``row`` counts only those rows."""
        return f"{self.file.name}, row {np.arange(len(self))[among][row] + 1}"


def _entities_in(content: str) -> list[Entity]:
    return [entity for entity in (QUERY, PRODUCT) if content in ("labels", "runs", entity.key)]


def _needs_of(content: str, columns: Columns) -> Needs:
    """What a file of "labels", "runs", "queries" or "products" must have, and the columns that it may have."""
    needs = [columns.either(entity.id, entity.text) for entity in _entities_in(content)]
    if content == "labels":
        return [*needs, IfPresent(dict.fromkeys([*columns.names("label"), "label"], "columns.label")), RATER]
    return [*needs, IfPresent(score="rank", rank="rank")] if content == "runs" else needs


def read_input(file: File, columns: Columns, encoding: str, content: str) -> InputTable:
    """Read a file of "labels", "runs", "queries" or "products", in any format."""
    needs = _needs_of(content, columns)
    if isinstance(format := format_of(file, needs, encoding), LineFormat):
        with refusing_damage(file):  # Whole, since batches would only slow down a run of millions of lines.
            table = format.read(file, encoding)
        source = InputTable(file, table, USUAL, trec=format in (TREC_RUN, TREC_QRELS), is_run=content == "runs")
    else:
        table = read_table(file, needs, encoding)
        source = InputTable(file, table, columns.found_in(table), is_run=content == "runs")
        for entity in _entities_in(content):
            if not source.has(entity.id) and not source.has(entity.text):
                raise AutorelError(f"{file.name} lacks one of the columns {columns.names(entity.text)}. Add it.")
        if content != "queries":
            require_varied_titles(table, source.columns, file.name, rows_per_query=2)
    if not len(source):
        raise AutorelError(f"{file.name} has no rows.")
    return source
