"""People's labels for a sample of the queries, checked and set beside the model's."""

import numpy as np

from autorel.comparison.intervals import Corrected, prediction_powered, with_known
from autorel.comparison.judged_runs import JudgedRuns
from autorel.comparison.measures import RankingMetrics
from autorel.errors import AutorelError
from autorel.qrels.catalogue import query_of
from autorel.qrels.judgements import UNJUDGED, Judgements
from autorel.qrels.runs import Run
from autorel.stats import ROUNDING

MIN_QUERIES = 5
STEADY_QUERIES = 30
CHANCE_ERRORS = 2.33
"""The standard errors by which a random sample exceeds the other queries once in a hundred times."""


class Correction:
    """``sample`` holds the queries that people judged, and ``pairs`` is how many labels they gave."""

    def __init__(self, study: JudgedRuns) -> None:
        self._study = study
        audit = Judgements.read(study.inputs.human, study.catalogue, study.grading.scale)
        self.sample = self._sample(audit)
        self.pairs = int(np.isin(query_of(audit.pairs), self.sample).sum())
        queries = self._unseen(study.labels.queries)
        by_people = self._by_people()
        self._require_whole(self._topped_up(audit, by_people))
        human = self._topped_up(audit, np.ones(len(study.labels), bool))
        self._sampled = np.isin(queries, self.sample)
        shares = self._shares(by_people, queries)
        if self._favours_sample(shares):
            labels, self._known = self._own_grades(queries), np.zeros(len(queries), bool)
        else:
            # A sample from labelled.parquet skips the queries that people graded whole, so it cannot stand for them.
            labels, self._known = study.labels, (shares == 1) & (shares[self._sampled] < 1).all()
        people = RankingMetrics(human, study.grading, study.k, self.sample)
        model = RankingMetrics(labels, study.grading, study.k, queries)
        self._human = {run.name: people.figures(run).ndcg for run in study.runs}
        self._model = {run.name: model.figures(run).ndcg for run in study.runs}

    def of(self, run: Run, level: float, against: Run | None = None) -> Corrected:
        """A run's NDCG, or its lead over another."""
        human, model = self._human[run.name], self._model[run.name]
        if against:
            human, model = human - self._human[against.name], model - self._model[against.name]
        found = prediction_powered(human, model[self._sampled], model[~self._sampled & ~self._known], level)
        if not self._known.any():
            return found
        estimate, alone = (with_known(each, (~self._known).sum(), model[self._known], level) for each in found[:2])
        return Corrected(estimate, alone, found.worth)

    def labels_saved(self, corrected: Corrected) -> int:
        return max(0, round((corrected.worth / len(self.sample) - 1) * self.pairs))

    def _sample(self, human: Judgements) -> np.ndarray:
        study = self._study
        sample = np.intersect1d(human.queries, study.labels.queries)
        ranked = np.concatenate([query_of(run.top(1)[0]) for run in study.runs])
        if len(ungraded := np.setdiff1d(np.intersect1d(human.queries, ranked), sample)):
            raise AutorelError(
                f"The model has no grades for {len(ungraded):,} queries of human=, such as "
                f"{study.catalogue.queries.shown(ungraded[0])}. The correction needs both: annotate them too."
            )
        if len(sample) < MIN_QUERIES:
            raise AutorelError(
                f"human= has {len(sample)} of the compared queries, and an interval needs {MIN_QUERIES}. "
                f"Have people judge {STEADY_QUERIES} or more, drawn at random."
            )
        if strangers := len(human.queries) - len(sample):
            study.notes.append(f"{strangers:,} queries of human= are in no run, and are left out.")
        if len(sample) < STEADY_QUERIES:
            study.notes.append(f"With under {STEADY_QUERIES} queries in human=, the corrected intervals are rough.")
        return sample

    def _by_people(self) -> np.ndarray:
        """A mask of the labels that people gave. If none is marked as a model's, any of them may be one."""
        labels = self._study.labels
        return ~labels.by_model & labels.by_model.any()

    def _topped_up(self, audit: Judgements, usable: np.ndarray) -> Judgements:
        """The audit, with the usable labels for the pairs that it lacks."""
        labels = self._study.labels
        taken = usable & (audit.of(labels.pairs) == UNJUDGED)
        return audit.plus(labels.pairs[taken], labels.grades[taken])

    def _shares(self, marked: np.ndarray, queries: np.ndarray) -> np.ndarray:
        """The share of each query's labels that are marked."""
        owners = query_of(self._study.labels.pairs)
        return np.bincount(owners, marked)[queries] / np.bincount(owners)[queries]

    def _favours_sample(self, shares: np.ndarray) -> bool:
        """Whether people gave more of the sampled queries' labels than chance allows, as when those hold the audit."""
        inside, outside = shares[self._sampled], shares[~self._sampled]
        if not len(outside):
            return False
        error = shares.std(ddof=1) * np.sqrt(1 / len(inside) + 1 / len(outside))
        return bool(inside.mean() - outside.mean() > CHANCE_ERRORS * error + ROUNDING)

    def _require_whole(self, human: Judgements) -> None:
        study = self._study
        for run in study.runs:
            top = run.top(study.k)[0]
            top = top[np.isin(query_of(top), self.sample)]
            if len(gaps := top[human.of(top) == UNJUDGED]):
                raise AutorelError(
                    f"human= leaves {len(gaps):,} results unjudged in the top {study.k} of {run.name}, such as "
                    f"{study.catalogue.shown(gaps[0])}. Have people judge the whole top {study.k}, or lower k."
                )
        pool = study.labels.pairs[np.isin(query_of(study.labels.pairs), self.sample)]
        if skipped := int((human.of(pool) == UNJUDGED).sum()):
            study.notes.append(
                f"People left {skipped:,} of the model's pairs unjudged below the top {study.k}. "
                "The ideal ranking takes the model's grades for those."
            )

    def _unseen(self, queries: np.ndarray) -> np.ndarray:
        """A model errs less on its training queries, so they can neither measure its bias nor be corrected for it."""
        study, names = self._study, self._study.catalogue.queries
        texts = np.array(names.text(queries) if study.judge else [""] * len(queries), object)
        sampled = np.isin(queries, self.sample)
        if (texts[sampled] == "").any():
            needs = "the queries' text, from queries=" if study.judge else "its workdir="
            study.notes.append(f"The model must not have trained on the queries of human=. Checking needs {needs}.")
        if not study.judge:
            return queries
        trained = study.judge.trained_on(texts.tolist())
        if (leaked := trained & sampled).any():
            raise AutorelError(
                f"The stages in {study.judge.workdir.root} trained on {leaked.sum():,} queries of human=, such as "
                f"{texts[leaked][0]!r}, which would hide their bias. Have people judge a sample of other queries."
            )
        if trained.any():
            study.notes.append(f"The corrected figures leave out {trained.sum():,} queries that the stages trained on.")
        return queries[~trained]

    def _own_grades(self, queries: np.ndarray) -> Judgements:
        """The labels with the model's grade in place of each person's, which would pass for no error."""
        study, files = self._study, self._study.inputs.labels
        own = Judgements.read(
            files, study.catalogue, study.grading.scale, [each.by_model.max(axis=1) for each in files]
        )
        fresh = study.labels.rows < 0
        own = own.plus(study.labels.pairs[fresh], study.labels.grades[fresh])
        pairs = study.labels.pairs[np.isin(query_of(study.labels.pairs), queries)]
        copied = pairs[own.of(pairs) == UNJUDGED]
        asked, answers = study.ask(copied)
        if len(asked) < len(copied):
            raise AutorelError(
                "People's grades in labels= (or marked stage=human) are mostly for the queries of human=, which hides "
                "the model's bias. Leave the audit out of labels= and known=, or give the cascade's workdir= and text."
            )
        if answers is None:
            return own
        study.notes.append(f"For the correction, the cascade graded {len(asked):,} pairs that people had graded.")
        return own.plus(asked, answers["grade"].to_numpy())
