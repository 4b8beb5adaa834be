"""Searches propose rules along the front of cost against accuracy. Choosing among them is not their job."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from autorel.errors import AutorelError
from autorel.routing.crossfit import Predictions
from autorel.routing.router import VOTE, Prices, Rule, StagePath, Thresholds

GRID_CELLS = 2**21
MAX_EDGES = 1024
FRONT_POINTS = 100
PRICE_STEPS = 90
RARELY = 0.002
"""A stage that fewer pairs than this reach is left out, so that it need not be loaded."""


@dataclass(frozen=True)
class Problem:
    """``truth`` is each row's (grades,) reward for an answer: its label one-hot, or a fused belief.

    With a ``goal`` or a ``budget``, the one best rule matters; with neither, the whole front does.
    """

    views: Predictions
    truth: np.ndarray
    priced: bool
    goal: float | None = None
    budget: float | None = None
    idle: StagePath = ()
    """Stages that add nothing to the cheaper ones, so that no pair goes on to them."""

    def path_from(self, first: int) -> StagePath:
        return (first, *(stage for stage in self.views.sample.stages[first + 1 :] if stage not in self.idle))

    def reward(self, grades: np.ndarray) -> np.ndarray:
        return self.truth[np.arange(len(grades)), grades]

    def measure(self, rule: Rule) -> tuple[Rule, float, float]:
        """The rule without the stages that it hardly uses, with its cost and accuracy."""
        walk = self.views.walk(rule)
        used = tuple(stage for stage in rule.path if walk.reached(stage).mean() >= RARELY)
        if isinstance(rule, Prices) and used != rule.path:
            return self.measure(Prices(used, rule.prices))
        return rule, float(walk.cost(self.views.sample.costs).mean()), float(self.reward(walk.grade).mean())

    def front(self, costs: np.ndarray, accuracies: np.ndarray) -> np.ndarray:
        """The indices of evenly spread points that no other beats, and of the best for the goal, dearest first."""
        order = np.lexsort((-accuracies, costs))
        order = order[np.r_[True, np.diff(np.maximum.accumulate(accuracies[order])) > 0]]
        costs, accuracies = costs[order], accuracies[order]
        budgets = np.geomspace(max(costs[0], costs[-1] * 1e-6, 1e-300), max(costs[-1], 1e-300), FRONT_POINTS)
        kept = {0, len(order) - 1, *(np.searchsorted(costs, budgets, "right") - 1)}
        if self.goal is not None:
            kept.add(int(np.searchsorted(accuracies, self.goal)))
        if self.budget is not None:
            kept.add(int(np.searchsorted(costs, self.budget, "right") - 1))
        return order[sorted((index for index in kept if 0 <= index < len(order)), reverse=True)]

    def front_of(self, measured: list[tuple[Rule, float, float]]) -> list[Rule]:
        rules, costs, accuracies = zip(*measured, strict=True)
        return [rules[index] for index in self.front(np.array(costs), np.array(accuracies))]


class Search(Protocol):
    def propose(self, problem: Problem) -> list[Rule]:
        """Rules from the dearest and most accurate to the cheapest."""


@dataclass
class Fixed:
    """The user's own thresholds, one for each stage."""

    tau: list[float]

    def rule(self, stages: tuple[int, ...]) -> Thresholds:
        tau = self.tau
        if not isinstance(tau, list) or len(tau) != len(stages) or not all(_is_fraction(value) for value in tau):
            example = ",".join(["0.9"] * len(stages))
            raise AutorelError(f"thresholds=fixed needs a τ from 0 to 1 for each stage: thresholds.tau=[{example}].")
        return Thresholds(stages, tuple(map(float, tau)))


def _is_fraction(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value <= 1


class Sweep:
    """Every combination of thresholds on a grid at once, or one price of accuracy from dear to free."""

    def propose(self, problem: Problem) -> list[Rule]:
        return self._prices(problem) if problem.priced else self._thresholds(problem)

    def _prices(self, problem: Problem) -> list[Rule]:
        sample = problem.views.sample
        relative = sample.costs / max(sample.costs.max(), 1e-300)
        rates = [0, *np.geomspace(1e-4, 1 / relative[1:][relative[1:] > 0].min(initial=1), PRICE_STEPS)]
        measured = []
        for first in sample.stages:
            for rate in rates:
                measured.append(problem.measure(Prices(problem.path_from(first), tuple((rate * relative).tolist()))))
                if len(measured[-1][0].path) == 1:  # No pair goes on, and none will at a higher price.
                    break
        return problem.front_of(measured)

    def _thresholds(self, problem: Problem) -> list[Rule]:
        """A pair gains one more stage's cost and answer wherever it fails all thresholds so far: a cumulative sum."""
        stages, costs = problem.views.sample.stages, problem.views.sample.costs
        views = [problem.views.after((*stages, VOTE)[: depth + 1]) for depth in range(len(stages) + 1)]
        rewards = [problem.reward(view.grade) for view in views]
        size = int(min(MAX_EDGES, GRID_CELLS ** (1 / len(stages))))
        edges = [_edges(view.confidence, size) for view in views[:-1]]
        first_failed = [np.searchsorted(edge, view.confidence) for edge, view in zip(edges, views, strict=False)]
        accuracy, cost = np.array(rewards[0].mean()), np.array(float(costs[0]))
        for depth in range(1, len(stages) + 1):
            shape = [len(edge) for edge in edges[:depth]]
            cells = np.ravel_multi_index(first_failed[:depth], shape)
            accuracy = accuracy[..., None] + _mean_over_failed(cells, shape, rewards[depth] - rewards[depth - 1])
            if depth < len(stages):
                cost = cost[..., None] + _mean_over_failed(cells, shape, np.full(len(cells), float(costs[depth])))
        last = accuracy.argmax(-1).ravel()  # The last threshold costs nothing.
        rules: list[Rule] = []
        for cell in problem.front(cost.ravel(), accuracy.max(-1).ravel()):
            places = (*np.unravel_index(cell, cost.shape), last[cell])
            rules.append(Thresholds(stages, tuple(float(e[p]) for e, p in zip(edges, places, strict=True))))
        return rules


def _edges(confidence: np.ndarray, size: int) -> np.ndarray:
    """Thresholds that pass every pair, none, and each distinct confidence (or as many quantiles as fit)."""
    values = np.unique(confidence)
    if len(values) > size - 2:
        values = np.quantile(confidence, np.linspace(0, 1, size)[1:-1], method="lower")
    return np.unique(np.r_[-1, values, 1])


def _mean_over_failed(cells: np.ndarray, shape: list[int], values: np.ndarray) -> np.ndarray:
    totals = np.bincount(cells, values, int(np.prod(shape))).reshape(shape)
    for axis in range(len(shape)):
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
        stages = problem.views.sample.stages
        measured = []

        def suggest(trial: optuna.Trial) -> Rule:
            if problem.priced:
                first = trial.suggest_int("first", 0, stages[-1])
                prices = [trial.suggest_float(f"price{stage}", 1e-5, 1, log=True) for stage in stages[1:]]
                return Prices(problem.path_from(first), (0.0, *prices))
            # Searched as the share of pairs that fail, which is even where confidences bunch near 1.
            shares = [trial.suggest_float(f"share{stage}", 0, 1) for stage in stages]
            tau = [values[round(share * (len(values) - 1))] for share, values in zip(shares, ladders, strict=True)]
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

        ladders = [np.r_[-1, np.sort(problem.views.after(stages[: stage + 1]).confidence)] for stage in stages]
        objectives = 2 if problem.goal is None and problem.budget is None else 1
        sampler = optuna.samplers.TPESampler(seed=self.seed)
        study = optuna.create_study(directions=["minimize"] * objectives, sampler=sampler)
        for stage in stages:  # Start from each stage answering alone, and from running them all.
            dear = {f"price{later}": 1.0 for later in stages[1:]}
            shares = {f"share{other}": float(other < stage) for other in stages}
            study.enqueue_trial({"first": stage, **dear} if problem.priced else shares)
        free = {"first": 0, **{f"price{later}": 1e-5 for later in stages[1:]}}
        study.enqueue_trial(free if problem.priced else {f"share{stage}": 1.0 for stage in stages})
        study.optimize(objective, n_trials=max(self.trials, len(stages) + 1))
        return problem.front_of(measured)
