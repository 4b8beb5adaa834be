"""Time compare against ir-measures and ranx, from files to figures, each in a fresh process.

    python benchmarks/compare_speed.py FOLDER [--queries 100000] [--tools autorel ir-measures ranx]

FOLDER receives two generated runs and their qrels, about 750 MB at the full size.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as csv

RESULTS, CANDIDATES, PRODUCTS, K = 100, 120, 1_000_000, 10
RUNS = ("old", "new")

# The peers compute only the three means. compare also makes its intervals, causes, tables and page.
PEERS = {
    "ir-measures": """
import json, ir_measures
from ir_measures import nDCG, P, RR
evaluator = ir_measures.evaluator([nDCG@10, P@10, RR], ir_measures.read_trec_qrels("labels.qrels"))
print(json.dumps({n: evaluator.calc_aggregate(ir_measures.read_trec_run(f"{n}.run"))[nDCG@10] for n in ("old", "new")}))
""",
    "ranx": """
import json, ranx
qrels, measures = ranx.Qrels.from_file("labels.qrels", "trec"), ["ndcg@10", "precision@10", "mrr@10"]
runs = {n: ranx.evaluate(qrels, ranx.Run.from_file(f"{n}.run", "trec"), measures) for n in ("old", "new")}
print(json.dumps({name: figures["ndcg@10"] for name, figures in runs.items()}))
""",
}


def write(path: Path, *columns: object) -> None:
    rows = max(len(column) for column in columns if not isinstance(column, str))
    arrays = [pa.repeat(column, rows) if isinstance(column, str) else column for column in columns]
    options = csv.WriteOptions(include_header=False, delimiter=" ", quoting_style="none")
    csv.write_csv(pa.table(arrays, names=list(map(str, range(len(arrays))))), path, options)


def generate(folder: Path, queries: int) -> None:
    """Two runs that share most candidates, with labels for the top k of both."""
    rng, shape = np.random.default_rng(0), (queries, CANDIDATES)
    product_ids = pc.binary_join_element_wise("B", pa.array(np.arange(PRODUCTS) + 10**8).cast(pa.string()), "")
    query_ids = pc.binary_join_element_wise("q", pa.array(np.arange(queries)).cast(pa.string()), "")
    steps = rng.integers(1, PRODUCTS // CANDIDATES, shape).cumsum(1)  # Rising, so no product repeats in a query.
    products = (rng.integers(PRODUCTS, size=(queries, 1)) + steps) % PRODUCTS
    grades, judged = rng.choice(4, shape, p=[0.55, 0.2, 0.15, 0.1]), np.zeros(shape, bool)
    for name, skill in zip(RUNS, (0.5, 0.55), strict=True):
        scores = (10 + skill * grades + rng.normal(size=shape)).round(4)
        order = np.argsort(-scores)[:, :RESULTS]
        np.put_along_axis(judged, order[:, :K], True, 1)
        write(
            folder / f"{name}.run",
            query_ids.take(np.repeat(np.arange(queries), RESULTS)),
            "Q0",
            product_ids.take(np.take_along_axis(products, order, 1).ravel()),
            np.tile(np.arange(1, RESULTS + 1), queries),
            np.take_along_axis(scores, order, 1).ravel(),
            name,
        )
    rows = np.nonzero(judged)[0]
    write(folder / "labels.qrels", query_ids.take(rows), "0", product_ids.take(products[judged]), grades[judged])


def measure(tool: str, folder: Path) -> str:
    ours = ["-m", "autorel", "compare", "runs=[old.run,new.run]", "labels=labels.qrels", "output=ndcg"]
    command, start = [sys.executable, *(["-c", PEERS[tool]] if tool in PEERS else ours)], time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        return f"{tool}: failed after {seconds:.1f} s"
    if tool in PEERS:
        ndcg = json.loads(printed)
    else:
        runs = json.loads((folder / "ndcg" / "metrics.json").read_text())["runs"]
        ndcg = {name: run["ndcg"] for name, run in runs.items()}
    figures = ", ".join(f"{name} {value:.8f}" for name, value in ndcg.items())
    cpu, memory = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20
    return f"{tool}: {seconds:.1f} s, {cpu:.1f} s of CPU, {memory:.1f} GiB at most; NDCG@{K} {figures}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--queries", type=int, default=100_000)
    parser.add_argument("--tools", nargs="*", default=["autorel", *PEERS], choices=["autorel", *PEERS])
    options = parser.parse_args()
    folder = options.folder / str(options.queries)
    if not (folder / "labels.qrels").exists():
        folder.mkdir(parents=True, exist_ok=True)
        generate(folder, options.queries)
    for tool in options.tools:
        print(measure(tool, folder), flush=True)


if __name__ == "__main__":
    main()
