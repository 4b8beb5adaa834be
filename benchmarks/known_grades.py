"""What known grades add to accuracy, and what they cost in time and memory.

    python benchmarks/known_grades.py test WORKDIR             its test queries
    python benchmarks/known_grades.py calibration WORKDIR      its calibration queries, cross-validated: choose on these
    python benchmarks/known_grades.py trained WORKDIR UNSEEN   labelled pairs of training queries that no stage learnt
    python benchmarks/known_grades.py score TABLE COLUMN       a column of raw scores with no text, cross-validated
    python benchmarks/known_grades.py speed WORKDIR            annotate with 100,000 known grades and with none

The seeds vary the fit of the update, the folds and the known grades that are drawn. They do not vary a trained stage.
Accuracy is on queries with 15 or more pairs, and its 90% interval is over queries.
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from threadpoolctl import threadpool_limits

import autorel
from autorel.console import format_table
from autorel.data.pairs import Pairs
from autorel.data.scores import Scores, with_stage
from autorel.evaluation.metrics import calibration_error
from autorel.inference.labeller import Labeller
from autorel.routing.episodes import labelled_queries
from autorel.routing.known_curve import route_draws
from autorel.routing.known_fit import fit_known_model
from autorel.stages.runtime import Runtime
from autorel.stats import clustered_interval
from autorel.store.workdir import Workdir

MIN_PAIRS = 15
FOLDS = 5
KNOWN_GRADES = 100_000
SPEED_QUERIES = 2000


def bm25(table):
    """Each pair's BM25 score, with the table's titles as the collection."""
    queries, titles = table["query"].to_pylist(), table["title"].to_pylist()
    documents = {title: title.lower().split() for title in set(titles)}
    frequency = Counter(word for words in documents.values() for word in set(words))
    mean = np.mean([len(words) for words in documents.values()])

    def score(query, words):
        counts = [(words.count(word), frequency[word]) for word in set(query.lower().split())]
        damping = 1.2 * (0.25 + 0.75 * len(words) / mean)
        return sum(np.log(1 + (len(documents) - df + 0.5) / (df + 0.5)) * tf / (tf + damping) for tf, df in counts)

    return np.round([score(query, documents[title]) for query, title in zip(queries, titles, strict=True)], 9)


def cases(query, ranker, rng, options):
    """Each case's name, the query with its grades as shown, the known pairs and the pairs to grade."""
    size, grades = query.grades.shape
    for _ in range(options.draws):
        order, wrong = rng.permutation(size), query._replace(grades=query.grades.copy())
        wrong.grades[order[0]] = np.roll(query.grades[order[0]], rng.integers(1, grades))
        for count in (1, 5):
            yield f"{count} random", query, order[:count], order[count:]
            yield f"{count} random, one wrong", wrong, order[:count], order[count:]
    top = np.lexsort((rng.random(size), -ranker[query.rows]))
    yield "the ranker's top 5", query, top[:5], top[5:]
    for part in np.array_split(rng.permutation(size), options.parts or size):
        yield "nearly all" if options.parts else "all the others", query, np.delete(np.arange(size), part), part


class Results:
    """For each case, every answer's query, confidence and correctness, with the known grades and without."""

    def __init__(self, options):
        self.options, self.parts = options, defaultdict(list)

    def add(self, policy, model, scores, ranker, seed, trained=False):
        draws, rng = defaultdict(list), np.random.default_rng(seed)
        scored = ~np.isnan(scores.probabilities[policy.rule.path[0], :, 0])
        plain, large = policy.route(scores.probabilities), np.zeros(len(scores), bool)
        for query in labelled_queries(scores, model.reference, MIN_PAIRS):
            large[query.rows] = True
            for case, shown, known, targets in cases(query, ranker, rng, self.options):
                if len(targets := targets[scored[query.rows[targets]]]):
                    draws[case].append((shown, known, targets))

        def keep(case, rows, grades, confidences):
            labels, queries = scores.labels[rows], scores.table["query"].take(rows).to_pylist()
            columns = {"right": grades == labels, "confidence": confidences, "alone": plain.grade[rows] == labels}
            self.parts[case].append(pd.DataFrame(columns).assign(query=queries, seed=seed))

        rows = np.flatnonzero(large & scored)
        keep("none", rows, plain.grade[rows], plain.confidence[rows])
        for case, each in draws.items():
            rows, routing = route_draws(policy, model, scores, each, trained)
            keep(case, rows, routing.state.grade, routing.state.confidence)

    def __str__(self):
        lines = []
        for case, parts in self.parts.items():
            rows = pd.concat(parts)
            right, groups = rows["right"].to_numpy(), pd.factorize(rows["query"])[0]
            accuracy = "{:.3f} ({:.3f} to {:.3f})".format(*clustered_interval(1.0 * right, groups))
            gain = "{:+.3f} ({:+.3f} to {:+.3f})".format(
                *clustered_interval(1.0 * right - rows["alone"].values, groups)
            )
            seeds = " ".join(f"{each:.3f}" for each in rows.groupby("seed")["right"].mean())
            error = f"{calibration_error(rows['confidence'].to_numpy(), right):.3f}"
            lines.append([case, accuracy, seeds, gain, error, groups.max() + 1])
        return format_table(["known grades", "accuracy", "by seed", "gain over none", "ECE", "queries"], lines)


def folds_of(groups, seed, count):
    return np.random.default_rng(seed).permutation(groups.max() + 1)[groups] % count


def unseen_scores(workdir, path):
    """The training queries' pairs. Only those in the file are scored, and the others have NaN."""
    labeller, keys = Labeller.load(workdir, Runtime("cpu", workdir.cache)), ["query", "title"]
    cascade, unseen = labeller.cascade, pd.read_parquet(path)
    unseen["label"] = cascade.scale.encode(list(unseen["label"].astype(str)), path)
    learnt = pd.read_parquet(workdir.labels).query("split == 'train'")
    table = pa.Table.from_pandas(pd.concat([unseen, learnt]).drop_duplicates(keys)[[*keys, "label"]].reset_index())
    pairs, rows = Pairs.stored(table, labeller.fields), np.arange(len(unseen.drop_duplicates(keys)))
    for stage, name in enumerate(cascade.names):
        probabilities = np.full((len(table), len(cascade.grades)), np.nan)
        for scored, values, _ in labeller.score(stage, rows, pairs) if stage in labeller.path else ():
            probabilities[scored] = values
        table = with_stage(table, name, probabilities)
    return Scores(table, cascade.names, len(cascade.grades))


def accuracy(options):
    workdir, results = Workdir.at(options.source), Results(options)
    policy, held_out = workdir.cascade().routing, workdir.held_out(workdir.cascade())
    calibration, trained = held_out.of_split("calibration"), options.what == "trained"
    judged = unseen_scores(workdir, options.detail) if trained else held_out.of_split(options.what)
    ranker = bm25(judged.table)
    for seed in range(options.seeds):
        if options.what != "calibration":
            results.add(policy, fit_known_model(policy, calibration, seed), judged, ranker, seed, trained)
            continue
        for held in folds_of(judged.groups, seed, options.folds) == np.arange(options.folds)[:, None]:
            rest, part = (Scores(judged.table.filter(rows), judged.stages, judged.grades) for rows in (~held, held))
            results.add(policy, fit_known_model(policy, rest, seed), part, ranker[held], seed)
    return results


def score_column(options):
    table, results = pd.read_parquet(options.source), Results(options)
    table = table[["query", "label"]].assign(**{f"{options.detail}.score": table[options.detail]})
    for seed in range(options.seeds):
        for held in folds_of(pd.factorize(table["query"])[0], seed, options.folds) == np.arange(options.folds)[:, None]:
            with tempfile.TemporaryDirectory() as folder:
                rows = table.assign(split=np.where(held, "test", "calibration"))
                autorel.cascade(scores=rows, costs=[1], workdir=folder, seed=seed, force=True)
                cascade = Workdir.at(folder).cascade()
                test = Workdir.at(folder).held_out(cascade).of_split("test")
            model = cascade.routing.known.with_reference or cascade.routing.known
            results.add(cascade.routing, model, test, table.iloc[held, -1].to_numpy(), seed)
    return results


def annotate_cost(*keys):
    """The CPU seconds and the peak megabytes of one whole command."""
    command = [sys.executable, "-m", "autorel", "annotate", "device=cpu", "workers=1", *keys]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def speed(options):
    """Real titles, shuffled over 2,000 queries that all have known grades."""
    workdir, lines = Workdir.at(options.source), []
    labels, grades = pd.read_parquet(workdir.labels), workdir.cascade().grades
    asked = [f"{query} {number}" for number, query in enumerate(np.resize(labels["query"].unique(), SPEED_QUERIES))]
    titles = labels["title"].unique()
    with tempfile.TemporaryDirectory() as folder:
        known, new = Path(folder, "known.parquet"), Path(folder, "new.parquet")
        keys = f"workdir={workdir.root}", f"input={new}", f"output={folder}/out.parquet"
        for seed in range(options.seeds):
            rng = np.random.default_rng(seed)
            pairs = pd.DataFrame({"query": rng.choice(asked, 2 * (size := KNOWN_GRADES + options.rows))})
            pairs = pairs.assign(title=rng.choice(titles, 2 * size)).drop_duplicates()[:size]
            pairs[:KNOWN_GRADES].assign(label=rng.choice(grades, KNOWN_GRADES)).to_parquet(known)
            pairs[KNOWN_GRADES:].to_parquet(new)
            plain, informed = annotate_cost(*keys), annotate_cost(*keys, f"known={known}")
            lines += [[seed, options.rows, 0, *plain, ""], [seed, options.rows, KNOWN_GRADES, *informed, ""]]
            lines[-1][-1] = f"{plain[0] / informed[0]:.2f}"
        for repeats in options.repeats:  # The same pairs again, so that the cache of scores stays the same size.
            pd.concat([pairs[KNOWN_GRADES:]] * repeats).to_parquet(new, row_group_size=options.rows)
            lines.append([seed, options.rows * repeats, KNOWN_GRADES, *annotate_cost(*keys, f"known={known}"), ""])
    return format_table(["seed", "rows", "known grades", "CPU seconds", "peak MB", "share of the speed"], lines)


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["test", "calibration", "trained", "score", "speed"])
    parser.add_argument("source")
    parser.add_argument("detail", nargs="?")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--folds", type=int, default=FOLDS)
    parser.add_argument("--draws", type=int, default=20, help="draws of known pairs for each query and seed")
    parser.add_argument("--parts", type=int, help="hide one of this many parts of a query, and not one pair")
    parser.add_argument("--rows", type=int, default=50_000, help="speed: how many pairs to label")
    parser.add_argument("--repeats", type=int, nargs="*", default=[], help="speed: also label this many copies")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    options = parse()
    logging.getLogger("autorel").setLevel(logging.ERROR)
    with threadpool_limits(1):
        print({"score": score_column, "speed": speed}.get(options.what, accuracy)(options))
