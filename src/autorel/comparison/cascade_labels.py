"""A work directory's cascade, as the judge of pairs that have no label."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from autorel.console import progress
from autorel.inference.answers import UniquePairs
from autorel.inference.labeller import Labeller
from autorel.stages.runtime import Runtime
from autorel.store.workdir import Workdir
from autorel.tables.text import query_hashes

CHUNK_PAIRS = 8192


class CascadeLabels:
    """No model is loaded until a pair needs one."""

    def __init__(self, workdir: Workdir, runtime: Runtime) -> None:
        self.workdir, self.runtime, self.cascade = workdir, runtime, workdir.cascade()

    @cached_property
    def _labeller(self) -> Labeller:
        return Labeller.load(self.workdir, self.runtime)

    def grade(self, queries: list[str], titles: list[str]) -> pa.Table:
        """``grade`` (a place on the scale, or -1), ``confidence``, ``stage`` and ``reason`` for one or more pairs."""
        labeller, answers = self._labeller, []
        with progress("Labelling", len(queries)) as update:
            for start in range(0, len(queries), CHUNK_PAIRS):
                chunk = slice(start, start + CHUNK_PAIRS)
                questions = UniquePairs(queries[chunk], titles[chunk], known={})
                answers.append(questions.answers(labeller.route(questions.queries, questions.titles).walk, labeller))
                update(min(chunk.stop, len(queries)), "")
        return pa.concat_tables(answers)

    def trained_on(self, queries: list[str]) -> np.ndarray:
        """A mask of the queries that shaped a stage which the cascade asks."""
        return np.isin(query_hashes(queries), self.workdir.trained_queries(self.cascade))
