"""Write the tutorial's files into the current folder. They are generated, and say nothing about real accuracy."""

import numpy as np
import pyarrow as pa
import pyarrow.csv

from autorel.data.demo import GRADES, PAIRS_PER_QUERY, generate

LABELLED_QUERIES, WEEKLY_QUERIES, SHOWN = 400, 200, 4

pairs = generate(LABELLED_QUERIES + WEEKLY_QUERIES)
labels, weekly = pairs[: LABELLED_QUERIES * PAIRS_PER_QUERY], pairs[LABELLED_QUERIES * PAIRS_PER_QUERY :]
pyarrow.csv.write_csv(labels, "labels.csv")
pyarrow.csv.write_csv(weekly, "truth.csv")  # What the team's raters would say, if they were asked.

# Each ranker sees a product's grade through noise, and the new one sees it more clearly.
grades = np.array([GRADES.index(label) for label in weekly["label"].to_pylist()]).reshape(WEEKLY_QUERIES, -1)
rng = np.random.default_rng(0)
for name, noise in (("old", 3.0), ("new", 1.0)):
    scores = grades + rng.normal(0, noise, grades.shape)
    shown = (-scores).argsort(1).argsort(1).ravel() < SHOWN
    results = weekly.filter(shown)
    run = results.drop_columns("label").append_column("score", pa.array(scores.ravel()[shown].round(3)))
    pyarrow.csv.write_csv(run, f"{name}.csv")
    if name == "old":
        pyarrow.csv.write_csv(results, "last_month.csv")
