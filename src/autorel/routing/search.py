"""Searches propose rules along the Pareto front of cost against accuracy. ``tuning`` chooses among them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from autorel.errors import AutorelError
from autorel.routing.crossfit import Predictions
from autorel.routing.router import VOTE, Prices, Rule, StagePath, Thresholds

GRID_CELLS = 2**21
MAX_THRESHOLDS = 1024
FRONT_POINTS = 100
PRICE_STEPS = 90
MIN_REACH = 0.002
"""A stage that fewer pairs than this reach is left out, so that it need not be loaded."""


class Measured(NamedTuple):
    rule: Rule
    cost: float
    accuracy: float


@dataclass(frozen=True)
class Problem:
    """What to search. ``truth``, of shape (rows, grades), is the chance that each grade is a row's label.

    ``priced`` asks for ``Prices``, not ``Thresholds``. An accuracy ``goal`` or a cost ``budget`` focuses the search.
    """

    predictions: Predictions
    truth: np.ndarray
    priced: bool
    goal: float | None = None
    budget: float | None = None
    useless: StagePath = ()
    """Stages that add nothing to the cheaper ones, so that no pair goes on to them."""
    shortlist: StagePath = ()
    """The stages that a sweep may chain, if not all."""

    @property
    def stages(self) -> StagePath:
        return self.shortlist or self.predictions.sample.stages

    def path_from(self, first: int) -> StagePath:
        return (first, *(stage for stage in self.stages if stage > first and stage not in self.useless))

    def reward(self, grades: np.ndarray) -> np.ndarray:
        """The chance that each row's grade is right."""
        return self.truth[np.arange(len(grades)), grades]

    def measure(self, rule: Rule) -> Measured:
        """A rule's cost and accuracy. A priced rule first loses the stages that it hardly uses."""
        state = self.predictions.route(rule)
        used = tuple(stage for stage in rule.path if state.reached(stage).mean() >= MIN_REACH)
        if isinstance(rule, Prices) and used != rule.path:
            return self.measure(Prices(used, rule.prices))
        return Measured(rule, state.mean_cost(self.predictions.sample.costs), float(self.reward(state.grade).mean()))

    def front(self, costs: np.ndarray, accuracies: np.ndarray) -> np.ndarray:
        """Indices of Pareto-optimal points, dearest first: an even spread, plus the best for the goal or budget."""
        order = np.lexsort((-accuracies, costs))
        order = order[np.r_[True, np.diff(np.maximum.accumulate(accuracies[order])) > 0]]  # Better than all cheaper.
        costs, accuracies = costs[order], accuracies[order]
        budgets = np.geomspace(max(costs[0], costs[-1] * 1e-6, 1e-300), max(costs[-1], 1e-300), FRONT_POINTS)
        kept = {0, len(order) - 1, *(np.searchsorted(costs, budgets, "right") - 1)}
        if self.goal is not None:
            kept.add(int(np.searchsorted(accuracies, self.goal)))
        if self.budget is not None:
            kept.add(int(np.searchsorted(costs, self.budget, "right") - 1))
        return order[sorted((index for index in kept if 0 <= index < len(order)), reverse=True)]

    def front_of(self, measured: list[Measured]) -> list[Rule]:
        rules, costs, accuracies = zip(*measured, strict=True)
        return [rules[index] for index in self.front(np.array(costs), np.array(accuracies))]


@dataclass
class Fixed:
    """The user's own thresholds, one for each stage."""

    tau: list[float]

    def rule(self, stages: tuple[int, ...]) -> Thresholds:
        if len(self.tau) != len(stages):
            example = ",".join(["0.9"] * len(stages))
            raise AutorelError(
                f"thresholds=fixed needs a τ for each stage: give thresholds.tau=[{example}], or thresholds=sweep."
            )
        return Thresholds(stages, tuple(map(float, self.tau)))


class Sweep:
    """An exhaustive search on a grid."""

    def propose(self, problem: Problem) -> list[Rule]:
        return _sweep_prices(problem) if problem.priced else _sweep_thresholds(problem)


def _sweep_prices(problem: Problem) -> list[Rule]:
    """From each first stage, sweep the Lagrange multiplier that trades accuracy for cost."""
    sample = problem.predictions.sample
    costs = sample.costs / max(sample.costs.max(), 1e-300)
    cheapest_later = costs[1:][costs[1:] > 0].min(initial=1)
    multipliers = [0, *np.geomspace(1e-4, 1 / cheapest_later, PRICE_STEPS)]
    measured = []
    for first in problem.stages:
        for multiplier in multipliers:
            measured.append(problem.measure(Prices(problem.path_from(first), tuple((multiplier * costs).tolist()))))
            if len(measured[-1].rule.path) == 1:  # No pair goes on, and none will at a higher price.
                break
    return problem.front_of(measured)


def _sweep_thresholds(problem: Problem) -> list[Rule]:
    """Measure every combination of thresholds at once, in arrays with one axis for each stage's threshold.

    Start from the first stage alone. The pairs that a stage passes on add the next stage's cost, and swap their
    answer for the next one. Each round of the loop adds both changes, and the axis of that stage's threshold.
    """
    stages, costs = range(len(problem.stages)), problem.predictions.sample.costs[list(problem.stages)]
    steps = (*problem.stages, VOTE)
    predictions = [problem.predictions.after(steps[: step + 1]) for step in range(len(steps))]
    rewards = [problem.reward(prediction.grade) for prediction in predictions]
    size = int(min(MAX_THRESHOLDS, GRID_CELLS ** (1 / len(stages))))
    grids = [_grid(predictions[stage].confidence, size) for stage in stages]
    # For each stage and pair, the index of the lowest threshold at which the stage passes the pair on.
    passed_from = [np.searchsorted(grids[stage], predictions[stage].confidence) for stage in stages]

    accuracy, cost = np.array(rewards[0].mean()), np.array(float(costs[0]))
    for stage in stages:
        shape = [len(grid) for grid in grids[: stage + 1]]
        cells = np.ravel_multi_index(passed_from[: stage + 1], shape)
        accuracy = accuracy[..., None] + _mean_if_passed_on(cells, shape, rewards[stage + 1] - rewards[stage])
        if stage != stages[-1]:
            cost = cost[..., None] + _mean_if_passed_on(cells, shape, np.full(len(cells), float(costs[stage + 1])))

    best_last = accuracy.argmax(-1).ravel()  # The vote is free, so the last threshold is simply the most accurate.
    rules: list[Rule] = []
    for cell in problem.front(cost.ravel(), accuracy.max(-1).ravel()):
        indices = [*map(int, np.unravel_index(cell, cost.shape)), int(best_last[cell])]
        rules.append(Thresholds(problem.stages, tuple(float(grids[stage][indices[stage]]) for stage in stages)))
    return rules


def _grid(confidence: np.ndarray, size: int) -> np.ndarray:
    """The thresholds to try: -1 (always answer), 1 (never), and each confidence, or as many quantiles as fit."""
    values = np.unique(confidence)
    if len(values) > size - 2:
        values = np.quantile(confidence, np.linspace(0, 1, size)[1:-1], method="lower")
    return np.unique(np.r_[-1, values, 1])


def _mean_if_passed_on(cells: np.ndarray, shape: list[int], values: np.ndarray) -> np.ndarray:
    """For each combination of thresholds, the mean of ``values``, with 0 for the pairs that have already stopped."""
    totals = np.bincount(cells, values, int(np.prod(shape))).reshape(shape)
    for axis in range(len(shape)):  # A pair that one threshold passes on is passed on by all higher ones.
        totals = totals.cumsum(axis)
    return totals / len(cells)


@dataclass
class Optuna:
    """A Bayesian search over each stage's threshold or price. ``history_`` has each trial's result."""

    trials: int = 300
    seed: int = 0
    history_: list[dict[str, Any]] = field(default_factory=list)

    def propose(self, problem: Problem) -> list[Rule]:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        stages = problem.predictions.sample.stages
        measured = []

        def suggest(trial: optuna.Trial) -> Rule:
            if problem.priced:
                first = trial.suggest_int("first", 0, stages[-1])
                prices = [trial.suggest_float(f"price{stage}", 1e-5, 1, log=True) for stage in stages[1:]]
                return Prices(problem.path_from(first), (0.0, *prices))
            # Confidences bunch near 1, so search over the share of pairs passed on, and look up its threshold.
            shares = [trial.suggest_float(f"share{stage}", 0, 1) for stage in stages]
            tau = [values[round(share * (len(values) - 1))] for share, values in zip(shares, ranked, strict=True)]
            return Thresholds(stages, tuple(map(float, tau)))

        def objective(trial: optuna.Trial) -> float | tuple[float, float]:
            measured.append(problem.measure(suggest(trial)))
            _, cost, accuracy = measured[-1]
            self.history_.append({"router": "fused" if problem.priced else "paper", "cost": cost, "accuracy": accuracy})
            if problem.goal is not None:
                trial.set_constraint("accuracy", problem.goal - accuracy)
                return cost
            if problem.budget is not None:
                trial.set_constraint("cost", cost - problem.budget)
                return -accuracy
            return cost, -accuracy

        ranked = [np.r_[-1, np.sort(problem.predictions.after(stages[: stage + 1]).confidence)] for stage in stages]
        objectives = 2 if problem.goal is None and problem.budget is None else 1
        sampler = optuna.samplers.TPESampler(seed=self.seed)
        study = optuna.create_study(directions=["minimize"] * objectives, sampler=sampler)
        for parameters in _starting_points(stages, problem.priced):
            study.enqueue_trial(parameters)
        study.optimize(objective, n_trials=max(self.trials, len(stages) + 1))
        return problem.front_of(measured)


def _starting_points(stages: StagePath, priced: bool) -> list[dict[str, float]]:
    """Optuna's first trials: each stage answering alone, and then all of them running."""
    if priced:
        dear, free = ({f"price{later}": price for later in stages[1:]} for price in (1.0, 1e-5))
        return [*({"first": stage, **dear} for stage in stages), {"first": 0, **free}]
    return [{f"share{stage}": float(stage < last) for stage in stages} for last in range(len(stages) + 1)]


Search = Sweep | Optuna
"""``propose`` gives rules from the dearest and most accurate to the cheapest."""
