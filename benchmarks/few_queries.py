"""How often compare's 90% intervals cover the truth on a few queries, with people's labels and real rankers.

    python benchmarks/few_queries.py DATA/wands.parquet [--queries 5 10 30] [--draws 500]

The truth is the mean over all queries with ten or more judged products, from which each draw samples.
"""

import argparse
from itertools import combinations

import numpy as np
import pandas as pd
from rankers import LEVEL, MIN_PRODUCTS, rankers
from scipy import stats
from sklearn.metrics import ndcg_score

from autorel.comparison.intervals import mean_interval
from autorel.console import format_table
from autorel.data.grades import infer_scale


def ndcg_by_query(path: str) -> list[np.ndarray]:
    pairs = pd.read_parquet(path)
    pairs = pairs[pairs.groupby("query")["query"].transform("size") >= MIN_PRODUCTS]
    labels = pairs["label"].astype(str).tolist()
    gains, queries = infer_scale(labels, path).encode(labels, path), pairs.groupby("query").indices.values()
    return [
        np.array([ndcg_score([gains[rows]], [scores[rows]], k=10, ignore_ties=True) for rows in queries])
        for scores in rankers(pairs["query"].tolist(), pairs["title"].tolist()).values()
    ]


def coverage(values: np.ndarray, queries: int, draws: int, rng: np.random.Generator) -> tuple[float, float]:
    """That of compare's interval, and of a plain t interval."""
    samples, truth = rng.choice(values, (draws, queries)), values.mean()
    intervals = (mean_interval(sample, LEVEL) for sample in samples)
    plain = abs(samples.mean(1) - truth) <= stats.sem(samples, 1) * stats.t.ppf((1 + LEVEL) / 2, queries - 1)
    return float(np.mean([each.low <= truth <= each.high for each in intervals])), float(plain.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--queries", type=int, nargs="+", default=[5, 10, 30])
    parser.add_argument("--draws", type=int, default=500)
    options = parser.parse_args()
    ndcgs, rng, rows = ndcg_by_query(options.data), np.random.default_rng(0), []
    figures = {"NDCG": ndcgs, "difference": [first - second for first, second in combinations(ndcgs, 2)]}
    for queries in options.queries:
        for name, cases in figures.items():
            ours, plain = np.transpose([coverage(values, queries, options.draws, rng) for values in cases])
            rows.append([queries, name, ours.mean(), ours.min(), plain.mean(), plain.min()])
    print(format_table(["queries", "figure", "compare, mean", "worst", "plain t, mean", "worst"], rows))


if __name__ == "__main__":
    main()
