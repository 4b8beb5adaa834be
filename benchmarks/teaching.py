"""A small model taught by a SIMULATED judge and a few human grades, through `autorel fit judges= unlabelled=`.

python benchmarks/teaching.py wands.parquet WORKDIR

The file has `query`, `title`, `label` and `split`. The judge is people's held-back grade, made lenient and noisy.
Half of the human grades train and half calibrate, and the file's own test rows only measure.
"""

import argparse

import numpy as np
import pandas as pd

import autorel

GRADES = ["Irrelevant", "Partial", "Exact"]
LENIENCY, QUERY_NOISE, PAIR_NOISE = 0.35, 0.2, 0.45
"""In grades: the judge's bias, and the standard deviations of its error on a whole query and on each pair."""


def simulated_judge(table, rng):
    queries = pd.factorize(table["query"])[0]
    errors = LENIENCY + rng.normal(0, QUERY_NOISE, queries.max() + 1)[queries] + rng.normal(0, PAIR_NOISE, len(table))
    grades = table["label"].map(GRADES.index).to_numpy(int) + errors
    return np.array(GRADES)[np.clip(grades.round(), 0, len(GRADES) - 1).astype(int)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("workdir")
    parser.add_argument("--human", type=int, default=300)
    parser.add_argument("--judged", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    table = pd.read_parquet(arguments.table, columns=["query", "title", "label", "split"])
    table = table.assign(judge=simulated_judge(table, rng))
    train, calibration, test = (table[table["split"] == split] for split in ("train", "calibration", "test"))
    train, half = train.sample(frac=1, random_state=rng), arguments.human // 2
    metrics = autorel.fit(
        pd.concat([train[:half], calibration.sample(half, random_state=rng), test]),
        arguments.workdir,
        grades=GRADES,
        stages=["minilm"],
        judges=["judge"],
        price={"judges": [1000]},
        unlabelled=train[half:][: arguments.judged][["query", "title", "judge"]],
        seed=arguments.seed,
    )
    print(metrics.summary)
    for name, stage in metrics["stages"].items():
        print(
            f"{name}: accuracy {stage['accuracy']:.3f} as served alone, {stage['raw_accuracy']:.3f} by its own grades"
        )
