"""The columns that ``evaluate by=`` names, for each test row."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from autorel.data.kept_columns import kept_column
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
    """Each named column's cells. A column that the held-out rows lack is read from the labelled data again."""
    test = cascade.test_rows(workdir.held_out(cascade))[0]
    stored = {"query": test.table["query"].to_pylist(), "label": [cascade.grades[label] for label in test.labels]}
    found = {name: stored[fold(name)] for name in names if fold(name) in stored}
    for name in set(names) - found.keys():
        with suppress(AutorelError):
            found[name] = kept_column(test.table, name)
    if missing := [name for name in names if name not in found]:
        found |= _read_again(workdir, cascade, test.table, missing)
    # For a column that is still missing, kept_column raises the error.
    return {name: found[name] if name in found else kept_column(test.table, name) for name in names}


def _read_again(workdir: Workdir, cascade: Cascade, test: pa.Table, names: list[str]) -> dict[str, list[str]]:
    """Those of the columns that the data has now, which may be more than when the cascade was tuned."""
    project = Project(CascadeSettings.from_keys({"workdir": workdir.root}))
    if (state := project.state).scores:
        source = read_score_table(state.scores, state.encoding, cascade.scale, cascade.names, names).scores.table
    else:
        source = Dataset(project, names).labelled.table
    rows = {key: row for row, key in enumerate(_keys(source))}
    taken = pa.array([rows.get(key) for key in _keys(test)], pa.int64())
    present = [name for name in names if PREFIX + name in source.column_names]
    return {name: source[PREFIX + name].take(taken).fill_null("").to_pylist() for name in present}


def _keys(table: pa.Table) -> Iterator[tuple[str, str, int]]:
    """Each row's query and title, and how many rows before it have the same."""
    titles = table["title"].to_pylist() if "title" in table.column_names else [""] * len(table)
    seen = Counter[tuple[str, str]]()
    for pair in zip(table["query"].to_pylist(), titles, strict=True):
        yield (*pair, seen[pair])
        seen[pair] += 1
