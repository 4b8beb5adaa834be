"""The queries and products of several files, with one integer for each pair of them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.errors import AutorelError
from autorel.qrels.inputs import PRODUCT, QUERY, Entity, InputTable
from autorel.qrels.keys import KeyIndex
from autorel.tables.text import fold


def pair_of(queries: np.ndarray, products: np.ndarray) -> np.ndarray:
    """One int64 for each pair of codes. The query's is in the high half, so pairs sort by query."""
    return queries.astype(np.int64) << 32 | products


def query_of(pairs: np.ndarray) -> np.ndarray:
    return pairs >> 32


def product_of(pairs: np.ndarray) -> np.ndarray:
    return pairs & 0xFFFFFFFF


class Catalogue:
    """``sources`` are the runs and labels. ``queries`` and ``products`` are the files that give ids their text."""

    def __init__(
        self,
        sources: Sequence[InputTable],
        queries: Sequence[InputTable] = (),
        products: Sequence[InputTable] = (),
        queries_by_text: bool = False,
    ) -> None:
        self.queries = KeyIndex(QUERY, sources, queries, queries_by_text)
        self.products = KeyIndex(PRODUCT, sources, products)
        if self.queries.by_id:  # Refuse files that use one id for different queries, as when each counts from 1.
            self.queries.only_texts(self.queries.texts_by_id(self.queries.keys, [*queries, *sources]))

    def index(self, entity: Entity) -> KeyIndex:
        return self.queries if entity is QUERY else self.products

    def pairs(self, source: InputTable, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The pair of each row, or of some rows."""
        for index in (self.queries, self.products):
            if index.blank >= 0 and (blank := index.codes[source][rows] == index.blank).any():
                where = source.where(int(np.argmax(blank)), rows)
                raise AutorelError(f"{where} has no {index.role}. Fill it in, or remove the row.")
        return pair_of(self.queries.codes[source][rows], self.products.codes[source][rows])

    def titles(self, pairs: np.ndarray, strict: bool = True) -> list[str]:
        """Each pair's title; empty if no file has one. An ambiguous one is an error if ``strict``, or else empty."""
        if not self.products.by_id:
            return self.products.text(product_of(pairs))
        ids = self.products.keys.take(product_of(pairs))
        by_id = self.products.texts_by_id(pc.unique(ids))
        choices = [list(by_id.get(id, [""])) for id in ids.to_pylist()]
        if ambiguous := [index for index, titles in enumerate(choices) if len(titles) > 1]:
            for index, titles in zip(ambiguous, self._titles_in_context(pairs[ambiguous]), strict=True):
                choices[index] = titles = list({fold(title): title for title in titles or choices[index]}.values())
                if strict and len(titles) > 1:
                    raise AutorelError(
                        f"The product {self.shown(pairs[index])} has two titles, {titles[0][:60]!r} and "
                        f"{titles[1][:60]!r}. Keep one title for each id, or give the pairs and the products a column "
                        "'locale'."
                    )
        return [titles[0] if len(titles) == 1 else "" for titles in choices]

    def _titles_in_context(self, pairs: np.ndarray) -> Iterator[list[str]]:
        """For pairs whose product has several titles: the titles in the pair's own rows, or else in its locale.

        A pair's locale is that of its own rows, or else that of its query.
        """
        query_locales, of_product, of_pair = defaultdict(set), defaultdict(list), defaultdict(list)
        for source, codes in self.queries.codes.items():
            rows = np.flatnonzero(np.isin(codes, query_of(pairs)))
            for code, locale in zip(codes[rows].tolist(), source.locales(rows), strict=True):
                query_locales[code].add(locale)
        for source, codes in self.products.codes.items():
            rows = np.flatnonzero(np.isin(codes, product_of(pairs)))
            titles = source.text(PRODUCT, rows) if source.has(PRODUCT.text) else [""] * len(rows)
            for row, title, locale in zip(rows, titles, source.locales(rows), strict=True):
                if source in self.products.sources:
                    of_pair[self.queries.codes[source][row], codes[row]].append((title, locale))
                if title:
                    of_product[codes[row]].append((title, locale))
        for query, product in zip(query_of(pairs), product_of(pairs), strict=True):
            own = of_pair[query, product]
            locales = {locale for _, locale in own if locale} or query_locales[query] - {""}
            own_titles = [title for title, _ in own if title]
            yield own_titles or [title for title, locale in of_product[product] if locale in locales]

    def text(self, entity: Entity, pairs: np.ndarray) -> list[str]:
        """Each pair's query or title; empty if no file has it."""
        return self.queries.text(query_of(pairs)) if entity is QUERY else self.titles(pairs)

    def texts(self, pairs: np.ndarray) -> tuple[list[str], list[str]]:
        return self.text(QUERY, pairs), self.text(PRODUCT, pairs)

    def columns(self, pairs: np.ndarray) -> dict[str, pa.Array]:
        """The ids and texts of pairs, as far as the files have them."""
        columns = self.queries.columns(query_of(pairs)) | self.products.columns(product_of(pairs))
        if PRODUCT.text in columns:
            columns[PRODUCT.text] = pa.array(self.titles(pairs, strict=False), pa.string())
        return columns

    def shown(self, pair: np.ndarray) -> str:
        return f"{self.products.shown(int(product_of(pair)))} for the query {self.queries.shown(int(query_of(pair)))}"
