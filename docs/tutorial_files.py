"""Write the tutorial's files into the current folder. They are generated, and say nothing about real accuracy.

python docs/tutorial_files.py              writes the labels and the two runs
python docs/tutorial_files.py queue.csv    fills in a queue with the generated grades, in place of people
"""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import read_csv, write_csv

from autorel.data.demo import GRADES, PAIRS_PER_QUERY, generate

LABELLED_QUERIES, WEEKLY_QUERIES, SHOWN = 400, 200, 4
PAIRS = generate(LABELLED_QUERIES + WEEKLY_QUERIES)


def write_files():
    labels, weekly = PAIRS[: LABELLED_QUERIES * PAIRS_PER_QUERY], PAIRS[LABELLED_QUERIES * PAIRS_PER_QUERY :]
    write_csv(labels, "labels.csv")
    # Each ranker sees a product's grade through noise, and the new one sees it more clearly.
    grades = np.array([GRADES.index(label) for label in weekly["label"].to_pylist()]).reshape(WEEKLY_QUERIES, -1)
    rng = np.random.default_rng(0)
    for name, noise in (("old", 3.0), ("new", 1.0)):
        scores = grades + rng.normal(0, noise, grades.shape)
        shown = (-scores).argsort(1).argsort(1).ravel() < SHOWN
        results, shown_scores = weekly.filter(shown), pa.array(scores.ravel()[shown].round(3))
        write_csv(results.drop_columns("label").append_column("score", shown_scores), f"{name}.csv")
        if name == "old":
            write_csv(results, "last_month.csv")


def fill_in(path):
    queue = read_csv(path)
    labels = PAIRS["label"].take(pc.index_in(queue["product_id"], PAIRS["product_id"]))
    write_csv(queue.drop_columns("label").append_column("label", labels), path)


if __name__ == "__main__":
    fill_in(sys.argv[1]) if sys.argv[1:] else write_files()
