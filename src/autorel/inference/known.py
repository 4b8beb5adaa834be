"""People's grades for some pairs, and their evidence about the other pairs of the same queries."""

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from autorel.data.pairs import JUDGE, TITLE_FIELDS, Pairs
from autorel.data.ratings import merge_ratings
from autorel.routing.evidence import KnownQuery
from autorel.routing.known import Evidence, KnownModel
from autorel.routing.similarity import QueryPairs
from autorel.tables.text import fold, query_hashes

Reference = Callable[[Pairs], np.ndarray]
"""Reads a judge's (pairs, grades) probabilities from the pairs' fields, with NaN for an empty cell."""


class Graded(NamedTuple):
    """A pair's grade as an index on the scale, each grade's share of its ratings, and its `Pairs.short_titles`.

    ``judged`` has its cells in the judges' columns.
    """

    grade: int
    shares: np.ndarray
    short_title: str
    judged: Mapping[str, str]


@dataclass
class QueryGrades:
    """One query's known grades, by title."""

    grades: dict[str, Graded] = field(default_factory=dict)
    _process: KnownQuery | None = None

    def evidence(self, kernel: np.ndarray, pairs: QueryPairs) -> np.ndarray:
        process = self._process
        if process is None or process.kernel is not kernel:
            _, shares, titles, _ = zip(*(self.grades[title] for title in sorted(self.grades)), strict=True)
            process = self._process = KnownQuery(kernel, QueryPairs(pairs.query, titles), np.array(shares))
        return process.evidence(pairs)

    def with_reference(self, kernel: np.ndarray, query: str, reference: Reference) -> KnownQuery | None:
        """A process that also knows how the judge erred on the known pairs. None unless it graded half of them."""
        _, shares, titles, judged = zip(*(self.grades[title] for title in sorted(self.grades)), strict=True)
        fields = {name: [cells.get(name, "") for cells in judged] for name in set().union(*judged)}
        probabilities = reference(Pairs([query] * len(titles), titles, fields)) if fields else None
        if probabilities is None or (lacking := np.isnan(probabilities).any(1)).mean() > 0.5:
            return None
        probabilities[lacking] = probabilities[~lacking].mean(0)
        return KnownQuery(kernel, QueryPairs(query, titles, probabilities), np.array(shares))


@dataclass(frozen=True)
class Known:
    """People's grades, by query. A query matches whatever its letter case. ``Known()`` has none.

    Without ``informs``, a grade serves only the very same query and title, as in jobs that format 1 began.
    """

    queries: MutableMapping[str, QueryGrades] = field(default_factory=dict)
    informs: bool = True

    @classmethod
    def of(cls, pairs: Pairs, ratings: np.ndarray, grades: int, informs: bool = True) -> "Known":
        """From indices on a scale of ``grades``, one for each pair or (pairs, raters), with -1 for no grade.

        A pair with several ratings takes their median. Pairs without a query or a title are left out.
        """
        if not len(pairs):
            return cls({}, informs)
        key = cls({}, informs)._key
        keys = {query: key(query) for query in set(pairs.queries)}
        rows = [(keys[query], title) for query, title, *_ in pairs]
        firsts, labels, votes = merge_ratings(rows, np.reshape(ratings, (len(rows), -1)), grades)
        queries, short_titles = dict[str, QueryGrades](), pairs.short_titles
        columns = {name: cells for name, cells in pairs.fields.items() if name.startswith(JUDGE)}
        for row, label, shares in zip(firsts.tolist(), labels.tolist(), votes / votes.sum(1)[:, None], strict=True):
            query, title = rows[row]
            if query and title:
                judged = {name: cells[row] for name, cells in columns.items() if cells[row]}
                graded = Graded(label, shares, short_titles[row], judged)
                queries.setdefault(query, QueryGrades()).grades[title] = graded
        return cls(queries, informs)

    @property
    def _key(self) -> Callable[[str], str]:
        return fold if self.informs else str

    def __bool__(self) -> bool:
        return bool(self.queries)

    def fields(self, read: Sequence[str]) -> list[str]:
        """The fields that an answer depends on: those that the stages ``read``, and any that the evidence does."""
        return list(dict.fromkeys([*read, TITLE_FIELDS] if self and self.informs else read))

    def plus(self, newer: "Known") -> "Known":
        """These grades and the ``newer`` ones, which win on the same pair. Only the newer ones' queries are copied."""
        if not self:
            return newer or self
        merged = {
            query: QueryGrades(self.queries.get(query, QueryGrades()).grades | each.grades)
            for query, each in newer.queries.items()
        }
        return Known(ChainMap(merged, self.queries), self.informs) if merged else self

    def _rows(self, queries: Sequence[str]) -> dict[str, list[int]]:
        """The rows of each query that has known grades."""
        rows: dict[str, list[int]] = {}
        keys = {query: key for query in set(queries) if (key := self._key(query)) in self.queries} if self else {}
        for row, query in enumerate(queries if keys else ()):
            if query in keys:
                rows.setdefault(keys[query], []).append(row)
        return rows

    def grades(self, pairs: Pairs) -> np.ndarray:
        """Each pair's own known grade, or -1."""
        result = np.full(len(pairs), -1)
        for query, rows in self._rows(pairs.queries).items():
            known = self.queries[query].grades
            result[rows] = [known.get(pairs.titles[row], (-1,))[0] for row in rows]
        return result

    def evidence(
        self, pairs: Pairs, model: KnownModel, trained_queries: np.ndarray, reference: Reference | None = None
    ) -> Evidence | None:
        """What these grades say about the pairs; None if nothing. ``trained_queries`` are sorted `query_hashes`."""
        if not model.updates or not (by_query := self._rows(pairs.queries)):
            return None
        titles = pairs.short_titles
        parts = [
            self.queries[query].evidence(model.kernel, QueryPairs(query, [titles[row] for row in rows]))
            for query, rows in by_query.items()
        ]
        hashes, informed = query_hashes(by_query), np.concatenate(list(by_query.values()))
        found = np.searchsorted(trained_queries, hashes) < np.searchsorted(trained_queries, hashes, "right")
        features, trained = np.full((len(pairs), *parts[0].shape[1:]), np.nan), np.zeros(len(pairs), bool)
        features[informed], trained[informed] = np.concatenate(parts), np.repeat(found, list(map(len, parts)))
        evidence = Evidence(model, features, trained)
        if model.with_reference and reference:
            return evidence._replace(better=self._referenced(pairs, by_query, model.with_reference, trained, reference))
        return evidence

    def _referenced(
        self, pairs: Pairs, by_query: dict[str, list[int]], model: KnownModel, trained: np.ndarray, reference: Reference
    ) -> Evidence | None:
        """The evidence for the pairs that the judge graded, where it also graded their query's known pairs."""
        probabilities, features = reference(pairs), None
        own, graded = QueryPairs("", pairs.short_titles, probabilities), ~np.isnan(probabilities[:, 0])
        for query, all_rows in by_query.items():
            rows = np.array(all_rows)[graded[all_rows]]
            if len(rows) and (process := self.queries[query].with_reference(model.kernel, query, reference)):
                part = process.evidence(replace(own.take(rows), query=query))
                features = np.full((len(pairs), *part.shape[1:]), np.nan) if features is None else features
                features[rows] = part
        return None if features is None else Evidence(model, features, trained)


NO_GRADES = Known()
