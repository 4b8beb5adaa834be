"""A run's measures for each query, by trec_eval's conventions."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from autorel.errors import AutorelError
from autorel.qrels.catalogue import query_of
from autorel.qrels.grading import Grading
from autorel.qrels.judgements import UNJUDGED, Judgements, find
from autorel.qrels.runs import Run, indices_in_groups

BAD_NDCG = 0.5
DIAGNOSES = (
    "no results",
    "unjudged candidates",
    "no good product known",
    "no good candidate",
    "better products not retrieved",
    "ranked too low",
)
MEASURES = ("ndcg", "ndcg_judged", "precision", "recall", "map", "mrr", "err")
MAX_CUTOFF = 1_000_000
ERR_TOP_GRADE = 4
"""As in gdeval, which ir-measures runs, a grade of 4 satisfies 15 searchers in 16, whatever the labels' highest."""


class Measure(NamedTuple):
    name: str
    k: int

    @classmethod
    def parse(cls, text: str, k: int) -> "Measure":
        """From text such as ``recall@100``. Without a cut-off it takes ``k``."""
        match = re.fullmatch(r"([a-z_]+)(?:@([1-9][0-9]{0,5}))?", text.strip().lower())
        if not match or match[1] not in MEASURES:
            raise AutorelError(f"measures= has {text!r}. Give any of {', '.join(MEASURES)}, as in recall@100.")
        return cls(match[1], int(match[2] or k))

    def __str__(self) -> str:
        return f"{self.name}@{self.k}"

    @property
    def reach(self) -> int:
        """How many of a query's results it may need."""
        return MAX_CUTOFF if self.name == "ndcg_judged" else self.k


@dataclass(frozen=True)
class QueryMetrics:
    """One value for each query. ``shown``, ``judged`` and ``irrelevant`` count results in its top k."""

    ndcg: np.ndarray
    precision: np.ndarray
    mrr: np.ndarray
    shown: np.ndarray
    judged: np.ndarray
    irrelevant: np.ndarray

    @property
    def judged_share(self) -> float:
        return float(self.judged.sum() / max(self.shown.sum(), 1))

    def averaged(self) -> dict[str, np.ndarray]:
        """For each measure, values whose mean is the run's result and whose spread gives its interval."""
        # A ratio of two totals, linearised, since queries differ in how many results they have.
        share = self.irrelevant.sum() / max(self.shown.sum(), 1)
        irrelevant = share + (self.irrelevant - share * self.shown) / (self.shown.mean() or 1)
        return {"ndcg": self.ndcg, "precision": self.precision, "mrr": self.mrr, "irrelevant": irrelevant}


class Diagnoses(NamedTuple):
    """For each query, the NDCG of its candidates in their best order, and an index into ``DIAGNOSES`` or -1."""

    reachable: np.ndarray
    kinds: np.ndarray


class RankingMetrics:
    """Measures runs at ``k`` against some labels, on some ``queries``, which are sorted codes."""

    def __init__(self, labels: Judgements, grading: Grading, k: int, queries: np.ndarray) -> None:
        self.labels, self.grading, self.k, self.queries = labels, grading, k, queries
        self._ideal = self._best_dcg(labels.pairs, labels.grades)

    def per_query(self, run: Run) -> QueryMetrics:
        """Unjudged results have no gain, and a query without results or without a good product scores 0."""
        pairs, ranks = run.top(self.k)
        queries, grades = query_of(pairs), self.labels.of(pairs)
        judged, good = grades != UNJUDGED, grades >= self.grading.relevant
        first_good = np.flatnonzero(good)[indices_in_groups(queries[good]) == 0]
        return QueryMetrics(
            ndcg=self._normalised(self._dcg(queries[judged], self.grading.gains[grades[judged]], ranks[judged])),
            precision=self._total(queries[good]) / self.k,
            mrr=self._total(queries[first_good], 1 / (ranks[first_good] + 1)),
            shown=self._total(queries),
            judged=self._total(queries[judged]),
            irrelevant=self._total(queries[judged & (grades < self.grading.fair)]),
        )

    def measure(self, run: Run, name: str) -> np.ndarray:
        """One of the ``MEASURES`` for each query."""
        if name == "ndcg_judged":
            pairs = run.pairs[self.labels.of(run.pairs) != UNJUDGED]
            return self.per_query(replace(run, pairs=pairs, ranks=indices_in_groups(query_of(pairs)))).ndcg
        if name in ("ndcg", "precision", "mrr"):
            return getattr(self.per_query(run), name)
        pairs, ranks = run.top(self.k)
        queries, grades = query_of(pairs), self.labels.of(pairs)
        if name == "err":
            return self._total(queries, self._stops(grades, ranks) / (ranks + 1))
        good = grades >= self.grading.relevant
        precisions = (indices_in_groups(queries[good]) + 1) / (ranks[good] + 1)
        relevant = self._total(query_of(self.labels.pairs[self.labels.grades >= self.grading.relevant]))
        return self._total(queries[good], precisions if name == "map" else None) / np.maximum(relevant, 1)

    def _stops(self, grades: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """The chance that a searcher who reads from the top is first satisfied by each result, as ERR has it."""
        numbers = Grading.of(self.grading.scale).gains
        top = max(ERR_TOP_GRADE, numbers.max())
        satisfied = np.append(2 ** (numbers - top) - 2.0**-top, 0)[grades]
        goes_on = np.log(np.maximum(1 - satisfied, 1e-12))
        before = np.cumsum(goes_on) - goes_on
        return satisfied * np.exp(before - before[np.arange(len(ranks)) - ranks])

    def diagnose(self, run: Run, metrics: QueryMetrics) -> Diagnoses:
        """Why each bad query does badly. The tests are in the order of ``DIAGNOSES``, and the first to hold counts."""
        pairs, grades = self.labels.pairs, self.labels.grades
        retrieved, good = find(pairs, run.candidates) >= 0, grades >= self.grading.relevant
        reachable = self._normalised(self._best_dcg(pairs[retrieved], grades[retrieved]))
        queries = query_of(pairs)
        none_good = self._total(queries[retrieved & good]) == 0
        unjudged = self._total(query_of(run.candidates)) > self._total(queries[retrieved])
        tests = [
            metrics.shown == 0,
            none_good & unjudged,
            self._total(queries[good]) == 0,
            none_good,
            1 - reachable > reachable - metrics.ndcg,
        ]
        diagnosis = np.select(tests, list(range(len(tests))), len(tests))
        return Diagnoses(reachable, np.where((metrics.ndcg < BAD_NDCG) | (metrics.mrr == 0), diagnosis, -1))

    def _total(self, queries: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(queries, weights, minlength=self.queries[-1] + 1)[self.queries]

    def _dcg(self, queries: np.ndarray, gains: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        return self._total(queries, gains / np.log2(ranks + 2))

    def _best_dcg(self, pairs: np.ndarray, grades: np.ndarray) -> np.ndarray:
        # Gains need not rise with the grade, so the best order is by gain.
        by_gain = np.argsort(-self.grading.gains, kind="stable")
        queries, order = np.divmod(np.sort(query_of(pairs) * len(by_gain) + np.argsort(by_gain)[grades]), len(by_gain))
        ranks = indices_in_groups(queries)
        top = ranks < self.k
        return self._dcg(queries[top], self.grading.gains[by_gain][order[top]], ranks[top])

    def _normalised(self, dcg: np.ndarray) -> np.ndarray:
        return np.divide(dcg, self._ideal, out=np.zeros(len(dcg)), where=self._ideal > 0)
