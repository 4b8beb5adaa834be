"""The router against the paper's recipe. Figures from `simulated` and `guarantee` come from a simulation.

python benchmarks/routing.py simulated            cost at the large stage's accuracy, with ucci-router beside it
python benchmarks/routing.py real DATA/*.parquet  the same on real score tables
python benchmarks/routing.py default DATA/*.parquet    the default cascade's accuracy, kappa and calibration
python benchmarks/routing.py guarantee            how often a target is missed or refused; --tables for real data
python benchmarks/routing.py intervals DATA/*.parquet  how often a 90% interval holds the truth
python benchmarks/routing.py skill DATA/*.parquet      which stages show skill, and how often shuffled labels do
python benchmarks/routing.py time                 `autorel cascade` from the shell
"""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from simulate_scores import simulate

from autorel.console import format_table
from autorel.data.scores import Scores, read_score_table
from autorel.errors import AutorelError
from autorel.evaluation.metrics import calibration_error, quality
from autorel.routing.crossfit import Predictions, Sample
from autorel.routing.router import Thresholds
from autorel.routing.search import Sweep
from autorel.routing.skill import measure_skill
from autorel.routing.target import Target
from autorel.routing.tuning import Tuner
from autorel.stats import clustered_interval, student_mean

STAGES, COSTS = ["small", "medium", "large"], np.array([5.0, 50, 200])
REAL_COSTS, TRUTH_CHUNK = np.array([1.0, 3, 20]), 25_000


def sample(scores, split, costs):
    rows = scores.of_split(split) if split else scores
    return Sample(rows.probabilities, rows.labels, rows.groups, costs)


def simulation(calibration_rows, test_rows, noise, seed):
    scores = Scores(simulate(calibration_rows + test_rows, calibration_rows, noise, seed), STAGES, 5)
    return [sample(scores, split, COSTS) for split in ("calibration", "test")]


def measure(policy, test):
    state = policy.route(test.probabilities)
    return (state.grade == test.labels).astype(float), state.cost(test.costs), state.confidence


def ratio_interval(top, bottom, groups):
    """``top.sum() / bottom.sum()``, both positive, with a 90% interval that is symmetric in the ratio's logarithm."""
    ratio = top.sum() / bottom.sum()
    factor = np.exp(student_mean(top / top.mean() - bottom / bottom.mean(), groups).margin(0.05))
    return ratio, ratio / factor, ratio * factor


def cost_to_reach(points, accuracy):
    """Along a front of (cost, accuracy) points measured on the test rows; NaN if it never gets there."""
    costs, accuracies = np.array(sorted(points)).T
    return float(np.interp(accuracy, np.maximum.accumulate(accuracies), costs, right=np.nan))


def front(tuner, kind, test):
    predictions = Predictions.of(test, tuner.fits[kind].combiner)
    states = map(predictions.route, tuner.rules(kind))
    return [(state.cost(test.costs).mean(), (state.grade == test.labels).mean()) for state in states]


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
    print(format_table([*header, "cost given paper/1.6", "its accuracy", "its ECE"], rows))


def real(arguments):
    rows = []
    for path in arguments.tables:
        calibration, test = (sample(read_score_table(path).scores, s, REAL_COSTS) for s in ("calibration", "test"))
        tuners = [Tuner(calibration, router, None, Sweep()) for router in ("fused", "paper")]
        for confidences in ((0.9, 0.9), (None, None), (0.9, None)):
            tuned = [tuner.tune(Target(confidence=each)) for tuner, each in zip(tuners, confidences, strict=True)]
            (right, cost, confidence), (paper_right, paper_cost, _) = (measure(each.policy, test) for each in tuned)
            gain = "{:+.1f} ({:+.1f} to {:+.1f})".format(*clustered_interval(100 * (right - paper_right), test.groups))
            ratio = "{:.2f} ({:.2f} to {:.2f})".format(*ratio_interval(paper_cost, cost, test.groups))
            figures = [right.mean(), paper_right.mean(), gain, cost.mean(), paper_cost.mean(), ratio]
            rows.append([Path(path).stem, confidences, tuned[0].kind, *figures, calibration_error(confidence, right)])
    header = ["table", "confidence (ours, paper)", "kind", "accuracy", "paper's", "gain in points", "cost", "paper's"]
    print(format_table([*header, "paper's cost / ours", "ECE"], rows))


def default(arguments):
    rows = []
    for path in arguments.tables:
        calibration, test = (population(path, split) for split in ("calibration", "test"))
        tuned = Tuner(calibration, "fused", None, Sweep()).tune(Target())
        state = tuned.policy.route(test.probabilities)
        figures = quality(test.labels, state.grade, state.confidence, state.mean_cost(test.costs))
        rows.append([path, tuned.kind, figures.accuracy, figures.kappa, figures.ece, figures.cost])
    print(format_table(["table", "kind", "accuracy", "kappa", "ECE", "cost"], rows))


def population(path, split=None):
    scores = read_score_table(path).scores
    return sample(scores, split, REAL_COSTS[: len(scores.stages)])


def query_sampler(groups, seed=0):
    """A function that draws whole queries with replacement, and gives their rows and new query numbers."""
    rng, order, sizes = np.random.default_rng(seed), np.argsort(groups, kind="stable"), np.bincount(groups)
    starts, present = sizes.cumsum() - sizes, np.flatnonzero(sizes)

    def draw(queries):
        taken = rng.choice(present, queries)
        numbers = np.repeat(np.arange(queries), sizes[taken])
        within = np.arange(len(numbers)) - (sizes[taken].cumsum() - sizes[taken])[numbers]
        return order[starts[taken][numbers] + within], numbers

    return draw


def true_figures(policy, world, target):
    """A policy's accuracy and cost on the world's rows, of which it routes only enough to tell if it misses.

    Only its lead over its first stage is sampled. That stage's own accuracy is taken from the whole world.
    """
    first, leads, costs = policy.rule.path[0], [], []
    alone = world.right[first].mean()
    for start in range(0, len(world.labels), TRUTH_CHUNK):
        rows = slice(start, start + TRUTH_CHUNK)
        right, cost, _ = measure(policy, world[rows])
        leads.append(right - world.right[first, rows])
        costs.append(cost.mean())
        lead = np.concatenate(leads)
        if abs(alone + lead.mean() - target) > 3 * lead.std() / np.sqrt(len(lead)):
            break
    return alone + lead.mean(), np.mean(costs)


def stratified_samples(world, queries, draws):
    """Calibration samples with their weights, in order from the luckiest, where misses are most likely.

    Drawing is cheap and tuning is not. So 50 times as many are drawn, sorted by the first stage's accuracy, and
    taken at set ranks, more densely among the lucky. The weights undo that preference.
    """
    draw = query_sampler(world.groups, queries)
    pool = sorted((draw(queries) for _ in range(50 * draws)), key=lambda drawn: -world.right[0, drawn[0]].mean())
    for position in (np.arange(draws) + 0.5) / draws:
        rows, groups = pool[int(position**2 * len(pool))]
        yield replace(world[rows], groups=groups), 2 * position


def simulated_world():
    parts = [simulation(10, 250_000, 0.5, 900_000 + part)[1] for part in range(8)]
    labels = np.concatenate([part.labels for part in parts])
    probabilities = np.concatenate([part.probabilities for part in parts], axis=1)
    return Sample(probabilities, labels, np.arange(len(labels)) // 10, COSTS)


def guarantee_rates(world, queries, draws, targets):
    """For each target: the share of samples that miss it, its standard error, the share refused and the mean cost."""
    accuracies, weights, outcomes = world.right.mean(1), [], {target: [] for target in targets}
    for calibration, weight in stratified_samples(world, queries, draws):
        tuner = Tuner(calibration, "fused", None, Sweep())
        weights.append(weight)
        for target, results in outcomes.items():
            goal = target.accuracy or accuracies[tuner.best_stage] - target.drop
            try:
                accuracy, cost = true_figures(tuner.tune(target).policy, world, goal)
                results.append((accuracy < goal, False, cost))
            except AutorelError:
                results.append((False, True, 0))
    for target, results in outcomes.items():
        missed, refused, cost = np.array(results).T * weights
        error = np.sqrt((np.diff(missed) ** 2).sum() / 2) / draws  # Neighbouring ranks stand in for repeats.
        yield target, missed.mean(), error, refused.mean(), cost.mean() / max(1 - refused.mean(), 1e-9)


def guarantee(arguments):
    """Calibration samples are drawn from a world whose rows give the truth: two million simulated, or a real table."""
    worlds = {Path(path).stem: population(path) for path in arguments.tables} or {"simulated": simulated_world()}
    rows = []
    for (name, world), queries in product(worlds.items(), arguments.queries):
        # A target that the cheapest stage just misses is the hardest to keep.
        level = round(float(world.right[0].mean()) + 0.002, 3) if arguments.tables else 0.87
        targets = [Target(accuracy=level), Target(accuracy=level, confidence=None), Target()]
        rows += [[name, queries, *rates] for rates in guarantee_rates(world, queries, arguments.draws, targets)]
    print(format_table(["world", "queries", "target", "missed", "its standard error", "refused", "mean cost"], rows))


def interval_coverage(world, queries, draws):
    """The share of samples whose 90% interval holds the world's figure, for each kind of figure in a report."""
    confidence = world.probabilities[0].max(1)
    passed_on = confidence < np.median(confidence)
    cascade, cost = np.where(passed_on, world.right[1], world.right[0]), 1 + 3.0 * passed_on
    means = {"accuracy": world.right[1], "stage's lead": 1.0 * world.right[1] - world.right[0]}
    means["cascade's lead"] = 1.0 * cascade - world.right[1]
    truths = np.array([*(values.mean() for values in means.values()), cost.mean() / 3])
    draw, held = query_sampler(world.groups), []
    for _ in range(draws):
        rows, groups = draw(queries)
        estimates = [clustered_interval(values[rows], groups) for values in means.values()]
        _, low, high = np.array([*estimates, ratio_interval(cost[rows], np.full(len(rows), 3.0), groups)]).T
        held.append((low <= truths) & (truths <= high))
    return dict(zip([*means, "cost ratio"], np.mean(held, axis=0).tolist(), strict=True))


def intervals(arguments):
    rows = []
    for path in arguments.tables:
        world = population(path)
        world = world[np.bincount(world.groups)[world.groups] <= (arguments.most_pairs or np.inf)]
        for queries in arguments.queries:
            coverage = interval_coverage(world, queries, arguments.draws)
            rows.append([Path(path).stem, queries, *coverage.values()])
    print(format_table(["table", "queries", *coverage], rows))


def skill(arguments):
    rows, rng = [], np.random.default_rng(0)
    for path in arguments.tables:
        table = population(path, "calibration")
        for stage, name in enumerate(read_score_table(path).scores.stages):
            alone = Sample(table.probabilities[[stage]], table.labels, table.groups, np.ones(1))
            shuffled = [replace(alone, labels=rng.permutation(alone.labels)) for _ in range(arguments.draws)]
            own, *others = (
                measure_skill(Tuner(each, "fused", None, Sweep()).fits["single"].held_out, Thresholds.alone(0), False)
                for each in (alone, *shuffled)
            )
            figures = [own.log_loss, own.margin, own.shares_log_loss, own.is_clear]
            rows.append([Path(path).stem, name, *figures, sum(each.is_clear for each in others)])
    print(
        format_table(
            ["table", "stage", "log loss", "margin", "shares", "passes", f"shuffled, of {arguments.draws}"], rows
        )
    )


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
                rows.append(
                    [size, search, time.perf_counter() - began, said.split("cross-validated: ")[1].split(" Always")[0]]
                )
    print(format_table(["rows", "thresholds", "seconds", "result"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (command := commands.add_parser("simulated")).set_defaults(run=simulated)
    command.add_argument("--noise", type=float, nargs="+", default=[0.2, 0.4, 0.45, 0.5, 0.55, 0.7])
    command.add_argument("--seeds", type=int, nargs="+", default=[101, 102])
    (command := commands.add_parser("real")).set_defaults(run=real)
    command.add_argument("tables", nargs="+")
    (command := commands.add_parser("default")).set_defaults(run=default)
    command.add_argument("tables", nargs="+")
    (command := commands.add_parser("guarantee")).set_defaults(run=guarantee)
    command.add_argument("--queries", type=int, nargs="+", default=[100, 500])
    command.add_argument("--draws", type=int, default=60)
    command.add_argument("--tables", nargs="+", default=[])
    (command := commands.add_parser("intervals")).set_defaults(run=intervals)
    command.add_argument("tables", nargs="+")
    command.add_argument("--queries", type=int, nargs="+", default=[5, 10, 30, 100, 500])
    command.add_argument("--draws", type=int, default=1000)
    command.add_argument("--most-pairs", type=int, help="leave out larger queries")
    (command := commands.add_parser("skill")).set_defaults(run=skill)
    command.add_argument("tables", nargs="+")
    command.add_argument("--draws", type=int, default=100)
    (command := commands.add_parser("time")).set_defaults(run=timing)
    command.add_argument("--rows", type=int, nargs="+", default=[50_000, 500_000])
    command.add_argument("--searches", nargs="+", default=["sweep"])
    parsed = parser.parse_args()
    parsed.run(parsed)
