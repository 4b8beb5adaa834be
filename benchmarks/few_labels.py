"""How far a few labelled queries go with an LLM judge, through the tuner that `fit` uses, over random splits.

python benchmarks/few_labels.py remap trec_dl.parquet llama70b.grade gpt4o.grade
python benchmarks/few_labels.py check trec_dl.parquet llama70b.grade gpt4o.grade

`remap` tunes on a few queries, and on all but a fifth, and tests both on that fifth. `check` tunes on a few grades of a
few queries. It counts how often the skill check passes, also for a judge whose answers are for other queries, and how
often the cross-validated interval holds the accuracy on all the other queries.
"""

import argparse
import tempfile

import numpy as np
import pandas as pd

from autorel.console import format_table
from autorel.data.scores import read_score_table
from autorel.routing.crossfit import remapped_fits
from autorel.routing.nested import nested_interval, outer_folds, route_folds, tune_folds
from autorel.routing.search import Sweep
from autorel.routing.target import Target
from autorel.routing.tuning import Tuner
from autorel.store.cascades import StageRef, sample_of


def samples(table, column, labelled, test):
    """The rows in two masks, as the tuner takes them. The column's conversion sees only the first."""
    split = np.select([labelled, test], ["calibration", "test"], "")
    scores = table[["query", "label"]].assign(split=split, **{column: table[column.rsplit(".", 1)[0]]})
    with tempfile.TemporaryDirectory() as folder:
        scores[split != ""].to_parquet(f"{folder}/scores.parquet")
        read = read_score_table(f"{folder}/scores.parquet")
    stages = [StageRef(name, 1, conversion=conversion) for name, conversion in read.conversions.items()]
    return [sample_of(read.scores.of_split(split), stages) for split in ("calibration", "test")]


def tuner(sample):
    return Tuner(sample, "fused", None, Sweep())


def accuracy(tuned, test):
    return np.mean(tuned.policy.route(test.probabilities).grade == test.labels)


def remap(table, column, arguments, rng):
    queries = rng.permutation(table["query"].unique())
    test, figures = table["query"].isin(queries[-len(queries) // 5 :]), []
    for labelled in (table["query"].isin(queries[: arguments.queries or 25]), ~test):
        calibration, rows = samples(table, column, labelled, test)
        grades = remapped_fits(calibration).combiner.predict((0,), rows.probabilities).grade  # As the tuner serves it.
        figures.append(np.mean(grades == rows.labels))
    return {"own grades": rows.right.mean(), "few": figures[0], "all": figures[1], "gap": figures[1] - figures[0]}


def check(table, column, arguments, rng):
    chosen = table["query"].isin(rng.permutation(table["query"].unique())[: arguments.queries or 15])
    labelled = table.index.isin(table[chosen].sample(frac=1, random_state=rng).groupby("query").head(7).index)
    calibration, rest = samples(table, column, labelled, ~chosen)
    tuned, judge = tuner(calibration).tune(Target()), column.rsplit(".", 1)[0]
    # The same answers in the same runs, so that a query's answers still agree with each other.
    shifted = table.assign(**{judge: np.roll(table[judge], rng.integers(len(table) // 10, len(table) * 9 // 10))})
    useless = tuner(samples(shifted, column, labelled, ~chosen)[0]).tune(Target())
    figures = {"passes": tuned.skill.is_clear, "passes if useless": useless.skill.is_clear}
    if arguments.intervals:
        policies = [fold.routing for fold in tune_folds(calibration, tuner, Target())]
        state = route_folds(policies, calibration.probabilities, outer_folds(calibration.groups))
        estimate, low, high = nested_interval(state.grade == calibration.labels, calibration.groups)
        true = accuracy(tuned, rest)
        figures |= {"accuracy": true, "estimate": estimate, "width": high - low, "covered": low <= true <= high}
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["remap", "check"])
    parser.add_argument("table")
    parser.add_argument("columns", nargs="+")
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--queries", type=int, help="by default, 25 for remap and 15 for check")
    parser.add_argument("--intervals", action="store_true")
    arguments = parser.parse_args()
    table = pd.read_parquet(arguments.table).sort_values("query", ignore_index=True)
    measure, rows = {"remap": remap, "check": check}[arguments.measure], []
    for column in arguments.columns:
        rng = np.random.default_rng([arguments.seed, *column.encode()])
        results = pd.DataFrame([measure(table, column, arguments, rng) for _ in range(arguments.splits)], dtype=float)
        rows.append([column, *(f"{results[name].mean():.3f} ± {results[name].sem():.3f}" for name in results)])
    print(format_table(["column", *results], rows))
