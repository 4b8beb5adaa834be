"""Joins an audit of decisive pairs to a comparison's runs and labels: its plan before, and its estimate after."""

import hashlib
from collections.abc import Callable

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.comparison.expected_ndcg import Pool
from autorel.comparison.intervals import Interval
from autorel.comparison.judged_runs import AuditPlan, JudgedRuns
from autorel.comparison.pair_audit import AuditedMean, PairAudit, chances, draw_priorities, importances
from autorel.data.pairs import TITLE_FIELDS, with_fields
from autorel.errors import AutorelError
from autorel.inference.outputs import distributions
from autorel.qrels.catalogue import product_of, query_of
from autorel.qrels.inputs import InputTable
from autorel.qrels.judgements import UNJUDGED, Judgements, find
from autorel.tables.cells import to_numbers
from autorel.tables.columns import find_column

MAX_GRADES, MAX_CELLS = 21, 5_000_000
"""Memory grows with the number of pairs times the number of grades."""
MIN_AUDITED = 20
MIN_CHANCE_KEPT = 0.25
"""Blank rows may lower a pair's chance to this share of what they leave the others, and no further."""
PRIOR_PAIRS = 2
"""With no model, a query's known grades are mixed with this many pairs' worth of all known grades."""
USUAL_CONFIDENCE = 0.6


def fingerprint(judged: JudgedRuns) -> str:
    """Names what is compared. Rounds of review for the same rankings continue one audit."""
    rankings = []
    for pairs, ranks in (run.top(judged.k) for run in judged.runs):
        rankings.append(sorted(zip(*(keys.to_pylist() for keys in _keys(judged, pairs)), ranks.tolist(), strict=True)))
    return hashlib.sha256(msgspec.json.encode([sorted(rankings), judged.grading.scale.names])).hexdigest()[:10]


def pool_pairs(judged: JudgedRuns, depth: int) -> np.ndarray:
    """The pairs whose grades the runs' NDCG depends on: their first results, and their queries' labelled pairs."""
    ranked = np.concatenate([run.top(depth)[0] for run in judged.runs])
    pairs = np.union1d(ranked, judged.labels.pairs[np.isin(query_of(judged.labels.pairs), query_of(ranked))])
    if (grades := len(judged.grading.scale)) > MAX_GRADES:
        raise AutorelError(f"pick=decisive takes a scale of up to {MAX_GRADES} grades. List them with grades=[…].")
    if len(pairs) * grades > MAX_CELLS:
        raise AutorelError(
            f"pick=decisive takes {MAX_CELLS // grades:,} pairs at most. Compare a sample of the queries."
        )
    return _by_key(judged, pairs)


def plan_audit(judged: JudgedRuns, pairs: np.ndarray, known: np.ndarray, seed: int) -> pa.Table:
    """A row for each pair: first the ungraded ones in order of ``priority``, then those with a ``known`` grade.

    The model's ``probabilities`` are stored here, before anyone grades, so that the audit can never reach them.
    """
    if (known != UNJUDGED).all():
        raise AutorelError(
            "Every pair of this comparison has a person's grade, so there is nothing to audit. "
            "If a model made some of labels=, give them as annotate wrote them, with its column 'stage'."
        )
    probabilities, ungraded = _distributions(judged, pairs, known), known == UNJUDGED
    importance, priority = np.full((2, len(pairs)), np.inf)
    importance[ungraded] = importances(_pool(judged, pairs, known, probabilities))
    priority[ungraded] = draw_priorities(importance[ungraded], seed)
    lists = pa.FixedSizeListArray.from_arrays(probabilities.ravel(), probabilities.shape[1])
    table = judged.table(pairs, known=known, importance=importance, priority=priority, probabilities=lists)
    if any(fields := judged.texts(pairs, strict=False).fields[TITLE_FIELDS]):
        table = with_fields(table, {TITLE_FIELDS: fields})
    return table.sort_by("priority")


def queue_chances(plan: pa.Table, last: int) -> np.ndarray:
    """Each ungraded pair's chance of being drawn, if the plan is graded up to its row ``last``."""
    plan = plan.filter(pc.field("known") == UNJUDGED)
    return chances(plan["importance"].to_numpy(), plan["priority"].to_numpy(), np.arange(len(plan)) <= last)


class _Draw:
    """A plan's ungraded pairs in order of priority, and which of them count as ``graded`` by the audit."""

    def __init__(self, judged: JudgedRuns, plan: AuditPlan) -> None:
        self.table, self.all_pairs = plan.source.table, judged.catalogue.pairs(plan.source)
        self.pairs = self.all_pairs[self.table["known"].to_numpy() == UNJUDGED]
        has_grade = judged.by_people(self.pairs) != UNJUDGED
        # Grades from further down the plan did not come by the draw, so their chances are unknown.
        self.reached = np.arange(len(self.pairs)) < (len(self.pairs) if has_grade.all() else plan.reached)
        self.graded = has_grade & self.reached
        tops = np.concatenate([run.top(judged.k)[0] for run in judged.runs])
        self.missing = np.setdiff1d(tops[judged.by_people(tops) == UNJUDGED], self.all_pairs)

    def chances(self, graded: np.ndarray) -> np.ndarray:
        ungraded = self.table[: len(self.pairs)]
        return chances(ungraded["importance"].to_numpy(), ungraded["priority"].to_numpy(), graded)


class AuditedRuns:
    """What people's grades for every pair would give. ``doubt`` says why the audit cannot show that, if it cannot.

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
                rows = _rows(draw.pairs, each.pairs)
                missed, graded = missed * (1 - each.chances(each.graded)[rows]), graded | each.graded[rows]
        self._chances = np.where(graded.all(), 1, 1 - missed)

        pairs, pool = self._pool(judged)
        self._rows = _rows(pairs[pool.known < 0], draw.pairs)
        grades = np.where(graded, judged.by_people(draw.pairs), UNJUDGED)[self._rows]
        self._audit = PairAudit(pool, grades, self._chances[self._rows])
        self._names = [run.name for run in judged.runs]
        self.audited, self.known = int((grades >= 0).sum()), int((pool.known >= 0).sum())
        self.queries = int(pool.queries[-1] + 1)
        self.doubt = None if graded.all() else self._doubt()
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

    def _doubt(self) -> str | None:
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
        ranked = query_of(np.concatenate([run.top(1)[0] for run in judged.runs]))
        planned = draw.all_pairs[np.isin(query_of(draw.all_pairs), ranked)]
        others = labels.pairs[~labels.by_model | ~np.isin(query_of(labels.pairs), ranked)]
        pairs = _by_key(judged, np.union1d(planned, others))
        rows = _rows(pairs, draw.all_pairs)
        stored, now = draw.table["known"].to_numpy()[rows], judged.by_people(pairs)
        known = np.where(rows < 0, labels.of(pairs), np.where((stored == UNJUDGED) | (now == UNJUDGED), stored, now))
        probabilities = pc.list_flatten(draw.table["probabilities"]).to_numpy().reshape(-1, count)[rows]
        return pairs, _pool(judged, pairs, known, probabilities)


def _rows(pairs: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Each pair's index ``among`` some that are in any order, or -1."""
    order = np.argsort(among)
    return np.append(order, -1)[find(pairs, among[order])]


def _keys(judged: JudgedRuns, pairs: np.ndarray) -> tuple[pa.Array, pa.Array]:
    return judged.catalogue.queries.keys.take(query_of(pairs)), judged.catalogue.products.keys.take(product_of(pairs))


def _by_key(judged: JudgedRuns, pairs: np.ndarray) -> np.ndarray:
    """Sorted by id or text, so that random numbers fall on the same pairs whatever the order of the files' rows."""
    table = pa.table([*_keys(judged, pairs), pairs], ["query", "product", "pair"])
    return table.sort_by([("query", "ascending"), ("product", "ascending")])["pair"].to_numpy()


def _numbered(pairs: np.ndarray) -> np.ndarray:
    return np.cumsum(np.diff(query_of(pairs), prepend=-1) != 0) - 1


def _pool(judged: JudgedRuns, pairs: np.ndarray, known: np.ndarray, probabilities: np.ndarray) -> Pool:
    tops = [run.top(judged.k) for run in judged.runs]
    discounts = np.stack([np.append(1 / np.log2(ranks + 2), 0)[_rows(pairs, top)] for top, ranks in tops])
    return Pool(_numbered(pairs), discounts, known, probabilities, judged.grading.gains, judged.k)


def _distributions(judged: JudgedRuns, pairs: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each pair's distribution: from a model's label, or else the cascade, or else its query's known grades."""
    queries, graded, labels = _numbered(pairs), known != UNJUDGED, judged.labels
    counts = np.zeros((queries[-1] + 1, len(judged.grading.scale)))
    np.add.at(counts, (queries[graded], known[graded]), 1)
    counts += PRIOR_PAIRS * (counts.sum(0) + 1) / (counts.sum(0) + 1).sum()
    probabilities = (counts / counts.sum(1, keepdims=True))[queries]

    indices = find(pairs, labels.pairs)
    if (labelled := ~graded & (indices >= 0)).any():
        names = ["confidence", *(f"p.{name}" for name in judged.grading.scale.values)]
        stated = np.concatenate([_numbers(each.source, names) for each in judged.inputs.labels])
        stated, chosen = stated[labels.rows[indices[labelled]]], np.eye(counts.shape[1])[labels.of(pairs[labelled])]
        confidence = np.nan_to_num(stated[:, :1], nan=USUAL_CONFIDENCE).clip(0, 1)
        others = probabilities[labelled] * (1 - chosen)
        spread = confidence * chosen + (1 - confidence) * others / others.sum(1, keepdims=True)
        probabilities[labelled] = np.where(
            np.isnan(stated[:, 1:]).any(1, keepdims=True), spread, stated[:, 1:].clip(0, 1)
        )

    people = np.flatnonzero(graded)[np.argsort(pairs[graded])]
    asked, answers = judged.ask(pairs[~graded & ~labelled], Judgements(pairs[people], known[people], people))
    if answers is not None:
        answered = answers["grade"].to_numpy() != UNJUDGED
        probabilities[_rows(asked[answered], pairs)] = distributions(answers)[answered]
    return probabilities


def _numbers(source: InputTable, names: list[str]) -> np.ndarray:
    """A (rows, names) array, with NaN for a column that the file lacks."""
    numbers = np.full((len(source), len(names)), np.nan)
    for index, name in enumerate(names):
        if (column := find_column(source.table, name)) is not None:
            numbers[:, index] = to_numbers(column, f"{source.file.name}, column {name}")
    return numbers
