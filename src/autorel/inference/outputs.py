"""The cascade's answers as the columns that users get."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.data.ratings import HUMAN
from autorel.errors import AutorelError
from autorel.inference.labeller import Labeller
from autorel.routing.balance import expected_grades
from autorel.store.cascades import UNCHECKED, Cascade

Decide = Literal["likeliest", "balanced"]
PLACES = 7


def distributions(answers: pa.Table) -> np.ndarray:
    """The (rows, grades) chances in a table of answers. People's rows are certain, and ungraded ones NaN."""
    column = answers["distribution"].combine_chunks()
    return column.flatten().to_numpy().reshape(-1, column.type.list_size)


@dataclass(frozen=True)
class Output:
    """Which grade to give, and which columns to add to ``grade``, ``confidence`` and ``stage``."""

    min_confidence: float | None = None
    probabilities: bool = False
    decide: Decide = "likeliest"

    @property
    def needs_distribution(self) -> bool:
        return self.probabilities or self.decide == "balanced"

    def check(self, cascade: Cascade) -> None:
        if self.needs_distribution and not cascade.checked:
            raise AutorelError(f"probabilities=true and decide=balanced need a calibrated cascade. {UNCHECKED}")

    def decided(self, answers: pa.Table, labeller: Labeller) -> tuple[np.ndarray, pa.Array | pa.ChunkedArray]:
        """Each row's grade, as an index on the scale or -1, and the chance that it is right."""
        self.check(labeller.cascade)
        grades = answers["grade"].to_numpy()
        if self.decide == "likeliest":
            return grades, answers["confidence"]
        chances, by_model = distributions(answers), pc.not_equal(answers["stage"], HUMAN).fill_null(False).to_numpy()
        grades, informed = grades.copy(), answers["informed"].to_numpy()
        for case in np.unique(informed[by_model]).tolist():
            rows = by_model & (informed == case)
            grades[rows] = labeller.balance(case).grades(chances[rows])
        return grades, pa.array(chances[np.arange(len(grades)), grades].round(PLACES), mask=grades < 0)

    def rows(self, answers: pa.Table, labeller: Labeller) -> list[dict[str, Any]]:
        """`columns` as one dict a row. Only an ungraded row has a ``reason``."""
        rows = pa.table(self.columns(answers, labeller)).to_pylist()
        for row in rows:
            if row.get("reason", "") is None:
                del row["reason"]
        return rows

    def columns(
        self, answers: pa.Table, labeller: Labeller, reasons: bool = False
    ) -> dict[str, pa.Array | pa.ChunkedArray]:
        """``reason`` is there if a row is ungraded, or with ``reasons``."""
        scale, (grades, confidence) = labeller.cascade.scale, self.decided(answers, labeller)
        columns = {"grade": scale.decode(grades), "confidence": confidence, "stage": answers["stage"]}
        if not labeller.cascade.checked:
            columns["checked"] = pc.equal(answers["stage"], HUMAN)
        if labeller.has_judges:
            columns["needs_judge"] = answers["needs_judge"]
        if self.probabilities:
            chances = distributions(answers)
            for grade, column in zip(scale.values, chances.T, strict=True):
                columns[f"p.{grade}"] = pa.array(column.round(PLACES), mask=grades < 0)
            columns["expected_grade"] = pa.array(expected_grades(chances, scale).round(PLACES), mask=grades < 0)
        if self.min_confidence is not None:
            columns["needs_review"] = pc.less(confidence, self.min_confidence).fill_null(True)
        if reasons or answers["reason"].null_count < len(answers):
            columns["reason"] = answers["reason"]
        return columns
