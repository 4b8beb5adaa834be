"""A ranker's results, in trec_eval's order."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.console import say
from autorel.errors import AutorelError
from autorel.qrels.catalogue import Catalogue, product_of, query_of
from autorel.qrels.inputs import PRODUCT, InputTable
from autorel.stats import ROUNDING
from autorel.tables.cells import to_numbers
from autorel.tables.columns import find_column
from autorel.tables.files import File


@dataclass(frozen=True)
class RunOrder:
    """The column that orders a table's results: highest ``score`` first, or lowest ``rank`` first."""

    score: str | None = None
    rank: str | None = None

    def read(
        self, source: InputTable, rows: np.ndarray | slice, queries: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The score of each of the ``rows``, where higher is better, and its rank if the file has ranks."""
        # Each column that could give the order, and whether it holds scores. The first that the file has is used.
        named = [] if source.trec else [(self.score, True), (self.rank, False)]
        choices = [*named, ("score", True), ("rank", False)]
        name, is_score = next((each for each in choices if each[0] and source.holds(each[0])), (None, False))
        if name is None:
            raise AutorelError(f"{source.file.name} has no column 'score' or 'rank'. Name yours with score= or rank=.")
        values = (_numbers if is_score else _ranks)(source, name)[rows]
        if len(empty := np.flatnonzero(np.isnan(values))):
            raise AutorelError(f"{source.where(empty[0], rows)} has no {name}. Give it one, or remove the row.")
        if not is_score:
            return -values, values
        ranks, rank_name = None, self.rank if self.rank and source.holds(self.rank) else "rank"
        if source.holds(rank_name):
            with suppress(AutorelError):  # Beside scores, a column 'rank' that holds no numbers means something else.
                ranks = _ranks(source, rank_name)[rows]
        if ranks is not None and name != self.score and _is_distance(source, rows, queries, values, ranks):
            say(f"{source.file.name}: the score rises with the rank, as a distance does, so the rank sets the order.")
            return -ranks, ranks
        return values, ranks


def _numbers(source: InputTable, name: str) -> np.ndarray:
    return to_numbers(find_column(source.table, name), f"{source.file.name}: the column {name!r}")


def _ranks(source: InputTable, name: str) -> np.ndarray:
    """Ranks are whole, so among whole numbers 1,000 is a thousand and not a decimal."""
    cells = pc.utf8_trim_whitespace(source.strings(name))
    if pc.all(pc.match_substring_regex(cells, r"^(\d*|[1-9]\d{0,2}(,\d{3})+)$")).as_py():
        return pc.if_else(pc.equal(cells, ""), None, pc.replace_substring(cells, ",", "")).cast(pa.float64()).to_numpy()
    return _numbers(source, name)


def _is_distance(
    source: InputTable, rows: np.ndarray | slice, queries: np.ndarray, scores: np.ndarray, ranks: np.ndarray
) -> bool:
    """Whether scores only rise down the ranks. If they both rise and fall, either column could be the order."""
    order = np.lexsort((-scores, ranks, queries))
    above, below = order[:-1], order[1:]
    steps = (queries[above] == queries[below]) & (ranks[above] < ranks[below])
    steps &= ~np.isclose(scores[above], scores[below], rtol=ROUNDING, atol=0)
    rises = steps & (scores[below] > scores[above])
    if rises.any() and ((steps & ~rises).any() or np.isnan(ranks).any()):
        raise AutorelError(
            f"{source.where(below[rises][0], rows)} has a higher score than the result ranked before it, so the "
            "columns give two different orders. Choose one with score=score or rank=rank."
        )
    return bool(rises.any())


@dataclass(frozen=True)
class Run:
    """``candidates`` has all the run's pairs, sorted. ``pairs`` has each query's top results, with ``ranks`` from 0.

    ``rounded`` counts the top results that tie with the next only because scores are compared as 32-bit floats.
    ``empty`` has the queries for which the run says that there are no results.
    """

    name: str
    candidates: np.ndarray
    pairs: np.ndarray
    ranks: np.ndarray
    rounded: int
    empty: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def read(cls, name: str, source: InputTable, catalogue: Catalogue, order: RunOrder, depth: int) -> "Run":
        results, empty = _results_and_empty_queries(source, catalogue)
        pairs = catalogue.pairs(source, results)
        if not len(pairs):
            return cls(name, pairs, pairs, pairs, 0, empty)
        candidates = np.sort(pairs)
        if len(twice := np.flatnonzero(candidates[1:] == candidates[:-1])):
            fix = "Keep one." if catalogue.products.by_id else "If they are two products, give every file product ids."
            raise AutorelError(f"{source.file.name} lists {catalogue.shown(candidates[twice[0]])} twice. {fix}")
        scores, given_ranks = order.read(source, results, query_of(pairs))
        sort_keys = _sort_keys(pairs, scores)
        rows = _first_rows(pairs, sort_keys, given_ranks, catalogue.products.keys, depth)
        ranks = indices_in_groups(query_of(pairs[rows]))
        ties = np.diff(sort_keys[rows]) == 0  # Whether each result ties with the next.
        if given_ranks is not None:
            ties &= ~(np.diff(given_ranks[rows]) > 0)
        equal_scores = ties & (scores[rows[1:]] == scores[rows[:-1]])
        if len(rows) == len(pairs) and ranks.any() and equal_scores[ranks[1:] > 0].all():
            fix = "A TREC run's rank field is ignored, as in trec_eval: write minus the rank as the score."
            raise AutorelError(
                f"{source.file.name} gives all results of each query the same score, so it has no order. "
                + (fix if source.trec else "Name the column that orders them with score= or rank=.")
            )
        tied = np.flatnonzero(ties & (ranks[:-1] < depth))
        rounded = ~np.isclose(scores[rows[tied]], scores[rows[tied + 1]], rtol=ROUNDING, atol=0)
        top = ranks < depth
        return cls(name, candidates, pairs[rows[top]], ranks[top], int(rounded.sum()), empty)

    def top(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        return self.pairs[self.ranks < k], self.ranks[self.ranks < k]


def _results_and_empty_queries(source: InputTable, catalogue: Catalogue) -> tuple[np.ndarray | slice, np.ndarray]:
    """The rows that are results, and the queries that have none. Such a query has one row, which names no product."""
    queries, products = catalogue.queries.codes[source], catalogue.products
    if products.blank < 0:
        return slice(None), np.zeros(0, np.int64)
    is_empty = (products.codes[source] == products.blank) & (np.bincount(queries)[queries] == 1)
    if source.has(PRODUCT.id):  # Where products match by title, a result may lack its title.
        is_empty &= pc.equal(source.ids(PRODUCT), "").to_numpy()
    return np.flatnonzero(~is_empty), np.sort(queries[is_empty]).astype(np.int64)


def indices_in_groups(groups: np.ndarray) -> np.ndarray:
    """For sorted group numbers, each entry's index within its group."""
    sizes = np.bincount(groups)
    return np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def _sort_keys(pairs: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Integers that sort by query and then by falling score, which trec_eval holds as a 32-bit float."""
    with np.errstate(over="ignore"):
        bits = (scores.astype(np.float32) + np.float32(0)).view(np.uint32)  # Adding 0 makes -0.0 equal to 0.0.
    # The bits of a negative float already rise as it falls, and lie above those of any positive one.
    return query_of(pairs) << 32 | np.where(bits >> 31, bits, 0x7FFFFFFF - bits)


def _first_rows(
    pairs: np.ndarray, sort_keys: np.ndarray, ranks: np.ndarray | None, products: pa.Array, depth: int
) -> np.ndarray:
    """The rows that reach or tie with a query's first ``depth``, in order. Ties go by rank, then by falling id."""
    queries = query_of(pairs)
    sizes = np.bincount(queries)
    starts = np.cumsum(sizes) - sizes
    last = np.sort(sort_keys)[starts + np.minimum(sizes, depth) - 1]  # Each query's key at the cut.
    # Comparing ids is the slow part, so only results that can make the cut get that far.
    near = np.flatnonzero(sort_keys <= last[queries])
    table = pa.table({"key": sort_keys[near], "id": products.take(product_of(pairs[near]))})
    keys = [("key", "ascending"), ("id", "descending")]
    if ranks is not None:
        table = table.append_column("rank", pa.array(ranks[near]))
        keys.insert(1, ("rank", "ascending"))
    return near[pc.sort_indices(table, keys).to_numpy()]


def run_names(files: Sequence[File]) -> list[str]:
    """Each file's name without its extension. Names that clash get the extension, the folder or a number."""
    names = [file.label or file.plain_name.stem for file in files]
    for stem, count in Counter(names).items():
        if count > 1:
            indices = [index for index, name in enumerate(names) if name == stem]
            forms = (
                [files[index].plain_name.name for index in indices],
                [f"{PurePosixPath(files[index].path).parent.name}/{stem}" for index in indices],
                [f"{stem} #{index + 1}" for index in indices],
            )
            distinct = next((form for form in forms if len(set(form) - set(names)) == count), forms[-1])
            for index, name in zip(indices, distinct, strict=True):
                names[index] = name
    return names
