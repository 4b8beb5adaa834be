"""The paper's recipe and its ablation, tuned on the calibration rows and measured on the test rows."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from autorel.errors import AutorelError
from autorel.evaluation.metrics import calibration_error
from autorel.evaluation.results import Ablation, Interval, Point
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


def curve(policy: Policy, rules: list[Rule], test: Sample) -> list[Point]:
    """The cost and accuracy of each rule, with the policy's combiner."""
    test = test[np.arange(min(len(test.labels), CURVE_ROWS))]
    states = map(Predictions.of(test, policy.combiner).route, rules)
    return [Point(state.mean_cost(test.costs), float((state.grade == test.labels).mean())) for state in states]


def ablation(calibration: Sample, test: Sample, budget: float) -> dict[str, Ablation]:
    """The paper's router with each calibrator at one budget, paired with per-class isotonic over queries."""
    results, reference = {}, None
    for name, calibrator in ABLATION.items():
        policy = Tuner(calibration, "paper", calibrator(), Sweep()).tune(Target(cost=budget or 1.0)).policy
        # Without the exits' corrections, so that the confidence is the calibrator's own.
        state = Policy(policy.combiner, policy.rule, exits={}).route(test.probabilities)
        right = (state.grade == test.labels).astype(np.float64)
        reference = right if reference is None else reference
        results[name] = Ablation(
            accuracy=float(right.mean()),
            cost=state.mean_cost(test.costs),
            ece=calibration_error(state.confidence, right),
            difference=Interval(*clustered_interval(right - reference, test.groups)),
            p=student_mean(right - reference, test.groups).p_value,
        )
    return results
