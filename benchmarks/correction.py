"""A fusion with its correction network and without: python benchmarks/correction.py [SCORE_TABLE …]

Both are fitted on the calibration rows and measured on the test rows. With no table, the scores are simulated.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
from routing import cost_to_reach, population, simulation
from threadpoolctl import threadpool_limits

from autorel.console import format_table
from autorel.routing import combiners
from autorel.routing.calibrators import Uncalibrated
from autorel.routing.crossfit import Predictions
from autorel.routing.logistic import log, softmax
from autorel.routing.network import Network, fit_network
from autorel.routing.search import Problem, Sweep
from autorel.stats import clustered_interval


def no_correction(features, offsets, targets, link, *rest):
    if link is softmax:
        return Network(np.zeros((features.shape[1] + 1, 1)), np.zeros((2, targets.shape[1])))
    return fit_network(features, offsets, targets, link, *rest)


def measure(calibration, test, fit):
    """Each row's log loss and correctness with all stages fused, and the cost of matching the best stage."""
    rows = calibration.probabilities, calibration.labels, calibration.groups
    with patch.object(combiners, "fit_network", fit):
        fused = combiners.Fused.fit(*rows, Uncalibrated(), combiners.stage_sets(len(test.stages)), 0)
    predictions = Predictions.of(test, fused)
    distribution = predictions.distribution(test.stages)
    problem = Problem(predictions, np.eye(distribution.shape[1])[test.labels], priced=True)
    front = [problem.measure(rule)[1:] for rule in Sweep().propose(problem)]
    loss = -log(distribution[np.arange(len(test.labels)), test.labels])
    return loss, 1.0 * (distribution.argmax(1) == test.labels), cost_to_reach(front, test.right.mean(1).max())


def cases(paths):
    for path in paths:
        yield Path(path).name, population(path, "calibration"), population(path, "test")
    for rows, seed in [] if paths else [(50_000, 201), (50_000, 202), (5_000, 201), (5_000, 202)]:
        yield f"simulated, seed {seed}", *simulation(rows, 100_000, 0.5, seed)


if __name__ == "__main__":
    table = []
    with threadpool_limits(1):
        for name, calibration, test in cases(sys.argv[1:]):
            own, plain = (measure(calibration, test, fit) for fit in (fit_network, no_correction))
            changes = [clustered_interval(own[figure] - plain[figure], test.groups) for figure in (0, 1)]
            shown = ["{:+.4f} ({:+.4f} to {:+.4f})".format(*change) for change in changes]
            table.append([name, len(calibration.labels), *shown, own[2], plain[2]])
    print(format_table(["scores", "calibration rows", "log loss", "accuracy", "cost with", "cost without"], table))
