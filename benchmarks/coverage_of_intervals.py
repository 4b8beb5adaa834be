"""How often compare's intervals cover the NDCG under people's labels, when the labeller is biased.

python benchmarks/coverage_of_intervals.py [--draws 500] [--queries 1000] [--human 30 50 100]
"""

import argparse

import numpy as np

from autorel.comparison.intervals import mean_interval, prediction_powered
from autorel.comparison.measures import RankingMetrics
from autorel.console import format_table
from autorel.data.grades import Scale
from autorel.qrels.grading import Grading
from autorel.qrels.judgements import Judgements
from autorel.qrels.runs import Run

CANDIDATES, K, LEVEL = 20, 10, 0.9
GRADING = Grading.of(Scale(("0", "1", "2", "3")))
POPULATION = 200_000


def simulate(rng: np.random.Generator, queries: int) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """People's grades, the labeller's, and two rankers' scores, each (queries, candidates).

    The labeller overrates products that merely look right, and so does the new ranker.
    """
    shape = (queries, CANDIDATES)
    human = rng.choice(4, shape, p=[0.45, 0.2, 0.2, 0.15])
    looks = rng.normal(size=shape)
    slips = rng.choice([-1, 0, 1], shape, p=[0.05, 0.9, 0.05])
    model = np.clip(human + (looks > 0.8) + slips, 0, 3)
    clarity = rng.uniform(0, 1.5, (queries, 1))
    scores = {"old": clarity * human + rng.normal(size=shape), "new": clarity * human + looks}
    return human, model, scores


def ndcg(grades: np.ndarray, scores: np.ndarray) -> np.ndarray:
    queries = np.arange(len(grades))
    pairs = queries[:, None] << 32 | np.arange(CANDIDATES)
    top = np.take_along_axis(pairs, np.argsort(-scores)[:, :K], 1).ravel()
    run = Run("", pairs.ravel(), top, np.tile(np.arange(K), len(grades)), 0)
    labels = Judgements(pairs.ravel(), grades.ravel(), np.arange(grades.size))
    return RankingMetrics(labels, GRADING, K, queries).per_query(run).ndcg


def figures(rng: np.random.Generator, queries: int) -> dict[str, np.ndarray]:
    """A (2, queries) array for each figure: under people's labels, and under the labeller's."""
    human, model, scores = simulate(rng, queries)
    old, new = (np.stack([ndcg(human, each), ndcg(model, each)]) for each in scores.values())
    return {"NDCG": new, "difference": new - old}


def coverage(draws: int, queries: int, sample: int, population: dict[str, np.ndarray]) -> dict[str, dict[str, float]]:
    """Each draw takes fresh queries, of which people judge a ``sample``."""
    rng, results = np.random.default_rng(1), {}
    for name, (human, model) in population.items():
        rows, truth = [], human.mean()
        for drawn in rng.integers(len(human), size=(draws, queries)):
            judged, others = drawn[:sample], drawn[sample:]
            corrected = prediction_powered(human[judged], model[judged], model[others], LEVEL)
            intervals = (corrected.estimate, mean_interval(model[drawn], LEVEL), corrected.alone)
            ratio = (intervals[0].high - intervals[0].low) / (intervals[2].high - intervals[2].low)
            rows.append([*(each.low <= truth <= each.high for each in intervals), ratio])
        means = np.mean(rows, 0).tolist()
        results[name] = dict(zip(("corrected", "uncorrected", "people alone", "width ratio"), means, strict=True))
        results[name]["bias"] = float(model.mean() - truth)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=500)
    parser.add_argument("--queries", type=int, default=1000)
    parser.add_argument("--human", type=int, nargs="+", default=[30, 50, 100])
    options = parser.parse_args()
    population, rows = figures(np.random.default_rng(0), POPULATION), []
    for sample in options.human:
        for name, result in coverage(options.draws, options.queries, sample, population).items():
            rows.append([sample, name, *result.values()])
    print(format_table(["human queries", "figure", *result], rows))


if __name__ == "__main__":
    main()
