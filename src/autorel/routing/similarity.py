"""How alike two products are, for one query."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import numpy as np

from autorel.tables.text import fold

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"([{_UNSPACED}]|[^\W{_UNSPACED}]{{1,5}})(?:(?<![{_UNSPACED}])[^\W{_UNSPACED}]*)?")
"""A word's first five letters, which stand in for its stem, or one character of a script without spaces."""
PLURAL = re.compile(r"s\b")
MAX_WORDS = 48
START_DECAY = 0.85
END_DECAY = 0.5
MATCH_SHARPNESS = 3.0
REFERENCE_SHARPNESS = 8.0


@dataclass(frozen=True)
class QueryPairs:
    """Some pairs of one query.

    ``reference`` is an optional (pairs, grades) distribution from a stage that was not trained on these pairs and
    costs nothing to ask. Give it either for all known and new pairs, or for none.
    """

    query: str
    titles: Sequence[str]
    reference: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "QueryPairs":
        reference = None if self.reference is None else self.reference[rows]
        return QueryPairs(self.query, [self.titles[row] for row in rows.tolist()], reference)


@lru_cache(8192)  # Fitting and evaluation draw the same titles many times.
def _stems(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(WORD.findall(PLURAL.sub("", fold(text)))))[:MAX_WORDS]


class Products:
    """The words of some pairs' titles, weighted three ways: by nearness to the start, to the end, and by the query.

    A title's start tends to give the brand, and its end the kind of product.
    """

    def __init__(self, pairs: QueryPairs) -> None:
        asked, titles = set(_stems(pairs.query)), [_stems(title) or ("",) for title in pairs.titles]
        words, lengths = list(chain.from_iterable(titles)), np.array([len(title) for title in titles])
        self.size, self.reference = len(titles), pairs.reference
        self.words, self.rows = np.array(words, "U5"), np.repeat(np.arange(self.size), lengths)
        from_end = np.cumsum(lengths)[self.rows] - 1 - np.arange(len(words))
        by_position = [START_DECAY ** (lengths[self.rows] - 1 - from_end), END_DECAY**from_end]
        self.weights = [weights / np.sqrt(np.bincount(self.rows, weights**2))[self.rows] for weights in by_position]
        self.weights.append(np.array([word in asked for word in words]) / max(len(asked), 1) ** 0.5)
        self.overlap = np.bincount(self.rows, self.weights[-1] ** 2)
        """The share of the query's words that each title has."""

    def kernels(self, other: "Products") -> np.ndarray:
        """Similarities of shape (kinds, own pairs, other pairs). Each is 1 between a pair and itself."""
        # A sorted join on the words: ``own`` and ``theirs`` index the two sides of every match.
        order = np.argsort(other.words)
        first, last = (np.searchsorted(other.words, self.words, side, order) for side in ("left", "right"))
        own = np.repeat(np.arange(len(first)), last - first)
        theirs = order[np.arange(len(own)) + (last - np.cumsum(last - first))[own]]
        cells = self.rows[own] * other.size + other.rows[theirs]
        start, end, both_match = (
            np.bincount(cells, left[own] * right[theirs], self.size * other.size).reshape(self.size, -1)
            for left, right in zip(self.weights, other.weights, strict=True)
        )
        match = np.exp(-MATCH_SHARPNESS * (self.overlap[:, None] + other.overlap - 2 * both_match))
        kernels = [np.ones_like(match), start, end, match, match * start, match * end]
        if self.reference is not None and other.reference is not None:
            affinity = np.sqrt(self.reference) @ np.sqrt(other.reference).T
            kernels.append(np.exp(REFERENCE_SHARPNESS * (affinity - 1)))
        return np.array(kernels)
