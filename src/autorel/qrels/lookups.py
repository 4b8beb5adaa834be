"""Joining the tables of ``queries=`` and ``products=`` to pairs that are labelled, or are to be labelled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.console import say
from autorel.data.pairs import IDS, TITLE_FIELDS, is_optional, read_fields
from autorel.errors import AutorelError
from autorel.qrels.catalogue import Catalogue, pair_of, product_of
from autorel.qrels.inputs import LOCALE_COLUMNS, PRODUCT, QUERY, USUAL, Entity, InputTable, read_input
from autorel.qrels.keys import KeyIndex
from autorel.tables.cells import texts
from autorel.tables.columns import Columns, Needs, find_column, has_columns, require_columns
from autorel.tables.files import File, find_files
from autorel.tables.frames import as_arrow, with_columns
from autorel.tables.text import fold

PANDAS_INDEX = "__index_level_0__"


class Lookups:
    """Fills in what a table lacks: whole columns, and empty cells of its query and title. Its own text is kept.

    ``given`` holds this command's tables for each entity. The ``remembered`` ones are read only for a table that has
    ids but lacks their text, or one of the ``fields`` that stages read. Only these tables stay in memory.
    """

    def __init__(
        self,
        given: Mapping[Entity, Any],
        remembered: Mapping[Entity, Any],
        columns: Columns,
        encoding: str,
        fields: Sequence[str] = (),
    ) -> None:
        self.columns, self.encoding = columns, encoding
        self._given = {entity: find_files(tables, entity.key) for entity, tables in given.items()}
        self._tables = {entity: tables for entity, tables in (dict(remembered) | self._given).items() if tables}
        self.files = [file for files in self._given.values() for file in files]
        self._fields = [{name: ""} for name in fields if name not in IDS and not is_optional(name)]
        self._loaded: dict[Entity, list[tuple[InputTable, pa.ChunkedArray | None]]] = {}
        self._reported: set[Entity] = set()

    def __bool__(self) -> bool:
        return bool(self._tables)

    def require_both(self, source: str) -> None:
        """Refuse a file that has only ids, unless the text of both queries and products can be joined."""
        if missing := [f"{entity.key}=FILE" for entity in (QUERY, PRODUCT) if entity not in self._tables]:
            raise AutorelError(f"{source} has only ids. Give their text with {' and '.join(missing)}.")

    def needs(self, columns: Columns, *roles: str) -> Needs:
        """The columns that a table must have before it is joined, in order to have these roles afterwards."""
        joined = {entity.text: columns.either(entity.text, entity.id) for entity in self._tables}
        own = columns.needs(*(role for role in roles if role not in joined))
        return [*(joined[role] for role in roles if role in joined), *own]

    def join(self, table: pa.Table, source: str) -> pa.Table:
        """The same rows with the joined columns. ``source`` names the table in messages."""
        for name, column in self._joined_columns(table, source).items():
            own = [index for index, other in enumerate(table.column_names) if fold(other) == fold(name)]
            if own:
                table = table.set_column(own[0], table.column_names[own[0]], column)
            else:
                table = table.append_column(name, column)
        require_columns(table.column_names, self.columns.needs("query", "title"), source)
        return table

    def join_frame(self, frame: Any) -> Any:
        """`join` for a data frame. A column whose empty cells were filled is also kept, as ``input_<name>``."""
        columns = self._joined_columns(as_arrow(frame), "The table") if self else {}
        return with_columns(frame, columns) if columns else frame

    def _joined_columns(self, table: pa.Table, name: str) -> dict[str, pa.ChunkedArray]:
        """The columns to add to a table, and those to replace."""
        source = InputTable(File(None, "", name), table, self.columns.found_in(table, keep=("query", "title")))
        entities = [entity for entity in self._tables if self._is_needed(entity, source)]
        if not entities or not all(source.has(each.id) or source.has(each.text) for each in (QUERY, PRODUCT)):
            return {}
        lookups = {entity: self._rows_for(entity, source) for entity in entities}
        if not len(table):
            columns = (each for key in entities for lookup in lookups[key] for each in self._columns_of(lookup, key))
            return {column: cells[:0] for column, cells in columns if not source.holds(column)}
        keys = _keys_only(source)
        catalogue = Catalogue([keys], lookups.get(QUERY, ()), lookups.get(PRODUCT, ()))
        joined: dict[str, tuple[str, pa.ChunkedArray]] = {}  # By folded name.
        for entity in entities:
            index, codes = catalogue.index(entity), catalogue.index(entity).codes[keys]
            text = np.array(source.text(entity) if source.has(entity.text) else [""] * len(table), object)
            empty = text == ""
            pairs = pair_of(catalogue.queries.codes[keys], catalogue.products.codes[keys])[empty]
            text[empty] = catalogue.text(entity, pairs)
            self._report_missing(index, codes[text == ""])
            text_columns = set(map(fold, self.columns.names(entity.text)))
            for lookup in lookups[entity]:
                rows = _matching_rows(index, lookup, codes, text.tolist())
                for column, cells in self._columns_of(lookup, entity):
                    taken = cells.take(pa.array(rows, mask=rows < 0))
                    if fold(column) in joined:
                        joined[fold(column)] = column, _filled(joined[fold(column)][1], taken)
                    elif (held := find_column(table, column)) is None:
                        joined[fold(column)] = column, taken
                    elif fold(column) in text_columns and empty.any():
                        joined[fold(column)] = column, _filled(held, taken, empty)
        return dict(joined.values())

    def _is_needed(self, entity: Entity, source: InputTable) -> bool:
        lacks = not source.has(entity.text) or not has_columns(source.table.column_names, self._fields)
        return entity in self._given or (lacks and source.has(entity.id))

    def _rows_for(self, entity: Entity, source: InputTable) -> list[InputTable]:
        """The lookups with only the rows that this table names, so that each chunk of a job is quick to join."""
        if entity not in self._loaded:
            files = self._given.get(entity) or find_files(self._tables[entity], entity.key)
            tables = [read_input(file, self.columns, self.encoding, entity.key) for file in files]
            self._loaded[entity] = [(each, each.ids(entity) if each.has(entity.id) else None) for each in tables]
        if not source.has(entity.id):
            return [lookup for lookup, _ in self._loaded[entity]]
        wanted = pc.unique(source.ids(entity))
        return [
            lookup if ids is None else replace(lookup, table=lookup.table.filter(pc.is_in(ids, wanted)))
            for lookup, ids in self._loaded[entity]
        ]

    def _columns_of(self, lookup: InputTable, entity: Entity) -> Iterator[tuple[str, pa.ChunkedArray]]:
        """A lookup's columns that describe the entity. Its text takes the name that the user gave for that role.

        A file of graded pairs can serve as a lookup. Its grades, and a product's queries, are then left out.
        """
        roles = [role for role in vars(self.columns) if role != entity.text]
        skipped = {fold(name) for role in roles for each in (self.columns, USUAL) for name in each.names(role)}
        skipped |= {"grade", "confidence", "stage", PANDAS_INDEX, *(["split"] if entity is PRODUCT else [])}
        own, wanted = lookup.columns.names(entity.text), self.columns.names(entity.text)
        renamed = dict(zip(map(fold, own), wanted, strict=True)) if len(own) == len(wanted) else {}
        for name, column in zip(lookup.table.column_names, lookup.table.columns, strict=True):
            if fold(name) in map(fold, own) or fold(name) not in skipped:
                yield renamed.get(fold(name), name), column

    def _report_missing(self, index: KeyIndex, codes: np.ndarray) -> None:
        entity, codes = index.entity, codes[codes != index.blank]
        if len(codes) and entity not in self._reported:
            self._reported.add(entity)
            say(f"{entity.key}= has no text for some ids, such as the {entity.id} {index.shown(codes[0])}.")


def _keys_only(source: InputTable) -> InputTable:
    """Only the columns that identify each pair, so that an empty title is never filled from the table's other rows."""
    roles = [entity.id if source.has(entity.id) else entity.text for entity in (QUERY, PRODUCT)]
    names = {fold(name) for role in roles for name in source.columns.names(role)} | set(LOCALE_COLUMNS)
    kept = [index for index, name in enumerate(source.table.column_names) if fold(name) in names]
    return replace(source, table=source.table.select(kept))


def _filled(column: pa.ChunkedArray, other: pa.ChunkedArray, empty: np.ndarray | None = None) -> pa.ChunkedArray:
    """``column`` with the cells of ``other`` in its ``empty`` rows, by default those that are null."""
    rows = column.is_null() if empty is None else pa.array(empty)
    if column.type != other.type:
        column, other = (pa.chunked_array([texts(each)], pa.string()) for each in (column, other))
    return pc.if_else(rows, other, column)


def _matching_rows(index: KeyIndex, table: InputTable, codes: np.ndarray, chosen: Sequence[str]) -> np.ndarray:
    """For each code, the table's row that has its ``chosen`` text, or else its first row; -1 if there is none."""
    rows = np.where(codes == index.blank, -1, index.first_rows(table)[codes])
    own = index.codes[table]
    repeated = np.flatnonzero(np.bincount(own[own >= 0], minlength=len(index)) > 1)
    if len(repeated) and table.has(index.entity.text):
        candidates = np.flatnonzero(np.isin(own, np.intersect1d(repeated, codes)))[::-1]  # The first row wins.
        keys = zip(own[candidates].tolist(), map(fold, table.text(index.entity, candidates)), strict=True)
        by_text = dict(zip(keys, candidates.tolist(), strict=True))
        for at in np.flatnonzero(np.isin(codes, repeated) & (rows >= 0)).tolist():
            rows[at] = by_text.get((int(codes[at]), fold(chosen[at])), rows[at])
    return rows


def title_fields(catalogue: Catalogue, pairs: np.ndarray, titles: Sequence[str]) -> list[str]:
    """The field `TITLE_FIELDS` for pairs with these titles, from the first file that has their columns."""
    index, found = catalogue.products, [""] * len(pairs)
    for table in (*index.lookups, *index.sources):
        if len(table.columns.names("title")) > 1:
            rows = _matching_rows(index, table, product_of(pairs), titles)
            held = np.flatnonzero(rows >= 0)
            fields = read_fields(table.table.take(rows[held]), table.columns, [TITLE_FIELDS])[TITLE_FIELDS]
            for at, title, value in zip(held.tolist(), table.text(PRODUCT, rows[held]), fields, strict=True):
                if not found[at] and fold(title) == fold(titles[at]):
                    found[at] = value
    return found
