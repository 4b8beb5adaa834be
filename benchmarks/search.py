"""``autorel search`` on a real OpenSearch: its NDCG against ``_rank_eval``, and its speed against opensearch-py.

python benchmarks/search.py wands.parquet http://localhost:9200

The table needs the columns query, product_id, title and label. An index is made for its products, and removed.
"""

import argparse
import csv
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import pyarrow.parquet as pq
from opensearchpy import OpenSearch, helpers

import autorel
from autorel.console import format_table

GRADES = ["Irrelevant", "Partial", "Exact"]
TEMPLATE = {"query": {"match": {"title": "{{query}}"}}}
SCRIPT = """
import csv, sys
from concurrent.futures import ThreadPoolExecutor
from opensearchpy import OpenSearch

url, index, concurrency, batch, output = sys.argv[1:]
client, batch = OpenSearch(url, pool_maxsize=int(concurrency), timeout=60), int(batch)
queries = [row["query"] for row in csv.DictReader(open("queries.csv", newline=""))]

def search(texts):
    bodies = [{"query": {"match": {"title": text}}, "size": 10, "_source": ["title"]} for text in texts]
    if batch == 1:
        return [client.search(index=index, body=bodies[0])]
    lines = [line for body in bodies for line in ({}, body)]
    return client.msearch(index=index, body=lines, max_concurrent_searches=1)["responses"]

with ThreadPoolExecutor(int(concurrency)) as pool, open(output, "w", newline="") as file:
    writer = csv.writer(file)
    writer.writerow(["query", "product_id", "rank", "score", "title"])
    batches = pool.map(search, [queries[start : start + batch] for start in range(0, len(queries), batch)])
    for query, reply in zip(queries, (reply for replies in batches for reply in replies)):
        for rank, hit in enumerate(reply["hits"]["hits"], 1):
            writer.writerow([query, hit["_id"], rank, hit["_score"], hit["_source"]["title"]])
"""


def check_ndcg(client: OpenSearch, url: str, index: str, labels: str, folder: Path) -> None:
    autorel.export(labels, format="elasticsearch", index=index, grades=GRADES, output=folder / "rank_eval.json")
    theirs = client.rank_eval(index=index, body=json.loads((folder / "rank_eval.json").read_bytes()))
    run = autorel.search(labels, url=url, index=index, template=TEMPLATE).tables["run"]
    # _rank_eval's gain is 2 ** rating - 1.
    ours = autorel.compare({"run": run}, labels, grades=GRADES, gains=[0, 1, 3])["runs"]["run"]["ndcg"]
    print(f"NDCG@10: autorel {ours:.12f}, _rank_eval {theirs['metric_score']:.12f}, {len(theirs['failures'])} failures")


def write_queries(titles: list[str], count: int, path: Path) -> None:
    """Distinct queries, each of two to four words in a row from a title."""
    generator, queries = random.Random(0), {}
    while len(queries) < count:
        words = [word for word in generator.choice(titles).split() if word.isalpha()]
        if len(words) > 1:
            start = generator.randrange(len(words) - 1)
            queries[" ".join(words[start : start + generator.randint(2, 4)])] = None
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([query] for query in ["query", *queries])


def timed(command: list[str], client: OpenSearch, folder: Path) -> list[float]:
    """Seconds of wall time, of the command's CPU and of the engine's, including the start of the process."""

    def clocks() -> list[float]:
        (node,) = client.nodes.stats(metric="process")["nodes"].values()
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return [time.monotonic(), used.ru_utime + used.ru_stime, node["process"]["cpu"]["total_in_millis"] / 1000]

    time.sleep(1)  # The engine refreshes its statistics once a second.
    before = clocks()
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return [end - start for start, end in zip(before, clocks(), strict=True)]


def rankings(folder: Path) -> list[list[str]]:
    with (folder / "run.csv").open(newline="") as file:
        return [row[:4] for row in csv.reader(file)]


def race(client: OpenSearch, url: str, index: str, concurrency: int, rounds: int, folder: Path) -> None:
    ours = [sys.executable, "-m", "autorel", "search", f"url={url}", f"index={index}", "queries=queries.csv"]
    ours += [f"template={json.dumps(TEMPLATE)}", f"concurrency={concurrency}", "output=run.csv"]
    script = [sys.executable, "-c", SCRIPT, url, index, str(concurrency)]
    commands = {
        "autorel search": ours,
        "opensearch-py, search": [*script, "1", "run.csv"],
        "opensearch-py, msearch": [*script, "20", "run.csv"],
        "autorel search batch=1": [*ours, "batch=1"],
    }
    timed(commands["opensearch-py, msearch"], client, folder)  # Warms the engine up.
    expected, times = rankings(folder), {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            (folder / "run.csv").unlink()
            times[name].append(timed(command, client, folder))
            assert rankings(folder) == expected, f"{name} wrote another run."
            print(name, *(f"{seconds:.1f}" for seconds in times[name][-1]), flush=True)
    rows = [[name, *map(statistics.median, zip(*each, strict=True))] for name, each in times.items()]
    print(format_table(["median seconds", "wall", "client CPU", "engine CPU"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels")
    parser.add_argument("url")
    parser.add_argument("--queries", type=int, default=10_000)
    parser.add_argument("--concurrency", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    client, index = OpenSearch(options.url, timeout=300), f"autorel-benchmark-{uuid.uuid4().hex}"
    titles = {row["product_id"]: row["title"] for row in pq.read_table(options.labels).to_pylist()}
    client.indices.create(index=index, body={"settings": {"number_of_replicas": 0}})
    try:
        helpers.bulk(client, ({"_index": index, "_id": id, "title": title} for id, title in titles.items()))
        client.indices.refresh(index=index)
        with tempfile.TemporaryDirectory() as name:
            check_ndcg(client, options.url, index, options.labels, Path(name))
            write_queries(list(titles.values()), options.queries, Path(name, "queries.csv"))
            race(client, options.url, index, options.concurrency, options.rounds, Path(name))
    finally:
        client.indices.delete(index=index)


if __name__ == "__main__":
    main()
