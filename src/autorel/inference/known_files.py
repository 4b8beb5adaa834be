"""Reading people's grades from files, data frames and work directories."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from autorel.console import say
from autorel.data.grades import Scale
from autorel.data.labels import read_ratings
from autorel.data.pairs import JUDGE, TITLE_FIELDS, Pairs
from autorel.data.ratings import precedence
from autorel.data.titles import require_varied_titles
from autorel.errors import AutorelError
from autorel.inference.known import Known
from autorel.qrels.lookups import Lookups
from autorel.store import documents
from autorel.store.workdir import Workdir
from autorel.tables.cells import texts
from autorel.tables.columns import Columns, find_column
from autorel.tables.files import File, find_files
from autorel.tables.reading import concatenate, read_batches
from autorel.tables.text import fold


class _Graded(msgspec.Struct):
    """The part of a stored table's metadata that gives its grades and, for a queue, how it was picked."""

    grades: list[str]
    pick: str = ""

    @property
    def scale(self) -> Scale:
        return Scale(tuple(self.grades))


class KnownFiles:
    """What ``known=`` names. A work directory stands for its labels and its reviewed grades.

    Where they disagree on a pair, the files outrank reviewed grades, and those outrank the labels.
    Set ``fields`` to those that the cascade reads, so that any judges' grades are kept with people's.
    """

    def __init__(
        self, tables: Any, columns: Columns, ignore: Sequence[str], encoding: str, lookups: Lookups | None = None
    ) -> None:
        self.columns, self.ignore, self.encoding = columns, ignore, encoding
        self._lookups = lookups or Lookups({}, {}, columns, encoding)
        self.fields: Sequence[str] = ()
        if isinstance(tables, Mapping):
            tables = list(tables.values())
        several = isinstance(tables, list | tuple)
        named = [(each, _workdir_at(each)) for each in (tables if several else [tables])]
        self.workdirs = [workdir for _, workdir in named if workdir]
        others = [each for each, workdir in named if not workdir]
        self.files = find_files(others if several or not others else others[0], "known")

    def __bool__(self) -> bool:
        return bool(self.files or self.workdirs)

    @property
    def all_files(self) -> list[File]:
        """Every file that the grades come from."""
        return [*self.files, *(File.at(str(path)) for workdir in self.workdirs for path in _graded_files(workdir))]

    def read(self, scale: Scale, informs: bool = True) -> Known:
        known, fields = Known({}, informs), [TITLE_FIELDS, *(name for name in self.fields if name.startswith(JUDGE))]
        for workdir in self.workdirs:
            known = known.plus(_labels(workdir, scale, fields)).plus(_reviewed(workdir, scale))
        if not self.files:
            return known
        table = concatenate([self._table(file) for file in self.files])
        ratings = read_ratings(table, self.columns, scale, self.ignore, ", ".join(file.name for file in self.files))
        return known.plus(Known.of(Pairs.read(table, self.columns, fields), ratings, len(scale), informs))

    def _table(self, file: File) -> pa.Table:
        needs = self._lookups.needs(self.columns, "query", "title", "label")
        table = concatenate(list(read_batches(file, needs, self.encoding, keep_empty=True)))
        require_varied_titles(table, self.columns, file.name)
        return self._lookups.join(table, file.name)


def _workdir_at(name: Any) -> Workdir | None:
    if isinstance(name, str | os.PathLike) and (path := File.at(os.fspath(name)).local) and Workdir(path).exists():
        return Workdir(path)
    return None


def _graded_files(workdir: Workdir) -> list[Path]:
    return [path for path in (workdir.labels, *sorted(workdir.reviewed.glob("*.parquet"))) if path.exists()]


def _labels(workdir: Workdir, scale: Scale, fields: Sequence[str]) -> Known:
    if not _graded_files(workdir):
        raise AutorelError(f"The work directory {workdir.root} holds no grades by people. Give known= a file of them.")
    if not workdir.labels.exists():
        return Known()
    table = documents.load_table(workdir.labels)
    if not (own := documents.table_metadata(_Graded, table, workdir.labels).scale).same_as(scale):
        raise AutorelError(
            f"The labels in {workdir.root} are graded {own}, and the cascade {scale}. Give known= grades on its scale."
        )
    labels = table["label"].to_numpy()
    if "by_model" in table.column_names:
        labels = np.where(table["by_model"].to_numpy(), -1, labels)
    return Known.of(Pairs.stored(table, fields), labels, len(scale))


def _reviewed(workdir: Workdir, scale: Scale) -> Known:
    """Each pair takes the median of its ratings in the queues that rank highest, as it does in training."""
    by_rank: dict[int, list[tuple[str, str, int]]] = {}
    for path in sorted(workdir.reviewed.glob("*.parquet")):
        queue = workdir.queues / path.name
        about = documents.table_metadata(_Graded, documents.load_table(queue), queue)
        if not about.scale.same_as(scale):
            say(f"Left out {path}, which is graded {about.scale}.")
            continue
        table = documents.load_table(path)
        rows = zip(texts(table["query"]), texts(table["title"]), table["ratings"].to_pylist(), strict=True)
        for query, title, ratings in rows:
            for rating in ratings:
                by_rank.setdefault(precedence(about.pick), []).append((query, title, rating))
    known = Known()
    for rank in sorted(by_rank):
        queries, titles, grades = zip(*by_rank[rank], strict=True)
        known = known.plus(Known.of(Pairs(queries, titles), np.array(grades), len(scale)))
    return known


class UnusedGrades:
    """Says once that a work directory holds people's grades for queries that are being labelled without them."""

    def __init__(self, workdir: Workdir) -> None:
        self._root, self._queries = workdir.root, set[str]()
        for path in _graded_files(workdir):
            with suppress(AutorelError):  # Labelling does not need these files.
                table = documents.load_table(path)
                if "by_model" in table.column_names:
                    table = table.filter(~table["by_model"].to_numpy())
                self._queries.update(map(fold, texts(table["query"].unique())))

    def check(self, table: pa.Table, columns: Columns) -> None:
        column = find_column(table, columns.query) if self._queries else None
        queries = dict.fromkeys(() if column is None else texts(column))
        if query := next((each for each in queries if fold(each) in self._queries), None):
            self._queries = set()
            say(
                f"{self._root} holds people's grades for some of these queries, such as {query[:60]!r}. "
                f"Add known={self._root} to keep those grades and let them inform the queries' other pairs."
            )
