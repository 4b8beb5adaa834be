"""Taking one chunk of a job through the cascade, and saving its scores every few seconds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from autorel.data.pairs import Pairs
from autorel.inference.answers import UniquePairs, count_failed
from autorel.inference.known import Known
from autorel.inference.labeller import Labeller, Routed, Scored
from autorel.jobs import agreement
from autorel.jobs.folder import JobFolder
from autorel.tables.columns import Columns

Watch = Callable[[int, int, int], None]
"""Called with a stage, how many of a chunk's rows it has scored, and how many it must score."""


@dataclass(frozen=True)
class Chunks:
    folder: JobFolder
    columns: Columns
    known: Known
    checked: float = 0.0
    """The share of the pairs on which early exits are compared with the whole model."""

    def route(
        self,
        chunk: int,
        labeller: Labeller,
        through: int | None = None,
        scored_elsewhere: bool = False,
        watch: Watch = lambda stage, done, total: None,
    ) -> tuple[UniquePairs, Routed]:
        """Route a chunk's pairs. Saved scores are reused, and only the rest are computed.

        With ``through``, only that stage scores pairs. With ``scored_elsewhere``, no stage does.
        """

        def score(stage: int, rows: np.ndarray, pairs: Pairs) -> Scored:
            done, failures = np.zeros(len(pairs), bool), self.folder.logged_failures(chunk, stage)
            done[list(failures)] = True
            yield rows[:0], np.zeros((0, labeller.width)), failures
            for scored, probabilities in self.folder.logged_scores(chunk, stage):
                done[scored] = True
                yield scored, probabilities, {}
            if scored_elsewhere or through not in (None, stage):
                return
            for scored, probabilities, failures in labeller.score(stage, rows[~done[rows]], pairs):
                self.folder.log_scores(chunk, stage, scored, probabilities)
                if failures:
                    self.folder.log_failures(chunk, stage, failures)
                done[scored] = done[list(failures)] = True
                watch(stage, int(done.sum()), len(rows))
                yield scored, probabilities, failures

        pairs = Pairs.read(self.folder.read("rows", chunk), self.columns, self.known.fields(labeller.fields))
        unique = UniquePairs(pairs, self.known)
        return unique, labeller.route(unique.pairs, score, through, self.known)

    def answer(self, chunk: int, labeller: Labeller, scored_elsewhere: bool, watch: Watch) -> pa.Table:
        unique, routed = self.route(chunk, labeller, scored_elsewhere=scored_elsewhere, watch=watch)
        answers = unique.answers(routed, labeller.cascade)
        uninformed = unique.pairs.take(np.flatnonzero(~routed.routing.informed))
        queries, checked = len(set(uninformed.queries)), agreement.check(labeller, unique.pairs, self.checked)
        answers = answers.replace_schema_metadata({"queries": str(queries), "agreement": checked})
        if count_failed(answers):  # Its scores stay, so that the next run asks only for the missing rows.
            self.folder.write("answers", chunk, answers)
        else:
            self.folder.finish_chunk(chunk, answers)
        return answers
