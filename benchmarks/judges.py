"""Columns of LLM grades against people's, through `autorel cascade scores=` and `evaluate`, over random splits.

python benchmarks/judges.py trec_dl.parquet llama70b.grade gpt4o.grade reranker.score

Each column is a cascade of its own. The file has `query`, `label` and a column named after each judge.
`--quick` gives the same figures from the tuner alone, with no work directory or report.
"""

import argparse
import tempfile

import numpy as np
import pandas as pd

import autorel
from autorel.console import format_table
from autorel.data.scores import read_score_table
from autorel.evaluation.metrics import quality
from autorel.routing.crossfit import remapped_fits
from autorel.store.cascades import StageRef, sample_of


def score_table(table, column, calibration_queries, seed):
    queries = np.random.default_rng(seed).permutation(table["query"].unique())
    split = np.where(table["query"].isin(queries[: calibration_queries or len(queries) // 2]), "calibration", "test")
    return table[["query", "label"]].assign(split=split, **{column: table[column.rsplit(".", 1)[0]]})


def through_tuner(scores):
    with tempfile.TemporaryDirectory() as folder:
        scores.to_parquet(f"{folder}/scores.parquet")
        table = read_score_table(f"{folder}/scores.parquet")
    stages = [StageRef(name, 1, conversion=conversion) for name, conversion in table.conversions.items()]
    calibration, test = (sample_of(table.scores.of_split(split), stages) for split in ("calibration", "test"))
    combiner = remapped_fits(calibration).combiner
    answers = combiner.predict((0,), test.probabilities)
    served = quality(test.labels, answers.grade, answers.confidence, 1)
    return test.right.mean(), served.accuracy, served.kappa, served.ece, bool(combiner.regraded)


def through_commands(scores):
    with tempfile.TemporaryDirectory() as workdir:
        autorel.cascade(scores=scores, costs=[1], workdir=workdir, force=True)
        metrics = autorel.evaluate(workdir=workdir)
    served, stage = metrics["cascade"], metrics["stages"][metrics["best_stage"]]
    return stage["raw_accuracy"], served["accuracy"], served["kappa"], served["ece"], stage["remapped"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("columns", nargs="+")
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--queries", type=int, help="how many queries calibrate; by default, half")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    table, rows = pd.read_parquet(arguments.table), []
    measure = through_tuner if arguments.quick else through_commands
    for column in arguments.columns:
        tables = (score_table(table, column, arguments.queries, seed) for seed in range(arguments.splits))
        results = np.array(list(map(measure, tables)))
        own, accuracy, *others = results.mean(0)
        rows.append([column, own, accuracy, results[:, 1].std(ddof=1) / arguments.splits**0.5, *others])
    print(format_table(["column", "own accuracy", "served", "its standard error", "kappa", "ECE", "remapped"], rows))
