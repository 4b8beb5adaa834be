"""Score tables: each stage's grade probabilities, grades or scores for labelled, held-out rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.console import say
from autorel.data.conversions import Cells, Conversion, GradeConversion, ScoreConversion, scale_of
from autorel.data.grades import Scale, infer_scale
from autorel.data.kept_columns import with_kept_columns
from autorel.data.pairs import read_fields, with_fields
from autorel.data.splits import CALIBRATION, SPLITS, TEST, TRAIN, assign_splits, is_few
from autorel.errors import AutorelError, suggest
from autorel.tables.cells import texts, to_numbers
from autorel.tables.columns import Columns, find_column
from autorel.tables.reading import read_table
from autorel.tables.text import query_groups

STAGE_COLUMN = re.compile(r"(.+)\.(?:p(\d+)|(grade|score))", re.IGNORECASE)
CONVERSIONS: dict[int | str, type[Conversion]] = {"grade": GradeConversion, "score": ScoreConversion}
SUM_TOLERANCE = 0.02
MANY_LEFT_OUT = 0.1


@dataclass(frozen=True)
class Scores:
    """``table`` has ``query``, ``label``, ``split`` and ``<stage>.p0`` … for each of ``stages``."""

    table: pa.Table
    stages: list[str]
    grades: int

    def __len__(self) -> int:
        return len(self.table)

    def of_split(self, split: str) -> "Scores":
        return Scores(self.table.filter(pc.equal(self.table["split"], split)), self.stages, self.grades)

    def sample(self, rows: int) -> "Scores":
        taken = np.sort(np.random.default_rng(0).permutation(len(self))[:rows])
        return Scores(self.table.take(taken), self.stages, self.grades)

    def complete(self) -> "Scores":
        """The rows that every stage scored. A made-up answer for the others would distort the calibration."""
        lacking = np.isnan(self.probabilities).any(2)
        if not (failed := lacking.any(0)).any():
            return self
        each = zip(self.stages, lacking.sum(1), strict=True)
        counts = ", ".join(f"{stage} lacks {count:,}" for stage, count in each if count)
        if (failed | (self.table["split"].to_numpy() != "calibration")).all():
            raise AutorelError(
                f"No calibration row has an answer from every stage: of {len(self):,} held-out rows, {counts}. "
                "Have the same pairs graded by all, or leave a stage out with stages=[…]."
            )
        say(f"Left out {failed.sum():,} held-out rows that a stage failed to score or has no grade for: {counts}.")
        if failed.mean() > MANY_LEFT_OUT:
            say("The figures describe only the other rows. Unless those are a random sample, fill in the rest.")
        return Scores(self.table.filter(~failed), self.stages, self.grades)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """float64 of shape (stages, rows, grades)."""
        return np.stack([stage_probabilities(self.table, stage, self.grades) for stage in self.stages])

    @property
    def labels(self) -> np.ndarray:
        return self.table["label"].to_numpy()

    @cached_property
    def groups(self) -> np.ndarray:
        return query_groups(self.table["query"].to_pylist())


def stage_probabilities(table: pa.Table, stage: str, grades: int) -> np.ndarray:
    return np.column_stack([table[f"{stage}.p{grade}"].to_numpy() for grade in range(grades)])


def with_stage(table: pa.Table, stage: str, probabilities: np.ndarray) -> pa.Table:
    for grade, column in enumerate(probabilities.T):
        table = table.append_column(f"{stage}.p{grade}", pa.array(column, pa.float64()))
    return table


StageColumns = dict[int | str, pa.ChunkedArray]
"""One stage's columns: probabilities by their grade's number, or one column under ``"grade"`` or ``"score"``."""


@dataclass(frozen=True)
class ScoreTable:
    """A user's score table as probabilities, with the conversion of each stage that was a grade or a score."""

    scores: Scores
    scale: Scale
    conversions: dict[str, Conversion]


def read_score_table(
    paths: str | list[str],
    encoding: str = "utf-8",
    scale: Scale | None = None,
    stages: Sequence[str] | None = None,
    fields: Sequence[str] = (),
) -> ScoreTable:
    """Read some or all ``stages`` of a score table, and those of the other columns in ``fields`` that it has.

    Without a split column, half of the queries calibrate and half test. In a small table, all of them calibrate.
    """
    source = read_table(paths, [{"query": ""}, {"label": ""}], encoding)
    path = paths if isinstance(paths, str) else ", ".join(paths)
    found = _stage_columns(source, stages, path)
    labels, scale = _labels(texts(find_column(source, "label")), scale, _grade_count(found, path), path)
    queries, stated = texts(find_column(source, "query")), find_column(source, "split")
    pooled = stated is None and is_few(len(set(queries)), len(queries), trains=False)
    shares = (0, 1, 0) if pooled else (0, 0.5, 0.5)
    splits = assign_splits(queries, None if stated is None else texts(stated), shares, carve=False)
    table = pa.table({"query": queries, "label": labels, "split": pa.array(SPLITS).take(splits)})
    if (titles := find_column(source, "title")) is not None:
        table = table.append_column("title", pa.array(texts(titles)))
    table = with_fields(table, read_fields(source, Columns(), fields))
    own = [name for name in source.column_names if STAGE_COLUMN.fullmatch(name.strip())]
    reported = (splits == TEST) | (TEST not in splits)
    table = with_kept_columns(
        table, source, ["query", "title", "label", "split", *own], np.arange(len(table)), reported
    )
    if trained := int((splits == TRAIN).sum()):
        say(f"Left out the {trained:,} training rows of {path}.")
    conversions = {}
    for stage, columns in found.items():
        if (kind := next(iter(columns))) in CONVERSIONS:
            where = f"{path}, column {stage}.{kind}"
            conversions[stage] = CONVERSIONS[kind].fit(columns[kind].filter(splits == CALIBRATION), scale, where)
            probabilities = conversions[stage].probabilities(columns[kind], where)
        else:
            in_order = [columns[grade] for grade in range(len(scale))]
            probabilities = checked_probabilities(in_order, splits == TRAIN, stage, path)
        table = with_stage(table, stage, probabilities)
    scores = Scores(table.filter(splits != TRAIN), list(found), len(scale))
    return ScoreTable(scores.complete(), scale, conversions)


def _stage_columns(source: pa.Table, stages: Sequence[str] | None, path: str) -> dict[str, StageColumns]:
    """The columns of each stage. Where a stage has probabilities, its grade and score are not read."""
    found: dict[str, StageColumns] = {}
    for name, column in zip(source.column_names, source.columns, strict=True):
        if match := STAGE_COLUMN.fullmatch(name.strip()):
            found.setdefault(match[1], {})[int(match[2]) if match[2] else match[3].lower()] = column
    if not found or not len(source):
        raise AutorelError(
            f"{path} needs rows, and for each stage the columns <stage>.p0 … <stage>.p<K−1>, or <stage>.grade, "
            "or <stage>.score."
        )
    chosen = {}
    for stage in stages or found:
        if stage not in found:
            raise AutorelError(f"{path} has no stage {stage}.{suggest(stage, list(found))}")
        chosen[stage] = {key: column for key, column in found[stage].items() if key not in CONVERSIONS} or found[stage]
        if chosen[stage].keys() == CONVERSIONS.keys():
            raise AutorelError(f"{path} has both {stage}.grade and {stage}.score. Rename one to make it another stage.")
    return chosen


def _grade_count(stages: dict[str, StageColumns], path: str) -> int | None:
    """How many grades the columns of probabilities have, if there are any."""
    numbers = [set(columns) for columns in stages.values() if not columns.keys() & CONVERSIONS]
    count = max(map(len, numbers), default=None)
    if count and (count < 2 or any(each != set(range(count)) for each in numbers)):
        raise AutorelError(f"{path} needs the columns <stage>.p0 … <stage>.p<K−1> with one K for all stages.")
    return count


def _labels(cells: list[str], scale: Scale | None, count: int | None, path: str) -> tuple[np.ndarray, Scale]:
    """The labels and their scale. A label is a grade or its index; with ``count`` probabilities, an index wins."""
    scale = scale or (Scale.numbered(count) if count else infer_scale(cells, path))
    if count and len(scale) != count:
        raise AutorelError(f"{path} has {count} grades, and grades={scale} names {len(scale)}.")
    choices = [Scale.numbered(count), scale] if count else [scale, Scale.numbered(len(scale))]
    labels = scale_of(cells, choices).encode(cells, path, "Correct it, or list all grades with grades=[…].")
    if (labels < 0).any():
        raise AutorelError(f"{path}, row {np.argmax(labels < 0) + 1}: there is no label. Remove rows that have none.")
    return labels, scale


def checked_probabilities(columns: Sequence[Cells], unchecked: np.ndarray, stage: str, path: str) -> np.ndarray:
    """One column for each grade as a (rows, grades) array. The rows in the mask ``unchecked`` may hold anything."""
    values = np.column_stack([to_numbers(column, f"{path}, stage {stage}") for column in columns])
    valid = (values >= 0).all(1) & (np.abs(values.sum(1) - 1) <= SUM_TOLERANCE) | unchecked
    if not valid.all():
        row = int(np.argmin(valid))
        raise AutorelError(
            f"{path}, row {row + 1}: {stage} has {values[row].tolist()}, which are not probabilities that sum to 1. "
            "Apply a softmax to logits."
        )
    return values
