"""Seconds for known grades, picks and audits, through the shell, Python and HTTP.

python benchmarks/features.py WORKDIR DATA/dbpedia.parquet

The pairs are the file's text, 20 a query, and five of each query's have a known grade. Grades are drawn at random on
the cascade's scale, since only time is measured. Python gets data frames, in a process that has done its imports.
"""

import argparse
import asyncio
import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
from commands import write_inputs
from service import AUTOREL, load, started

import autorel
from autorel.console import format_table
from autorel.settings.values import as_typed

RUNS = {"runs": ["old.csv", "new.csv"], "labels": "known.csv"}
FEATURES = {
    "annotate": ("annotate", {"input": "pairs.csv"}),
    "with known grades": ("annotate", {"input": "pairs.csv", "known": "known.csv"}),
    "with probabilities, balanced": ("annotate", {"input": "pairs.csv", "probabilities": True, "decide": "balanced"}),
    "with text joined by id": ("annotate", {"input": "ids.csv", "queries": "queries.csv", "products": "products.csv"}),
    "pick=informative": ("review", {"input": "with known grades.csv", "pick": "informative"}),
    "pick=suspect": ("review", {"pick": "suspect"}),
    "pick=decisive": ("review", {**RUNS, "pick": "decisive"}),
    "compare with that audit": ("compare", {**RUNS, "human": "pick=decisive.csv"}),
}
REQUEST_PAIRS = 100


def write_tables(data, size, grades):
    write_inputs(data, size)
    pairs = pd.read_csv("pairs.csv")
    pairs[pairs.index % 4 == 0].pipe(graded, grades).to_csv("known.csv", index=False)
    pairs[["query_id", "product_id"]].to_csv("ids.csv", index=False)
    pairs[["query_id", "query"]].drop_duplicates().to_csv("queries.csv", index=False)
    pairs[["product_id", "title"]].to_csv("products.csv", index=False)


def graded(rows, grades):
    return rows.assign(label=np.random.default_rng(0).choice(grades, len(rows)))


def in_shell(command, keys, output):
    words = [f"{key}={as_typed(value)}" for key, value in keys.items()]
    return lambda: subprocess.run(
        [*AUTOREL, command, *words, f"output={output}"], stdout=subprocess.DEVNULL, check=True
    )


def in_python(command, keys, output):
    frames = {key: pd.read_csv(value) for key, value in keys.items() if str(value).endswith(".csv")}
    if "runs" in keys:
        frames["runs"] = {Path(name).stem: pd.read_csv(name) for name in keys["runs"]}
    return lambda: getattr(autorel, command)(**keys | frames, output=output)


def timings(interface, grades):
    for name, (command, keys) in FEATURES.items():
        output = "decision" if command == "compare" else f"{name}.csv"
        call, began = interface(command, keys, output), time.perf_counter()
        call()
        yield name, f"{time.perf_counter() - began:.2f}"
        if name == "pick=decisive":
            graded(pd.read_csv(output), grades).to_csv(output, index=False)


def http_timings():
    """Sixteen clients send the same rows, with the known grades of each request's queries."""
    pairs, known = (pd.read_csv(name).set_index("product_id").fillna("") for name in ("pairs.csv", "known.csv"))
    for name, (command, keys) in FEATURES.items():
        if command == "annotate" and "products" not in keys:
            bodies = []
            for start in range(0, len(pairs), REQUEST_PAIRS):
                parts = {"pairs": pairs} | ({"known": known} if "known" in keys else {})
                body = {
                    key: rows.loc[start : start + REQUEST_PAIRS - 1].to_dict("records") for key, rows in parts.items()
                }
                bodies.append(json.dumps({key: keys[key] for key in keys.keys() - {"input"}} | body).encode())
            with started(*AUTOREL, "serve", "port=0") as (_, url):
                yield name, f"{asyncio.run(load(f'{url}/v1/grade', bodies, 16))[0]:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("data")
    parser.add_argument("--sizes", type=int, nargs="+", default=[200, 50_000])
    arguments = parser.parse_args()
    text = pd.read_parquet(arguments.data, columns=["query", "title", "label"])
    workdir, scale = arguments.workdir.resolve(), autorel.Annotator.load(arguments.workdir).grades
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    columns = {}
    for count in (200, *arguments.sizes):  # The first round does the imports, and is overwritten or not shown.
        for label, interface in {"shell": in_shell, "Python": in_python, "HTTP": None}.items():
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                shutil.copytree(workdir, "runs/main")
                write_tables(text, count, scale)
                columns[count, label] = dict(timings(interface, scale) if interface else http_timings())
    shown = [key for key in columns if key[0] in arguments.sizes]
    rows = [[name, *(columns[key].get(name, "") for key in shown)] for name in FEATURES]
    print(format_table(["", *(f"{count:,}, {label}" for count, label in shown)], rows))
