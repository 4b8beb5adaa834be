"""Measures every run, and compares each with the first."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np

from autorel.comparison.audited_runs import AuditedRuns
from autorel.comparison.correction import Correction
from autorel.comparison.facets import facets_of
from autorel.comparison.intervals import Interval, mean_interval, shared_level
from autorel.comparison.judged_runs import JudgedRuns
from autorel.comparison.measures import DIAGNOSES, Measure, RankingMetrics
from autorel.comparison.metrics import Difference, Gate, HumanGrades, Metrics, Outcome, RunMetrics
from autorel.comparison.slices import find_slices
from autorel.comparison.verdict import Verdict, basis, decision, outcome_of, too_many_unjudged, unevenly_graded, verdict
from autorel.qrels.grading import ContinuousScale
from autorel.qrels.runs import Run
from autorel.stats import ROUNDING


@dataclass(frozen=True)
class Criteria:
    """The intervals' ``level``, the loss that does not matter, the unjudged share allowed, and a label's price."""

    level: float
    margin: float
    max_unjudged: float
    price: float


class Comparison:
    """The runs' measures and differences. Arrays have a value for each labelled query, and dicts go by run name.

    ``changes`` has each later run's NDCG minus the first's. A lone run is compared with the ideal ranking.
    If the uncorrected labels cannot show a run's change, ``withheld`` says why, and the run has no slices.
    """

    def __init__(self, judged: JudgedRuns, criteria: Criteria, by: Sequence[str], measures: Sequence[Measure]) -> None:
        self.judged, self.criteria, self.level, self.queries = judged, criteria, criteria.level, judged.labels.queries
        self.baseline, *self.challengers = judged.runs
        ranking_metrics = RankingMetrics(judged.labels, judged.grading, judged.k, self.queries)
        self.per_query = {run.name: ranking_metrics.per_query(run) for run in judged.runs}
        self.diagnoses = {run.name: ranking_metrics.diagnose(run, self.per_query[run.name]) for run in judged.runs}
        self.correction = Correction(judged) if judged.inputs.human else None
        self.audit = AuditedRuns(judged) if judged.inputs.plans else None
        self._measures = {str(measure): self._measure(measure) for measure in measures}
        self.runs = {run.name: self._run_metrics(run) for run in judged.runs}

        start = self.per_query[self.baseline.name].ndcg if self.challengers else 1
        changes = {run.name: self.per_query[run.name].ndcg - start for run in self.challengers or judged.runs}
        self.changes = {name: np.where(abs(change) > ROUNDING, change, 0) for name, change in changes.items()}
        self.withheld = {name: self.unjudged(name) or self._uneven(name) for name in changes}
        facets = facets_of(judged, by)
        self.slices = {
            name: [] if self.withheld[name] else find_slices(change, facets, self.level)
            for name, change in self.changes.items()
        }

    def metrics(self, dollars: float, fail_on: Sequence[Outcome]) -> Metrics:
        """The contents of ``metrics.json``. ``dollars`` is what paid stages cost."""
        judged, grading = self.judged, self.judged.grading
        differences = {run.name: self._difference(run) for run in self.challengers}
        human = None
        if self.audit:
            human = HumanGrades(self.audit.queries, self.audit.audited, self.audit.known)
        elif self.correction:
            human = HumanGrades(len(self.correction.sample), self.correction.pairs)
        accuracy, model_share = judged.model_accuracy(), self._model_share(*self.runs)
        failed = [name for name, each in differences.items() if each.outcome in fail_on]
        # Fractional labels can have thousands of values, so only the two ends are listed.
        fractional = isinstance(grading.scale, ContinuousScale)
        listed = [0, -1] if fractional else range(len(grading.scale))
        return Metrics(
            k=judged.k,
            level=self.level,
            queries=len(self.queries),
            grades=[grading.scale.values[index] for index in listed],
            gains=grading.gains[list(listed)].tolist(),
            relevant=grading.scale.values[grading.relevant],
            baseline=self.baseline.name,
            verdicts=list(dict.fromkeys(each.verdict for each in differences.values())) or [self._lone_verdict()],
            runs=self.runs,
            differences=differences,
            causes={name: [each for each in slices if each.cause] for name, slices in self.slices.items()},
            notes=judged.notes,
            date=date.today(),
            basis=basis(len(self.queries), human, model_share, accuracy),
            margin=self.criteria.margin,
            dollars=dollars,
            human=human,
            model_accuracy=accuracy,
            gate=Gate(list(fail_on), failed) if fail_on else None,
            fractional=fractional,
        )

    def _measure(self, measure: Measure) -> dict[str, np.ndarray]:
        judged = self.judged
        if measure.k > judged.k and len(unjudged := judged.unjudged(measure.k)) and measure.name != "ndcg_judged":
            judged.notes.append(f"{measure} counts {len(unjudged):,} unjudged results as irrelevant.")
        ranking_metrics = RankingMetrics(judged.labels, judged.grading, measure.k, self.queries)
        return {run.name: ranking_metrics.measure(run, measure.name) for run in judged.runs}

    def _model_share(self, *names: str) -> float:
        """The largest share of any of these runs' judged results that a model graded."""
        return max(self.runs[name].model_share / (self.runs[name].judged or 1) for name in names)

    def unjudged(self, name: str) -> Verdict | None:
        shares = {each: self.runs[each].judged for each in (self.baseline.name, name)}
        return too_many_unjudged(shares, self.judged.k, self.criteria.max_unjudged)

    def _uneven(self, name: str) -> Verdict | None:
        shares = {each: self.runs[each].model_share for each in (self.baseline.name, name)}
        return unevenly_graded(shares, self.judged.k) if self.challengers else None

    def _run_metrics(self, run: Run) -> RunMetrics:
        per_query, (reachable, diagnoses) = self.per_query[run.name], self.diagnoses[run.name]
        answered = int((per_query.shown > 0).sum())
        if missing := len(self.queries) - answered - np.isin(run.empty, self.queries).sum():
            self.judged.notes.append(f"{run.name} has no results for {missing:,} labelled queries, which score 0.")
        if (unlabelled := len(run.top(1)[0]) - answered) and not self.audit:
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
            measures={name: float(values[run.name].mean()) for name, values in self._measures.items()},
        )
        if self.audit:
            corrected = self.audit.mean(run.name).interval(self.level).clipped(0)
            metrics.corrected, metrics.interval = corrected.value, (corrected.low, corrected.high)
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
        if self.audit:
            mean = self.audit.mean(run.name, against=baseline.name)
            leads["corrected"] = mean.interval(level).clipped(-1)
            leads["audit"] = mean.interval(level, queries=False).clipped(-1)
        if identical := np.array_equal(run.top(k)[0], baseline.top(k)[0]):  # Identical rankings tie exactly.
            leads = dict.fromkeys(leads, Interval(0.0, 0.0, 0.0))
        said = self._verdict(run.name, leads.get("corrected", leads["ndcg"]), identical)
        model_share = 0 if "corrected" in leads else self._model_share(baseline.name, run.name)
        difference = Difference(
            outcome=said.outcome,
            verdict=said.words,
            decision=decision(run.name, baseline.name, said.outcome, model_share),
            won=int((change > 0).sum()),
            lost=int((change < 0).sum()),
            tied=int((change == 0).sum()),
            ndcg=leads["ndcg"],
            precision=leads["precision"],
            mrr=leads["mrr"],
            irrelevant=leads["irrelevant"],
            corrected=leads.get("corrected"),
            human_alone=leads.get("human_alone"),
            audit=leads.get("audit"),
            labels_saved=saved,
            measures={
                name: mean_interval(values[run.name] - values[baseline.name], level).clipped(-1)
                for name, values in self._measures.items()
            },
        )
        if said.outcome == "unclear":
            self._advise(difference, run.name, level, model_share)
        return difference

    def _verdict(self, name: str, lead: Interval, identical: bool) -> Verdict:
        baseline, k, corrected = self.baseline.name, self.judged.k, self.audit or self.correction
        if self.audit and self.audit.flaw and not identical:
            return Verdict("withheld", f"No verdict: {self.audit.flaw}.")
        # An audit of whole queries corrects a model's bias, but not unjudged results.
        if not self.audit and (withheld := self.unjudged(name) if self.correction else self.withheld[name]):
            return withheld
        if self.withheld[name]:
            self.judged.notes.append(
                f"No causes are given for {name}: human= corrects only the whole difference, and not the "
                "results that are unjudged or that a model graded."
            )
        if lead.value == 0 and not self.changes[name].any() and (identical or not self.audit):
            return Verdict("same", f"{name} and {baseline} have the same NDCG@{k} on every query.")
        if corrected:
            source = "corrected by people's labels"
        elif share := self._model_share(baseline, name):
            source = "by a model's grades alone" if share == 1 else f"with {share:.0%} of the grades from a model"
        else:
            source = "by the labels as they are"
        interval = f"({100 * self.level:g}% interval {lead.low:+.4f} to {lead.high:+.4f})"
        return verdict(name, baseline, lead, self.criteria.margin, f"NDCG@{k} {lead.value:+.4f} {interval}, {source}")

    def _advise(self, difference: Difference, name: str, level: float, model_share: float) -> None:
        """Say what would settle an unclear difference."""
        margin, price = self.criteria.margin, self.criteria.price
        if self.audit:
            mean = self.audit.mean(name, against=self.baseline.name)
            more = self.audit.labels_needed(mean, level, lambda lead: outcome_of(lead, margin) != "unclear")
            if more:
                difference.more_labels, difference.more_dollars = more, round(more * price, 2)
                difference.advice = (
                    f"If the estimate holds, about {more:,} more grades would settle it, for ${more * price:,.2f}. "
                    f"Draw them with review pick=decisive size={more}, and the same runs=, labels= and human=."
                )
            else:
                difference.advice = "If the estimate holds, no more grades would settle it: only more queries would."
        elif model_share or self.correction:
            difference.advice = "People's grades from review pick=decisive, or more queries, may settle it."
        else:
            difference.advice = "Only more queries would settle it."

    def _lone_verdict(self) -> str:
        name, run = self.baseline.name, self.runs[self.baseline.name]
        value, (low, high) = run.ndcg if run.corrected is None else run.corrected, run.interval or run.ndcg_interval
        interval = f"({100 * self.level:g}% interval {low:.4f} to {high:.4f})"
        basis = ", corrected by people's labels" if run.interval else ""
        caveat = f" {withheld.words}" if (withheld := self.withheld[name]) else ""
        if self.audit:
            caveat = f" It is unreliable: {self.audit.flaw}." if self.audit.flaw else ""
        return f"{name} has an NDCG@{self.judged.k} of {value:.4f} {interval}{basis}.{caveat}"
