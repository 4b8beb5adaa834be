"""One chunk of a job, taken through the cascade with every few seconds of scoring saved."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from autorel.inference.answers import UniquePairs, count_failed
from autorel.inference.labeller import Labeller, Scored
from autorel.jobs.folder import JobFolder
from autorel.routing.policy import Routing
from autorel.tables.columns import Columns


@dataclass(frozen=True)
class Chunks:
    folder: JobFolder
    columns: Columns
    known: Mapping[bytes, int]

    def questions(self, chunk: int) -> UniquePairs:
        return UniquePairs(*self.columns.pairs(self.folder.read("rows", chunk)), self.known)

    def route(
        self,
        chunk: int,
        questions: UniquePairs,
        labeller: Labeller,
        through: int | None = None,
        scored_elsewhere: bool = False,
        watch: Callable[[int, int, int], None] = lambda stage, done, total: None,
    ) -> Routing:
        """Saved scores are replayed, and only the rest are computed.

        With ``through``, only that stage computes. With ``scored_elsewhere``, none does.
        """

        def pair(row: int) -> tuple[str, str]:
            return questions.queries[row], questions.titles[row]

        def score(stage: int, rows: np.ndarray) -> Scored:
            done = np.zeros(len(questions.queries), bool)
            for logged, probabilities in self.folder.logged_scores(chunk, stage):
                done[logged] = True
                yield logged, probabilities
            for row, cause in self.folder.logged_failures(chunk, stage).items():
                done[row], labeller.failures[pair(row)] = True, cause
            if scored_elsewhere or through not in (None, stage):
                return
            for scored, probabilities in labeller.score(stage, rows[~done[rows]], questions.queries, questions.titles):
                answered = ~np.isnan(probabilities).any(1)
                self.folder.log_scores(chunk, stage, scored[answered], probabilities[answered])
                if failures := {row: labeller.failure(*pair(row)) for row in scored[~answered].tolist()}:
                    self.folder.log_failures(chunk, stage, failures)
                done[scored] = True
                watch(stage, int(done.sum()), len(rows))
                yield scored, probabilities

        return labeller.route(questions.queries, questions.titles, score, through)

    def answer(
        self, chunk: int, labeller: Labeller, scored_elsewhere: bool, watch: Callable[[int, int, int], None]
    ) -> pa.Table:
        questions = self.questions(chunk)
        routing = self.route(chunk, questions, labeller, scored_elsewhere=scored_elsewhere, watch=watch)
        answers = questions.answers(routing.walk, labeller).replace_schema_metadata(
            {"queries": str(len(set(questions.queries)))}
        )
        if count_failed(answers):  # Its scores stay, so that the next run asks only for the missing rows.
            self.folder.write("answers", chunk, answers)
        else:
            self.folder.finish_chunk(chunk, answers)
        return answers
