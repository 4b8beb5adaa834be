"""People's labels for a sample of the queries, checked and set beside the model's."""

import numpy as np

from autorel.errors import AutorelError
from autorel.ranking.intervals import Corrected, prediction_powered
from autorel.ranking.judgements import UNJUDGED, Judgements
from autorel.ranking.measures import Yardstick
from autorel.ranking.names import query_of
from autorel.ranking.runs import Run
from autorel.ranking.study import Study

FEWEST_QUERIES = 5
STEADY_QUERIES = 30


class Correction:
    """``sample`` holds the queries that people judged, and ``pairs`` is how many labels they gave."""

    def __init__(self, study: Study) -> None:
        self._study = study
        human = Judgements.read(study.inputs.human, study.catalogue, study.grading.scale)
        self.sample = self._sample(human)
        self.pairs = int(np.isin(query_of(human.pairs), self.sample).sum())
        queries = self._unseen(study.labels.queries)
        self._require_whole(human)
        self._sampled = np.isin(queries, self.sample)
        people = Yardstick(human, study.grading, study.k, self.sample)
        model = Yardstick(self._own_grades(queries), study.grading, study.k, queries)
        self._human = {run.name: people.figures(run).ndcg for run in study.runs}
        self._model = {run.name: model.figures(run).ndcg for run in study.runs}

    def of(self, run: Run, level: float, against: Run | None = None) -> Corrected:
        """A run's NDCG, or its lead over another."""
        human, model = self._human[run.name], self._model[run.name]
        if against:
            human, model = human - self._human[against.name], model - self._model[against.name]
        return prediction_powered(human, model[self._sampled], model[~self._sampled], level)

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
        if len(sample) < FEWEST_QUERIES:
            raise AutorelError(
                f"human= has {len(sample)} of the compared queries, and an interval needs {FEWEST_QUERIES}. "
                f"Have people judge {STEADY_QUERIES} or more, drawn at random."
            )
        if strangers := len(human.queries) - len(sample):
            study.notes.append(f"{strangers:,} queries of human= are in no run, and are left out.")
        if len(sample) < STEADY_QUERIES:
            study.notes.append(f"With under {STEADY_QUERIES} queries in human=, the corrected intervals are rough.")
        return sample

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
                f"People left {skipped:,} of the model's pairs unjudged below the top {study.k}. Their ideal ranking "
                "draws on fewer products, which raises the corrected NDCG of every run."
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
        """The labels with the model's grade wherever ``annotate`` copied a person's, which would pass for no error."""
        study, files = self._study, self._study.inputs.labels
        marks = [ratings.by_people for ratings in files]
        if not any(mark.any() for mark in marks):
            return study.labels
        own = Judgements.read(files, study.catalogue, study.grading.scale, [~mark for mark in marks])
        fresh = study.labels.rows < 0
        own = own.plus(study.labels.pairs[fresh], study.labels.grades[fresh])
        pairs = study.labels.pairs[np.isin(query_of(study.labels.pairs), queries)]
        copied = pairs[own.of(pairs) == UNJUDGED]
        asked, answers = study.ask(copied)
        if len(asked) < len(copied):
            raise AutorelError(
                f"{len(copied):,} of the labels are people's (stage=human), and the correction needs the model's own. "
                "Annotate without known=, or let the cascade grade them: give its workdir= and the pairs' text."
            )
        if answers is None:
            return own
        study.notes.append(f"For the correction, the cascade graded {len(asked):,} pairs marked stage=human itself.")
        return own.plus(asked, answers["grade"].to_numpy())
