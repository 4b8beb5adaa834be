"""What an audit of decisive pairs costs beside one of whole queries, and how often its conclusions are right.

    python benchmarks/ship_decision.py DATA/wands.parquet SCORES CACHE [--draws 500] [--gains 0 1 2]

SCORES is a score table with a stage ``minilm`` for the held-out rows, such as the file in a work directory's
``heldout/``. CACHE is a folder for the rankers' scores. People's grades are hidden, and each draw reveals only those
that it asks for.
"""

import argparse
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np
import pandas as pd
from real_rankers import ranked_pairs
from scipy.interpolate import make_interp_spline

from autorel.comparison.expected_ndcg import Pool
from autorel.comparison.intervals import prediction_powered
from autorel.comparison.pair_audit import PairAudit, chances, draw_priorities, importances
from autorel.console import format_table
from autorel.data.grades import infer_scale
from autorel.tables.text import clean, pair_key

K, LEVEL = 10, 0.9
BUDGETS = (0.1, 0.2, 0.4)
RANKERS = [("bm25", "dense"), ("bm25", "backbone"), ("dense", "backbone"), ("bm25", "random")]
"""Of each pair, the worse by people's grades is taken as the new ranker, so that a wrong "better" is possible."""
JOBS = {
    "first": "people have graded nothing, and the pool is both top 10s",
    "weekly": "people have graded the old top 10",
    "deep": "people have graded nothing, and the pool is every judged product",
}


@dataclass(frozen=True)
class Case:
    pool: Pool
    truth: np.ndarray
    new: str

    @cached_property
    def ungraded(self) -> np.ndarray:
        return np.flatnonzero(self.pool.known < 0)

    @cached_property
    def importance(self) -> np.ndarray:
        return importances(self.pool)

    @cached_property
    def ndcg(self) -> np.ndarray:
        return self.ndcg_by(self.truth)

    @property
    def leads(self) -> np.ndarray:
        return self.ndcg[1] - self.ndcg[0]

    def ndcg_by(self, grades: np.ndarray) -> np.ndarray:
        """A (runs, queries) array, computed plainly."""
        gains, ndcg = self.pool.gains[grades], []
        for rows in np.split(np.arange(len(gains)), np.flatnonzero(np.diff(self.pool.queries)) + 1):
            best = np.sort(gains[rows])[::-1][:K]
            ndcg.append(
                self.pool.discounts[:, rows] @ gains[rows] / (best @ (1 / np.log2(np.arange(len(best)) + 2)) or 1)
            )
        return np.transpose(ndcg)

    def audit(self, budget: float, seed: int, blank: float = 0) -> PairAudit:
        """``blank`` is the share of the queue's rows that people skip."""
        priorities = draw_priorities(self.importance, seed)
        order, size = np.argsort(priorities), round(budget * len(priorities) / (1 - blank))
        graded = (np.arange(len(order)) < size) & (np.random.default_rng([seed, 1]).random(len(order)) >= blank)
        chance, back = chances(self.importance[order], priorities[order], graded), np.argsort(order)
        return PairAudit(self.pool, np.where(graded[back], self.truth[self.ungraded], -1), chance[back])


def load(data: Path, scores: Path, cache: Path) -> tuple[pd.DataFrame, np.ndarray]:
    """The ranked pairs, with people's ``grade`` as an index, and the model's probabilities for them."""
    pairs, scored = ranked_pairs(data, cache).sort_values("query_id", kind="stable"), pd.read_parquet(scores)
    labels = pairs["label"].astype(str).tolist()
    pairs["grade"] = infer_scale(labels, str(data)).encode(labels, str(data))
    keys = []
    for table in (scored, pairs.sort_values("row")):  # Without titles, pairs go by their order in a query.
        names = table["title"].map(clean) if "title" in scored else table.groupby("query").cumcount().astype(str)
        keys.append(pd.Series(map(pair_key, table["query"].map(clean), names), table.index))
    rows = keys[1][pairs.index].map(dict(zip(keys[0], range(len(scored)), strict=True)))
    return pairs, scored.filter(like="minilm.p").to_numpy(float)[rows]


def case(pairs: pd.DataFrame, probabilities: np.ndarray, gains: np.ndarray, names: tuple, job: str, model: str) -> Case:
    ranks = np.stack([pairs.groupby("query_id")[name].rank("first", ascending=False).to_numpy() for name in names])
    discounts, truth = (ranks <= K) / np.log2(ranks + 1), pairs["grade"].to_numpy()
    if model == "constant":  # It is sure that every pair has the second-worst grade.
        probabilities = np.eye(len(gains))[np.ones(len(truth), int)]
    elif model == "biased":  # It is sure of the best grade wherever the new ranker is higher, and else of the worst.
        probabilities = np.eye(len(gains))[np.where(discounts[1] > discounts[0], -1, 0)]
    kept = discounts.any(0) | (job == "deep")
    known = np.where((discounts[0] > 0) & (job == "weekly"), truth, -1)
    queries = pd.factorize(pairs["query_id"])[0]
    return Case(
        Pool(queries[kept], discounts[:, kept], known[kept], probabilities[kept], gains, K), truth[kept], names[1]
    )


def whole_queries(case: Case, share: float, draws: int) -> float:
    """The mean squared error when people grade the holes of a share of the queries, as with pick=queries."""
    pool, rng = case.pool, np.random.default_rng(0)
    model = np.diff(case.ndcg_by(np.where(pool.known < 0, pool.probabilities.argmax(1), pool.known)), axis=0)[0]
    with_holes, errors = np.unique(pool.queries[case.ungraded]), []
    for _ in range(draws):
        sample, others = np.split(rng.permutation(with_holes), [round(share * len(with_holes))])
        estimate = prediction_powered(case.leads[sample], model[sample], model[others], LEVEL).estimate
        errors.append((estimate.value - case.leads[with_holes].mean()) * len(with_holes) / len(model))
    return float(np.mean(np.square(errors)))


def trials(cases: list[Case], budgets: tuple, draws: int, blank: float = 0) -> pd.DataFrame:
    """The draws take the budgets and the pairs of rankers in turn."""
    rows = []
    for seed, (budget, each) in enumerate(islice(cycle(product(budgets, cases)), draws)):
        found, truth = each.audit(budget, seed, blank), each.leads.mean()
        mean, own = found.mean(1, against=0), found.mean(1).interval(LEVEL)
        corrected, audit = mean.interval(LEVEL), mean.interval(LEVEL, queries=False)
        covered = [interval.low <= truth <= interval.high for interval in (corrected, audit)]
        rows.append(
            [
                budget,
                each.new,
                audit.value - truth,
                *covered,
                own.low <= each.ndcg[1].mean() <= own.high,
                corrected.low > 0 > truth,
            ]
        )
    return pd.DataFrame(rows, columns=["budget", "new", "error", "corrected", "audit", "ndcg", "wrong"])


def costs(cases: list[Case], draws: int) -> list[list[float]]:
    """For each budget of whole queries: its error, that of half as many decisive pairs, and the share that matches."""
    budgets = np.array([*BUDGETS, 2 * BUDGETS[-1]])
    errors = trials(cases, tuple(budgets / 2), draws * len(budgets)).groupby("budget")["error"]
    by_pairs = np.sqrt(errors.apply(lambda each: (each**2).mean()).to_numpy())
    by_queries = np.sqrt([np.mean([whole_queries(each, budget, 2 * draws) for each in cases]) for budget in budgets])
    # The logarithms of the error and the budget are taken to be linear between the budgets, and beyond them.
    needed = make_interp_spline(-np.log(by_pairs), np.log(budgets / 2), k=1)(-np.log(by_queries))
    return np.column_stack([budgets, by_queries, by_pairs, np.exp(needed) / budgets]).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "scores", "cache"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--draws", type=int, default=500)
    parser.add_argument("--gains", type=float, nargs="+")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--only", choices=["cost", "coverage"])
    options = parser.parse_args()
    pairs, probabilities = load(options.data, options.scores, options.cache)
    gains = np.array(options.gains or range(probabilities.shape[1]), float)

    leads = [case(pairs, probabilities, gains, names, "first", "good").leads.mean() for names in RANKERS]
    worse_last = [names if lead < 0 else names[::-1] for names, lead in zip(RANKERS, leads, strict=True)]

    def cases(job: str, model: str) -> list[Case]:
        return [case(pairs, probabilities, gains, names, job, model) for names in worse_last]

    print(f"{pairs['query_id'].nunique()} queries")
    for job in options.jobs:
        good = cases(job, "good")
        print(f"\n{job}: {JOBS[job]}. {np.mean([len(each.ungraded) for each in good]):,.0f} ungraded pairs.")
        print("True differences:", ", ".join(f"{each.new} {each.leads.mean():+.3f}" for each in good))
        if options.only != "coverage":
            header = ["budget", "error of queries", "of half as many pairs", "share of the grades"]
            print(format_table(header, costs(good, options.draws)), flush=True)
        if options.only != "cost":
            rows = []
            for model, blank in (("good", 0), ("constant", 0), ("biased", 0), ("biased", 0.5)):
                found = trials(cases(job, model), BUDGETS, options.draws, blank)
                bias = found.groupby("new")["error"].mean().abs().max()
                random = int(found["wrong"][found["new"] == "random"].sum())
                rows.append([model, blank, *found[["corrected", "audit", "ndcg", "wrong"]].mean(), random, bias])
            print(
                format_table(
                    ["model", "blank", "corrected", "audit", "NDCG", "called better", "random", "largest bias"], rows
                ),
                flush=True,
            )


if __name__ == "__main__":
    main()
