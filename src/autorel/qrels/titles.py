"""The right title for a pair whose product id has several, as in a catalogue with a row for each locale."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from autorel.qrels.inputs import PRODUCT, InputTable
from autorel.tables.text import fold

if TYPE_CHECKING:
    from autorel.qrels.catalogue import Names

LOCALE_COLUMNS = ("locale", "product_locale", "language", "market", "marketplace", "country")


def title_choices(queries: "Names", products: "Names", query: np.ndarray, product: np.ndarray) -> dict[int, list[str]]:
    """For each pair whose product has several titles, by the pair's index, the titles that it may have.

    Those are the titles in the pair's own rows, or else those of its locale, or else all of them.
    """
    doubtful = products.with_several_texts(product)
    if not len(doubtful):
        return {}
    listed: dict[int, list[tuple[str, str]]] = defaultdict(list)
    for source in products.lookups:
        for row, title, locale in _rows(source, np.isin(products.codes[source], doubtful)):
            listed[products.codes[source][row]] += [(title, locale)] if title else []
    in_catalogue = {code for code, titles in listed.items() if titles}
    own: dict[tuple[int, int], list[tuple[str, str]]] = defaultdict(list)
    for source in products.sources:
        for row, title, locale in _rows(source, np.isin(products.codes[source], doubtful)):
            code = products.codes[source][row]
            own[queries.codes[source][row], code].append((title, locale))
            listed[code] += [(title, locale)] if title and code not in in_catalogue else []
    listed = {code: list(dict.fromkeys(titles)) for code, titles in listed.items()}
    indices = np.flatnonzero(np.isin(product, doubtful))
    query_locales = _query_locales(queries, query[indices])

    choices = {}
    for index in indices.tolist():
        rows, candidates = own[query[index], product[index]], listed[product[index]]
        locales = {locale for _, locale in rows if locale} or query_locales[query[index]]
        titles = [title for title, _ in rows if title] or [title for title, locale in candidates if locale in locales]
        choices[index] = list({fold(title): title for title in titles or [title for title, _ in candidates]}.values())
    return choices


def _query_locales(queries: "Names", wanted: np.ndarray) -> dict[int, set[str]]:
    found = defaultdict(set)
    for source in queries.all_sources:
        rows = np.flatnonzero(np.isin(queries.codes[source], wanted))
        for code, locale in zip(queries.codes[source][rows].tolist(), _locales(source, rows), strict=True):
            if locale:
                found[code].add(locale)
    return found


def _rows(source: InputTable, mask: np.ndarray) -> Iterator[tuple[int, str, str]]:
    """The index, title and locale of some rows. What the file lacks is empty."""
    rows = np.flatnonzero(mask)
    titles = source.text(PRODUCT, rows) if source.has(PRODUCT.text) else [""] * len(rows)
    return zip(rows.tolist(), titles, _locales(source, rows), strict=True)


def _locales(source: InputTable, rows: np.ndarray) -> Sequence[str]:
    name = next(filter(source.holds, LOCALE_COLUMNS), None)
    return [fold(cell) for cell in source.strings(name).take(rows).to_pylist()] if name else [""] * len(rows)
