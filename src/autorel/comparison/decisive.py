"""Plans an audit of decisive pairs: which of a comparison's pairs people should grade, and in what order."""

import hashlib

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.comparison.expected_ndcg import Pool
from autorel.comparison.judged_runs import JudgedRuns
from autorel.comparison.pair_audit import chances, draw_priorities, importances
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
PRIOR_PAIRS = 2
"""With no model, a query's known grades are mixed with this many pairs' worth of all known grades."""
USUAL_CONFIDENCE = 0.6


def fingerprint(judged: JudgedRuns) -> str:
    """A hash of the rankings and the scale. Rounds of review with the same one continue one audit."""
    rankings = []
    for pairs, ranks in (run.top(judged.k) for run in judged.runs):
        rankings.append(sorted(zip(*(keys.to_pylist() for keys in _keys(judged, pairs)), ranks.tolist(), strict=True)))
    return hashlib.sha256(msgspec.json.encode([sorted(rankings), judged.grading.scale.names])).hexdigest()[:10]


def pool_pairs(judged: JudgedRuns, depth: int) -> np.ndarray:
    """The pairs whose grades the runs' NDCG depends on: their first results, and their queries' labelled pairs."""
    ranked = judged.top_pairs(depth)
    pairs = np.union1d(ranked, judged.labels.pairs[np.isin(query_of(judged.labels.pairs), query_of(ranked))])
    if (grades := len(judged.grading.scale)) > MAX_GRADES:
        raise AutorelError(f"pick=decisive takes a scale of up to {MAX_GRADES} grades. List them with grades=[…].")
    if len(pairs) * grades > MAX_CELLS:
        raise AutorelError(
            f"pick=decisive takes {MAX_CELLS // grades:,} pairs at most. Compare a sample of the queries."
        )
    return sorted_by_key(judged, pairs)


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
    importance[ungraded] = importances(make_pool(judged, pairs, known, probabilities))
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


def indices_in(pairs: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Each pair's index ``among`` some that are in any order, or -1."""
    order = np.argsort(among)
    return np.append(order, -1)[find(pairs, among[order])]


def _keys(judged: JudgedRuns, pairs: np.ndarray) -> tuple[pa.Array, pa.Array]:
    return judged.catalogue.queries.keys.take(query_of(pairs)), judged.catalogue.products.keys.take(product_of(pairs))


def sorted_by_key(judged: JudgedRuns, pairs: np.ndarray) -> np.ndarray:
    """Sorted by id or text, so that random numbers fall on the same pairs whatever the order of the files' rows."""
    table = pa.table([*_keys(judged, pairs), pairs], ["query", "product", "pair"])
    return table.sort_by([("query", "ascending"), ("product", "ascending")])["pair"].to_numpy()


def _numbered(pairs: np.ndarray) -> np.ndarray:
    """Number the queries from 0, for pairs that are grouped by query."""
    return np.cumsum(np.diff(query_of(pairs), prepend=-1) != 0) - 1


def make_pool(judged: JudgedRuns, pairs: np.ndarray, known: np.ndarray, probabilities: np.ndarray) -> Pool:
    tops = [run.top(judged.k) for run in judged.runs]
    discounts = np.stack([np.append(1 / np.log2(ranks + 2), 0)[indices_in(pairs, top)] for top, ranks in tops])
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
        rows, grades = labels.rows[indices[labelled]], labels.grades[indices[labelled]]
        probabilities[labelled] = _stated_distributions(judged, rows, grades, probabilities[labelled])

    people = np.flatnonzero(graded)[np.argsort(pairs[graded])]
    asked, answers = judged.ask(pairs[~graded & ~labelled], Judgements(pairs[people], known[people], people))
    if answers is not None:
        answered = answers["grade"].to_numpy() != UNJUDGED
        probabilities[indices_in(asked[answered], pairs)] = distributions(answers)[answered]
    return probabilities


def _stated_distributions(judged: JudgedRuns, rows: np.ndarray, grades: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """A model's distributions for some ``rows`` of the labels, from the columns ``p.<grade>``.

    Without those, its grade takes the row's ``confidence``, and the other grades share the rest as in the ``prior``.
    """
    names = ["confidence", *(f"p.{name}" for name in judged.grading.scale.values)]
    numbers = np.concatenate([_numbers(each.source, names) for each in judged.inputs.labels])[rows].clip(0, 1)
    confidence, stated = np.nan_to_num(numbers[:, :1], nan=USUAL_CONFIDENCE), numbers[:, 1:]
    chosen = np.eye(prior.shape[1])[grades]
    others = prior * (1 - chosen)
    spread = confidence * chosen + (1 - confidence) * others / others.sum(1, keepdims=True)
    return np.where(np.isnan(stated).any(1, keepdims=True), spread, stated)


def _numbers(source: InputTable, names: list[str]) -> np.ndarray:
    """A (rows, names) array, with NaN for a column that the file lacks."""
    numbers = np.full((len(source), len(names)), np.nan)
    for index, name in enumerate(names):
        if (column := find_column(source.table, name)) is not None:
            numbers[:, index] = to_numbers(column, f"{source.file.name}, column {name}")
    return numbers
