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
    """The queries, or the products. They match by id if every source has ids, and otherwise by text in any case.

    ``keys`` holds each one's id or text, and ``codes[source]`` each row's index into it. In the ``lookups``,
    which only describe them, a row that no source needs has -1.
    """

    def __init__(
        self, side: Side, sources: Sequence[InputTable], lookups: Sequence[InputTable], by_text: bool = False
    ) -> None:
        self.side, self.all_sources, self._needs_text = side, [*lookups, *sources], by_text
        self.sources, self.lookups = sources, lookups
        self.by_id = not by_text and all(source.has(side.id) for source in sources)
        chunks = [chunk for source in sources for chunk in self._keys_in(source).chunks]
        encoded = pa.chunked_array(chunks, pa.string()).dictionary_encode()
        self.keys: pa.Array = encoded.chunks[-1].dictionary
        codes = np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])
        self.codes = dict(
            zip(sources, np.split(codes, np.cumsum([len(source) for source in sources])[:-1]), strict=True)
        )
        for source in lookups:
            if self.by_id and not source.has(side.id):
                raise AutorelError(f"{source.file.name} has no ids. Name their column with columns.{side.id}=NAME.")
            self.codes[source] = pc.index_in(self._keys_in(source), self.keys).fill_null(-1).to_numpy()
        if not self.by_id:
            # Labels often spell one query in several ways, so beside runs only a run can show that two are meant.
            runs = [source for source in sources if source.is_run and side is QUERY]
            self.keys, merged = merge_spellings(self.keys, [self.codes[source] for source in runs or sources])
            self.codes = {source: np.append(merged, -1)[codes] for source, codes in self.codes.items()}
        self.blank: int = pc.index(self.keys, "").as_py()

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def role(self) -> str:
        return self.side.id if self.by_id else self.side.text

    def _keys_in(self, source: InputTable) -> pa.ChunkedArray:
        side = self.side
        if self.by_id:
            return source.ids(side)
        if source.has(side.text):
            return pa.chunked_array([source.text(side)], pa.string())
        ids = source.ids(side)
        keys = pa.chunked_array([pa.nulls(len(ids), pa.string())])
        for all_sources in (self.lookups, self.sources):
            texts = self._texts_by_id(all_sources, pc.unique(ids.filter(keys.is_null())))
            found = pa.array(texts.values(), pa.string()).take(pc.index_in(ids, pa.array(list(texts), pa.string())))
            keys = pc.coalesce(keys, found)
        if self._needs_text and keys.null_count:
            raise self.no_text(repr(ids.filter(keys.is_null())[0].as_py()))
        return pc.coalesce(keys, ids)

    def _texts_by_id(self, all_sources: Sequence[InputTable], wanted: pa.Array) -> dict[str, str]:
        """The text that some files give each wanted id. It is what joins the files, so it must be the only one."""
        texts: dict[str, str] = {}
        for origin in all_sources:
            if origin.has(self.side.id) and origin.has(self.side.text):
                ids = origin.ids(self.side)
                rows = np.flatnonzero(pc.is_in(ids, wanted))
                for id, text in zip(ids.take(rows).to_pylist(), origin.text(self.side, rows), strict=True):
                    if text and texts.setdefault(id, text) != text and fold(texts[id]) != fold(text):
                        raise AutorelError(
                            f"The {self.side.id} {id!r} is both {texts[id]!r} and, in {origin.file.name}, {text!r}. "
                            f"Give one text for each id with {self.side.key}=FILE."
                        )
        return texts

    def with_several_texts(self, codes: np.ndarray) -> np.ndarray:
        """Those of the codes that have several texts in the lookups, or in the sources if the lookups have none."""
        several, wanted = [codes[:0]], np.unique(codes)
        for all_sources in (self.lookups, self.sources) if self.by_id else ():
            tables = []
            for source in (source for source in all_sources if source.has(self.side.text)):
                rows = np.flatnonzero(np.isin(self.codes[source], wanted))
                parts = [source.strings(name).take(rows) for name in source.columns.names(self.side.text)]
                text = pc.utf8_trim_whitespace(pc.binary_join_element_wise(*parts, " "))
                tables.append(pa.table({"code": self.codes[source][rows], "text": text}).filter(pc.not_equal(text, "")))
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
        for source in self.all_sources:
            if source.has(self.side.text) and (found == "").any():
                rows = self.first_rows(source, self._has_text(source))[distinct]
                wanted = (found == "") & (rows >= 0)
                found[wanted] = source.text(self.side, rows[wanted])
        return found[places].tolist()

    def _has_text(self, source: InputTable) -> np.ndarray:
        parts = [pc.utf8_trim_whitespace(source.strings(name)) for name in source.columns.names(self.side.text)]
        return np.any([pc.not_equal(part, "").to_numpy() for part in parts], axis=0)

    def first_rows(self, source: InputTable, among: np.ndarray | slice = slice(None)) -> np.ndarray:
        """For each, its first row in a source, or ``among`` some of its rows; or -1."""
        rows = np.full(len(self) + 1, len(source))  # The last place takes the rows with code -1.
        np.minimum.at(rows, self.codes[source][among], np.arange(len(source))[among])
        return np.where(rows < len(source), rows, -1)[:-1]

    def columns(self, codes: np.ndarray) -> dict[str, pa.Array]:
        """The id and the text of each, as far as the files have them."""
        columns = {self.role: self.keys.take(codes)}
        if self.by_id and any(source.has(self.side.text) for source in self.all_sources):
            columns[self.side.text] = pa.array(self.text(codes), pa.string())
        return columns

    def shown(self, code: int) -> str:
        return repr(self.keys[int(code)].as_py())

    def refuse_reused_ids(self) -> None:
        """Files that number their queries separately would otherwise be joined into nonsense."""
        seen: dict[int, tuple[str, InputTable]] = {}
        for source in self.all_sources:
            if not self.by_id or not source.has(self.side.text):
                continue
            raw = {"code": self.codes[source], "text": source.strings(source.columns.names(self.side.text)[0])}
            distinct = pa.table(raw).group_by(list(raw), use_threads=False).aggregate([])
            for code, text in zip(distinct["code"].to_pylist(), distinct["text"].to_pylist(), strict=True):
                if code in (-1, self.blank) or not text.strip():
                    continue
                first, where = seen.setdefault(code, (text, source))
                if first != text and fold(first) != fold(text):
                    raise AutorelError(
                        f"The {self.side.id} {self.shown(code)} is {first!r} in {where.file.name} and {text!r} in "
                        f"{source.file.name}. Give each {self.side.noun} its own id, or remove the id column."
                    )


class Catalogue:
    """Queries and products together. A pair is one int64, and pairs sort by query."""

    def __init__(
        self,
        sources: Sequence[InputTable],
        queries: Sequence[InputTable] = (),
        products: Sequence[InputTable] = (),
        queries_by_text: bool = False,
    ) -> None:
        self.queries = Names(QUERY, sources, queries, queries_by_text)
        self.products = Names(PRODUCT, sources, products)
        self.queries.refuse_reused_ids()

    def pairs(self, source: InputTable, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The pair of each row, or of some."""
        for names in (self.queries, self.products):
            if names.blank >= 0 and (blank := names.codes[source][rows] == names.blank).any():
                place = source.place(np.arange(len(source))[rows][blank][0])
                raise AutorelError(f"{place} has no {names.role}. Fill it in, or remove the row.")
        return self.queries.codes[source][rows].astype(np.int64) << 32 | self.products.codes[source][rows]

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
