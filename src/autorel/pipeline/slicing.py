"""The columns that ``evaluate by=`` names, for each test row."""

from collections import Counter
from collections.abc import Iterator

import pyarrow as pa

from autorel.data.pairs import PREFIX
from autorel.data.scores import read_score_table
from autorel.errors import AutorelError
from autorel.pipeline.dataset import Dataset
from autorel.pipeline.project import Project
from autorel.settings.project import CascadeSettings
from autorel.store.cascades import Cascade
from autorel.store.workdir import Workdir
from autorel.tables.text import fold


def columns_of_test_rows(workdir: Workdir, cascade: Cascade, names: list[str]) -> dict[str, list[str]]:
    """A column that the held-out rows lack is read from the labelled data again."""
    test = workdir.held_out(cascade).of_split("test")
    stored = {"query": test.table["query"].to_pylist(), "label": [cascade.grades[label] for label in test.labels]}
    found = {name: stored[fold(name)] for name in names if fold(name) in stored}
    if missing := [name for name in names if name not in found]:
        found |= _read_again(workdir, cascade, test.table, missing)
    return {name: found[name] for name in names}


def _read_again(workdir: Workdir, cascade: Cascade, test: pa.Table, names: list[str]) -> dict[str, list[str]]:
    project = Project(CascadeSettings.from_keys({"workdir": workdir.root}))
    if (state := project.state).scores:
        source = read_score_table(state.scores, state.encoding, cascade.scale, cascade.names, names).scores.table
    else:
        source = Dataset(project, names).labelled.table
    rows, found = {key: row for row, key in enumerate(_keys(source))}, {}
    for name in names:
        if PREFIX + name not in source.column_names:
            raise AutorelError(f"by={name}: the labelled data has no such column, or its file is no longer there.")
        cells = source[PREFIX + name].fill_null("").to_pylist()
        found[name] = [cells[rows[key]] if key in rows else "" for key in _keys(test)]
    return found


def _keys(table: pa.Table) -> Iterator[tuple[str, str, int]]:
    """Each row's query and title, and how many rows before it have the same."""
    titles = table["title"].to_pylist() if "title" in table.column_names else [""] * len(table)
    seen = Counter[tuple[str, str]]()
    for pair in zip(table["query"].to_pylist(), titles, strict=True):
        yield (*pair, seen[pair])
        seen[pair] += 1
