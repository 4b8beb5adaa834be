"""The paper's recipe and its ablation, tuned on the calibration rows and measured on the test rows."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from autorel.errors import AutorelError
from autorel.evaluation.metrics import calibration_error
from autorel.routing import calibrators
from autorel.routing.crossfit import Predictions, Sample
from autorel.routing.policy import Policy
from autorel.routing.router import Rule
from autorel.routing.search import Sweep
from autorel.routing.target import Target
from autorel.routing.tuning import Tuned, Tuner
from autorel.stats import clustered_interval, student_mean

ABLATION = {
    "per_class_isotonic": calibrators.PerClassIsotonic,
    "isotonic": calibrators.Isotonic,
    "temperature": calibrators.Temperature,
    "platt": calibrators.Platt,
    "none": calibrators.Uncalibrated,
}
CURVE_ROWS = 50_000


def paper_recipe(calibration: Sample, target: Target | None) -> Tuned:
    """The paper's router at the same target, as a point estimate; its most accurate setting if that is out of reach."""
    tuner = Tuner(calibration, "paper", None, Sweep())
    with suppress(AutorelError):
        if (tuned := tuner.tune(replace(target or Target(), confidence=None))).kind == "paper":
            return tuned
    return tuner.tune(Target(cost=float(calibration.costs.sum()) or 1.0))


def curve(policy: Policy, rules: list[Rule], test: Sample) -> list[dict[str, float]]:
    test = test[np.arange(min(len(test.labels), CURVE_ROWS))]
    views = Predictions.of(test, policy.judge)
    walks = map(views.walk, rules)
    return [
        {"cost": float(w.cost(test.costs).mean()), "accuracy": float((w.grade == test.labels).mean())} for w in walks
    ]


def ablation(calibration: Sample, test: Sample, budget: float) -> dict[str, dict[str, Any]]:
    """The paper's router with each calibrator at one budget, paired with per-class isotonic over queries."""
    results: dict[str, dict[str, Any]] = {}
    reference = None
    for name, calibrator in ABLATION.items():
        policy = Tuner(calibration, "paper", calibrator(), Sweep()).tune(Target(cost=budget or 1.0)).policy
        walk = Policy(policy.judge, policy.rule).route(test.probabilities)  # Each calibrator's own confidence.
        right = (walk.grade == test.labels).astype(np.float64)
        reference = right if reference is None else reference
        results[name] = {
            "accuracy": float(right.mean()),
            "cost": float(walk.cost(test.costs).mean()),
            "ece": calibration_error(walk.confidence, right),
            "difference": clustered_interval(right - reference, test.groups)._asdict(),
            "p": student_mean(right - reference, test.groups).p_value,
        }
    return results
