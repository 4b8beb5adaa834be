"""Measures every run, and compares each with the first."""

from collections.abc import Sequence

import numpy as np

from autorel.comparison.correction import Correction
from autorel.comparison.facets import facets_of
from autorel.comparison.intervals import Interval, mean_interval, shared_level
from autorel.comparison.judged_runs import JudgedRuns
from autorel.comparison.measures import DIAGNOSES, RankingMetrics
from autorel.comparison.metrics import Difference, HumanGrades, Metrics, RunMetrics
from autorel.comparison.slices import find_slices
from autorel.comparison.verdict import Verdict, too_many_unjudged, unevenly_graded, verdict
from autorel.qrels.runs import Run
from autorel.stats import ROUNDING


class Comparison:
    """Arrays have a value for each labelled query, and dicts are keyed by the run's name.

    ``changes`` has each later run's NDCG minus the first's. A lone run is compared with the ideal ranking.
    ``doubts`` says why the uncorrected labels cannot show a run's change, if they cannot. Such a run has no slices.
    """

    def __init__(self, judged: JudgedRuns, level: float, by: Sequence[str]) -> None:
        self.judged, self.level, self.queries = judged, level, judged.labels.queries
        self.baseline, *self.challengers = judged.runs
        ranking_metrics = RankingMetrics(judged.labels, judged.grading, judged.k, self.queries)
        self.per_query = {run.name: ranking_metrics.per_query(run) for run in judged.runs}
        self.diagnoses = {run.name: ranking_metrics.diagnose(run, self.per_query[run.name]) for run in judged.runs}
        self.correction = Correction(judged) if judged.inputs.human else None
        self.runs = {run.name: self._run_metrics(run) for run in judged.runs}

        start = self.per_query[self.baseline.name].ndcg if self.challengers else 1
        changes = {run.name: self.per_query[run.name].ndcg - start for run in self.challengers or judged.runs}
        self.changes = {name: np.where(abs(change) > ROUNDING, change, 0) for name, change in changes.items()}
        self.doubts = {name: self._unjudged(name) or self._uneven(name) for name in changes}
        facets = facets_of(judged, by)
        self.slices = {
            name: [] if self.doubts[name] else find_slices(change, facets, level)
            for name, change in self.changes.items()
        }

    def metrics(self) -> Metrics:
        judged, grading = self.judged, self.judged.grading
        differences = {run.name: self._difference(run) for run in self.challengers}
        return Metrics(
            k=judged.k,
            level=self.level,
            queries=len(self.queries),
            grades=grading.scale.values,
            gains=grading.gains.tolist(),
            relevant=grading.scale.values[grading.relevant],
            baseline=self.baseline.name,
            verdicts=list(dict.fromkeys(each.verdict for each in differences.values())) or [self._lone_verdict()],
            runs=self.runs,
            differences=differences,
            causes={name: [each for each in slices if each.cause] for name, slices in self.slices.items()},
            notes=judged.notes,
            human=HumanGrades(len(self.correction.sample), self.correction.pairs) if self.correction else None,
        )

    def _unjudged(self, name: str) -> Verdict | None:
        return too_many_unjudged({each: self.runs[each].judged for each in (self.baseline.name, name)}, self.judged.k)

    def _uneven(self, name: str) -> Verdict | None:
        shares = {each: self.runs[each].model_share for each in (self.baseline.name, name)}
        return unevenly_graded(shares, self.judged.k) if self.challengers else None

    def _run_metrics(self, run: Run) -> RunMetrics:
        per_query, (reachable, diagnoses) = self.per_query[run.name], self.diagnoses[run.name]
        answered = int((per_query.shown > 0).sum())
        if missing := len(self.queries) - answered:
            self.judged.notes.append(f"{run.name} has no results for {missing:,} labelled queries, which score 0.")
        if unlabelled := len(run.top(1)[0]) - answered:
            self.judged.notes.append(f"{unlabelled:,} queries of {run.name} have no label, and are left out.")
        ndcg = mean_interval(per_query.ndcg, self.level).clipped(0)
        means = {measure: float(values.mean()) for measure, values in per_query.averaged().items()}
        metrics = RunMetrics(
            ndcg=means["ndcg"],
            precision=means["precision"],
            mrr=means["mrr"],
            irrelevant=means["irrelevant"],
            judged=per_query.judged_share,
            model_share=self.judged.model_share(run),
            ndcg_interval=(ndcg.low, ndcg.high),
            reachable=float(reachable.mean()),
            bad_queries={name: int((diagnoses == index).sum()) for index, name in enumerate(DIAGNOSES)},
        )
        if self.correction:
            corrected, metrics.human_alone, metrics.labels_saved = self.correction.of(run, self.level)
            metrics.corrected, metrics.interval = corrected.value, (corrected.low, corrected.high)
        return metrics

    def _difference(self, run: Run) -> Difference:
        baseline, k, change = self.baseline, self.judged.k, self.changes[run.name]
        level = shared_level(self.level, len(self.challengers))
        own, theirs = self.per_query[run.name].averaged(), self.per_query[baseline.name].averaged()
        paired = {measure: own[measure] - theirs[measure] for measure in own} | {"ndcg": change}
        leads = {measure: mean_interval(values, level).clipped(-1) for measure, values in paired.items()}
        saved = None
        if self.correction:
            leads["corrected"], leads["human_alone"], saved = self.correction.of(run, level, against=baseline)
        if np.array_equal(run.top(k)[0], baseline.top(k)[0]):  # The same results: there is nothing to be unsure of.
            leads = dict.fromkeys(leads, Interval(0.0, 0.0, 0.0))
        lead = leads.get("corrected", leads["ndcg"])
        doubt = self._unjudged(run.name) if self.correction else self.doubts[run.name]
        if self.doubts[run.name] and not doubt:
            self.judged.notes.append(
                f"No causes are given for {run.name}: a model graded unequal shares of it and {baseline.name}, "
                "and human= corrects only the whole difference."
            )
        said = doubt or verdict(run.name, baseline.name, lead, k, self.level, bool(self.correction), not change.any())
        won, lost, tied = (int(mask.sum()) for mask in (change > 0, change < 0, change == 0))
        return Difference(said.outcome, said.words, won, lost, tied, **leads, labels_saved=saved)

    def _lone_verdict(self) -> str:
        name, run = self.baseline.name, self.runs[self.baseline.name]
        value, (low, high) = run.ndcg if run.corrected is None else run.corrected, run.interval or run.ndcg_interval
        interval = f"({100 * self.level:g}% interval {low:.4f} to {high:.4f})"
        basis = ", corrected by people's labels" if self.correction else ""
        caveat = f" {doubt.words}" if (doubt := self.doubts[name]) else ""
        return f"{name} has an NDCG@{self.judged.k} of {value:.4f} {interval}{basis}.{caveat}"
