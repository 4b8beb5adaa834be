"""Tokens and accuracy of a prompted model on WANDS, with one product in each prompt and with several.

python benchmarks/prompt_tokens.py wands.parquet http://127.0.0.1:8080/v1
"""

import argparse

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from autorel.console import format_table
from autorel.data.grades import Scale
from autorel.data.pairs import Pairs
from autorel.pipeline.presets import preset
from autorel.scoring.prompted.budget import Budget
from autorel.scoring.prompted.remote import RemotePromptScorer
from autorel.stages.prompted import PromptedStage

SCALE = Scale(("Irrelevant", "Partial", "Exact"))


def sample(path: str, queries: int, products: int) -> tuple[Pairs, np.ndarray]:
    """Random products of random queries, and people's grades."""
    table, rng = pq.read_table(path, columns=["query", "title", "label"]), np.random.default_rng(0)
    counts = pc.value_counts(table["query"]).to_pylist()
    rows = []
    for query in rng.choice(sorted(each["values"] for each in counts if each["counts"] >= products), queries, False):
        own = table.filter(pc.field("query") == str(query))
        rows += own.take(rng.choice(len(own), products, False)).to_pylist()
    pairs = Pairs([row["query"] for row in rows], [row["title"] for row in rows])
    return pairs, np.array([SCALE.names.index(row["label"]) for row in rows])


def measure(stage: PromptedStage, pairs: Pairs, labels: np.ndarray) -> list[str]:
    scorer, bills = RemotePromptScorer(stage, stage.prompt(SCALE), None, Budget(0)), []
    ask = scorer.server.ask

    def counted(*arguments):
        reply = ask(*arguments)
        bills.append(reply.tokens())
        return reply

    scorer.server.ask = counted
    found = scorer.score(pairs)
    graded = ~np.isnan(found).any(1)
    read, written, cached, _ = np.sum(bills, 0) / len(pairs)
    counts = [stage.products_per_prompt, len(bills), graded.sum(), (graded & (found.argmax(1) == labels)).sum()]
    return [*map(str, counts), *(f"{tokens:.1f}" for tokens in (read, cached, written))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("url", help="A server that is free to use.")
    parser.add_argument("--queries", type=int, default=5)
    parser.add_argument("--products", type=int, default=8)
    options = parser.parse_args()
    pairs, labels = sample(options.data, options.queries, options.products)
    settings = preset("stage", "prompted", "prompted")
    del settings["_target_"]
    settings |= {"url": options.url, "price_input": 0, "price_output": 0, "concurrency": 1, "timeout": 600}
    sizes = (1, options.products)
    lines = [measure(PromptedStage(**settings | {"products_per_prompt": size}), pairs, labels) for size in sizes]
    print(f"{len(pairs)} pairs, of which the commonest grade has {np.bincount(labels).max()}. Tokens are for a pair.")
    print(format_table(["products", "requests", "graded", "right", "input", "of which cached", "output"], lines))


if __name__ == "__main__":
    main()
