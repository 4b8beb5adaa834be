"""The policies that tuning chooses among, each measured by cross-validation on the calibration rows.

There are three kinds: a single stage, the paper's recipe and fusion. A search proposes each kind's rules.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from autorel.routing.calibrators import Calibrator, PerClassIsotonic, Platt, Uncalibrated
from autorel.routing.combiners import ALL_SUBSETS_UP_TO, Fused, Separate, stage_sets
from autorel.routing.crossfit import Fits, Sample, remapped_fits
from autorel.routing.router import Rule, StagePath, Thresholds
from autorel.routing.search import Fixed, Problem, Search, Sweep
from autorel.routing.shortlist import shortlist
from autorel.routing.skill import Skill, measure_skill
from autorel.routing.target import Target
from autorel.stats import clustered_mean


@dataclass(frozen=True)
class Candidate:
    """A rule with its cross-validated cost, and whether it is ``right`` on each calibration row.

    ``corrects`` is true if its policy is to have `Policy.exits`.
    """

    kind: str
    fits: Fits
    rule: Rule
    cost: float
    right: np.ndarray
    corrects: bool

    @cached_property
    def skill(self) -> Skill:
        return measure_skill(self.fits.held_out, self.rule, self.corrects)


class Candidates:
    """Each kind's combiner in ``fits``, fitted once, and its `rules`.

    The fused router with no ``calibrator`` remaps the stages. Otherwise they keep their own grades, and the default
    calibrator is per-class isotonic for the paper's recipe and Platt scaling for a stage alone.
    """

    def __init__(
        self, sample: Sample, router: str, calibrator: Calibrator | None, search: Search | Fixed, seed: int = 0
    ) -> None:
        self.sample, self.router, self.search = sample, router, search
        self.proposed: dict[str, list[Rule]] = {}
        """Each kind's rules from its latest search."""
        self.corrects = not isinstance(calibrator, Uncalibrated)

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
        subsets = [tuple(self.chain[index] for index in indices) for indices in stage_sets(len(self.chain))]
        sets = subsets if router == "fused" else [self.chain]
        self.fits["fused"] = Fits(sample, fuse, sets if remaps else ())

    @cached_property
    def best_stage(self) -> int:
        """The stage that would be most accurate if it were served alone, by cross-validation."""
        alone = self.fits["single"].held_out
        grades = np.array([alone.after((stage,)).grade for stage in self.sample.stages])
        return self.sample.most_accurate(grades == self.sample.labels)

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
                best_grades = self.fits["single"].held_out.after((self.best_stage,)).grade
                goal = float(problem.reward(best_grades).mean()) - target.drop
            problem = replace(problem, goal=goal, budget=target.cost)
        self.proposed[kind] = self.search.propose(problem)
        return list(self.proposed[kind])

    @cached_property
    def _useless_stages(self) -> StagePath:
        """Stages whose gain in cross-validated log-likelihood is under one standard error."""
        sample, predictions = self.sample, self.fits["fused"].held_out
        likelihoods = [predictions.log_likelihoods(self.chain[: index + 1]) for index in range(len(self.chain))]
        gains = [clustered_mean(after - before, sample.groups) for before, after in pairwise(likelihoods)]
        return tuple(stage for stage, (gain, error) in zip(self.chain[1:], gains, strict=True) if gain <= error)

    @cached_property
    def _fused_distribution(self) -> np.ndarray:
        return self.fits["fused"].held_out.distribution(self.chain)

    def candidate(self, kind: str, rule: Rule) -> Candidate:
        fits = self.fits[kind]
        state = fits.held_out.route(rule)
        cost = state.mean_cost(self.sample.costs)
        # A stage alone is calibrated on the very pairs that it answers. Correcting it again only fits noise.
        corrects = self.corrects and kind != "single"
        return Candidate(kind, fits, rule, cost, state.grade == self.sample.labels, corrects)
