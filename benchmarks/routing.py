"""The router against the paper's recipe. Figures from `simulated` and `guarantee` come from a simulation.

python benchmarks/routing.py simulated            cost at the large stage's accuracy, with ucci-router beside it
python benchmarks/routing.py real DATA/*.parquet  the same on real score tables
python benchmarks/routing.py guarantee            how often a target is missed or refused
python benchmarks/routing.py time                 `autorel cascade` from the shell
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from simulate_scores import simulate

from autorel.console import show_table
from autorel.data.scores import Scores, read_scores
from autorel.errors import AutorelError
from autorel.report.metrics import calibration_error
from autorel.routing.crossfit import Sample, Views
from autorel.routing.search import Sweep
from autorel.routing.target import Target
from autorel.routing.tuning import Tuner
from autorel.stats import resampled_mean, resampled_ratio

STAGES, COSTS = ["small", "medium", "large"], np.array([5.0, 50, 200])


def sample(scores, split, costs):
    rows = scores.of_split(split)
    return Sample(rows.probabilities, rows.labels, rows.groups, costs)


def simulation(calibration_rows, test_rows, noise, seed):
    scores = Scores(simulate(calibration_rows + test_rows, calibration_rows, noise, seed), STAGES, 5)
    return [sample(scores, split, COSTS) for split in ("calibration", "test")]


def measure(policy, test):
    walk = policy.route(test.probabilities)
    return (walk.grade == test.labels).astype(float), walk.cost(test.costs), walk.confidence


def cost_to_reach(points, accuracy):
    """Along a front of (cost, accuracy) points measured on the test rows; NaN if it never gets there."""
    costs, accuracies = np.array(sorted(points)).T
    return float(np.interp(accuracy, np.maximum.accumulate(accuracies), costs, right=np.nan))


def front(tuner, kind, test):
    views = Views.of(test, tuner.families[kind].judge)
    walks = map(views.walk, tuner.rules(kind))
    return [(walk.cost(test.costs).mean(), (walk.grade == test.labels).mean()) for walk in walks]


def ucci_front(calibration, test):
    """ucci-router on the small and the large stage."""
    from ucci import UCCIRouter

    router = UCCIRouter(COSTS[0], COSTS[2], cost_model="sequential")
    router.calibrate(1 - calibration.probabilities[0].max(1), 1.0 - calibration.right[0])
    doubt, points = 1 - test.probabilities[0].max(1), []
    for router.theta in np.linspace(0, 1, 101):
        up = router.escalate(doubt)
        points.append((COSTS[0] + COSTS[2] * up.mean(), np.where(up, test.right[2], test.right[0]).mean()))
    return points


def simulated(arguments):
    rows = []
    for noise in arguments.noise:
        for seed in arguments.seeds:
            calibration, test = simulation(50_000, 200_000, noise, seed)
            large = test.right[2].mean()
            paper = cost_to_reach(front(Tuner(calibration, "paper", None, Sweep()), "paper", test), large)
            tuner = Tuner(calibration, "fused", None, Sweep())
            right, cost, confidence = measure(tuner.tune(Target(cost=paper / 1.6)).policy, test)
            fused, ucci = (
                cost_to_reach(p, large) for p in (front(tuner, "fused", test), ucci_front(calibration, test))
            )
            error = calibration_error(confidence, right)
            rows.append([noise, seed, large, ucci, paper, fused, paper / fused, cost.mean(), right.mean(), error])
    header = ["noise", "seed", "large", "ucci cost", "paper cost", "fused cost", "ratio"]
    show_table([*header, "cost given paper/1.6", "its accuracy", "its ECE"], rows)


def real(arguments):
    rows = []
    for path in arguments.tables:
        calibration, test = (
            sample(read_scores(path, "utf-8"), s, np.array([1.0, 3, 20])) for s in ("calibration", "test")
        )
        tuners = [Tuner(calibration, router, None, Sweep()) for router in ("fused", "paper")]
        for confidences in ((0.9, 0.9), (None, None), (0.9, None)):
            tuned = [tuner.tune(Target(confidence=each)) for tuner, each in zip(tuners, confidences, strict=True)]
            (right, cost, confidence), (paper_right, paper_cost, _) = (measure(each.policy, test) for each in tuned)
            gain = "{:+.1f} ({:+.1f} to {:+.1f})".format(*resampled_mean(100 * (right - paper_right), test.groups))
            ratio = "{:.2f} ({:.2f} to {:.2f})".format(*resampled_ratio(paper_cost, cost, test.groups))
            figures = [right.mean(), paper_right.mean(), gain, cost.mean(), paper_cost.mean(), ratio]
            rows.append([Path(path).stem, confidences, tuned[0].kind, *figures, calibration_error(confidence, right)])
    header = ["table", "confidence (ours, paper)", "kind", "accuracy", "paper's", "gain in points", "cost", "paper's"]
    show_table([*header, "paper's cost / ours", "ECE"], rows)


def guarantee(arguments):
    _, world = simulation(10, 100_000, 0.5, 999_999)
    rows = []
    for size in arguments.rows:
        outcomes = {0.9: [], None: []}
        for draw in range(arguments.draws):
            tuner = Tuner(simulation(size, 10, 0.5, 10_000 + draw)[0], "fused", None, Sweep())
            for confidence, results in outcomes.items():
                try:
                    right, cost, _ = measure(tuner.tune(Target(accuracy=0.87, confidence=confidence)).policy, world)
                    results.append((right.mean(), cost.mean()))
                except AutorelError:
                    results.append((np.nan, np.nan))
        for confidence, results in outcomes.items():
            accuracy, cost = np.array(results).T
            counts = [int((accuracy < 0.87).sum()), int(np.isnan(accuracy).sum())]
            rows.append([size, confidence, arguments.draws, *counts, np.nanmean(accuracy), np.nanmean(cost)])
    show_table(["rows", "confidence", "draws", "missed", "refused", "mean accuracy", "mean cost"], rows)


def timing(arguments):
    rows = []
    for size in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            pq.write_table(simulate(size + 1000, size, 0.5, 0), f"{folder}/scores.parquet")
            keys = [f"scores={folder}/scores.parquet", "costs=[5,50,200]", f"workdir={folder}/work"]
            for search in arguments.searches:
                began = time.perf_counter()
                command = [sys.executable, "-m", "autorel", "cascade", *keys, f"thresholds={search}"]
                said = subprocess.run(command, check=True, capture_output=True, text=True).stdout
                rows.append([size, search, time.perf_counter() - began, said.split("cross-validated: ")[1].strip()])
    show_table(["rows", "thresholds", "seconds", "result"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (command := commands.add_parser("simulated")).set_defaults(run=simulated)
    command.add_argument("--noise", type=float, nargs="+", default=[0.2, 0.4, 0.45, 0.5, 0.55, 0.7])
    command.add_argument("--seeds", type=int, nargs="+", default=[101, 102])
    (command := commands.add_parser("real")).set_defaults(run=real)
    command.add_argument("tables", nargs="+")
    (command := commands.add_parser("guarantee")).set_defaults(run=guarantee)
    command.add_argument("--rows", type=int, nargs="+", default=[1000, 5000, 50_000])
    command.add_argument("--draws", type=int, default=200)
    (command := commands.add_parser("time")).set_defaults(run=timing)
    command.add_argument("--rows", type=int, nargs="+", default=[50_000, 500_000])
    command.add_argument("--searches", nargs="+", default=["sweep"])
    parsed = parser.parse_args()
    parsed.run(parsed)
