"""Corrects a model's bias with people's labels for a random sample of whole queries."""

import numpy as np

from autorel.comparison.intervals import Interval, prediction_powered, with_known
from autorel.comparison.judged_runs import JudgedRuns
from autorel.comparison.measures import RankingMetrics
from autorel.errors import AutorelError
from autorel.qrels.catalogue import query_of
from autorel.qrels.judgements import UNJUDGED, Judgements
from autorel.qrels.runs import Run
from autorel.stats import ROUNDING

WRONG_WORKDIR = " If human= is a pick=decisive queue, name the workdir= that wrote it."
MIN_QUERIES = 5
STEADY_QUERIES = 30
CHANCE_ERRORS = 2.33
"""The 99th percentile of the normal distribution."""


class Correction:
    """NDCG corrected by an audit. ``sample`` has the queries that people judged, and ``pairs`` counts their labels."""

    def __init__(self, judged: JudgedRuns) -> None:
        self._judged = judged
        audit = Judgements.read(judged.inputs.human, judged.catalogue, judged.grading.scale)
        self.sample = self._sample(audit)
        self.pairs = int(np.isin(query_of(audit.pairs), self.sample).sum())
        queries = self._untrained(judged.labels.queries)
        # If no label is marked as a model's, any of them may be one.
        by_people = ~judged.labels.by_model & judged.labels.by_model.any()
        self._require_whole(self._with_labels(audit, by_people))
        human = self._with_labels(audit, np.ones(len(judged.labels), bool))
        self._sampled = np.isin(queries, self.sample)
        shares = self._shares(by_people, queries)
        if self._labels_hold_audit(shares):
            labels, self._known = self._own_grades(queries), np.zeros(len(queries), bool)
        else:
            # A sample from labelled.parquet skips the queries that people graded whole, so it cannot stand for them.
            sample_has_none = (shares[self._sampled] < 1).all()
            labels, self._known = judged.labels, (shares == 1) & sample_has_none
        people = RankingMetrics(human, judged.grading, judged.k, self.sample)
        model = RankingMetrics(labels, judged.grading, judged.k, queries)
        self._human = {run.name: people.per_query(run).ndcg for run in judged.runs}
        self._model = {run.name: model.per_query(run).ndcg for run in judged.runs}

    def of(self, run: Run, level: float, against: Run | None = None) -> tuple[Interval, Interval, int]:
        """A run's NDCG or its lead over another: corrected, by people's labels alone, and the labels saved."""
        human, model = self._human[run.name], self._model[run.name]
        if against:
            human, model = human - self._human[against.name], model - self._model[against.name]
        *found, worth = prediction_powered(human, model[self._sampled], model[~self._sampled & ~self._known], level)
        if self._known.any():
            found = [with_known(each, (~self._known).sum(), model[self._known], level) for each in found]
        corrected, alone = (each.clipped(-1 if against else 0) for each in found)
        return corrected, alone, max(0, round((worth / len(self.sample) - 1) * self.pairs))

    def _sample(self, human: Judgements) -> np.ndarray:
        """The audit's queries that are compared."""
        judged = self._judged
        sample = np.intersect1d(human.queries, judged.labels.queries)
        ranked = query_of(judged.top_pairs(1))
        if len(ungraded := np.setdiff1d(np.intersect1d(human.queries, ranked), sample)):
            raise AutorelError(
                f"The model has no grades for {len(ungraded):,} queries of human=, such as "
                f"{judged.catalogue.queries.shown(ungraded[0])}. The correction needs both: annotate them too."
                + WRONG_WORKDIR
            )
        if len(sample) < MIN_QUERIES:
            raise AutorelError(
                f"human= has {len(sample)} of the compared queries, and an interval needs {MIN_QUERIES}. "
                f"Have people judge {STEADY_QUERIES} or more, drawn at random.{WRONG_WORKDIR}"
            )
        if unranked := len(human.queries) - len(sample):
            judged.notes.append(f"{unranked:,} queries of human= are in no run, and are left out.")
        if len(sample) < STEADY_QUERIES:
            judged.notes.append(f"With under {STEADY_QUERIES} queries in human=, the corrected intervals are rough.")
        return sample

    def _with_labels(self, audit: Judgements, usable: np.ndarray) -> Judgements:
        """The audit, with the usable labels for the pairs that it lacks."""
        labels = self._judged.labels
        taken = usable & (audit.of(labels.pairs) == UNJUDGED)
        return audit.plus(labels.pairs[taken], labels.grades[taken])

    def _shares(self, marked: np.ndarray, queries: np.ndarray) -> np.ndarray:
        """The share of each query's labels that are marked."""
        owners = query_of(self._judged.labels.pairs)
        return np.bincount(owners, marked)[queries] / np.bincount(owners)[queries]

    def _labels_hold_audit(self, shares: np.ndarray) -> bool:
        """Whether people gave more of the sampled queries' labels than chance allows. ``shares`` are by query."""
        inside, outside = shares[self._sampled], shares[~self._sampled]
        if not len(outside):
            return False
        error = shares.std(ddof=1) * np.sqrt(1 / len(inside) + 1 / len(outside))
        return bool(inside.mean() - outside.mean() > CHANCE_ERRORS * error + ROUNDING)

    def _require_whole(self, human: Judgements) -> None:
        judged = self._judged
        for run in judged.runs:
            top = run.top(judged.k)[0]
            top = top[np.isin(query_of(top), self.sample)]
            if len(gaps := top[human.of(top) == UNJUDGED]):
                raise AutorelError(
                    f"human= leaves {len(gaps):,} results unjudged in the top {judged.k} of {run.name}, such as "
                    f"{judged.catalogue.shown(gaps[0])}. Have people judge the whole top {judged.k}, or lower k."
                    + WRONG_WORKDIR
                )
        pool = judged.labels.pairs[np.isin(query_of(judged.labels.pairs), self.sample)]
        if skipped := int((human.of(pool) == UNJUDGED).sum()):
            judged.notes.append(
                f"People left {skipped:,} of the model's pairs unjudged below the top {judged.k}. "
                "The ideal ranking takes the model's grades for those."
            )

    def _untrained(self, queries: np.ndarray) -> np.ndarray:
        """The queries that no stage trained on. A model errs less on the others, so its bias there is different."""
        judged, names = self._judged, self._judged.catalogue.queries
        texts = np.array(names.text(queries) if judged.model else [""] * len(queries), object)
        sampled = np.isin(queries, self.sample)
        if (texts[sampled] == "").any():
            needs = "the queries' text, from queries=" if judged.model else "its workdir="
            judged.notes.append(f"The model must not have trained on the queries of human=. Checking needs {needs}.")
        if not judged.model:
            return queries
        trained = judged.model.trained_on(texts.tolist())
        if (leaked := trained & sampled).any():
            raise AutorelError(
                f"The stages in {judged.model.workdir.root} trained on {leaked.sum():,} queries of human=, such as "
                f"{texts[leaked][0]!r}, which would hide their bias. Have people judge a sample of other queries."
            )
        if trained.any():
            judged.notes.append(
                f"The corrected figures leave out {trained.sum():,} queries that the stages trained on."
            )
        return queries[~trained]

    def _own_grades(self, queries: np.ndarray) -> Judgements:
        """The labels with the model's own grade for every pair. A copy of a person's grade would hide its error."""
        judged, files = self._judged, self._judged.inputs.labels
        own = Judgements.read(
            files, judged.catalogue, judged.grading.scale, [each.by_model.max(axis=1) for each in files]
        )
        fresh = judged.labels.rows < 0
        own = own.plus(judged.labels.pairs[fresh], judged.labels.grades[fresh])
        pairs = judged.labels.pairs[np.isin(query_of(judged.labels.pairs), queries)]
        copied = pairs[own.of(pairs) == UNJUDGED]
        asked, answers = judged.ask(copied)
        if len(asked) < len(copied):
            raise AutorelError(
                "People's grades in labels= (or marked stage=human) are mostly for the queries of human=, which hides "
                "the model's bias. Leave the audit out of labels= and known=, or give the cascade's workdir= and text."
            )
        if answers is None:
            return own
        judged.notes.append(f"For the correction, the cascade graded {len(asked):,} pairs that people had graded.")
        return own.plus(asked, answers["grade"].to_numpy())
