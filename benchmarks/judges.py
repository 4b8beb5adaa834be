"""Columns of LLM grades against people's, through `autorel cascade scores=` and `evaluate`, over random splits.

python benchmarks/judges.py trec_dl.parquet llama70b.grade gpt4o.grade reranker.score

Each column is a cascade of its own. The file has `query`, `label` and a column named after each judge.
"""

import argparse
import tempfile

import numpy as np
import pandas as pd

import autorel
from autorel.console import format_table


def measure(table, column, calibration_queries, seed):
    queries = np.random.default_rng(seed).permutation(table["query"].unique())
    split = np.where(table["query"].isin(queries[: calibration_queries or len(queries) // 2]), "calibration", "test")
    judge = column.rsplit(".", 1)[0]
    scores = table[["query", "label"]].assign(split=split, **{column: table[judge]})
    with tempfile.TemporaryDirectory() as workdir:
        autorel.cascade(scores=scores, costs=[1], workdir=workdir, force=True)
        metrics = autorel.evaluate(workdir=workdir)
    served, stage = metrics["cascade"], metrics["stages"][judge]
    return stage["raw_accuracy"], served["accuracy"], served["kappa"], served["ece"], stage["remapped"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("columns", nargs="+")
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--queries", type=int, help="how many queries calibrate; by default, half")
    arguments = parser.parse_args()
    table, rows = pd.read_parquet(arguments.table), []
    for column in arguments.columns:
        results = np.array([measure(table, column, arguments.queries, seed) for seed in range(arguments.splits)])
        own, accuracy, *others = results.mean(0)
        rows.append([column, own, accuracy, results[:, 1].std(ddof=1) / arguments.splits**0.5, *others])
    print(format_table(["column", "own accuracy", "served", "its standard error", "kappa", "ECE", "remapped"], rows))
