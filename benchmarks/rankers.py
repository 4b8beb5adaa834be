"""Do a cascade's labels order real rankers as people's do, and how much do they narrow an interval?

    python benchmarks/rankers.py DATA/esci_us.parquet WORKDIR FOLDER [--gains 0 0.01 0.1 1] [--human 30]

The data needs query_id, query, product_id, title, label and split. Each ranker reorders the judged products of
the test queries that have at least ten. FOLDER receives the runs and both comparisons.
"""

import argparse
import contextlib
import io
import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from scipy.stats import kendalltau
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer

from autorel.cli.commands import run_command
from autorel.comparison.intervals import mean_interval, prediction_powered
from autorel.console import format_table, say
from autorel.settings.values import parse_arguments

MIN_PRODUCTS, DRAWS, LEVEL = 10, 200, 0.9


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def rankers(queries: list[str], titles: list[str]) -> dict[str, np.ndarray]:
    """A score for each pair from rankers that have learnt from no label."""
    corpus = sorted(set(titles))

    def dot(left, right) -> np.ndarray:
        return np.asarray(left.multiply(right).sum(1)).ravel()

    def cosine(**options: object) -> np.ndarray:
        vectors = TfidfVectorizer(**options).fit(corpus)
        return dot(vectors.transform(queries), vectors.transform(titles))

    def bm25(analyser, k1: float, b: float) -> np.ndarray:
        counter = CountVectorizer(analyzer=analyser)
        everything = counter.fit_transform(corpus)
        holding = everything.getnnz(0)
        counts = counter.transform(titles).astype(float)
        lengths = np.asarray(counts.sum(1)).ravel() * len(corpus) / everything.sum()
        counts.data *= (k1 + 1) / (counts.data + k1 * np.repeat(1 - b + b * lengths, counts.getnnz(1)))
        idf = np.log(1 + (len(corpus) - holding + 0.5) / (holding + 0.5))
        return dot((counter.transform(queries) > 0).multiply(idf), counts)

    pairs = [(words(query), words(title)) for query, title in zip(queries, titles, strict=True)]
    lengths = np.array([len(title) for title in titles], float)
    return {
        "bm25": bm25(words, 1.2, 0.75),
        "bm25_no_length_norm": bm25(words, 1.2, 0),
        "bm25_prefixes": bm25(lambda text: [word[:4] for word in words(text)], 0.9, 0.4),
        "tfidf": cosine(analyzer=words),
        "character_ngrams": cosine(analyzer="char_wb", ngram_range=(3, 5)),
        "word_overlap": np.array([len({*query} & {*title}) for query, title in pairs], float),
        "first_word": np.array([bool({*query[:1]} & {*title}) for query, title in pairs], float),
        "last_word": np.array([bool({*query[-1:]} & {*title}) for query, title in pairs], float),
        "shortest_title": -lengths,
        "longest_title": lengths,
    }


def per_query(folder: Path, runs: list[Path], *keys: str) -> dict[str, np.ndarray]:
    with contextlib.redirect_stdout(io.StringIO()):
        run_command("compare", parse_arguments([f"runs=[{','.join(map(str, runs))}]", f"output={folder}", *keys]))
    table = pq.read_table(folder / "queries.parquet").sort_by("query_id")
    return {run.stem: table.filter(pc.equal(table["run"], run.stem))["ndcg"].to_numpy() for run in runs}


def narrowing(figures: list[tuple[np.ndarray, np.ndarray]], sample: int) -> list[float]:
    """Over random samples of human queries: both intervals' mean width, their ratio, and the corrected coverage."""
    rng, rows = np.random.default_rng(0), []
    for human, model in figures:
        for _ in range(DRAWS):
            judged, others = np.split(rng.permutation(len(human)), [sample])
            corrected, alone, _ = prediction_powered(human[judged], model[judged], model[others], LEVEL)
            covered = corrected.low <= human.mean() <= corrected.high
            rows.append([corrected.high - corrected.low, alone.high - alone.low, covered])
    corrected, alone, covered = np.mean(rows, 0).tolist()
    return [corrected, alone, corrected / alone, covered]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "workdir", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--gains", nargs="+")
    parser.add_argument("--human", type=int, default=30)
    options = parser.parse_args()
    folder, keys = options.folder, [f"workdir={options.workdir}"]
    keys += [f"gains=[{','.join(options.gains)}]"] if options.gains else []

    table = pq.read_table(options.data, filters=[("split", "=", "test")])
    _, owners, sizes = np.unique(table["query_id"].to_numpy(), return_inverse=True, return_counts=True)
    table = table.filter(sizes[owners] >= MIN_PRODUCTS).select(["query_id", "query", "product_id", "title", "label"])
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, folder / "people.parquet")
    runs = []
    for name, scores in rankers(table["query"].to_pylist(), table["title"].to_pylist()).items():
        runs.append(folder / f"{name}.parquet")
        pq.write_table(table.drop_columns("label").append_column("score", pa.array(scores)), runs[-1])
    human = per_query(folder / "people", runs, f"labels={folder / 'people.parquet'}", *keys)
    model = per_query(folder / "cascade", runs, f"depth={sizes.max()}", *keys)

    names = sorted(human, key=lambda name: -human[name].mean())
    means = [[float(labels[name].mean()) for name in names] for labels in (human, model)]
    say(f"{len(human[names[0]]):,} queries, {len(table):,} pairs")
    print(format_table(["ranker", "people", "cascade"], list(zip(names, *means, strict=True))))
    say(f"Kendall's tau: {kendalltau(*means).statistic:.3f}")
    leads = [(human[a] - human[b], model[a] - model[b]) for a, b in combinations(names, 2)]
    clear = [by_model.mean() > 0 for by_people, by_model in leads if mean_interval(by_people, LEVEL).low > 0]
    say(f"People's labels separate {len(clear)} of {len(leads)} pairs of rankers; the cascade agrees on {sum(clear)}.")
    figures = {"NDCG": [(human[name], model[name]) for name in names], "difference": leads}
    print(
        format_table(
            [f"{options.human} human queries", "corrected width", "people alone", "ratio", "coverage"],
            [[name, *narrowing(pairs, options.human)] for name, pairs in figures.items()],
        )
    )


if __name__ == "__main__":
    main()
