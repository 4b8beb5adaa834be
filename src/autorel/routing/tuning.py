"""Choosing the policy that meets a target, from calibration rows alone.

A guarantee follows Learn then Test: rules are tested in an order that does not use the tested rows' own labels, and the
first failure ends the sequence, so a sequence spends its risk only once.
"""

from functools import cached_property

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from autorel.errors import AutorelError
from autorel.routing.candidates import Candidate, Candidates
from autorel.routing.combiners import Remapped
from autorel.routing.crossfit import Predictions
from autorel.routing.guarantee import Bound, lower_bound
from autorel.routing.policy import Policy, fit_corrections
from autorel.routing.router import Prices, Rule, Thresholds
from autorel.routing.search import Fixed
from autorel.routing.skill import Skill
from autorel.routing.target import Target
from autorel.stats import ROUNDING, clustered_mean, effective_groups

RISK_SHARES = {"single": 0.1, "paper": 0.1, "fused": 0.8}
"""The kinds of candidate from the simplest on, with the share of a guarantee's risk that each may spend."""
QUERIES_TO_SHARE_RISK = 250
"""With fewer effective queries the kinds cannot be told apart, and sharing the risk would only weaken each test."""
SAME_COST = 1.03
"""Costs within this ratio count as equal, and the simpler kind wins."""
FRONTIER_POINTS = 30


class Tuned(msgspec.Struct):
    """The chosen policy, with its cross-validated accuracy and cost, and other rules for the same combiner.

    ``alone`` is how each stage would answer by itself, if stages are remapped, and ``best_stage`` is the best alone.
    """

    policy: Policy
    kind: str
    accuracy: float
    cost: float
    frontier: list[Rule]
    skill: Skill
    alone: Remapped | None
    best_stage: int
    note: str = ""


class Tuner(Candidates):
    """Chooses among the candidates. One tuner serves any number of targets, and fits its combiners only once."""

    def tune(self, target: Target) -> Tuned:
        with threadpool_limits(1):  # The matrices are too small to share.
            if isinstance(self.search, Fixed):
                return self._tuned(self.candidate(self.router, self.search.rule(self.sample.stages)))
            if target.cost is not None:
                return self._most_accurate(target, target.cost)
            return self._cheapest(target)

    def _kinds(self, target: Target) -> dict[str, float]:
        """The kinds to try, each with its share of the risk."""
        scarce = target.risk is not None and effective_groups(self.sample.groups) < QUERIES_TO_SHARE_RISK
        return {"paper": 1.0} if self.router == "paper" or scarce else RISK_SHARES

    def _tuned(self, chosen: Candidate, note: str = "") -> Tuned:
        fits = chosen.fits
        corrections = fit_corrections(fits.held_out.route(chosen.rule), self.sample.labels) if chosen.corrects else {}
        policy = Policy(fits.combiner, chosen.rule, corrections)
        others = [] if chosen.kind == "single" else self.proposed.get(chosen.kind, [])
        frontier = others[:: max(1, len(others) // FRONTIER_POINTS)]
        accuracy, cost = float(chosen.right.mean()), fits.served.cost(chosen.rule)
        alone = single if isinstance(single := self.fits["single"].combiner, Remapped) else None
        return Tuned(policy, chosen.kind, accuracy, cost, frontier, chosen.skill, alone, self.best_stage, note)

    @cached_property
    def _best_alone(self) -> Candidate:
        return self.candidate("single", Thresholds.alone(self.best_stage))

    def _bound(self, candidate: Candidate, target: Target, share: float) -> Bound:
        """A lower bound on the accuracy, or for ``max_drop`` on the lead over the best stage."""
        values = candidate.right if target.drop is None else 1.0 * candidate.right - self._best_alone.right
        return lower_bound(values, self.sample.groups, target.risk and target.risk * share)

    def _test(self, kind: str, rules: list[Rule], target: Target, share: float) -> tuple[list[Candidate], list[Bound]]:
        """The candidates that meet the target, and the bounds of the others. A guarantee stops at a failure."""
        passed, failed = [], []
        for rule in rules:
            candidate = self.candidate(kind, rule)
            bound = self._bound(candidate, target, share)
            if bound.low >= target.goal - ROUNDING or (target.drop is not None and rule == self._best_alone.rule):
                passed.append(candidate)
                continue
            failed.append(bound)
            if target.risk is not None:
                break
        return passed, failed

    def _cheapest(self, target: Target) -> Tuned:
        """The cheapest candidate that meets an accuracy target."""
        passed, failed = [], []
        for kind, share in self._kinds(target).items():
            rules = self.rules(kind, target)
            if target.drop is not None and self.router == "fused":
                # A rule dearer than the best stage is never chosen, and its failure would end the sequence.
                limit = self._best_alone.cost * SAME_COST
                rules = [rule for rule in rules if self.fits[kind].held_out.cost(rule) <= limit]
            candidates, bounds = self._test(kind, rules, target, share)
            passed += candidates
            failed += bounds
        if target.drop is None and not passed:
            raise AutorelError(_refusal(target, max(failed, key=lambda bound: bound.low)))
        if target.drop is not None and (self.router == "fused" or not passed):
            passed.append(self._best_alone)  # The best stage has no drop against itself.
        chosen = _simplest_of_cheapest(passed)
        if self.router == "fused":
            chosen = _simplest_of_cheapest(passed + self._stages_as_cheap(chosen, target))
            if not chosen.skill.is_clear:  # It would be refused, so prefer a dearer stage that has skill.
                stages, _ = self._test("single", self.rules("single", target), target, 1.0)
                chosen = min((c for c in stages if c.skill.is_clear), key=lambda c: c.cost, default=chosen)
        return self._tuned(chosen, self._more_queries_note(chosen, target))

    def _stages_as_cheap(self, chosen: Candidate, target: Target) -> list[Candidate]:
        """The stages that cost no more than ``chosen`` and meet the target alone, as they would in a line-up of one.

        They continue the sequence that ``chosen`` passed, so each is tested at the whole risk.
        """
        limit = max(chosen.cost, chosen.fits.served.cost(chosen.rule)) * SAME_COST
        rules = [rule for rule in self.rules("single", target) if self.sample.costs[rule.path[0]] <= limit]
        return self._test("single", rules, target, 1.0)[0]

    def _more_queries_note(self, chosen: Candidate, target: Target) -> str:
        """If only a single stage can be certified, say how many more queries would certify a cheaper cascade."""
        if target.risk is None or chosen.kind != "single":
            return ""
        kind, share = [*self._kinds(target).items()][-1]  # The kind with most of the risk.
        options = []
        for rule in self.proposed[kind]:
            candidate = self.candidate(kind, rule)
            more = self._bound(candidate, target, share).more_queries(target.goal)
            if more and candidate.cost < chosen.cost * 0.8:
                options.append((more, candidate.cost))
        if not options:
            return ""
        more, cost = min(options)
        return (
            f"A cascade that costs {1 - cost / chosen.cost:.0%} less meets the target on these rows, but cannot be "
            f"certified. That would take about {more:,} more labelled calibration queries; "
            "target.confidence=null accepts the estimate."
        )

    def _most_accurate(self, target: Target, budget: float) -> Tuned:
        """Take each kind's best rule for the budget, and of those the simplest within a standard error of the best."""
        best = []
        for kind in self._kinds(target):
            served = self.fits[kind].served
            rules = self.rules(kind, target)
            rules += _using_whole_budget(served, rules, budget)
            within = [self.candidate(kind, rule) for rule in rules if served.cost(rule) <= budget * (1 + ROUNDING)]
            if within:
                # A fusion's accuracy rises smoothly with cost, so take the dearest: the labels would only add noise.
                best.append(max(within, key=lambda c: (c.cost if c.kind == "fused" else c.right.sum(), -c.cost)))
        if not best:
            least = self.sample.costs.min() if self.router == "fused" else self.sample.costs[0]
            raise AutorelError(f"target.cost={budget:g} is out of reach. The lowest possible cost is {least:.4g}.")
        top = max(best, key=lambda candidate: candidate.right.sum())
        for candidate in best:
            shortfall, error = clustered_mean(1.0 * top.right - candidate.right, self.sample.groups)
            if shortfall <= error and (candidate.skill.is_clear or not top.skill.is_clear):
                return self._tuned(candidate)
        return self._tuned(top)


def _simplest_of_cheapest(candidates: list[Candidate]) -> Candidate:
    limit, kinds = min(candidate.cost for candidate in candidates) * SAME_COST, list(RISK_SHARES)
    return min((c for c in candidates if c.cost <= limit), key=lambda c: (kinds.index(c.kind), c.cost))


def _using_whole_budget(predictions: Predictions, rules: list[Rule], budget: float) -> list[Rule]:
    """The cheapest priced rule over the budget, if there is one, with its prices raised by bisection until it fits."""
    priced = [rule for rule in rules if isinstance(rule, Prices) and predictions.sample.costs[rule.path[0]] <= budget]
    rule = next((rule for rule in reversed(priced) if predictions.cost(rule) > budget), None)
    if rule is None:
        return []

    def raised(power: float) -> Prices:
        return Prices(rule.path, tuple(max(price, 1e-9) * 2**power for price in rule.prices))

    low, high = 0.0, 32.0
    for _ in range(14):
        middle = (low + high) / 2
        low, high = (low, middle) if predictions.cost(raised(middle)) <= budget else (middle, high)
    return [raised(high)]


def _refusal(target: Target, best: Bound) -> str:
    goal, reachable = target.goal, max(np.floor(best.low * 1000) / 1000, 0)
    if target.risk is None:
        return f"target.accuracy={goal:g} is out of reach. The best possible is target.accuracy={reachable:g}."
    more = best.more_queries(goal)
    outlook = (
        f"About {more:,} more labelled calibration queries should certify it, or set target.confidence=null."
        if more
        else "More calibration queries would not help: the target needs better stages."
    )
    return (
        f"target.accuracy={goal:g} cannot be certified with {target.confidence:.0%} confidence on {best.queries:,} "
        f"queries. The highest that can is target.accuracy={reachable:g}, where the estimate is {best.mean:.3f}. "
        + outlook
    )
