"""Choosing the policy that meets a target, from calibration rows alone.

There are three kinds of candidate: a single stage, the paper's recipe and fusion. A search proposes each kind's rules,
and cross-validation measures them. A guarantee follows Learn then Test: rules are tested in an order that does not
use the tested rows' own labels, and the first failure ends the sequence, so a sequence spends its risk only once.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from autorel.errors import AutorelError
from autorel.routing.calibrators import Calibrator, PerClassIsotonic, Platt, Uncalibrated
from autorel.routing.combiners import ALL_SUBSETS_UP_TO, Fused, Separate, stage_sets
from autorel.routing.crossfit import Fits, Predictions, Sample, remapped_fits
from autorel.routing.guarantee import Bound, lower_bound
from autorel.routing.policy import Policy, fit_exits
from autorel.routing.router import Prices, Rule, StagePath, Thresholds
from autorel.routing.search import Fixed, Problem, Search, Sweep
from autorel.routing.shortlist import shortlist
from autorel.routing.skill import Skill, measure_skill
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
    """The chosen policy, with its cross-validated accuracy and cost, and other rules for the same combiner."""

    policy: Policy
    kind: str
    accuracy: float
    cost: float
    frontier: list[Rule]
    skill: Skill
    note: str = ""


@dataclass(frozen=True)
class Candidate:
    """A rule with its cross-validated cost, and whether it is right on each calibration row."""

    kind: str
    fits: Fits
    rule: Rule
    cost: float
    right: np.ndarray
    corrects_exits: bool

    @cached_property
    def skill(self) -> Skill:
        return measure_skill(self.fits.held_out, self.rule, self.corrects_exits)


class Tuner:
    """Fits the combiners once, and then chooses a policy for any target.

    The fused router with no ``calibrator`` remaps the stages. Otherwise their grades stand, and with no ``calibrator``
    the paper's recipe takes per-class isotonic and a stage alone takes Platt scaling.
    """

    def __init__(
        self, sample: Sample, router: str, calibrator: Calibrator | None, search: Search | Fixed, seed: int = 0
    ) -> None:
        self.sample, self.router, self.search = sample, router, search
        self._proposed: dict[str, list[Rule]] = {}
        self.corrects_exits = not isinstance(calibrator, Uncalibrated)

        def separate(default: Calibrator) -> Fits:
            return Fits(sample, lambda rows: Separate.fit(rows.probabilities, rows.labels, calibrator or default))

        final = calibrator or Uncalibrated()
        remaps = router == "fused" and calibrator is None

        def fuse(rows: Sample) -> Fused:
            return Fused.fit(rows.probabilities, rows.labels, rows.groups, final, sets, seed)

        if remaps:
            single = chained = remapped_fits(sample)
        else:
            single, chained = separate(Platt()), separate(PerClassIsotonic())
        self.fits = {"single": single, "paper": chained}
        self.chain = sample.stages
        """The stages that may follow one another. Any other can only be served alone."""
        if remaps and isinstance(search, Sweep) and len(self.chain) > ALL_SUBSETS_UP_TO:
            self.chain = shortlist(single.held_out, self.best_stage)
        subsets = [tuple(self.chain[place] for place in places) for places in stage_sets(len(self.chain))]
        sets = subsets if router == "fused" else [self.chain]
        self.fits["fused"] = Fits(sample, fuse, sets if remaps else ())

    @cached_property
    def best_stage(self) -> int:
        """The stage that would be most accurate if it were served alone, by cross-validation."""
        alone = self.fits["single"].held_out
        grades = np.array([alone.after((stage,)).grade for stage in self.sample.stages])
        return self.sample.most_accurate(grades == self.sample.labels)

    def tune(self, target: Target) -> Tuned:
        with threadpool_limits(1):  # The matrices are too small to share.
            if isinstance(self.search, Fixed):
                return self._tuned(self._candidate(self.router, self.search.rule(self.sample.stages)))
            if target.cost is not None:
                return self._most_accurate(target, target.cost)
            return self._cheapest(target)

    def rules(self, kind: str, target: Target | None = None) -> list[Rule]:
        """One kind's rules, the most promising first: along the whole front, or with the best for a target."""
        sample = self.sample
        assert not isinstance(self.search, Fixed)
        point_estimate = target is not None and target.risk is None
        # A guarantee must not order rules by the labels that test them, so it takes the fusion's distribution instead.
        by_labels = kind != "fused" and (point_estimate or target is None)
        truth = np.eye(sample.probabilities.shape[2])[sample.labels] if by_labels else self._fused_distribution
        priced = kind == "fused"
        useless = self._useless_stages if priced else ()
        problem = Problem(self.fits[kind].held_out, truth, priced, useless=useless, shortlist=self.chain)
        if kind == "single":
            alone = [problem.measure(Thresholds.alone(stage)) for stage in sample.stages]
            return [measured.rule for measured in sorted(alone, key=lambda measured: -measured.accuracy)]
        if target is not None and point_estimate:
            goal = target.accuracy
            if target.drop is not None:
                goal = float(problem.reward(self._best_stage_grades).mean()) - target.drop
            problem = replace(problem, goal=goal, budget=target.cost)
        self._proposed[kind] = self.search.propose(problem)
        return list(self._proposed[kind])

    def _kinds(self, target: Target) -> dict[str, float]:
        scarce = target.risk is not None and effective_groups(self.sample.groups) < QUERIES_TO_SHARE_RISK
        return {"paper": 1.0} if self.router == "paper" or scarce else RISK_SHARES

    @cached_property
    def _useless_stages(self) -> StagePath:
        """Stages whose gain in cross-validated log-likelihood is under one standard error."""
        sample, predictions = self.sample, self.fits["fused"].held_out
        likelihoods = [predictions.log_likelihoods(self.chain[: place + 1]) for place in range(len(self.chain))]
        gains = [clustered_mean(after - before, sample.groups) for before, after in pairwise(likelihoods)]
        return tuple(stage for stage, (gain, error) in zip(self.chain[1:], gains, strict=True) if gain <= error)

    @cached_property
    def _fused_distribution(self) -> np.ndarray:
        return self.fits["fused"].held_out.distribution(self.chain)

    def _candidate(self, kind: str, rule: Rule) -> Candidate:
        fits = self.fits[kind]
        state = fits.held_out.route(rule)
        cost = state.mean_cost(self.sample.costs)
        # A stage alone is calibrated on the very pairs that it answers. Correcting it again only fits noise.
        corrects_exits = self.corrects_exits and kind != "single"
        return Candidate(kind, fits, rule, cost, state.grade == self.sample.labels, corrects_exits)

    def _tuned(self, chosen: Candidate, note: str = "") -> Tuned:
        fits = chosen.fits
        exits = fit_exits(fits.held_out.route(chosen.rule), self.sample.labels) if chosen.corrects_exits else {}
        policy = Policy(fits.combiner, chosen.rule, exits)
        others = [] if chosen.kind == "single" else self._proposed.get(chosen.kind, [])
        frontier = others[:: max(1, len(others) // FRONTIER_POINTS)]
        accuracy, cost = float(chosen.right.mean()), fits.served.cost(chosen.rule)
        return Tuned(policy, chosen.kind, accuracy, cost, frontier, chosen.skill, note)

    @property
    def _best_stage_grades(self) -> np.ndarray:
        return self.fits["single"].held_out.after((self.best_stage,)).grade

    @cached_property
    def _best_stage(self) -> Candidate:
        return self._candidate("single", Thresholds.alone(self.best_stage))

    def _bound(self, candidate: Candidate, target: Target, share: float) -> Bound:
        """A lower bound on the accuracy, or for ``max_drop`` on the lead over the best stage."""
        values = candidate.right if target.drop is None else 1.0 * candidate.right - self._best_stage.right
        return lower_bound(values, self.sample.groups, target.risk and target.risk * share)

    def _test(self, kind: str, rules: list[Rule], target: Target, share: float) -> tuple[list[Candidate], list[Bound]]:
        """The candidates that meet the target, and the bounds of the others. A guarantee stops at a failure."""
        passed, failed = [], []
        for rule in rules:
            candidate = self._candidate(kind, rule)
            bound = self._bound(candidate, target, share)
            if bound.low >= target.goal - ROUNDING or (target.drop is not None and rule == self._best_stage.rule):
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
                limit = self._best_stage.cost * SAME_COST
                rules = [rule for rule in rules if self.fits[kind].held_out.cost(rule) <= limit]
            candidates, bounds = self._test(kind, rules, target, share)
            passed += candidates
            failed += bounds
        if target.drop is None and not passed:
            raise AutorelError(_refusal(target, max(failed, key=lambda bound: bound.low)))
        if target.drop is not None and (self.router == "fused" or not passed):
            passed.append(self._best_stage)  # The best stage has no drop against itself.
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
        for rule in self._proposed[kind]:
            candidate = self._candidate(kind, rule)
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
        """The simplest kind whose best rule within the budget is within a standard error of the most accurate."""
        best = []
        for kind in self._kinds(target):
            served = self.fits[kind].served
            rules = self.rules(kind, target)
            rules += _using_whole_budget(served, rules, budget)
            within = [self._candidate(kind, rule) for rule in rules if served.cost(rule) <= budget * (1 + ROUNDING)]
            if within:
                # A fusion's accuracy rises smoothly with cost, so take the dearest: the labels would only add noise.
                smooth = kind == "fused"
                best.append(max(within, key=lambda c: (c.cost if smooth else c.right.sum(), -c.cost)))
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
