"""A work directory's cascade, as the source of grades for pairs that have no label."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from autorel.data.pairs import Pairs
from autorel.inference.answers import answer_pairs
from autorel.inference.labeller import Labeller
from autorel.stages.runtime import Runtime
from autorel.store.workdir import Workdir
from autorel.tables.text import query_hashes


class CascadeLabels:
    """No model is loaded until a pair needs one."""

    def __init__(self, workdir: Workdir, runtime: Runtime) -> None:
        self.workdir, self.runtime, self.cascade = workdir, runtime, workdir.cascade()

    @cached_property
    def _labeller(self) -> Labeller:
        return Labeller.load(self.workdir, self.runtime)

    def grade(self, pairs: Pairs) -> pa.Table:
        """``grade`` (an index on the scale, or -1), ``confidence``, ``stage`` and ``reason`` for each pair."""
        return answer_pairs(self._labeller, pairs, {}, "Labelling")

    def trained_on(self, queries: list[str]) -> np.ndarray:
        """A mask of the queries that shaped a stage which the cascade asks."""
        return np.isin(query_hashes(queries), self.workdir.trained_queries(self.cascade))
