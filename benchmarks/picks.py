"""How well review's picks spend people's time, on a work directory that was fitted on people's labels.

    python benchmarks/picks.py informative WORKDIR    grades needed to reach the accuracy of random picks
    python benchmarks/picks.py suspect WORKDIR        planted wrong labels that are found in the first tenth

`informative` uses the test queries. Choose anything with --split calibration, where `suspect` leaves out the test rows.
The seeds vary every draw and the fit of the known-grades model. They do not vary a trained stage.
"""

import argparse
import logging
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from threadpoolctl import threadpool_limits

import autorel
from autorel.console import format_table
from autorel.queues.informative import TYPICAL_KERNEL
from autorel.routing.episodes import labelled_queries
from autorel.routing.informative import OpenQuery, most_informative_across
from autorel.routing.known_curve import route_draws
from autorel.routing.known_fit import fit_known_model
from autorel.store.workdir import Workdir

BUDGETS = (100, 200, 400, 800)
STEPS = np.unique([*np.geomspace(10, 1200, 22).astype(int), *BUDGETS])
RANDOM_DRAWS = 10
ROUND = 50
HELD_BACK = 1 / 3
PLANTED = 0.05
COUNTS = ("all pairs", "held-back pairs")


class Grading:
    """People grade some of a split's pairs, and the cascade grades the rest with those as its known grades."""

    def __init__(self, policy, model, scores, rng):
        self.policy, self.model, self.scores = policy, model, scores
        self.queries, self.plain = labelled_queries(scores, None, min_pairs=1), policy.route(scores.probabilities)
        self.offered = rng.random(len(scores)) > HELD_BACK

    def answers(self, picks):
        """Each pair's grade and confidence."""
        known = np.isin(np.arange(len(self.scores)), picks)
        grade, confidence = np.where(known, self.scores.labels, self.plain.grade), self.plain.confidence.copy()
        draws = [
            (query, np.flatnonzero(known[query.rows]), np.flatnonzero(~known[query.rows]))
            for query in self.queries
            if 0 < known[query.rows].sum() < len(query.rows)
        ]
        if draws and self.model.updates:
            rows, routing = route_draws(self.policy, self.model, self.scores, draws)
            grade[rows], confidence[rows] = routing.state.grade, routing.state.confidence
        return grade, confidence

    def accuracy(self, picks):
        """Of the pairs on offer, where a picked one is right, and of those that were held back from every picker."""
        right = self.answers(picks)[0] == self.scores.labels
        return right[self.offered].mean(), right[~self.offered].mean()

    def informative(self, kernel, confidence, count, earlier=()):
        known = np.isin(np.arange(len(self.scores)), earlier)
        open_queries, rows = [], []
        for pairs, _, own in self.queries:
            left = np.flatnonzero(self.offered[own] & ~known[own])
            open_queries.append(
                OpenQuery(pairs.take(left), pairs.take(np.flatnonzero(known[own])), confidence[own[left]])
            )
            rows.append(own[left])
        return [
            *earlier,
            *(rows[query][index] for query, index in most_informative_across(kernel, open_queries, count)),
        ]

    def orders(self):
        """Each way to pick, with its rows in order."""
        kernel, confidence, count, in_rounds = self.model.kernel, self.plain.confidence, STEPS[-1], []
        for _ in range(count // ROUND):
            in_rounds = self.informative(kernel, self.answers(in_rounds)[1], ROUND, in_rounds)
        return {
            "informative": self.informative(kernel, confidence, count),
            f"in rounds of {ROUND}": in_rounds,
            "with no confidence": self.informative(TYPICAL_KERNEL, np.zeros(len(confidence)), count),
            "least confident": self.informative(None, confidence, count),
        }


def grades_needed(curve, goal):
    """The number of grades from which the accuracy stays at the goal or above it."""
    if not len(below := np.flatnonzero(curve < goal)):
        return STEPS[0]
    last = below[-1]
    return np.inf if last == len(STEPS) - 1 else np.interp(goal, curve[last : last + 2], STEPS[last : last + 2])


def informative(workdir, options):
    policy, held_out = workdir.cascade().routing, workdir.held_out(workdir.cascade())
    scores, curves, goals, starts = held_out.of_split(options.split), {}, [], []
    for seed in range(options.seeds):
        rng = np.random.default_rng(seed)
        grading = Grading(policy, fit_known_model(policy, held_out.of_split("calibration"), seed), scores, rng)
        draws = [rng.permutation(np.flatnonzero(grading.offered)) for _ in range(RANDOM_DRAWS)]
        goals.append(np.mean([[grading.accuracy(order[:count]) for count in BUDGETS] for order in draws], 0))
        starts.append(grading.accuracy([]))
        for name, order in grading.orders().items():
            curves.setdefault(name, []).append([grading.accuracy(order[:count]) for count in STEPS])
    lines = []
    for count, counted in enumerate(COUNTS):
        wanted = np.array(goals)[..., count]
        lines.append([counted, "none", f"{np.mean(starts, 0)[count]:.3f}", *[""] * (len(BUDGETS) - 1)])
        lines.append(["", "random", *(f"{goal:.3f}" for goal in wanted.mean(0))])
        for name, seeds in curves.items():
            reached, cells = np.array(seeds)[..., count], []
            for budget, goal in zip(BUDGETS, wanted.T, strict=True):
                each = " ".join(f"{needed / budget:.2f}" for needed in map(grades_needed, reached, goal))
                share = grades_needed(reached.mean(0), goal.mean()) / budget
                cells.append(f"{reached.mean(0)[budget == STEPS][0]:.3f}, {share:.2f} ({each})")
            lines.append(["", name, *cells])
    return (
        f"{len(scores):,} pairs of {scores.groups.max() + 1:,} queries. Each cell has the accuracy, and the share of "
        "the grades that reaches that of random picks (by seed).\n"
        + format_table(["accuracy on", "picks", *(f"{budget} grades" for budget in BUDGETS)], lines)
    )


def wrong_labels(labels, grades, kind, rng):
    """Another grade for each label: any other, or one in proportion to how common it is."""
    weights = np.bincount(labels, minlength=grades) if kind == "common" else np.ones(grades)
    chances = weights * (1 - np.eye(grades))[labels]
    return (rng.random((len(labels), 1)) * chances.sum(1, keepdims=True) >= chances.cumsum(1)).sum(1)


def suspect(workdir, options):
    table, grades = pq.read_table(workdir.labels), len(workdir.cascade().grades)
    table = table if options.split == "test" else table.filter(pc.not_equal(table["split"], "test"))
    labels, trained = table["label"].to_numpy(), pc.equal(table["split"], "train").to_numpy()
    pairs, lines = list(zip(table["query"].to_pylist(), table["title"].to_pylist(), strict=True)), []
    for kind in ("any", "common"):
        found = []
        for seed in range(options.seeds):
            rng = np.random.default_rng(seed)
            planted = rng.permutation(len(labels)) < PLANTED * len(labels)
            noisy = pa.array(np.where(planted, wrong_labels(labels, grades, kind, rng), labels))
            with tempfile.TemporaryDirectory() as folder:
                shutil.copy(workdir.root / "cascade.json", folder)
                shutil.copytree(workdir.root / "heldout", Path(folder, "heldout"))
                pq.write_table(
                    table.set_column(table.column_names.index("label"), "label", noisy), Workdir.at(folder).labels
                )
                output = Path(folder, "queue.parquet")
                autorel.review(pick="suspect", size=len(set(pairs)) // 10, seed=seed, workdir=folder, output=output)
                queued = {(row["query"], row["title"]) for row in pq.read_table(output).to_pylist()}
            hit = np.array([pair in queued for pair in pairs])
            found.append([hit[planted & rows].mean() for rows in (True, trained, ~trained)])
        seeds = " ".join(f"{each[0]:.3f}" for each in found)
        lines.append([kind, *(f"{share:.3f}" for share in np.mean(found, 0)), seeds])
    header = ["wrong grade", "found", "in training rows", "in held-out rows", "found, by seed"]
    return f"{planted.sum():,} of {len(labels):,} labels were made wrong.\n{format_table(header, lines)}"


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["informative", "suspect"])
    parser.add_argument("workdir")
    parser.add_argument("--split", choices=["test", "calibration"], default="test")
    parser.add_argument("--seeds", type=int, default=3)
    return parser.parse_args(arguments)


if __name__ == "__main__":
    options = parse()
    logging.getLogger("autorel").setLevel(logging.ERROR)
    with threadpool_limits(1):
        print({"informative": informative, "suspect": suspect}[options.what](Workdir.at(options.workdir), options))
