"""Every run measured, and each set against the first."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from autorel.comparison.correction import Correction
from autorel.comparison.facets import column_facet, length_facet
from autorel.comparison.intervals import mean_interval, shared_level, within
from autorel.comparison.judged_runs import JudgedRuns
from autorel.comparison.measures import DIAGNOSES, RankingMetrics
from autorel.comparison.slices import find_slices
from autorel.comparison.verdict import Verdict, unevenly_graded, verdict, withheld
from autorel.qrels.runs import Run
from autorel.stats import ROUNDING, Estimate


class Comparison:
    """Arrays have a value for each of ``queries``, the labelled ones, and dicts go by the run's name.

    ``changes`` has each later run's NDCG less the first's. A lone run is set against the ideal ranking.
    ``doubts`` says why the labels as they are cannot show a run's change, if so. Such a run has no slices.
    """

    def __init__(self, study: JudgedRuns, level: float, by: Sequence[str]) -> None:
        self.study, self.level, self.queries = study, level, study.labels.queries
        self.baseline, *self.challengers = study.runs
        yardstick = RankingMetrics(study.labels, study.grading, study.k, self.queries)
        self.figures = {run.name: yardstick.figures(run) for run in study.runs}
        self.reachable, self.diagnoses = {}, {}
        for run in study.runs:
            self.reachable[run.name], self.diagnoses[run.name] = yardstick.diagnose(run, self.figures[run.name])
            self._note_coverage(run)
        self.correction = Correction(study) if study.inputs.human else None

        start = self.figures[self.baseline.name].ndcg if self.challengers else 1
        changes = {run.name: self.figures[run.name].ndcg - start for run in self.challengers or study.runs}
        self.changes = {name: np.where(abs(change) > ROUNDING, change, 0) for name, change in changes.items()}
        facets = [column_facet(study, column, self.queries) for column in dict.fromkeys(by)]
        if any(texts := study.catalogue.queries.text(self.queries)):
            facets.append(length_facet(texts))
        self.model_shares = {run.name: study.model_share(run) for run in study.runs}
        self.doubts = {name: self._unjudged(name) or self._uneven(name) for name in self.changes}
        self.slices = {
            name: [] if self.doubts[name] else find_slices(change, facets, level)
            for name, change in self.changes.items()
        }
        self.metrics = self._metrics()

    def _unjudged(self, name: str) -> Verdict | None:
        return withheld({each: self.figures[each].judged_share for each in (self.baseline.name, name)}, self.study.k)

    def _uneven(self, name: str) -> Verdict | None:
        shares = {each: self.model_shares[each] for each in (self.baseline.name, name)}
        return unevenly_graded(shares, self.study.k) if self.challengers else None

    def _note_coverage(self, run: Run) -> None:
        answered = int((self.figures[run.name].shown > 0).sum())
        if missing := len(self.queries) - answered:
            self.study.notes.append(f"{run.name} has no results for {missing:,} labelled queries, which score 0.")
        if unlabelled := len(run.top(1)[0]) - answered:
            self.study.notes.append(f"{unlabelled:,} queries of {run.name} have no label, and are left out.")

    def _metrics(self) -> dict[str, Any]:
        study, grading = self.study, self.study.grading
        runs = {run.name: self._of_run(run) for run in study.runs}
        differences = {run.name: self._difference(run) for run in self.challengers}
        metrics = {
            "k": study.k,
            "level": self.level,
            "queries": len(self.queries),
            "grades": grading.scale.values,
            "gains": grading.gains.tolist(),
            "relevant": grading.scale.values[grading.relevant],
            "baseline": self.baseline.name,
            "verdicts": list(dict.fromkeys(each["verdict"] for each in differences.values())) or [self._lone(runs)],
            "runs": runs,
            "differences": differences,
            "causes": {name: [asdict(each) for each in found if each.cause] for name, found in self.slices.items()},
            "notes": study.notes,
        }
        if self.correction:
            metrics["human"] = {"queries": len(self.correction.sample), "labels": self.correction.pairs}
        return metrics

    def _of_run(self, run: Run) -> dict[str, Any]:
        figures, diagnoses = self.figures[run.name], self.diagnoses[run.name]
        bad = np.bincount(diagnoses[diagnoses >= 0], minlength=len(DIAGNOSES))
        metrics = {
            **{measure: float(values.mean()) for measure, values in figures.averaged().items()},
            "judged": figures.judged_share,
            "model_share": self.model_shares[run.name],
            "ndcg_interval": within(mean_interval(figures.ndcg, self.level), 0, 1)[1:],
            "reachable": float(self.reachable[run.name].mean()),
            "bad_queries": dict(zip(DIAGNOSES, bad.tolist(), strict=True)),
        }
        if self.correction:
            corrected = self.correction.of(run, self.level)
            estimate = within(corrected.estimate, 0, 1)
            metrics |= {
                "corrected": estimate.value,
                "interval": estimate[1:],
                "human_alone": within(corrected.alone, 0, 1)._asdict(),
                "labels_saved": self.correction.labels_saved(corrected),
            }
        return metrics

    def _difference(self, run: Run) -> dict[str, Any]:
        baseline, k, change = self.baseline, self.study.k, self.changes[run.name]
        level = shared_level(self.level, len(self.challengers))
        own, theirs = self.figures[run.name].averaged(), self.figures[baseline.name].averaged()
        paired = {measure: own[measure] - theirs[measure] for measure in own} | {"ndcg": change}
        leads: dict[str, Estimate] = {measure: mean_interval(values, level) for measure, values in paired.items()}
        saved = {}
        if self.correction:
            corrected = self.correction.of(run, level, against=baseline)
            leads |= {"corrected": corrected.estimate, "human_alone": corrected.alone}
            saved = {"labels_saved": self.correction.labels_saved(corrected)}
        leads = {measure: within(lead, -1, 1) for measure, lead in leads.items()}
        if np.array_equal(run.top(k)[0], baseline.top(k)[0]):  # The same results: there is nothing to be unsure of.
            leads = dict.fromkeys(leads, Estimate(0.0, 0.0, 0.0))
        lead, alike = leads.get("corrected", leads["ndcg"]), not change.any()
        doubt = self._unjudged(run.name) if self.correction else self.doubts[run.name]
        said = doubt or verdict(run.name, baseline.name, lead, k, self.level, bool(saved), alike)
        if self.doubts[run.name] and not doubt:
            self.study.notes.append(
                f"No causes are given for {run.name}: a model graded unequal shares of it and {baseline.name}, "
                "and human= corrects only the whole difference."
            )
        return {
            "outcome": said.outcome,
            "verdict": said.words,
            **{measure: lead._asdict() for measure, lead in leads.items()},
            **saved,
            "won": int((change > 0).sum()),
            "lost": int((change < 0).sum()),
            "tied": int((change == 0).sum()),
        }

    def _lone(self, runs: dict[str, Any]) -> str:
        name, k = self.baseline.name, self.study.k
        run = runs[name]
        value, (low, high) = (
            (run["corrected"], run["interval"]) if self.correction else (run["ndcg"], run["ndcg_interval"])
        )
        words = f"{name} has an NDCG@{k} of {value:.4f} ({100 * self.level:g}% interval {low:.4f} to {high:.4f})"
        doubt = self.doubts[name]
        return (
            words
            + (", corrected by people's labels." if self.correction else ".")
            + (f" {doubt.words}" if doubt else "")
        )
