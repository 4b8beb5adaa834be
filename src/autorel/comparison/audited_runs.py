"""Estimates a comparison's NDCG from an audit of decisive pairs."""

from collections.abc import Callable

import numpy as np
import pyarrow.compute as pc

from autorel.comparison.decisive import indices_in, make_pool, sorted_by_key
from autorel.comparison.expected_ndcg import Pool
from autorel.comparison.intervals import Interval
from autorel.comparison.judged_runs import AuditPlan, JudgedRuns
from autorel.comparison.pair_audit import AuditedMean, PairAudit, chances
from autorel.errors import AutorelError
from autorel.qrels.catalogue import query_of
from autorel.qrels.judgements import UNJUDGED

MIN_AUDITED = 20
MIN_CHANCE_KEPT = 0.25
"""Blank rows may lower a pair's chance to this share of what they leave the others, and no further."""


class _Draw:
    """A plan's ungraded pairs in order of priority, and masks of those that people ``reached`` and ``graded``.

    ``missing`` has the runs' results that are neither graded nor in the plan.
    """

    def __init__(self, judged: JudgedRuns, plan: AuditPlan) -> None:
        self.table, self.all_pairs = plan.source.table, judged.catalogue.pairs(plan.source)
        self.pairs = self.all_pairs[self.table["known"].to_numpy() == UNJUDGED]
        has_grade = judged.by_people(self.pairs) != UNJUDGED
        # Grades from further down the plan did not come by the draw, so their chances are unknown.
        self.reached = np.arange(len(self.pairs)) < (len(self.pairs) if has_grade.all() else plan.reached)
        self.graded = has_grade & self.reached
        tops = judged.top_pairs(judged.k)
        self.missing = np.setdiff1d(tops[judged.by_people(tops) == UNJUDGED], self.all_pairs)

    def chances(self, graded: np.ndarray) -> np.ndarray:
        ungraded = self.table[: len(self.pairs)]
        return chances(ungraded["importance"].to_numpy(), ungraded["priority"].to_numpy(), graded)


class AuditedRuns:
    """The NDCG that people's grades for every pair would give. If the audit cannot show it, ``flaw`` says why.

    ``audited`` counts the audit's grades, and ``known`` those that people had given before.
    """

    def __init__(self, judged: JudgedRuns) -> None:
        draws = [_Draw(judged, plan) for plan in judged.inputs.plans]
        # Audits of earlier comparisons may be given too. Their grades were known when the latest was drawn.
        self._draw = draw = min(draws, key=lambda each: (len(each.missing), len(each.pairs), -each.graded.sum()))
        if len(draw.missing):
            raise AutorelError(
                f"The queue in human= was drawn for other runs, labels or k: {len(draw.missing):,} ungraded results "
                f"had no chance to be in it, such as {judged.catalogue.shown(draw.missing[0])}. "
                "Give it as labels=, and draw another with review pick=decisive."
            )
        missed, graded = np.ones(len(draw.pairs)), np.zeros(len(draw.pairs), bool)
        for each in draws:  # Draws from the same pairs with other seeds are independent, and add up.
            if np.array_equal(np.sort(each.pairs), np.sort(draw.pairs)):
                rows = indices_in(draw.pairs, each.pairs)
                missed, graded = missed * (1 - each.chances(each.graded)[rows]), graded | each.graded[rows]
        self._chances = np.where(graded.all(), 1, 1 - missed)

        pairs, pool = self._pool(judged)
        self._rows = indices_in(pairs[pool.known < 0], draw.pairs)
        grades = np.where(graded, judged.by_people(draw.pairs), UNJUDGED)[self._rows]
        self._audit = PairAudit(pool, grades, self._chances[self._rows])
        self._names = [run.name for run in judged.runs]
        self.audited, self.known = int((grades >= 0).sum()), int((pool.known >= 0).sum())
        self.queries = int(pool.queries[-1] + 1)
        self.flaw = None if graded.all() else self._flaw()
        if blank := int((draw.reached & ~graded).sum()):
            judged.notes.append(f"{blank:,} rows of the audit are blank, and count as skipped at random.")
        if unused := int((~graded & (judged.by_people(draw.pairs) != UNJUDGED)).sum()):
            judged.notes.append(
                f"The corrected NDCG leaves out {unused:,} of people's grades, which came neither before the audit "
                "was drawn nor by it."
            )

    def mean(self, run: str, against: str | None = None) -> AuditedMean:
        return self._audit.mean(self._names.index(run), None if against is None else self._names.index(against))

    def labels_needed(self, mean: AuditedMean, level: float, settles: Callable[[Interval], bool]) -> int | None:
        """About how many more grades would give an interval that ``settles``, if the estimate stays. None if none."""
        draw = self._draw
        waiting = np.flatnonzero(~draw.graded)
        for more in np.unique(np.geomspace(1, max(len(waiting), 1), 100).round().astype(int)).tolist():
            graded = draw.graded.copy()
            graded[waiting[:more]] = True
            later = np.maximum(draw.chances(graded), self._chances)[self._rows]
            if len(waiting) and settles(mean.interval(level, chances=later)):
                return more
        return None

    def _flaw(self) -> str | None:
        draw = self._draw
        if self.audited < MIN_AUDITED:
            return f"the audit has {self.audited} grades, and needs {MIN_AUDITED} or more"
        kept = self._chances / draw.chances(draw.reached)
        if kept.min() < MIN_CHANCE_KEPT * draw.graded.sum() / draw.reached.sum():
            return (
                "the audit's first rows are blank, and they hold the pairs that matter most. "
                "Have them graded, or give the earlier rounds' queues in human= too"
            )
        return None

    def _pool(self, judged: JudgedRuns) -> tuple[np.ndarray, Pool]:
        """The plan's pairs, with any others that people have graded. Unranked queries score 0, as they always do."""
        draw, labels, count = self._draw, judged.labels, len(judged.grading.scale)
        ranked = query_of(judged.top_pairs(1))
        planned = draw.all_pairs[np.isin(query_of(draw.all_pairs), ranked)]
        others = labels.pairs[~labels.by_model | ~np.isin(query_of(labels.pairs), ranked)]
        pairs = sorted_by_key(judged, np.union1d(planned, others))
        rows = indices_in(pairs, draw.all_pairs)
        stored, now = draw.table["known"].to_numpy()[rows], judged.by_people(pairs)
        # A grade that was known when the plan was drawn may have been corrected since.
        planned_grades = np.where((stored == UNJUDGED) | (now == UNJUDGED), stored, now)
        known = np.where(rows < 0, labels.of(pairs), planned_grades)
        probabilities = pc.list_flatten(draw.table["probabilities"]).to_numpy().reshape(-1, count)[rows]
        return pairs, make_pool(judged, pairs, known, probabilities)
