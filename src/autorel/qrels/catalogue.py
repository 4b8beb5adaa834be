"""One number for each query and product, whichever files name it, and one for each pair of them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.errors import AutorelError
from autorel.qrels.inputs import PRODUCT, QUERY, InputTable, Side
from autorel.qrels.spellings import merge_spellings
from autorel.qrels.titles import title_choices
from autorel.tables.text import fold


def query_of(pairs: np.ndarray) -> np.ndarray:
    return pairs >> 32


def product_of(pairs: np.ndarray) -> np.ndarray:
    return pairs & 0xFFFFFFFF


class Names:
    """The queries, or the products. They match by id if every sheet has ids, and otherwise by text in any case.

    ``keys`` holds each one's id or text, and ``codes[sheet]`` each row's index into it. In the ``lookups``,
    which only describe them, a row that no sheet needs has -1.
    """

    def __init__(
        self, side: Side, sheets: Sequence[InputTable], lookups: Sequence[InputTable], by_text: bool = False
    ) -> None:
        self.side, self.sources, self._needs_text = side, [*lookups, *sheets], by_text
        self.sheets, self.lookups = sheets, lookups
        self.by_id = not by_text and all(sheet.has(side.id) for sheet in sheets)
        chunks = [chunk for sheet in sheets for chunk in self._keys_in(sheet).chunks]
        encoded = pa.chunked_array(chunks, pa.string()).dictionary_encode()
        self.keys: pa.Array = encoded.chunks[-1].dictionary
        codes = np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])
        self.codes = dict(zip(sheets, np.split(codes, np.cumsum([len(sheet) for sheet in sheets])[:-1]), strict=True))
        for sheet in lookups:
            if self.by_id and not sheet.has(side.id):
                raise AutorelError(f"{sheet.file.name} has no ids. Name their column with columns.{side.id}=NAME.")
            self.codes[sheet] = pc.index_in(self._keys_in(sheet), self.keys).fill_null(-1).to_numpy()
        if not self.by_id:
            # Labels often spell one query in several ways, so beside runs only a run can show that two are meant.
            runs = [sheet for sheet in sheets if sheet.is_run and side is QUERY]
            self.keys, merged = merge_spellings(self.keys, [self.codes[sheet] for sheet in runs or sheets])
            self.codes = {sheet: np.append(merged, -1)[codes] for sheet, codes in self.codes.items()}
        self.blank: int = pc.index(self.keys, "").as_py()

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def role(self) -> str:
        return self.side.id if self.by_id else self.side.text

    def _keys_in(self, sheet: InputTable) -> pa.ChunkedArray:
        side = self.side
        if self.by_id:
            return sheet.ids(side)
        if sheet.has(side.text):
            return pa.chunked_array([sheet.text(side)], pa.string())
        ids = sheet.ids(side)
        keys = pa.chunked_array([pa.nulls(len(ids), pa.string())])
        for sources in (self.lookups, self.sheets):
            texts = self._texts_by_id(sources, pc.unique(ids.filter(keys.is_null())))
            found = pa.array(texts.values(), pa.string()).take(pc.index_in(ids, pa.array(list(texts), pa.string())))
            keys = pc.coalesce(keys, found)
        if self._needs_text and keys.null_count:
            raise self.no_text(repr(ids.filter(keys.is_null())[0].as_py()))
        return pc.coalesce(keys, ids)

    def _texts_by_id(self, sources: Sequence[InputTable], wanted: pa.Array) -> dict[str, str]:
        """The text that some files give each wanted id. It is what joins the files, so it must be the only one."""
        texts: dict[str, str] = {}
        for source in sources:
            if source.has(self.side.id) and source.has(self.side.text):
                ids = source.ids(self.side)
                rows = np.flatnonzero(pc.is_in(ids, wanted))
                for id, text in zip(ids.take(rows).to_pylist(), source.text(self.side, rows), strict=True):
                    if text and texts.setdefault(id, text) != text and fold(texts[id]) != fold(text):
                        raise AutorelError(
                            f"The {self.side.id} {id!r} is both {texts[id]!r} and, in {source.file.name}, {text!r}. "
                            f"Give one text for each id with {self.side.key}=FILE."
                        )
        return texts

    def with_several_texts(self, codes: np.ndarray) -> np.ndarray:
        """Those of the codes that have several texts in the lookups, or in the sheets if the lookups have none."""
        several, wanted = [codes[:0]], np.unique(codes)
        for sources in (self.lookups, self.sheets) if self.by_id else ():
            tables = []
            for sheet in (sheet for sheet in sources if sheet.has(self.side.text)):
                rows = np.flatnonzero(np.isin(self.codes[sheet], wanted))
                parts = [sheet.strings(name).take(rows) for name in sheet.columns.names(self.side.text)]
                text = pc.utf8_trim_whitespace(pc.binary_join_element_wise(*parts, " "))
                tables.append(pa.table({"code": self.codes[sheet][rows], "text": text}).filter(pc.not_equal(text, "")))
            if tables:
                counts = pa.concat_tables(tables).group_by("code").aggregate([("text", "count_distinct")])
                found = counts["code"].to_numpy()
                several.append(found[counts["text_count_distinct"].to_numpy() > 1])
                wanted = np.setdiff1d(wanted, found)
        return np.concatenate(several)

    def no_text(self, shown: str) -> AutorelError:
        side = self.side
        return AutorelError(
            f"The {side.noun} {shown} has no text, which this format needs. "
            f"Name its column with columns.{side.text}=NAME, or give it with {side.key}=FILE."
        )

    def text(self, codes: np.ndarray) -> list[str]:
        """The text of each, from the first file that has it; empty if none does."""
        if not self.by_id:
            return self.keys.take(codes).to_pylist()
        distinct, places = np.unique(codes, return_inverse=True)
        found = np.full(len(distinct), "", object)
        for sheet in self.sources:
            if sheet.has(self.side.text) and (found == "").any():
                rows = self.first_rows(sheet, self._has_text(sheet))[distinct]
                wanted = (found == "") & (rows >= 0)
                found[wanted] = sheet.text(self.side, rows[wanted])
        return found[places].tolist()

    def _has_text(self, sheet: InputTable) -> np.ndarray:
        parts = [pc.utf8_trim_whitespace(sheet.strings(name)) for name in sheet.columns.names(self.side.text)]
        return np.any([pc.not_equal(part, "").to_numpy() for part in parts], axis=0)

    def first_rows(self, sheet: InputTable, among: np.ndarray | slice = slice(None)) -> np.ndarray:
        """For each, its first row in a sheet, or ``among`` some of its rows; or -1."""
        rows = np.full(len(self) + 1, len(sheet))  # The last place takes the rows with code -1.
        np.minimum.at(rows, self.codes[sheet][among], np.arange(len(sheet))[among])
        return np.where(rows < len(sheet), rows, -1)[:-1]

    def columns(self, codes: np.ndarray) -> dict[str, pa.Array]:
        """The id and the text of each, as far as the files have them."""
        columns = {self.role: self.keys.take(codes)}
        if self.by_id and any(sheet.has(self.side.text) for sheet in self.sources):
            columns[self.side.text] = pa.array(self.text(codes), pa.string())
        return columns

    def shown(self, code: int) -> str:
        return repr(self.keys[int(code)].as_py())

    def refuse_reused_ids(self) -> None:
        """Files that number their queries separately would otherwise be joined into nonsense."""
        seen: dict[int, tuple[str, InputTable]] = {}
        for sheet in self.sources:
            if not self.by_id or not sheet.has(self.side.text):
                continue
            raw = {"code": self.codes[sheet], "text": sheet.strings(sheet.columns.names(self.side.text)[0])}
            distinct = pa.table(raw).group_by(list(raw), use_threads=False).aggregate([])
            for code, text in zip(distinct["code"].to_pylist(), distinct["text"].to_pylist(), strict=True):
                if code in (-1, self.blank) or not text.strip():
                    continue
                first, where = seen.setdefault(code, (text, sheet))
                if first != text and fold(first) != fold(text):
                    raise AutorelError(
                        f"The {self.side.id} {self.shown(code)} is {first!r} in {where.file.name} and {text!r} in "
                        f"{sheet.file.name}. Give each {self.side.noun} its own id, or remove the id column."
                    )


class Catalogue:
    """Queries and products together. A pair is one int64, and pairs sort by query."""

    def __init__(
        self,
        sheets: Sequence[InputTable],
        queries: Sequence[InputTable] = (),
        products: Sequence[InputTable] = (),
        queries_by_text: bool = False,
    ) -> None:
        self.queries = Names(QUERY, sheets, queries, queries_by_text)
        self.products = Names(PRODUCT, sheets, products)
        self.queries.refuse_reused_ids()

    def pairs(self, sheet: InputTable, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The pair of each row, or of some."""
        for names in (self.queries, self.products):
            if names.blank >= 0 and (blank := names.codes[sheet][rows] == names.blank).any():
                place = sheet.place(np.arange(len(sheet))[rows][blank][0])
                raise AutorelError(f"{place} has no {names.role}. Fill it in, or remove the row.")
        return self.queries.codes[sheet][rows].astype(np.int64) << 32 | self.products.codes[sheet][rows]

    def titles(self, pairs: np.ndarray, strict: bool = True) -> list[str]:
        """Each pair's title; empty if no file has one. One that is in doubt is an error if ``strict``, else empty."""
        titles = self.products.text(product_of(pairs))
        for index, choices in title_choices(self.queries, self.products, query_of(pairs), product_of(pairs)).items():
            if strict and len(choices) > 1:
                raise AutorelError(
                    f"The product {self.shown(pairs[index])} has two titles, {choices[0][:60]!r} and "
                    f"{choices[1][:60]!r}. Keep one title for each id, or give the pairs and the products a column "
                    "'locale'."
                )
            titles[index] = choices[0] if len(choices) == 1 else ""
        return titles

    def texts(self, pairs: np.ndarray) -> tuple[list[str], list[str]]:
        return self.queries.text(query_of(pairs)), self.titles(pairs)

    def columns(self, pairs: np.ndarray) -> dict[str, pa.Array]:
        columns = self.queries.columns(query_of(pairs)) | self.products.columns(product_of(pairs))
        if PRODUCT.text in columns:
            columns[PRODUCT.text] = pa.array(self.titles(pairs, strict=False), pa.string())
        return columns

    def shown(self, pair: np.ndarray) -> str:
        return f"{self.products.shown(int(product_of(pair)))} for the query {self.queries.shown(int(query_of(pair)))}"
