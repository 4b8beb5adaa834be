"""Score tables: each stage's grade probabilities for labelled, held-out rows."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.console import say
from autorel.data.grades import Scale
from autorel.data.splits import SPLITS, TRAIN, assign_splits
from autorel.errors import AutorelError
from autorel.tables.cells import texts, to_numbers
from autorel.tables.columns import find_column
from autorel.tables.reading import read_table
from autorel.tables.text import query_groups

SCORE_COLUMN = re.compile(r"(.+)\.p(\d+)")
SUM_TOLERANCE = 0.02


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


def read_scores(paths: str | list[str], encoding: str) -> Scores:
    """Read a user's score table. Without a split column, half of the queries calibrate and half test."""
    source = read_table(paths, [{"query": ""}, {"label": ""}], encoding)
    path = paths if isinstance(paths, str) else ", ".join(paths)
    found: dict[str, dict[int, pa.ChunkedArray]] = {}
    for name, column in zip(source.column_names, source.columns, strict=True):
        if match := SCORE_COLUMN.fullmatch(name.strip()):
            found.setdefault(match[1], {})[int(match[2])] = column
    grades = max((max(columns) + 1 for columns in found.values()), default=0)
    if grades < 2 or not len(source) or any(len(columns) != grades for columns in found.values()):
        raise AutorelError(f"{path} needs rows, and the columns <stage>.p0 … <stage>.p<K−1> with one K for all stages.")

    labels = Scale(tuple(map(str, range(grades)))).encode(texts(find_column(source, "label")), path)
    if (labels < 0).any():
        raise AutorelError(f"{path}, row {np.argmax(labels < 0) + 1}: there is no label. Remove rows that have none.")
    queries, stated = texts(find_column(source, "query")), find_column(source, "split")
    splits = assign_splits(queries, None if stated is None else texts(stated), shares=(0, 0.5, 0.5), carve=False)
    table = pa.table({"query": queries, "label": labels, "split": pa.array(SPLITS).take(splits)})
    if (titles := find_column(source, "title")) is not None:
        table = table.append_column("title", pa.array(texts(titles)))
    if trained := int((splits == TRAIN).sum()):
        say(f"Left out the {trained:,} training rows of {path}.")
    for stage, columns in found.items():
        table = with_stage(table, stage, _checked([columns[grade] for grade in range(grades)], splits, stage, path))
    return Scores(table.filter(splits != TRAIN), list(found), grades)


def _checked(columns: list[pa.ChunkedArray], splits: np.ndarray, stage: str, path: str) -> np.ndarray:
    values = np.column_stack([to_numbers(column, f"{path}, stage {stage}") for column in columns])
    valid = (values >= 0).all(1) & (np.abs(values.sum(1) - 1) <= SUM_TOLERANCE) | (splits == TRAIN)
    if not valid.all():
        row = int(np.argmin(valid))
        raise AutorelError(
            f"{path}, row {row + 1}: {stage} has {values[row].tolist()}, which are not probabilities that sum to 1. "
            "Apply a softmax to logits."
        )
    return values
