"""A judge whose grades or scores come with the pairs, in a column."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from autorel.bounds import Amount
from autorel.console import say
from autorel.data.conversions import Conversion, GradeConversion, ScoreConversion, fit_conversion
from autorel.data.grades import Scale
from autorel.data.labels import Labelled
from autorel.data.pairs import JUDGE, Pairs
from autorel.data.scores import checked_probabilities
from autorel.errors import AutorelError
from autorel.scoring.scorer import NOT_GIVEN, Scorer
from autorel.stages.kind import StageKind, StageRequest, digest
from autorel.stages.runtime import Runtime
from autorel.store.cascades import StageRef
from autorel.store.stages import Stage


class ColumnScorer(Scorer):
    def __init__(self, kind: "ColumnStage") -> None:
        self.kind = kind

    def score(self, pairs: Pairs) -> np.ndarray:
        return self.kind.read(pairs)

    def failure(self, pair: Pairs) -> str:
        return NOT_GIVEN

    def dollars_per_million(self) -> float:
        return self.kind.price or 0.0


@dataclass(frozen=True)
class ColumnStage(StageKind):
    """Reads one ``column`` through a ``conversion`` to probabilities, which `make` fits.

    A stage of a score table may instead read ``probabilities``, which names a column for each grade.
    """

    name: str
    column: str | None = None
    price: Amount | None = None
    conversion: Conversion | None = None
    probabilities: Sequence[str] = ()
    given = True

    @classmethod
    def of_score_table(cls, ref: StageRef, scale: Scale) -> "ColumnStage":
        """A stage of a cascade that was tuned on a score table. It reads the same columns from any other table."""
        if ref.conversion is None:
            return cls(ref.name, probabilities=[f"{ref.name}.p{grade}" for grade in range(len(scale))])
        suffix = "grade" if isinstance(ref.conversion, GradeConversion) else "score"
        return cls(ref.name, f"{ref.name}.{suffix}", conversion=ref.conversion)

    @property
    def reads(self) -> Sequence[str]:
        return [JUDGE + column for column in self.probabilities or [self.column or self.name]]

    @property
    def priced(self) -> bool:
        return self.price is not None

    @property
    def score_only(self) -> bool:
        return isinstance(self.conversion, ScoreConversion)

    @property
    def _source(self) -> str:
        return f"The column {self.column or self.name}"

    def column_scorer(self) -> Scorer:
        return ColumnScorer(self)

    def lacks(self, pairs: Pairs) -> np.ndarray:
        cells = zip(*pairs.select(self.reads).fields.values(), strict=True)
        return np.array([not any(row) for row in cells], bool)

    def read(self, pairs: Pairs) -> np.ndarray:
        """The (pairs, grades) probabilities, with NaN where the cell is empty."""
        columns = [pa.array(cells, pa.string()) for cells in pairs.select(self.reads).fields.values()]
        if self.conversion:
            return self.conversion.probabilities(columns[0], self._source, whole_column=False)
        return checked_probabilities(columns, self.lacks(pairs), self.name, "The pairs")

    def fingerprint(self, scale: Scale) -> str:
        return digest(self.reads, self.conversion, scale.names)

    def digests(self, request: StageRequest, stored: Stage | None = None) -> list[str]:
        return [digest(self._fitted(request.labelled), request.labelled.scale.names)]

    def make(self, folder: Path, request: StageRequest) -> Stage | None:
        fitted = self._fitted(request.labelled)
        say(f"{self._source} holds {'scores, of which only the order counts' if fitted.score_only else 'grades'}.")
        return StageKind.make(fitted, folder, request)

    def _fitted(self, labelled: Labelled) -> "ColumnStage":
        cells = Pairs.stored(labelled.rows("train", "calibration"), self.reads).fields[self.reads[0]]
        if not any(cells):
            raise AutorelError(
                f"{self._source} is missing or empty in the labelled data. A judge is measured on pairs that "
                "both it and people have graded, so add its grades there, or correct the name in judges=[…]."
            )
        return replace(self, conversion=fit_conversion(pa.array(cells), labelled.scale, self._source))

    def open(self, stage: Stage, runtime: Runtime) -> Scorer:
        return ColumnScorer(self)
