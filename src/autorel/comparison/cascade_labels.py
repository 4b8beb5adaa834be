"""A work directory's cascade, as the source of grades for pairs that have no label."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from autorel.data.pairs import JUDGE, Pairs
from autorel.inference.answers import answer_pairs
from autorel.inference.known import Known
from autorel.inference.labeller import Labeller, kinds_on_path
from autorel.stages.kind import fields_read
from autorel.stages.runtime import Runtime
from autorel.store.workdir import Workdir
from autorel.tables.text import query_hashes


class CascadeLabels:
    """Grades pairs with the cascade. No model is loaded until a pair needs one."""

    def __init__(self, workdir: Workdir, runtime: Runtime) -> None:
        self.workdir, self.runtime, self.cascade = workdir, runtime, workdir.cascade()

    @cached_property
    def _labeller(self) -> Labeller:
        return Labeller.load(self.workdir, self.runtime)

    @cached_property
    def judges(self) -> list[str]:
        """The fields of the judges that the cascade asks."""
        return [
            name for name in fields_read(kinds_on_path(self.workdir, self.cascade).values()) if name.startswith(JUDGE)
        ]

    def starts_from(self) -> list[str]:
        """The columns without which the cascade can grade no pair."""
        first = next(iter(kinds_on_path(self.workdir, self.cascade).values()))
        return [name.removeprefix(JUDGE) for name in first.reads if first.given]

    def grade(self, pairs: Pairs, known: Pairs | None = None, grades: np.ndarray | None = None) -> pa.Table:
        """`UniquePairs.answers` for each pair, informed by people's ``grades`` of the ``known`` pairs.

        Those are indices on the scale. Scores are cached, so asking again with other known grades is cheap.
        """
        graded = Known() if known is None or grades is None else Known.of(known, grades, len(self.cascade.grades))
        return answer_pairs(self._labeller, pairs, graded, "Labelling")

    def trained_on(self, queries: list[str]) -> np.ndarray:
        """A mask of the queries that shaped a stage which the cascade asks."""
        return np.isin(query_hashes(queries), self.workdir.trained_queries(self.cascade))
