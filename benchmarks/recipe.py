"""What the default recipe and distillation gain on real labels. Runs are kept in FOLDER, and reused.

python benchmarks/recipe.py default DATA/esci_us.parquet FOLDER    the default against plain fine-tuning
python benchmarks/recipe.py distil DATA/esci_us.parquet FOLDER     minilm2 with and without a teacher
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from routing import ratio_interval

from autorel.console import format_table, say
from autorel.data.scores import Scores
from autorel.evaluation.metrics import quality
from autorel.routing.crossfit import Sample
from autorel.routing.search import Sweep
from autorel.routing.target import Target
from autorel.routing.tuning import Tuner
from autorel.stats import clustered_interval
from autorel.store.workdir import Workdir

SPREAD = "{:+.1f} ({:+.1f} to {:+.1f})"


def train(arguments, seed, name, *keys):
    workdir = Workdir(arguments.folder / f"seed{seed}")
    if name not in workdir.stage_names():
        shared = [f"data.path={arguments.data}", f"workdir={workdir.root}", f"seed={seed}", f"stage.name={name}"]
        subprocess.run([sys.executable, "-m", "autorel", "train", *shared, *keys, *arguments.keys], check=True)
    stage = workdir.stage(name)
    return Scores(pq.read_table(stage.scores), [name], len(stage.scale)), stage.info.training_seconds


def compare(runs):
    """Means over seeds, and the second kind's gain over the first, paired by query."""
    rows, rights = [], []
    for name, seeds in runs.items():
        tests = [scores.of_split("test") for scores, _ in seeds]
        grades = [test.probabilities[0].argmax(1) for test in tests]
        figures = [quality(t.labels, g, t.probabilities[0].max(1), cost=0) for t, g in zip(tests, grades, strict=True)]
        rights.append(np.mean([each == tests[0].labels for each in grades], axis=0))
        means = [np.mean([getattr(each, key) for each in figures]) for key in ("accuracy", "macro_f1", "kappa")]
        each_seed = " ".join(f"{each.accuracy:.3f}" for each in figures)
        rows.append([name, *means, each_seed, np.mean([seconds for _, seconds in seeds])])
    print(format_table(["", "accuracy", "macro-F1", "kappa", "by seed", "training seconds"], rows))
    say("Gain in points: " + SPREAD.format(*clustered_interval(100 * (rights[1] - rights[0]), tests[0].groups)))


def default(arguments, pool):
    kinds = {"plain": ["experiment=plain"], "default": []}
    runs = {
        name: [pool.submit(train, arguments, s, name, *keys) for s in arguments.seeds] for name, keys in kinds.items()
    }
    compare({name: [future.result() for future in futures] for name, futures in runs.items()})


def distil(arguments, pool):
    """The unlabelled pairs are what a search engine would return: each training query's nearest titles by TF-IDF."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    rows = pq.read_table(arguments.data).filter(pc.field("split") == "train")
    queries, titles = (np.unique(rows[key].to_pylist()) for key in ("query", "title"))
    words = TfidfVectorizer().fit(titles)
    nearest = np.argsort(-(words.transform(queries) @ words.transform(titles).T).toarray())[:, :20]
    arguments.folder.mkdir(exist_ok=True)
    unlabelled = arguments.folder / "unlabelled.parquet"
    pq.write_table(pa.table({"query": queries.repeat(20), "title": titles[nearest.ravel()]}), unlabelled)

    def taught(seed):
        teacher = train(arguments, seed, "default")
        return teacher, train(arguments, seed, "taught", "stage=minilm2", "teacher=default", f"unlabelled={unlabelled}")

    lessons = [pool.submit(taught, seed) for seed in arguments.seeds]
    alone = list(pool.map(lambda seed: train(arguments, seed, "alone", "stage=minilm2"), arguments.seeds))
    teachers, students = zip(*(lesson.result() for lesson in lessons), strict=True)
    compare({"minilm2": alone, "minilm2, taught": students})

    outcomes = []
    for runs in (alone, students):
        walks = []
        for (student, _), (teacher, _) in zip(runs, teachers, strict=True):
            parts = [[scores.of_split(split) for scores in (student, teacher)] for split in ("calibration", "test")]
            (held, _), (test, _) = parts
            tuning, testing = (np.vstack([each.probabilities for each in part]) for part in parts)
            tuner = Tuner(Sample(tuning, held.labels, held.groups, np.array([1.0, 3])), "fused", None, Sweep())
            walk = tuner.tune(Target(max_drop=0, confidence=None)).policy.route(testing)
            walks.append((walk.grade == test.labels, walk.cost(np.array([1.0, 3]))))
        outcomes.append(np.mean(walks, axis=0))
    (right, cost), (taught_right, taught_cost) = outcomes
    say(f"Cascades tuned to the teacher's accuracy, costs [1,3]: {right.mean():.3f} at {cost.mean():.2f} untaught,")
    say(f"{taught_right.mean():.3f} at {taught_cost.mean():.2f} taught.")
    say("Accuracy change in points: " + SPREAD.format(*clustered_interval(100 * (taught_right - right), test.groups)))
    say("Cost ratio: {:.2f} ({:.2f} to {:.2f})".format(*ratio_interval(taught_cost, cost, test.groups)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["default", "distil"])
    parser.add_argument("data")
    parser.add_argument("folder", type=Path)
    parser.add_argument("keys", nargs="*", help="further keys for autorel train")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parsed = parser.parse_args()
    with ThreadPoolExecutor(parsed.jobs) as executor:
        {"default": default, "distil": distil}[parsed.study](parsed, executor)
