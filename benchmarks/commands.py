"""Seconds for every command, and for the Python interface, on a small, a usual and a large input.

python benchmarks/commands.py WORKDIR DATA/dbpedia.parquet

WORKDIR's cascade labels the pairs. Fitting is timed for `minilm2` alone.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd

from autorel.console import format_table

SIZES = (10, 10_000, 100_000)
ANNOTATOR = "import autorel, pandas, sys; autorel.Annotator.load(sys.argv[1]).annotate(pandas.read_csv('pairs.csv'))"
FIT = "import autorel, pandas; autorel.fit(pandas.read_csv('labels.csv'), 'python', stages=['minilm2'])"


def write_inputs(data, size):
    """Distinct pairs, 20 a query, with two rankings. A query takes a number, so that the data can be used again."""
    rows = data.iloc[np.arange(size) % len(data)].reset_index(drop=True)
    rows["query"] += " " + (rows.index // 20).astype(str)
    rows["query_id"], rows["product_id"] = pd.factorize(rows["query"])[0], rows.index
    rows.to_csv("labels.csv", index=False)
    pairs, rng = rows.drop(columns="label"), np.random.default_rng(0)
    pairs.to_csv("pairs.csv", index=False)
    for name in ("old.csv", "new.csv"):
        pairs.assign(score=rng.random(size)).to_csv(name, index=False)


def commands(size):
    """Each command's name and its arguments for Python. `workdir` is a copy of the given one."""

    def command(line):
        return ["-m", "autorel", *line.split()]

    yield "--help", command("--help")
    yield "annotate", command("annotate input=pairs.csv output=graded.parquet workdir=workdir")
    yield "annotate dry_run", command("annotate input=pairs.csv dry_run=true workdir=workdir")
    yield "Annotator", ["-c", ANNOTATOR, "workdir"]
    yield "compare", command("compare runs=[old.csv,new.csv] labels=graded.parquet output=ndcg")
    yield "review", command("review input=graded.parquet output=queue.csv workdir=workdir")
    yield "export", command("export input=graded.parquet format=qrels output=labels.qrels")
    if size >= 1000:
        yield "train", command("train data.path=labels.csv stage=minilm2")
        yield "cascade", command("cascade")
        yield "evaluate", command("evaluate")
        yield "fit, up to date", command("fit")
        yield "autorel.fit", ["-c", FIT]


def timings(arguments, data, size, root):
    """Each command's seconds in this version, and straight afterwards in the other."""
    environments = [os.environ]
    if arguments.against:
        environments.append(os.environ | {"PYTHONPATH": str(arguments.against.resolve())})
    folders = [root / str(index) for index in range(len(environments))]
    for folder in folders:
        shutil.copytree(arguments.workdir, folder / "workdir")
        with chdir(folder):
            write_inputs(data, size)
    for name, words in commands(size):
        seconds = []
        for folder, environment in zip(folders, environments, strict=True):
            began = time.perf_counter()
            subprocess.run([sys.executable, *words], cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=True)
            seconds.append(f"{time.perf_counter() - began:.2f}")
        yield name, " / ".join(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("data")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--against", type=Path, help="the src folder of another version, which can open WORKDIR")
    arguments = parser.parse_args()
    labelled = pd.read_parquet(arguments.data, columns=["query", "title", "label"])
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    columns = []
    for count in (2000, *arguments.sizes):  # The first round compiles the imports, and is not shown.
        with tempfile.TemporaryDirectory() as scratch:
            columns.append(dict(timings(arguments, labelled, count, Path(scratch))))
    names = max(columns, key=len)
    print(
        format_table(["pairs", *map(str, arguments.sizes)], [[n, *(c.get(n, "") for c in columns[1:])] for n in names])
    )
